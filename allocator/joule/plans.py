"""The plans that a round can follow, and the time, energy and worth of each.

A plan is a rung on each of five ladders: devices, batch, local steps, bits up and bits down. It takes the
first devices of a line-up, and is priced at several lengths, since its clocks can stretch it.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from joulefl.allocator.base import Problem
from joulefl.allocator.joule import shares
from joulefl.allocator.joule.worth import Traits
from joulefl.core import cost
from joulefl.core.billing import access_point_power_w
from joulefl.core.deltas import WHOLE
from joulefl.core.records import Bools, Decision, Floats, Ints, Observation

_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 19, 24, 30, 38, 48, 64)
_BATCHES = (1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 45, 64, 90, 128, 180, 256, 360, 512, 720, 1024)
_STEPS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_BITS = (0.125, 0.25, 0.35, 0.5, 0.7, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0)
#: The first plan that is tried.
_USUAL = (4, 32.0, 1, 2.0, 2.0)
#: A plan's neighbours are one rung away on one ladder or two. The plan itself comes first.
_NEAR = [move for move in product((0, -1, 1), repeat=5) if np.count_nonzero(move) <= 2]
#: Small batches are far apart, and the first local step has a price, so these trades take several rungs.
_TRADES = np.array(
    [(2, -1, 0, 0, 0), (3, -1, 0, 0, 0), (4, -1, 0, 0, 0), (0, -3, 3, 0, 0), (0, -4, 5, -1, 0)]
)
_MOVES = np.vstack([_NEAR, _TRADES, -_TRADES])
MOST_DEVICES = _COUNTS[-1]


@dataclass(frozen=True)
class LineUp:
    """The devices that may be chosen, in the order in which they are taken. Arrays run over them."""

    devices: Ints
    shares: Floats
    """Of all the samples."""
    owed: Floats
    work: Floats
    """Each one's batch, in units of the plan's."""
    link: Floats
    """The same for its bits up."""


class Ladders:
    """The rungs that the task, the codec and the user's own settings leave open."""

    def __init__(self, problem: Problem) -> None:
        scenario = problem.scenario
        # Other optimizers would need a local learning rate.
        steps_are_open = scenario.task.local_steps is None and scenario.optimizer.name == "muon"
        downlink_is_open = scenario.codec.downlink_bits is None and scenario.codec.charge_downlink
        downlink = (*_BITS, WHOLE) if downlink_is_open else (problem.downlink_width,)
        rungs = (
            np.minimum(_COUNTS, len(problem.fleet)),
            np.maximum(np.minimum(_BATCHES, problem.samples.max()), problem.min_batch),
            _STEPS if steps_are_open else (problem.local_steps,),
            [problem.codec.nearest_width(bits) for bits in _BITS],
            [WHOLE if problem.deltas.is_whole(bits) else bits for bits in downlink],
        )
        self.rungs = [np.unique(each) for each in rungs]

    @cached_property
    def _tops(self) -> Ints:
        return np.array([len(each) - 1 for each in self.rungs])

    def place_of(self, decision: Decision | None) -> Ints:
        """Return the rungs nearest to a plan, or to a usual one. The next round's search starts there."""
        values = _USUAL
        if decision is not None and decision.downlink_bits is not None:
            batch, bits = decision.batch.mean(), decision.bits.max()
            values = len(decision.devices), batch, decision.most_steps, bits, decision.downlink_bits[0]
        return np.array([np.abs(each - own).argmin() for each, own in zip(self.rungs, values, strict=True)])

    def values(self, place: Ints) -> list[float]:
        """Return a place's devices, batch, steps, bits up and bits down."""
        return [rungs[rung] for rungs, rung in zip(self.rungs, np.minimum(place, self._tops), strict=True)]

    def around(self, place: Ints, least_count: int, most_count: int) -> Ints:
        """Return the places ([plan, ladder]) of a plan and its neighbours."""
        lowest, highest = np.zeros(5, int), self._tops.copy()
        lowest[0], highest[0] = np.searchsorted(self.rungs[0], (least_count, most_count)).clip(max=highest[0])
        return np.minimum(np.maximum(np.minimum(place, highest) + _MOVES, lowest), highest)


