"""Probe links and processors between rounds.

Rounds alone cannot tell a link's delay from its two rates, and say nothing of a device that is not chosen.
A probe may hold a trial: a few steps of training that are timed and thrown away. A link is surprising when
its time is far from what was predicted.
"""

from collections.abc import Callable

import numpy as np

from joulefl.allocator.base import Problem
from joulefl.core.deltas import WHOLE
from joulefl.core.probes import MAX_PROBE_BYTES, TRIAL_BITS, ProbeRequest
from joulefl.core.records import Bools, Decision, Exchange, Ints
from joulefl.server.network.fleet_fit import LinkFit, ProcessorFit
from joulefl.server.network.timing import Timed

#: A long probe is sized to take this many round trips. Neither it nor a trial may take more than this share
#: of the latency limit.
_ROUND_TRIPS, _LIMIT_SHARE = 2.0, 0.15
_LEAST_BYTES, _SMALL_MODEL_BYTES = 256, 4096
_LARGE_BATCH, _MANY_STEPS = 256, 3
#: A change of signal this large often moves Wi-Fi to another modulation, so the link is measured anew.
_SIGNAL_SHIFT_DB = 8.0
#: After a surprise, probes may exceed their share of the time by this many latency limits.
_MOST_EXCESS = 5.0
#: A device counts as left out after this many rounds, and two more for each device of the fleet.
_IDLE_ROUNDS = 8
#: Rounds after which the whole fleet is probed again, to see how far its link is shared.
_FLEET_ROUNDS = 256

#: Sends each device of an exchange its request, and returns how that went.
Send = Callable[[Exchange, list[ProbeRequest]], Timed]


class ProbeSchedule:
    """Says whom to probe. Newcomers are probed together, and others alone, within a share of the time."""

    def __init__(self, devices: int, share: float) -> None:
        self._share, self._paid_off_at_s = share, -np.inf
        """From this time on, the probes so far have taken no more than their share."""
        self._heard_round, self._fleet_round = np.zeros(devices, dtype=np.int64), 0
        self._signal_dbm: dict[int, float] = {}
        self._surprising: set[int] = set()

    def heard(self, round_number: int, timed: Timed, surprising: Ints) -> None:
        """Take note of an exchange that was no probe."""
        if timed.exchange.purpose == "train":
            self._heard_round[timed.exchange.plan.devices] = round_number
        self._surprising.update(surprising.tolist())
        for device, own in timed.readings.items():
            signal_dbm = own.get("signal_dbm", np.nan)
            if abs(signal_dbm - self._signal_dbm.get(device, np.nan)) >= _SIGNAL_SHIFT_DB:
                self._surprising.add(device)

    def due(
        self, round_number: int, connected: list[int], now_s: float, limit_s: float, knows_sharing: bool
    ) -> tuple[list[int], bool]:
        """Return the devices to probe now, and whether to time their processors too."""
        debt_s = self._share * max(self._paid_off_at_s - now_s, 0.0)
        surprising = [device for device in connected if device in self._surprising]
        if surprising and debt_s <= _MOST_EXCESS * limit_s:
            return surprising[:1], False
        if debt_s or not connected:
            return [], False
        if len(connected) > 1 and (not knows_sharing or round_number - self._fleet_round >= _FLEET_ROUNDS):
            return connected, False
        longest = connected[int(self._heard_round[connected].argmin())]
        is_idle = round_number - self._heard_round[longest] >= _IDLE_ROUNDS + 2 * len(connected)
        return [longest] * bool(is_idle), True

    def spend(self, began_s: float, seconds: float) -> None:
        self._paid_off_at_s = max(self._paid_off_at_s, began_s) + seconds / self._share

    def probed(self, round_number: int, series: list[Timed], trials: bool) -> None:
        devices = np.concatenate([timed.exchange.plan.devices for timed in series])
        self._surprising -= set(devices.tolist())
        if trials:
            self._heard_round[devices] = round_number
        if len(series[0].clean) > 1:
            self._fleet_round = round_number
        for device, own in series[0].readings.items():
            self._signal_dbm[device] = own.get("signal_dbm", np.nan)


