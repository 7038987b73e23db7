"""An exchange on a real network, as it was timed and counted, and the bill of that."""

from dataclasses import dataclass, replace

import numpy as np

from joulefl.allocator.base import Problem
from joulefl.core import billing
from joulefl.core.records import Bools, Exchange, Floats, Work
from joulefl.server.network.base import Charge, Readings
from joulefl.server.transport.exchange import Traffic


@dataclass(frozen=True)
class Timed:
    """Arrays are over the exchange's devices."""

    exchange: Exchange
    """With the bits that really crossed each link."""
    readings: Readings
    latency_s: float
    round_trip_s: Floats
    """A device that gave no answer held the exchange up to its end."""
    busy_s: Floats
    """The part of it that the device took to answer. Without an answer, the time that was planned."""
    compute_s: Floats
    """The part of that which went into decoding, training and encoding."""
    clean: Bools
    """Who answered one request well, so that its times can be learned from."""

    @classmethod
    def of(cls, exchange: Exchange, traffic: list[Traffic], readings: Readings, latency_s: float) -> "Timed":
        """A device's own times count only as far as the server's clock allows."""
        plan, rows = exchange.plan, []
        planned_s = (exchange.cycles / plan.freq_hz).tolist()
        for device, own, busy_s in zip(plan.devices.tolist(), traffic, planned_s, strict=True):
            said, took_s = readings.get(device, {}), own.round_trip_s if own.is_answered else latency_s
            busy_s = min(max(said.get("busy_s", busy_s), 0.0), took_s)
            compute_s = min(max(said.get("compute_s", 0.0), 0.0), busy_s)
            clean = own.requests == 1 and own.is_answered and "busy_s" in said
            rows.append((8 * own.sent_bytes, 8 * own.received_bytes, took_s, busy_s, compute_s, clean))
        down_bits, up_bits, round_trip_s, busy, compute, cleans = np.array(rows, float).reshape(-1, 6).T
        exchange = replace(exchange, downlink_bits=down_bits, uplink_bits=up_bits)
        return cls(exchange, readings, latency_s, round_trip_s, busy, compute, cleans > 0)

    @property
    def transit_s(self) -> Floats:
        return self.round_trip_s - self.busy_s

    @property
    def server_s(self) -> float:
        return max(self.latency_s - self.round_trip_s.max(initial=0), 0.0) if len(self.clean) else 0.0


def charge(problem: Problem, timed: Timed, down_s: Floats, up_s: Floats) -> Charge:
    """Bill an exchange whose messages should have taken so long on the air.

    Each device's transit is its time on the air, then waiting: for the round trip, and for its turn. So the
    log's formulas give the measured time, with no sharing.
    """
    exchange, plan, server_hz = timed.exchange, timed.exchange.plan, problem.scenario.server.freq_max_hz
    said_hz = [timed.readings.get(device, {}).get("freq_hz", np.nan) for device in plan.devices.tolist()]
    freq_hz = np.where(np.isnan(said_hz), plan.freq_hz, np.clip(said_hz, 1e6, 2 * plan.freq_hz))
    on_air = np.clip(timed.transit_s / (down_s + up_s), 1e-6, 1)
    cycles = timed.busy_s * freq_hz
    work = Work(
        decision=replace(
            plan,
            freq_hz=freq_hz,
            rate_bps=np.maximum(exchange.uplink_bits, 1) / (on_air * up_s),
            server_freq_hz=server_hz,
        ),
        gain=np.zeros(len(cycles)),
        cycles=cycles,
        payload_bits=exchange.uplink_bits,
        downlink_s=on_air * down_s,
        round_trip_s=np.maximum(timed.transit_s - on_air * (down_s + up_s * (exchange.uplink_bits > 0)), 0),
        sharing=0.0,
        server_cycles=timed.server_s * server_hz,
        ris_elements_on=0,
        latency_limit_s=timed.latency_s,
    )
    power_w = problem.fleet.tx_power_max_w[plan.devices]
    bill = billing.itemize(problem.scenario, problem.fleet, work, timed.latency_s, power_w)
    stretch = cycles / np.maximum(exchange.cycles, 1)  # The parts keep the shares that were planned.
    exchange = replace(
        exchange,
        cycles=cycles,
        codec_cycles=stretch * exchange.codec_cycles,
        validation_cycles=stretch * exchange.validation_cycles,
    )
    return Charge(exchange, work, bill, timed.readings)
