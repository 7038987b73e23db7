"""The cheapest way to buy each amount of learning in a round.

Once the deadline and each device's share of the band are fixed, the problem separates by device. Each step up
in one device's batch then has a price, and the best plan of any size takes the cheapest steps first.
"""

from dataclasses import dataclass

import numpy as np

from joulefl.allocator.base import Problem
from joulefl.core import cost
from joulefl.core.progress import CRITICAL_SAMPLES, sample_worth, step_worth
from joulefl.core.records import Floats, Ints, Observation

_BATCHES = np.array([1, 2, 3, 4, 5, 6, 8, 11, 16, 24, 32, 48, CRITICAL_SAMPLES], dtype=np.int64)
#: Energy grows with about this power of the pace: 1% more worth is as good as this many % less energy.
_ENERGY_POWER = 1.5
_INFEASIBLE_J = 1e30
_BANDWIDTH_PASSES = 3


@dataclass(frozen=True)
class Plans:
    """Candidate plans. Plan [d, n] takes the n + 1 cheapest steps under deadline d."""

    energy_j: Floats
    """[deadline, plan]: of the devices and the server. Infinite where the deadline cannot be met."""
    worth: Floats
    """[deadline, plan]: effective samples."""
    value: Floats
    """[deadline, plan]: `worth`, with each device's samples counted by its priority."""
    _order: Ints
    _bits: Floats

    def pick(self, deadline: int, plan: int) -> tuple[Ints, Ints, Floats]:
        """Return the positions among the candidates of a plan's devices, with their batches and bits."""
        count = self._bits.shape[-1]
        steps = np.bincount(self._order[deadline, : plan + 1] % count, minlength=count)
        chosen = np.flatnonzero(steps)
        return chosen, _BATCHES[steps[chosen] - 1], self._bits[deadline, steps[chosen] - 1, chosen]


def cheapest_plans(
    problem: Problem,
    observation: Observation,
    devices: Ints,
    priority: Floats,
    deadlines_s: Floats,
    server_s: Floats,
    expected_count: float,
    idle_power_w: float,
) -> Plans:
    """Return the plans over `devices`, if about `expected_count` of them share the band.

    Arrays inside are [deadline, batch, bits, device]. The server gets `server_s` of each deadline.
    """
    fleet, server, steps = problem.fleet, problem.scenario.server, problem.local_steps
    widths = np.array(problem.codec.widths, dtype=float)
    rate_bps = problem.max_rate_bps(
        observation, devices, problem.scenario.channel.bandwidth_hz / expected_count
    )
    upload_s = problem.payload_bits(widths)[:, None] / rate_bps
    delay_s = observation.delay_s[devices]
    radio_j = fleet.tx_power_max_w[devices] * upload_s + fleet.rx_power_w[devices] * delay_s

    cycles = problem.cycles(devices, _BATCHES[:, None, None], widths[:, None])
    possible = (cycles <= fleet.freq_max_hz[devices] * deadlines_s.max()).any(axis=(1, 2))
    batches = _BATCHES[: max(int(possible.sum()), 1)]
    cycles = cycles[: len(batches)]
    compute_s = (deadlines_s - server_s)[:, None, None, None] - (upload_s + delay_s)
    wanted_hz = cycles / np.maximum(compute_s, 1e-12)
    energy_j = cost.cpu_energy_j(fleet.kappa[devices], cycles, fleet.clock_hz(devices, wanted_hz)) + radio_j
    energy_j[wanted_hz > fleet.freq_max_hz[devices]] = _INFEASIBLE_J

    def server_j(server_cycles: Floats) -> Floats:
        """The first axis is the deadline's."""
        freq_hz = np.maximum(server_cycles / server_s[:, None], server.freq_min_hz)
        return cost.cpu_energy_j(server.kappa, server_cycles, freq_hz)

    # Each device's bits: the best worth for the energy, counting its part of what the round costs anyway.
    by_width = problem.server_cycles(widths)
    shared_j = (server_j(expected_count * by_width) + idle_power_w * deadlines_s[:, None]) / expected_count
    badness = (energy_j + shared_j[:, None, :, None]) / sample_worth(widths)[:, None] ** _ENERGY_POWER
    best = badness.argmin(axis=2)
    energy_j = np.take_along_axis(energy_j, best[:, :, None], axis=2)[:, :, 0]
    samples = batches[:, None] * sample_worth(widths)[best]

    more_j, more_samples = np.diff(energy_j, axis=1, prepend=0), np.diff(samples, axis=1, prepend=0)
    price = more_j.copy()
    each = by_width[best[:, 0]]
    price[:, 0] += server_j((expected_count + 0.5) * each) - server_j((expected_count - 0.5) * each)
    # A device's steps must be taken in order, so none may look cheaper than the one before.
    price = np.maximum.accumulate(price / (np.maximum(more_samples, 1e-6) * priority), axis=1)
    order = price.reshape(len(deadlines_s), -1).argsort(axis=1, kind="stable")

    def running_sum(increments: Floats) -> Floats:
        return np.take_along_axis(increments.reshape(order.shape), order, axis=1).cumsum(axis=1)

    joining = np.zeros_like(more_j)
    joining[:, 0] = each
    server_cycles = running_sum(joining)
    total_j = running_sum(more_j) + server_j(server_cycles)
    server_too_slow = server_cycles > server.freq_max_hz * server_s[:, None] * 1.001
    total_j[server_too_slow | (total_j >= _INFEASIBLE_J / 2)] = np.inf
    total_samples = np.maximum(running_sum(more_samples), 1e-6)
    worth = steps * step_worth(total_samples)
    return Plans(
        total_j, worth, worth * running_sum(more_samples * priority) / total_samples, order, widths[best]
    )


def share_band(
    problem: Problem, observation: Observation, devices: Ints, batch: Ints, bits: Floats, device_s: float
) -> Floats:
    """Return bandwidths at which one more hertz saves each device about the same energy.

    A weak link is short of power, not of bandwidth, so it gets little. Shares stay equal if moving them would
    make a device miss `device_s`.
    """
    total_hz, fleet = problem.scenario.channel.bandwidth_hz, problem.fleet
    bandwidth_hz = np.full(len(devices), total_hz / len(devices))
    cycles, payload_bits = problem.cycles(devices, batch, bits), problem.payload_bits(bits)
    available_s, least_s = device_s - observation.delay_s[devices], cycles / fleet.freq_max_hz[devices]
    trial_hz = bandwidth_hz
    for _ in range(_BANDWIDTH_PASSES):
        upload_s, wider_s = payload_bits / problem.max_rate_bps(
            observation, devices, trial_hz * [[1], [1.01]]
        )
        compute_s = available_s - upload_s
        if (compute_s < least_s).any():
            break
        bandwidth_hz = trial_hz
        watts = 2 * cost.cpu_power_w(fleet.kappa[devices], cycles / compute_s) + fleet.tx_power_max_w[devices]
        trial_hz = np.sqrt(np.maximum(watts * (upload_s - wider_s) * trial_hz, 1e-30))
        trial_hz = np.maximum(trial_hz, 0.02 * trial_hz.max())
        trial_hz *= total_hz / trial_hz.sum()
    return bandwidth_hz
