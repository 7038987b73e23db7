"""The journal paper's three baselines.

The paper has all devices transmit in equal-rate and fixed-sb. Under Rayleigh fading and a power limit, the
mean upload time of such a policy is unbounded, so both leave out the devices that cannot finish in time.
"""

from bisect import bisect_left
from typing import ClassVar

import numpy as np

from joulefl.allocator.base import Policy, Problem
from joulefl.allocator.paper import make_paper
from joulefl.allocator.paper.base import Lyapunov
from joulefl.allocator.paper.prices import Choice, Prices
from joulefl.core.records import Decision, Feedback, Floats, Ints, Observation, State

#: Where equal-rate is given no clocks: the shares of the latency limit for the devices and the server.
_COMPUTE_SHARE, _SERVER_SHARE = 0.4, 0.2


def make_random_joint(problem: Problem) -> Policy:
    """Return the policy `paper` with a random search of like cost in the place of its own."""
    return make_paper(problem, at_random=True)


class FixedSchedule(Lyapunov):
    """Fixed S&B: every device sends the same bits, and the latency queue sets the rates and clocks."""

    queues: ClassVar[tuple[str, ...]] = ("Z",)

    def __init__(self, problem: Problem) -> None:
        settings = problem.scenario.policy.paper
        super().__init__(problem, (settings.fixed_bits,), (min(settings.batches),))

    def choose(self, prices: Prices, state: State) -> Choice:
        problem, observation, devices = self.problem, prices.observation, prices.devices
        busy_s = problem.cycles(devices, self.batches[0]) / problem.fleet.freq_max_hz[devices]
        server_s = problem.server_cycles_per_gradient / problem.scenario.server.freq_max_hz
        chosen = _in_time(problem, observation, devices, self.bits[0], busy_s, server_s).tolist()
        return Choice(chosen, [0] * len(chosen), 0)

    def update(self, observation: Observation, decision: Decision, feedback: Feedback, state: State) -> State:
        state = self.after_round(observation, decision, feedback.latency_s, state)
        return self.settled(observation, state, observation.targets.latency_s)


class EqualRate(Policy):
    """Equal Rate: fixed bits and clocks, and one rate for all devices that ends each round on the limit."""

    def decide(self, observation: Observation, state: State) -> Decision:
        problem, limit_s = self.problem, observation.targets.latency_s
        settings, server = problem.scenario.policy.paper, problem.scenario.server
        band_hz = problem.scenario.channel.bandwidth_hz
        devices = problem.admitted(observation, band_hz)
        if not len(devices):
            return problem.nobody()
        bits, batch = problem.codec.nearest_width(settings.fixed_bits), min(settings.batches)
        cycles = problem.cycles(devices, batch, bits)
        wanted_hz = np.broadcast_to(
            settings.fixed_freq_hz or cycles / (_COMPUTE_SHARE * limit_s), len(devices)
        )
        freq_hz = problem.fleet.clock_hz(devices, wanted_hz)
        all_cycles = problem.server_cycles_per_gradient * len(problem.fleet)
        server_hz = settings.fixed_server_freq_hz or all_cycles / (_SERVER_SHARE * limit_s)
        server_hz = min(max(server_hz, server.freq_min_hz), server.freq_max_hz)
        server_s = problem.server_cycles_per_gradient / server_hz

        chosen = _in_time(problem, observation, devices, bits, cycles / freq_hz, server_s)
        devices, freq_hz, count = devices[chosen], freq_hz[chosen], len(chosen)
        rate_bps = problem.max_rate_bps(observation, devices, band_hz / count)
        if observation.uplink_bps is None:
            delay_s = _delay_s(problem, observation, devices, count)
            busy_s = (cycles[chosen] / freq_hz + delay_s).max() + count * server_s
            wanted_bps = problem.payload_bits(bits) / max(limit_s - busy_s, 1e-12)
            common_bps = min(max(wanted_bps, problem.fleet.rate_min_bps[devices].max()), rate_bps.min())
            rate_bps = np.full(count, common_bps)
        same = np.ones(count)
        batches = np.full(count, batch)
        return Decision(
            devices, bits * same, batches, freq_hz, band_hz / count * same, rate_bps, same, server_hz
        )


def _delay_s(problem: Problem, observation: Observation, devices: Ints, count: int) -> Floats:
    """Return `Observation.delay_s` for a round in which `count` downloads share the band."""
    size_bits = problem.download_bits(problem.downlink_width)
    shared_s, alone_s = (problem.download_s(observation, devices, size_bits, each) for each in (count, 1))
    return observation.delay_s[devices] + shared_s - alone_s


def _in_time(
    problem: Problem, observation: Observation, devices: Ints, bits: float, busy_s: Floats, server_s: float
) -> Ints:
    """Return the positions in `devices` of the largest set that fits the latency limit at full power.

    Each device computes for `busy_s`, and the server takes `server_s` for each gradient. If none fits, the
    fastest device works alone.
    """
    band_hz = problem.scenario.channel.bandwidth_hz

    def latencies_s(count: int) -> Floats:
        rate_bps = problem.max_rate_bps(observation, devices, band_hz / count)
        total_s = (
            busy_s + _delay_s(problem, observation, devices, count) + problem.payload_bits(bits) / rate_bps
        )
        return np.where(rate_bps > problem.fleet.rate_min_bps[devices], total_s + count * server_s, np.inf)

    def too_many(count: int) -> bool:
        return int((latencies_s(count) <= observation.targets.latency_s).sum()) < count

    count = max(bisect_left(range(1, len(devices) + 1), True, key=too_many), 1)
    return np.sort(np.argsort(latencies_s(count), kind="stable")[:count])