class Plans:
    """Some plans on this round's links, priced as `Problem.bill` would price each, but all at once.

    Arrays are [plan, device], or [length, plan, device] once stretched.
    """

    def __init__(
        self,
        problem: Problem,
        observation: Observation,
        ladders: Ladders,
        line: LineUp,
        places: Ints,
        survey: bool,
    ) -> None:
        self._problem, self._survey = problem, survey
        count, batch, self.steps, bits, self.down_bits = (
            rungs[place][:, None] for rungs, place in zip(ladders.rungs, places.T, strict=True)
        )
        count = np.minimum(count, len(line.devices))
        first = slice(count.max())
        self.devices = devices = line.devices[first]
        self.taken: Bools = np.arange(len(devices)) < count
        self.weights = shares.weights(line.owed[first], line.shares[first], self.taken)
        batch = np.minimum(np.floor(batch * line.work[first] + 0.25), problem.samples[devices])
        self.batch = np.maximum(batch, problem.min_batch)
        _, _, _, widths, _ = ladders.rungs
        self.bits = widths[np.searchsorted(widths[1:], bits * line.link[first], side="right")]

        self.bandwidth_hz = problem.scenario.channel.bandwidth_hz / count
        self.rate_bps = problem.max_rate_bps(observation, devices, self.bandwidth_hz)
        up_s = self.taken * (observation.message_s + problem.payload_bits(self.bits, survey) / self.rate_bps)
        down_s = self.taken * problem.download_s(
            observation, devices, problem.download_bits(self.down_bits), count
        )
        round_trip_s = 0.0 if observation.round_trip_s is None else observation.round_trip_s[devices]
        self.wait_s = self.taken * (round_trip_s + cost.air_wait_s(up_s + down_s, observation.sharing))
        fleet = problem.fleet
        self.radio_j = fleet.tx_power_max_w[devices] * up_s + fleet.rx_power_w[devices] * down_s
        self.access_point_j = access_point_power_w(problem.scenario) * down_s.sum(axis=1) / count[:, 0]
        self.cycles = self.taken * problem.cycles(
            devices, self.batch, self.bits, self.steps, self.down_bits, survey
        )
        server_cycles = self.taken * problem.server_cycles(self.bits, self.down_bits)
        self.server_cycles = server_cycles.sum(axis=1) + problem.step_cycles(self.steps[:, 0])
        self._soonest_s = (self.wait_s + self.cycles / fleet.freq_max_hz[devices]).max(axis=1)
        self.shortest_s = self._soonest_s + self.server_cycles / problem.scenario.server.freq_max_hz

    def worth(self, traits: Traits) -> Floats:
        """Return each plan's effective samples. A sample counts once, however often it is drawn."""
        problem = self._problem
        samples = np.minimum(self.batch * (self.steps + self._survey), problem.samples[self.devices])
        down_bits = self.down_bits[:, 0]
        return traits.worth(self.weights, samples, self.steps[:, 0], self.bits, down_bits, len(problem.fleet))

    def stretched(self, lengths_s: Floats) -> "Stretched":
        """Return the plans at the slowest clocks that end by each of `lengths_s` ([length, plan])."""
        problem, devices = self._problem, self.devices
        fleet, server = problem.fleet, problem.scenario.server
        # Under κf³ the server and the devices best share their time as the cube roots of κ·cycles³.
        ours = self.server_cycles * server.kappa ** (1 / 3)
        theirs = np.cbrt((self.cycles * self.cycles * self.cycles) @ fleet.kappa[devices])
        server_s = (lengths_s - self.wait_s.max(axis=1)) * (ours / (ours + theirs))
        server_s = np.minimum(
            np.minimum(server_s, self.server_cycles / server.freq_min_hz), lengths_s - self._soonest_s
        )
        device_s = lengths_s - np.maximum(server_s, self.server_cycles / server.freq_max_hz)
        freq_hz = fleet.clock_hz(devices, self.cycles / np.maximum(device_s[..., None] - self.wait_s, 1e-12))
        device_s = (self.wait_s + self.cycles / freq_hz).max(axis=2)
        server_hz = self.server_cycles / np.maximum(lengths_s - device_s, 1e-12)
        server_hz = np.minimum(np.maximum(server_hz, server.freq_min_hz), server.freq_max_hz)
        return Stretched(
            freq_hz,
            server_hz,
            latency_s=device_s + self.server_cycles / server_hz,
            device_j=fleet.cycle_j(devices, freq_hz) * self.cycles + self.radio_j,
            shared_j=cost.cpu_energy_j(server.kappa, self.server_cycles, server_hz) + self.access_point_j,
        )

    def decision(self, stretched: "Stretched", length: int, plan: int) -> Decision:
        count = np.count_nonzero(self.taken[plan])
        chosen = np.argsort(self.devices[:count])
        return Decision(
            devices=self.devices[chosen],
            bits=self.bits[plan, chosen].astype(float),
            batch=self.batch[plan, chosen].astype(np.int64),
            freq_hz=stretched.freq_hz[length, plan, chosen],
            bandwidth_hz=self.bandwidth_hz[plan].repeat(count),
            rate_bps=self.rate_bps[plan, chosen],
            weight=self.weights[plan, chosen],
            server_freq_hz=float(stretched.server_hz[length, plan]),
            steps=self.steps[plan].repeat(count),
            downlink_bits=self.down_bits[plan].repeat(count).astype(float),
            survey=self._survey,
        )


@dataclass(frozen=True)
class Stretched:
    """Plans with their clocks. Idling is in neither energy."""

    freq_hz: Floats
    server_hz: Floats
    latency_s: Floats
    device_j: Floats
    shared_j: Floats
