"""Turn a round's charges into the parts of its bill and the entries of its record."""

from collections.abc import Iterable

import numpy as np

from joulefl.allocator.base import Problem
from joulefl.core.billing import access_point_power_w
from joulefl.server.network.base import Charge
from joulefl.server.runs.record import PARTS, DeviceWork, ServerWork


def parts_j(charges: Iterable[Charge]) -> dict[str, float]:
    """Return the joules of each part but idling and the RIS, which go by the round's length."""
    parts = dict.fromkeys(PARTS, 0.0)
    for charge in charges:
        exchange, bill = charge.exchange, charge.bill
        cycle_j = bill.compute_energy_j / np.maximum(charge.work.cycles, 1)
        codec_j = float(cycle_j @ exchange.codec_cycles)
        validation_j = float(cycle_j @ exchange.validation_cycles)
        own = {
            "compute": max(float(bill.compute_energy_j.sum()) - codec_j - validation_j, 0.0),
            "codec": codec_j,
            "uplink": float(bill.uplink_energy_j.sum()),
            "downlink": float(bill.downlink_energy_j.sum()) + bill.access_point_energy_j,
            "server": float(bill.server_energy_j),
        }
        parts["validation"] += validation_j
        for part, energy_j in own.items():  # All of a test's joules go to "test", and so for "validation".
            parts[exchange.purpose if exchange.purpose in parts else part] += energy_j
    return parts


def server_work(problem: Problem, charge: Charge) -> ServerWork:
    work, bill = charge.work, charge.bill
    return ServerWork(
        cycles=float(work.server_cycles),
        freq_hz=float(work.decision.server_freq_hz),
        kappa=problem.scenario.server.kappa,
        energy_j=float(bill.server_energy_j),
        access_point_power_w=access_point_power_w(problem.scenario) if bill.access_point_energy_j else 0.0,
        access_point_energy_j=float(bill.access_point_energy_j),
    )


def device_work(problem: Problem, charge: Charge) -> list[DeviceWork]:
    exchange, work, bill, fleet = charge.exchange, charge.work, charge.bill, problem.fleet
    asked, plan = problem.completed(exchange.plan), work.decision
    columns = {
        "kappa": fleet.cycle_j(plan.devices, plan.freq_hz) / plan.freq_hz**2,
        "gain": work.gain,
        "bandwidth_hz": plan.bandwidth_hz,
        "rate_bps": plan.rate_bps,
        "tx_power_w": bill.tx_power_w,
        "bits": plan.bits,
        "payload_bits": work.payload_bits.astype(int),
        "batch": plan.batch,
        "cycles": work.cycles,
        "freq_hz": plan.freq_hz,
        "downlink_bits": exchange.downlink_bits.astype(int),
        "downlink_s": work.downlink_s,
        "downlink_energy_j": bill.downlink_energy_j,
        "compute_energy_j": bill.compute_energy_j,
        "energy_j": bill.device_energy_j,
        "steps": asked.steps,
        "codec_cycles": exchange.codec_cycles,
        "validation_cycles": exchange.validation_cycles,
        "downlink_width": asked.downlink_bits,
        "rx_power_w": fleet.rx_power_w[plan.devices],
        "round_trip_s": work.round_trip_s,
    }
    rows = zip(
        plan.devices.tolist(), *(np.asarray(column).tolist() for column in columns.values()), strict=True
    )
    return [
        DeviceWork(
            name=fleet.names[device],
            failure=charge.failures.get(device),
            measured={key: float(value) for key, value in charge.readings.get(device, {}).items()} or None,
            **dict(zip(columns, values, strict=True)),
        )
        for device, *values in rows
    ]
