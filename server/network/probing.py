"""Probe links between rounds. A round gives one time for three unknowns, and none for a device left out."""

from collections.abc import Mapping

import numpy as np

from joulefl.allocator.base import Problem
from joulefl.core.probes import MAX_PROBE_BYTES, PROBE, ProbeReply, ProbeRequest
from joulefl.server.network.device_fit import PROBES, DeviceFit, Exchange
from joulefl.server.roster import Roster
from joulefl.server.transport.exchange import DirectGrid

#: Rounds without news after which a device that was left out is probed, and one that works.
IDLE_ROUNDS, WORKING_ROUNDS = 8, 64
#: The share of the latency limit that a probe's bytes, or its trial gradient, should take.
_PROBE_SHARE = 0.15
_MIN_PROBE_BYTES = 64
_SMALL_BATCH, _LARGE_BATCHES = 2, (6, 32)


class Allowance:
    """Keeps something that holds up the rounds to a share of the wall-clock time."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._paid_off_at_s = -np.inf

    def debt_s(self, now_s: float) -> float:
        return self._share * max(self._paid_off_at_s - now_s, 0.0)

    def spend(self, now_s: float, seconds: float) -> None:
        self._paid_off_at_s = max(self._paid_off_at_s, now_s) + seconds / self._share


def is_idle(fit: DeviceFit, round_number: int) -> bool:
    return round_number - max(fit.worked_round, fit.probed_round) >= IDLE_ROUNDS


def is_due(fit: DeviceFit, round_number: int) -> bool:
    return is_idle(fit, round_number) or round_number - fit.probed_round >= WORKING_ROUNDS


def probe(
    grid: DirectGrid,
    roster: Roster,
    problem: Problem,
    fits: Mapping[int, DeviceFit],
    round_number: int,
    limit_s: float,
) -> None:
    """Send these devices, all at once, an empty probe, a long one, and one that asks for a long reply."""
    series = {device: _requests(problem, device, fit, round_number, limit_s) for device, fit in fits.items()}
    exchanges: dict[int, list[Exchange]] = {device: [] for device in fits}
    for step in range(PROBES):
        asked = {
            device: requests[step] for device, requests in series.items() if len(exchanges[device]) == step
        }
        messages = [roster.message(device, request, f"query.{PROBE}") for device, request in asked.items()]
        replies = grid.send_and_receive(messages, timeout=problem.scenario.run.reply_timeout_s)
        for device, reply in roster.answers(replies, ProbeReply):
            request = asked[device]
            bits = 8 * len(request.padding), 8 * request.reply_bytes
            samples = request.batch * problem.local_steps
            if (took_s := grid.round_trip_s(roster.nodes[device])) is not None:
                exchanges[device].append(Exchange.of(took_s, reply.readings, bits, samples, request.freq_hz))
    for device, fit in fits.items():
        overrule = fit.is_new or fit.slowdown is not None or is_idle(fit, round_number)
        fit.after_probes(round_number, exchanges[device], overrule)


def _requests(
    problem: Problem, device: int, fit: DeviceFit, round_number: int, limit_s: float
) -> list[ProbeRequest]:
    """Size the probes to be quick even on a slow link, and no longer than a gradient at one bit."""
    freq_hz, budget_s = float(problem.fleet.freq_max_hz[device]), _PROBE_SHARE * limit_s
    most = np.clip(problem.codec.weights / 8, 16 * _MIN_PROBE_BYTES, MAX_PROBE_BYTES)
    rates_bps = np.array([fit.downlink_bps, fit.uplink_bps]) / max(fit.slowdown or 1, 1)
    down, up = np.clip(rates_bps * budget_s / 8, _MIN_PROBE_BYTES, most).astype(int).tolist()
    small = large = 0
    if (fit.is_new or is_idle(fit, round_number)) and problem.samples[device]:
        affordable = budget_s / fit.compute.predict((0, problem.local_steps / freq_hz))
        small, large = _SMALL_BATCH, int(np.clip(affordable, *_LARGE_BATCHES))
    return [
        ProbeRequest(freq_hz=freq_hz, batch=small),
        ProbeRequest(freq_hz=freq_hz, padding=bytes(down), batch=large),
        ProbeRequest(freq_hz=freq_hz, reply_bytes=up),
    ]
