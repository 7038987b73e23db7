"""The ledger: the time and energy of what a round really did."""

from joulefl.core import cost
from joulefl.core.records import Bill, Work
from joulefl.core.scenario import Scenario


def charge(scenario: Scenario, work: Work) -> Bill:
    """Return a round's bill. Latency is the true (21), and a device that failed pays like any other."""
    plan, fleet, server = work.decision, cost.make_fleet(scenario.devices), scenario.server
    chosen = plan.devices
    latency_s = work.latency_limit_s
    if len(chosen):
        device_s = cost.device_time_s(work.cycles, plan.freq_hz, work.payload_bits, plan.rate_bps)
        latency_s = cost.round_latency_s(work.downlink_s + device_s, work.server_cycles, plan.server_freq_hz)
    power_w = cost.tx_power_w(plan.rate_bps, plan.bandwidth_hz, work.gain, scenario.channel.noise_w_per_hz)
    return Bill(
        latency_s=latency_s,
        tx_power_w=power_w,
        compute_energy_j=cost.cpu_energy_j(fleet.kappa[chosen], work.cycles, plan.freq_hz),
        radio_energy_j=power_w * work.payload_bits / plan.rate_bps
        + fleet.rx_power_w[chosen] * work.downlink_s,
        server_energy_j=cost.cpu_energy_j(server.kappa, work.server_cycles, plan.server_freq_hz),
        idle_energy_j=(float(fleet.idle_power_w.sum()) + server.idle_power_w) * latency_s,
        ris_energy_j=work.ris_elements_on * scenario.ris.element_power_w * latency_s,
    )