class Prober:
    """Sends devices an empty probe, a long one, and one that asks for a long reply. Each can hold a trial."""

    def __init__(
        self, problem: Problem, links: LinkFit, processors: ProcessorFit, send: Send, limit_s: float
    ) -> None:
        self._problem, self._links, self._processors, self._send = problem, links, processors, send
        self._most_s = _LIMIT_SHARE * limit_s

    def ask_readings(self, devices: Ints) -> list[Timed]:
        """Ask only for the devices' readings."""
        return [self._probe(devices)]

    def measure(self, devices: Ints, trials: bool) -> list[Timed]:
        """Measure links and, with `trials`, processors. Return every exchange, for the bill."""
        problem, links = self._problem, self._links
        tried = trials & (problem.samples[devices] > 0)
        least = np.where(tried, problem.min_batch, 0)
        first = self._probe(devices, batch=least)
        if not first.clean.any():
            return [first]
        sent = [first]
        if not first.clean.all():  # Again, without those who failed: they would hold up the rest.
            devices, tried, least = devices[first.clean], tried[first.clean], least[first.clean]
            sent.append(first := self._probe(devices, batch=least))
        seconds = min(_ROUND_TRIPS * float(np.median(first.transit_s)), self._most_s)
        most_bytes = min(max(problem.codec.weights // 2, _SMALL_MODEL_BYTES), MAX_PROBE_BYTES)
        down, up = np.clip(seconds / 8 / links.bit_s(devices).max(axis=0), _LEAST_BYTES, most_bytes)
        times = self._most_s / np.maximum(first.compute_s, 1e-6)
        large = least * np.clip(times, 2, max(_LARGE_BATCH / problem.min_batch, 2))
        second = self._probe(devices, down_bytes=int(down), batch=large.astype(np.int64))
        steps = _MANY_STEPS if problem.scenario.task.local_steps != 1 else 1
        series = [first, second, self._probe(devices, up_bytes=int(up), batch=least, steps=steps)]
        sent += series[1:] + self._alone(series, int(down))
        links.restart(series)
        self._processors.restart(series)
        return sent

    def _alone(self, series: list[Timed], down_bytes: int) -> list[Timed]:
        """Learn how far the link is shared, by probing alone the device that a long request delayed most."""
        clean: Bools = np.all([timed.clean for timed in series], axis=0)
        if len(clean) < 2 or not clean.all():
            return []
        more_s = series[1].transit_s - series[0].transit_s
        slot = int(more_s.argmax())
        device = series[0].exchange.plan.devices[[slot]]
        times = np.clip(self._most_s / max(more_s[slot], 1e-6), 1, len(clean))
        alone = [self._probe(device), self._probe(device, min(int(times * down_bytes), MAX_PROBE_BYTES))]
        if all(timed.clean.all() for timed in alone):
            self._links.compare(series, alone, slot)
        return alone

    def _probe(
        self, devices: Ints, down_bytes: int = 0, up_bytes: int = 0, batch: Ints | None = None, steps: int = 1
    ) -> Timed:
        problem, ones, none = self._problem, np.ones(len(devices)), 0 * devices
        batch, freq_hz = none if batch is None else batch, problem.fleet.freq_max_hz[devices]
        plan = Decision(
            devices=devices,
            bits=problem.codec.nearest_width(TRIAL_BITS) * ones,
            batch=batch,
            freq_hz=freq_hz,
            bandwidth_hz=problem.scenario.channel.bandwidth_hz / len(devices) * ones,
            rate_bps=ones,
            weight=0 * ones,
            server_freq_hz=problem.scenario.server.freq_max_hz,
            steps=none + steps,
            downlink_bits=WHOLE * ones,
        )
        down_bits, up_bits = ((8 * size + problem.header_bits) * ones for size in (down_bytes, up_bytes))
        cycles = self._processors.seconds(plan) * freq_hz
        requests = [
            ProbeRequest(
                padding=bytes(down_bytes), reply_bytes=up_bytes, batch=own, steps=steps, freq_hz=clock_hz
            )
            for own, clock_hz in zip(batch.tolist(), freq_hz.tolist(), strict=True)
        ]
        return self._send(
            Exchange("probe", plan, down_bits, up_bits, cycles, 0 * ones, 0 * ones, 0.0), requests
        )
