"""The `joule` policy's plan on a real network, where each link is a device's own and rounds are dear.

Leaving a device out saves little there: no band is freed, the steps that it misses must still be sent to it,
and local steps drift toward the data of those that stay. So every device that can meet the limit takes part,
and what is left to choose is how much they compute, and how fast.
"""

import numpy as np

from joulefl.allocator.base import Problem
from joulefl.allocator.deadline import one_sample_s, repaid_limit_s, slow_to_deadline
from joulefl.core import cost
from joulefl.core.progress import sample_worth, step_worth
from joulefl.core.records import Decision, Floats, Ints, Observation

_MOST_BATCH = 256
#: A payload this short fits in a packet or two, so fewer bits would save nothing.
_SHORT_PAYLOAD_BITS = 16_000
#: A device takes part if its least work fits in this share of the limit. The rest is room to repay overruns.
_FITS = 0.9
#: Of the plans this near the best, the longest is taken: fewer rounds mean fewer bytes.
_NEAR_BEST = 0.85
_CANDIDATES = 24
#: A debt shortens every round at once, but must be this many times as deep to cost a device its place.
_PATIENCE = 8


def plan_on_links(
    problem: Problem,
    observation: Observation,
    devices: Ints,
    pace: float,
    owed_s: float,
    owed_samples: Floats,
) -> Decision:
    """Return the cheapest plan that gives `pace` effective samples a second, or else the fastest.

    `owed_s` is the latency queue, and `owed_samples` are the fairness queues, over the fleet.
    """
    fleet, limit_s = problem.fleet, observation.targets.latency_s
    widths = _widths(problem)
    gradient_s = problem.server_cycles_per_gradient / problem.scenario.server.freq_max_hz

    def link_s(devices: Ints, bits: Floats) -> Floats:
        return observation.delay_s[devices] + problem.payload_bits(bits) / problem.max_rate_bps(
            observation, devices, 0
        )

    quickest_s = one_sample_s(problem, observation, devices, len(devices))
    fitting_s = _FITS * min(repaid_limit_s(limit_s, owed_s / _PATIENCE), limit_s)
    most = int(np.clip(limit_s / 2 / gradient_s, 1, len(devices)))
    fits = quickest_s <= max(fitting_s - most * gradient_s, quickest_s.min())
    kept = np.sort(np.flatnonzero(fits)[np.argsort(-owed_samples[devices[fits]], kind="stable")[:most]])
    devices, server_s = devices[kept], len(kept) * gradient_s

    # [length, device]: the most that each can do at full clock in a round of each length, at its best bits.
    shortest_s = float(quickest_s[kept].max())
    lengths_s = np.geomspace(
        shortest_s, max(repaid_limit_s(limit_s, owed_s) - server_s, shortest_s), _CANDIDATES
    )
    spare_s = lengths_s[:, None, None] - link_s(devices, widths[:, None])
    idle_cycles = problem.cycles(devices, 0)
    room = (spare_s * fleet.freq_max_hz[devices] - idle_cycles) / (problem.cycles(devices, 1) - idle_cycles)
    batches = np.clip(np.floor(room + 1e-6), 0, np.minimum(problem.samples[devices], _MOST_BATCH)).astype(
        np.int64
    )
    best = (batches * sample_worth(widths)[:, None]).argmax(axis=1)
    batch, bits = np.maximum(np.take_along_axis(batches, best[:, None], axis=1)[:, 0], 1), widths[best]
    samples = batch * sample_worth(bits)

    # [deadline, length, device]: the same work, at clocks slowed to each deadline.
    cycles, waits_s = problem.cycles(devices, batch), link_s(devices, bits)
    freq_hz = fleet.clock_hz(devices, cycles / np.maximum(lengths_s[:, None, None] - waits_s, 1e-12))
    round_s = (waits_s + cycles / freq_hz).max(axis=2) + server_s
    energy_j = cost.cpu_energy_j(fleet.kappa[devices], cycles, freq_hz).sum(axis=2)
    energy_j += (
        cost.cpu_power_w(problem.scenario.server.kappa, problem.scenario.server.freq_max_hz) * server_s
    )
    worth = problem.local_steps * step_worth(samples.sum(axis=1))
    deadline, length = _choose(worth, round_s, energy_j, problem.idle_power_w, pace)

    # Weights by batch alone would lean to the fast devices' data; by data size alone they would be noisy.
    weight = np.sqrt(samples[length] * problem.samples[devices])
    weight *= samples[length].sum() / weight.sum()
    band_hz = np.full(len(devices), problem.scenario.channel.bandwidth_hz / len(devices))
    deadline_s = float(round_s[deadline, length])
    return slow_to_deadline(
        problem, observation, devices, batch[length], bits[length], band_hz, weight, deadline_s
    )


def _widths(problem: Problem) -> Floats:
    """Return the codec's widths up to `network.uplink_bits`, and any whose payload is short anyway."""
    widths = np.array(problem.codec.widths, dtype=float)
    allowed = widths <= max(problem.scenario.network.uplink_bits, widths[0])
    return widths[allowed | (problem.payload_bits(widths) <= _SHORT_PAYLOAD_BITS)]


def _choose(
    worth: Floats, round_s: Floats, energy_j: Floats, idle_power_w: float, pace: float
) -> tuple[int, int]:
    """Return the deadline and the length of the best plan. `worth` is by length, the others by both."""
    speed = worth / round_s
    if not pace:  # At the target, there is no end to race to.
        return int(energy_j[:, 0].argmin()), 0
    keeps_pace = speed >= pace
    merit = keeps_pace * worth / (energy_j + idle_power_w * round_s) if keeps_pace.any() else speed
    length = np.flatnonzero(merit.max(axis=0) >= _NEAR_BEST * merit.max())[-1]
    return int(merit[:, length].argmax()), int(length)
