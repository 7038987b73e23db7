"""Oort's participant selection (Lai et al., OSDI 2021), as released, with FedScale's defaults."""

import numpy as np

from joulefl.allocator.rivals.planned import PacedPolicy
from joulefl.core import rng
from joulefl.core.records import Decision, Feedback, Floats, Ints, Observation, State

_EXPLORATION, _EXPLORATION_DECAY, _LEAST_EXPLORATION = 0.9, 0.98, 0.3
_STRAGGLER_POWER, _FIRST_PERCENTILE = 2, 30.0
_PACER_ROUNDS, _PACER_PERCENTILES = 20, 5.0
#: The pacer admits slower devices if a window's utility is this near the last one's, and fewer if this far.
_FLAT_CHANGE, _SHARP_CHANGE = 0.1, 5.0
_CLIP_QUANTILE, _CUT_OFF, _SAMPLE_WINDOW = 0.9, 0.05, 5
_OVERCOMMITMENT, _LEAST_CANDIDATES_A_PLACE = 1.3, 10


class Oort(PacedPolicy):
    """Prefers devices with a high loss and a short round, and explores the untried.

    It invites 30% more devices than it needs, and keeps the quickest. Two things favour it here. A device's
    duration is that of its planned work on this round's channel, which is fresher than the last measurement
    that Oort itself would have. And as in FedScale's simulation, a straggler does no work, and costs nothing.
    """

    wants_sample_losses = True

    def start(self) -> State:
        count = len(self.problem.fleet)
        pacer = {"percentile": _FIRST_PERCENTILE, "window_utility": 0.0, "last_window_utility": 0.0}
        return super().start() | pacer | {"utility": np.zeros(count), "last_round": np.zeros(count)}

    def decide(self, observation: Observation, state: State) -> Decision:
        devices = np.sort(self.invited(observation, state)[: self.wanted])
        return self.plan_for(observation, devices, np.ones(len(devices)), state)

    def invited(self, observation: Observation, state: State) -> Ints:
        """Return the devices that are asked to train, from the quickest to the slowest."""
        generator = rng.generator(self.problem.scenario.run.seed, "oort", observation.round)
        candidates, duration_s = self.candidates(observation, state), self._duration_s(observation)
        places = min(int(_OVERCOMMITMENT * self.wanted), len(candidates))
        heard = state["last_round"][candidates] > 0
        tried, untried = candidates[heard], candidates[~heard]
        exploration = max(_EXPLORATION * _EXPLORATION_DECAY**observation.round, _LEAST_EXPLORATION)
        exploited = min(places - min(int(places * exploration), len(untried)), len(tried))
        penalty = straggler_penalty(duration_s, state["percentile"])

        chosen = candidates[:0]
        if exploited:
            score = scores(state, tried, observation.round) * penalty[tried]
            kept = shortlist(score, exploited)
            chosen = _draw(generator, tried[kept], score[kept], exploited)
        if explored := places - exploited:
            reward = (self._sizes() * penalty)[untried]
            kept = np.argsort(-reward, kind="stable")[: _SAMPLE_WINDOW * explored]
            chosen = np.append(chosen, _draw(generator, untried[kept], reward[kept], explored))
        chosen = generator.permutation(chosen)
        return chosen[np.argsort(duration_s[chosen], kind="stable")]

    def _sizes(self) -> Ints:
        """Over the fleet: how many of its samples a device trains on in a round."""
        return np.minimum(self.problem.samples, self.problem.local_steps * self.batch)

    def _duration_s(self, observation: Observation) -> Floats:
        """Over the fleet: a round's work at full clock, and its messages."""
        problem, everyone = self.problem, np.arange(len(self.problem.fleet))
        compute_s = problem.cycles(everyone, self.batch, self.bits) / problem.fleet.freq_max_hz
        return observation.delay_s + compute_s + self.upload_s(observation, everyone)

    def update(self, observation: Observation, decision: Decision, feedback: Feedback, state: State) -> State:
        stragglers = self.invited(observation, state)[self.wanted :]
        state = dict(super().update(observation, decision, feedback, state))
        utility, last_round = state["utility"].copy(), state["last_round"].copy()
        if len(heard := decision.devices[feedback.delivered]):
            utility[heard] = self._sizes()[heard] * feedback.loss_rms[feedback.delivered]
            if len(exploited := heard[last_round[heard] > 0]):
                state["window_utility"] += float(utility[exploited].mean())
            utility[stragglers] = utility[heard].mean()
            last_round[heard] = last_round[stragglers] = observation.round
        if observation.round % _PACER_ROUNDS == 0:
            now, before = state["window_utility"], state["last_window_utility"]
            if before and abs(now - before) <= _FLAT_CHANGE * before:
                state["percentile"] = min(state["percentile"] + _PACER_PERCENTILES, 100.0)
            elif before and abs(now - before) >= _SHARP_CHANGE * before:
                state["percentile"] = max(state["percentile"] - _PACER_PERCENTILES, _PACER_PERCENTILES)
            state |= {"window_utility": 0.0, "last_window_utility": now}
        return state | {"utility": utility, "last_round": last_round}


def scores(state: State, devices: Ints, round_number: int) -> Floats:
    """Return the clipped, normalised utility, plus a bonus for not having been heard lately."""
    utility = state["utility"][devices]
    clipped = np.minimum(utility, _quantile(utility, _CLIP_QUANTILE))
    normalised = (clipped - utility.min()) / max(np.ptp(utility), 1e-4)
    return normalised + np.sqrt(0.1 * np.log(round_number) / state["last_round"][devices])


def straggler_penalty(duration_s: Floats, percentile: float) -> Floats:
    """Return (T/t)² for each duration t above T, which is a percentile of the whole fleet's; else 1.

    >>> straggler_penalty(np.array([1.0, 2.0, 4.0, 8.0]), percentile=30).tolist()
    [1.0, 1.0, 0.25, 0.0625]
    """
    preferred_s = _quantile(duration_s, percentile / 100)
    share = np.divide(preferred_s, duration_s, out=np.ones(len(duration_s)), where=duration_s > preferred_s)
    return share**_STRAGGLER_POWER


def shortlist(score: Floats, places: int) -> Ints:
    """Return who may be drawn: those near the best score left over, and more than ten for each place."""
    ranked = np.argsort(-score, kind="stable")
    above = np.sum(score >= _CUT_OFF * score[ranked[min(places, len(score) - 1)]])
    return ranked[: max(int(above), _LEAST_CANDIDATES_A_PLACE * places + 1)]


def _quantile(values: Floats, share: float) -> float:
    """Oort takes one of the values, and never interpolates."""
    return float(np.sort(values)[min(int(len(values) * share), len(values) - 1)])


def _draw(generator: np.random.Generator, devices: Ints, weights: Floats, count: int) -> Ints:
    weights = weights + 1e-12 * (weights.max() or 1)
    return generator.choice(devices, count, replace=False, p=weights / weights.sum())
