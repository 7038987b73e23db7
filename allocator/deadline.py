"""The clock rule: every chosen device gets one deadline, and runs as slowly as that allows.

Energy goes with the square of the clock, so finishing early is waste.
"""

import numpy as np

from joulefl.allocator.base import Problem
from joulefl.core import cost
from joulefl.core.records import Decision, Floats, Ints, Observation

#: The shares of a round that the server may be given. The energy is flat near the best one.
_SERVER_SHARES = np.geomspace(0.004, 0.8, 40)[:, None]
_REPAYMENT_ROUNDS = 8


def repaid_limit_s(limit_s: float, owed_s: float) -> float:
    """Return the deadline that evens out earlier rounds' overruns, or savings, over the next few."""
    return max(limit_s - owed_s / _REPAYMENT_ROUNDS, limit_s / 2)


def one_sample_s(problem: Problem, observation: Observation, devices: Ints, sharing: float) -> Floats:
    """Return how soon each device could deliver one sample, with so many `sharing` the band."""
    bits, share_hz = problem.codec.widths[0], problem.scenario.channel.bandwidth_hz / sharing
    upload_s = problem.payload_bits(bits) / problem.max_rate_bps(observation, devices, share_hz)
    compute_s = problem.cycles(devices, 1, bits) / problem.fleet.freq_max_hz[devices]
    return observation.delay_s[devices] + compute_s + upload_s


def slow_to_deadline(
    problem: Problem,
    observation: Observation,
    devices: Ints,
    batch: Ints,
    bits: Floats,
    bandwidth_hz: Floats,
    weight: Floats,
    deadline_s: float,
) -> Decision:
    """Return the plan that sends at full power and ends at `deadline_s`, on the least processor energy.

    Where even full clocks are too slow, the round ends as early as it can.
    """
    fleet, server = problem.fleet, problem.scenario.server
    rate_bps = problem.max_rate_bps(observation, devices, bandwidth_hz)
    cycles, server_cycles = problem.cycles(devices, batch, bits), problem.server_cycles(bits).sum()
    fixed_s = observation.delay_s[devices] + problem.payload_bits(bits) / rate_bps
    soonest_s = float((fixed_s + cycles / fleet.freq_max_hz[devices]).max())
    least_server_s, most_server_s = server_cycles / server.freq_max_hz, server_cycles / server.freq_min_hz
    deadline_s = max(deadline_s, soonest_s + least_server_s)

    server_s = np.clip(
        _SERVER_SHARES * deadline_s, least_server_s, min(most_server_s, deadline_s - soonest_s)
    )
    freq_hz = fleet.clock_hz(devices, cycles / np.maximum(deadline_s - server_s - fixed_s, 1e-12))
    # Devices on clock steps may all end early; the server takes up that slack.
    left_s = deadline_s - (fixed_s + cycles / freq_hz).max(axis=1)
    server_hz = np.clip(server_cycles / np.maximum(left_s, 1e-12), server.freq_min_hz, server.freq_max_hz)
    energy_j = cost.cpu_energy_j(fleet.kappa[devices], cycles, freq_hz).sum(axis=1)
    best = int(np.argmin(energy_j + cost.cpu_energy_j(server.kappa, server_cycles, server_hz)))
    return Decision(
        devices, bits, batch, freq_hz[best], bandwidth_hz, rate_bps, weight, float(server_hz[best])
    )
