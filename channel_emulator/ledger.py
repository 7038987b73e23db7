"""The ledger: the time and energy of what a round really did."""

from joulefl.core import cost
from joulefl.core.records import Bill, Floats, Work
from joulefl.core.scenario import Scenario


def charge(scenario: Scenario, work: Work) -> Bill:
    """Return a round's bill. Latency is the true (21), and a device that failed pays like any other."""
    plan, latency_s = work.decision, work.latency_limit_s
    if len(plan.devices):
        device_s = cost.device_time_s(work.cycles, plan.freq_hz, work.payload_bits, plan.rate_bps)
        latency_s = cost.round_latency_s(work.downlink_s + device_s, work.server_cycles, plan.server_freq_hz)
    power_w = cost.tx_power_w(plan.rate_bps, plan.bandwidth_hz, work.gain, scenario.channel.noise_w_per_hz)
    return itemize(scenario, cost.make_fleet(scenario.devices), work, latency_s, power_w)


def itemize(scenario: Scenario, fleet: cost.Fleet, work: Work, latency_s: float, power_w: Floats) -> Bill:
    """Return the bill of a round that took `latency_s`, in which the chosen transmitted at `power_w`."""
    plan, chosen, server = work.decision, work.decision.devices, scenario.server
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
