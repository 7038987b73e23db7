"""The clock rule: every chosen device gets one deadline, and the clock that meets it on the least energy.

Under κf³ finishing early is waste. Where idling costs power, it may be the cheapest of all.
"""

from dataclasses import replace

import numpy as np

from joulefl.allocator.base import Problem
from joulefl.core import cost
from joulefl.core.records import Decision, Floats, Ints, Observation

#: The shares of a round that the server may be given. The energy is flat near the best one.
_SERVER_SHARES = np.geomspace(0.004, 0.8, 40)
#: Where the lengths that are tried lie between the shortest round (0) and the deadline (1), in logs.
_LENGTHS = np.linspace(0, 1, 12) ** 2
_REPAYMENT_ROUNDS = 8


def repaid_limit_s(limit_s: float, owed_s: float) -> float:
    """Return the deadline that evens out earlier rounds' overruns, or savings, over the next few."""
    return max(limit_s - owed_s / _REPAYMENT_ROUNDS, limit_s / 2)


def one_sample_s(problem: Problem, observation: Observation, devices: Ints, sharing: float) -> Floats:
    """Return how soon each device could deliver its least batch, with so many `sharing` the band."""
    bits, share_hz = problem.codec.widths[0], problem.scenario.channel.bandwidth_hz / sharing
    upload_s = problem.payload_bits(bits) / problem.max_rate_bps(observation, devices, share_hz)
    return observation.delay_s[devices] + problem.least_compute_s[devices] + upload_s


def slow_to_deadline(
    problem: Problem,
    observation: Observation,
    devices: Ints,
    batch: Ints,
    bits: Floats,
    bandwidth_hz: Floats,
    weight: Floats,
    deadline_s: float,
    steps: Ints | None = None,
    downlink_bits: Floats | None = None,
) -> Decision:
    """Return the plan that sends at full power and ends by `deadline_s` on the least energy, idling included.

    Where even full clocks are too slow, the round ends as early as it can.
    """
    fleet, server = problem.fleet, problem.scenario.server
    rate_bps, top_hz = problem.max_rate_bps(observation, devices, bandwidth_hz), fleet.freq_max_hz[devices]
    plan = Decision(devices, bits, batch, top_hz, bandwidth_hz, rate_bps, weight, server.freq_max_hz)
    plan = problem.completed(replace(plan, steps=steps, downlink_bits=downlink_bits))
    work = problem.work(observation, problem.exchange(plan))
    cycles, server_cycles = work.cycles, work.server_cycles
    air_s = work.downlink_s + work.payload_bits / work.decision.rate_bps
    fixed_s = work.round_trip_s + cost.air_wait_s(air_s, work.sharing)
    soonest_s = float((fixed_s + cycles / top_hz).max())
    least_server_s, most_server_s = server_cycles / server.freq_max_hz, server_cycles / server.freq_min_hz
    shortest_s = soonest_s + least_server_s
    lengths = _LENGTHS if problem.idle_power_w or any(fleet.power_tables) else np.ones(1)
    shares = _SERVER_SHARES if most_server_s > least_server_s else _SERVER_SHARES[:1]

    # Each row is one length of the round, with one share of it for the server.
    length_s = np.repeat(shortest_s * max(deadline_s / shortest_s, 1) ** lengths, len(shares))
    server_s = np.clip(np.resize(shares, len(length_s)) * length_s, least_server_s, most_server_s)
    device_s = np.maximum(length_s - server_s, soonest_s)[:, None]
    freq_hz = fleet.clock_hz(devices, cycles / np.maximum(device_s - fixed_s, 1e-12))
    # Devices on clock steps may all end early; the server takes up that slack.
    slowest_s = (fixed_s + cycles / freq_hz).max(axis=1)
    server_hz = server_cycles / np.maximum(length_s - slowest_s, 1e-12)
    server_hz = np.clip(server_hz, server.freq_min_hz, server.freq_max_hz)
    energy_j = (fleet.cycle_j(devices, freq_hz) * cycles).sum(axis=1)
    energy_j += cost.cpu_energy_j(server.kappa, server_cycles, server_hz)
    best = int(np.argmin(energy_j + problem.idle_power_w * (slowest_s + server_cycles / server_hz)))
    return replace(plan, freq_hz=freq_hz[best], server_freq_hz=float(server_hz[best]))
