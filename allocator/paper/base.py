"""What the journal paper's algorithms share: closed-form rates and clocks, and queues that start steady."""

from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar

import numpy as np

from joulefl.allocator.base import Policy, Problem
from joulefl.allocator.paper.forms import best_rate_bps
from joulefl.allocator.paper.prices import Choice, Prices
from joulefl.allocator.paper.queues import LatencyQueue
from joulefl.allocator.paper.solvers import Learning, greedy, random_search
from joulefl.core import cost, rng
from joulefl.core.records import Decision, Floats, Observation, State

#: The gain of each round of a dry run: large to find the scale, then small to settle.
_DRY_RUN_GAINS = (2.0,) * 6 + (1.0,) * 6 + (0.5,) * 6 + (0.25,) * 6
#: A dry run takes only this many devices, those with the best links.
_DRY_RUN_DEVICES = 32
#: About as many sets as the greedy search prices for nine devices and three widths.
_RANDOM_DRAWS = 80
#: A device is seldom chosen if its upload takes more than this share of the latency limit.
_UPLOAD_SHARE = 0.5


class Lyapunov(Policy):
    """Drift plus penalty: each round minimises ``Z·L̃ + V·power`` plus a subclass's learning terms.

    The state holds the queues Z, Q and Y, the latency debt `debt_s`, `count` (the usual number of chosen
    devices) and `settled_for`, the latency limit for which the queues were last set to their steady values,
    negated if that was for holding the target.
    """

    queues: ClassVar[tuple[str, ...]] = ("Z", "Q", "Y")

    def __init__(
        self, problem: Problem, bits: tuple[float, ...], batches: tuple[int, ...], at_random: bool = False
    ) -> None:
        super().__init__(problem)
        self.settings = problem.scenario.policy.paper
        self.bits = np.unique([problem.codec.nearest_width(width) for width in bits])
        self.batches = np.unique(np.maximum(batches, problem.min_batch))
        self.latency = LatencyQueue(problem, int(self.batches[-1]))
        self.at_random = at_random
        starts = {"Z": self.settings.start_z, "Q": self.settings.start_q, "Y": self.settings.start_y}
        self._given_starts = {name: starts[name] for name in self.queues if starts[name] is not None}

    def start(self) -> State:
        limit_s = self.problem.scenario.targets.latency_s
        state = {"Z": self.settings.v * self.latency.guess(limit_s), "debt_s": 0.0, "count": 2.0}
        return self.first_state(state | {"settled_for": 0.0}) | self._given_starts

    def decide(self, observation: Observation, state: State) -> Decision:
        time_price = self.latency.price(state, observation.targets.latency_s)
        prices = Prices(self.problem, observation, time_price, self.bits, self.batches)
        return prices.decision(self.choose(prices, state)) if len(prices.devices) else self.problem.nobody()

    def link_cost(self, observation: Observation, gain: Floats, state: State) -> Floats:
        """The cost (36) of an upload at the most bits on the usual share of the band, in joules a round.

        It levels off smoothly, since a device whose upload is too dear is left out and costs no more.
        """
        problem, fleet, limit_s = self.problem, self.problem.fleet, observation.targets.latency_s
        channel, time_price = problem.scenario.channel, self.latency.price(state, limit_s)
        share_hz, gain = channel.bandwidth_hz / float(state["count"]), np.maximum(gain, 1e-30)
        payload_bits, noise = problem.payload_bits(self.bits[-1]), channel.noise_w_per_hz
        rate_bps = np.minimum(
            best_rate_bps(time_price, payload_bits, share_hz, gain, noise),
            cost.capacity_bps(fleet.tx_power_max_w, share_hz, gain, noise),
        )
        link_w = time_price * payload_bits / rate_bps + cost.tx_power_w(rate_bps, share_hz, gain, noise)
        return observation.online * limit_s / (1 / link_w + 1 / (_UPLOAD_SHARE * time_price * limit_s))

    # What a subclass supplies.

    def first_state(self, state: State) -> State:
        """Return `state` with first guesses at Q and Y, and whatever else the policy remembers."""
        return state

    @abstractmethod
    def choose(self, prices: Prices, state: State) -> Choice:
        """Return who works, out of at least one admitted device."""

    def after_dry_round(
        self, observation: Observation, plan: Decision, state: State, dry_gain: float
    ) -> State:
        """Return Q and Y after a round of the dry run."""
        return {}

    # What a subclass builds on.

    def search(self, prices: Prices, learning: Learning) -> Choice:
        """Return the greedy choice, or for random-joint the best of some random ones."""
        if not self.at_random:
            return greedy(prices, learning)
        random = rng.generator(self.problem.scenario.run.seed, "random-joint", prices.observation.round)
        return random_search(prices, learning, random, _RANDOM_DRAWS)

    def after_round(self, observation: Observation, plan: Decision, latency_s: float, state: State) -> State:
        """Return `state` with Z moved. An empty round is left out of the mean latency, and moves nothing."""
        if not len(plan.devices):
            return dict(state)
        count = 0.8 * state["count"] + 0.2 * len(plan.devices)
        return state | self.latency.moved(state, latency_s, observation.targets.latency_s) | {"count": count}

    def settled(self, observation: Observation, state: State, key: float) -> State:
        """Return `state` with the queues at their steady values, unless they were already set for `key`.

        The values come from a dry run: the policy plans for the channel just seen over and over, with the
        cost model in the place of the devices. It takes no modelled time or energy.
        """
        if self._given_starts or state["settled_for"] == key:
            return state
        quality = observation.gain if observation.uplink_bps is None else observation.uplink_bps
        quality = np.where(observation.online, quality, -1.0)
        least = np.sort(quality)[-_DRY_RUN_DEVICES:][0]
        observation = replace(observation, online=observation.online & (quality >= least))
        trial, limit_s = state, observation.targets.latency_s
        for dry_gain in _DRY_RUN_GAINS:
            plan = self.decide(observation, trial)
            if not len(plan.devices):
                return state
            latency_s = min(self.problem.bill(observation, plan).latency_s, 3 * limit_s)
            moved = trial | self.latency.moved(trial, latency_s, limit_s, dry_gain)
            if "Y" in trial:  # Rescaling Y with Z lets Z find the clocks and Y the choice, each on its own.
                scales = [
                    self.latency.device_w(self.latency.price(s, limit_s), limit_s) for s in (trial, moved)
                ]
                moved["Y"] = trial["Y"] * (scales[1] / scales[0]) ** 0.5
            trial = moved | self.after_dry_round(observation, plan, moved, dry_gain)
        return state | {name: trial[name] for name in self.queues} | {"settled_for": key}
