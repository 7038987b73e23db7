"""From work to seconds and joules. Policies predict with this, and the ledger charges with it."""

import numpy as np

from joulefl.core import cost
from joulefl.core.records import Bill, Floats, Work
from joulefl.core.scenario import Scenario


def charge(scenario: Scenario, fleet: cost.Fleet, work: Work) -> Bill:
    """Return the bill of one exchange. Latency is the true (21), and a device that failed pays too."""
    plan, latency_s = work.decision, work.latency_limit_s
    if len(plan.devices):
        air_s = cost.air_wait_s(work.downlink_s + work.payload_bits / plan.rate_bps, work.sharing)
        device_s = work.round_trip_s + air_s + work.cycles / plan.freq_hz
        latency_s = cost.round_latency_s(device_s, work.server_cycles, plan.server_freq_hz)
    power_w = fleet.tx_power_max_w[plan.devices]  # Wi-Fi does not turn itself down.
    if scenario.network.is_radio:
        noise = scenario.channel.noise_w_per_hz
        power_w = cost.tx_power_w(plan.rate_bps, plan.bandwidth_hz, work.gain, noise)
    return itemize(scenario, fleet, work, latency_s, power_w)


def itemize(scenario: Scenario, fleet: cost.Fleet, work: Work, latency_s: float, power_w: Floats) -> Bill:
    """Return the bill of an exchange that took `latency_s`, in which the chosen transmitted at `power_w`."""
    plan, chosen, server = work.decision, work.decision.devices, scenario.server
    return Bill(
        latency_s=latency_s,
        tx_power_w=power_w,
        compute_energy_j=fleet.cycle_j(chosen, plan.freq_hz) * work.cycles,
        uplink_energy_j=power_w * work.payload_bits / plan.rate_bps,
        downlink_energy_j=fleet.rx_power_w[chosen] * work.downlink_s,
        access_point_energy_j=access_point_power_w(scenario)
        * float(np.sum(work.downlink_s))
        / max(len(chosen), 1),
        server_energy_j=cost.cpu_energy_j(server.kappa, work.server_cycles, plan.server_freq_hz),
        idle_energy_j=(float(fleet.idle_power_w.sum()) + server.idle_power_w) * latency_s,
        ris_energy_j=work.ris_elements_on * scenario.ris.element_power_w * latency_s,
    )


def access_point_power_w(scenario: Scenario) -> float:
    """The chosen share this equally. A Wi-Fi router is on anyway, and is no part of the system."""
    channel = scenario.channel
    return channel.downlink_power_w if scenario.network.is_radio and not channel.paper_downlink else 0.0
