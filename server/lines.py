"""A round as a line of `rounds.jsonl`. docs/run-folder.md describes the keys."""

from typing import Any

from joulefl.allocator.base import Problem
from joulefl.core.records import Bill, Floats, Work
from joulefl.server.aggregation import Harvest
from joulefl.server.hooks import Line


def cost_fields(problem: Problem, work: Work, bill: Bill, harvest: Harvest, downlink_bits: Floats) -> Line:
    """Return the keys from which every joule and second of the round can be recomputed."""
    plan, fleet, scenario = work.decision, problem.fleet, problem.scenario
    columns = {
        "kappa": fleet.kappa[plan.devices],
        "gain": work.gain,
        "bandwidth_hz": plan.bandwidth_hz,
        "rate_bps": plan.rate_bps,
        "tx_power_w": bill.tx_power_w,
        "bits": plan.bits,
        "payload_bits": work.payload_bits.astype(int),
        "batch": plan.batch,
        "cycles": work.cycles,
        "freq_hz": plan.freq_hz,
        "downlink_bits": downlink_bits[plan.devices].astype(int),
        "downlink_s": work.downlink_s,
        "downlink_energy_j": fleet.rx_power_w[plan.devices] * work.downlink_s,
        "compute_energy_j": bill.compute_energy_j,
        "energy_j": bill.compute_energy_j + bill.radio_energy_j,
    }
    devices = []
    for device, *values in zip(
        plan.devices.tolist(), *(column.tolist() for column in columns.values()), strict=True
    ):
        entry: dict[str, Any] = {"name": fleet.names[device], **dict(zip(columns, values, strict=True))}
        if device in harvest.failures:
            entry["failure"] = harvest.failures[device]
        if device in harvest.replies and harvest.replies[device].readings:
            entry["measured"] = harvest.replies[device].readings
        devices.append(entry)
    return {
        "latency_s": float(bill.latency_s),
        "energy_j": float(bill.energy_j),
        "idle_power_w": problem.idle_power_w,
        "idle_energy_j": float(bill.idle_energy_j),
        "ris_power_w": work.ris_elements_on * scenario.ris.element_power_w,
        "ris_energy_j": float(bill.ris_energy_j),
        "server": {
            "cycles": float(work.server_cycles),
            "freq_hz": float(plan.server_freq_hz),
            "kappa": scenario.server.kappa,
            "energy_j": float(bill.server_energy_j),
        },
        "devices": devices,
    }
