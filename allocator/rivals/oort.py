"""Oort's participant selection (Lai et al., OSDI 2021), as released, with FedScale's defaults."""

import numpy as np

from joulefl.allocator.rivals.fixed import PlannedPolicy
from joulefl.core import cost, rng
from joulefl.core.records import Decision, Feedback, Floats, Ints, Observation, State

_EXPLORATION, _EXPLORATION_DECAY, _LEAST_EXPLORATION = 0.9, 0.98, 0.3
_STRAGGLER_POWER, _FIRST_PERCENTILE = 2, 30.0
_PACER_ROUNDS, _PACER_PERCENTILES = 20, 5.0
_CLIP_QUANTILE, _CUT_OFF, _SAMPLE_WINDOW = 0.9, 0.05, 5


class Oort(PlannedPolicy):
    """Prefers devices with a high loss and a short round, and explores the untried.

    The chosen get `fixed`'s codec and clock rule. A device's duration is that of its planned work at full
    clock on this round's channel, which is fresher than the last measurement that Oort itself would have.
    """

    def start(self) -> State:
        count = len(self.problem.fleet)
        pacer = {"percentile": _FIRST_PERCENTILE, "window_utility": 0.0, "last_window_utility": 0.0}
        return super().start() | pacer | {"utility": np.zeros(count), "last_round": np.zeros(count)}

    def decide(self, observation: Observation, state: State) -> Decision:
        candidates = self.candidates(observation, state)
        wanted = self.problem.scenario.policy.plan.devices
        if len(candidates) <= wanted:
            return self.plan_for(observation, candidates, state)
        generator = rng.generator(self.problem.scenario.run.seed, "oort", observation.round)
        penalty = self._straggler_penalty(observation, candidates, state["percentile"])
        tried = state["last_round"][candidates] > 0
        exploration = max(_EXPLORATION * _EXPLORATION_DECAY**observation.round, _LEAST_EXPLORATION)
        exploited = min(max(int(wanted * (1 - exploration)), wanted - int((~tried).sum())), int(tried.sum()))

        chosen = [candidates[:0]]
        if exploited:
            score = _scores(state, candidates[tried], observation.round) * penalty[tried]
            threshold = _CUT_OFF * np.sort(score)[::-1][min(exploited, len(score) - 1)]
            chosen.append(_draw(generator, candidates[tried], score * (score >= threshold), exploited))
        if explored := wanted - exploited:
            reward = (self.problem.samples[candidates] * penalty)[~tried]
            best = np.argsort(-reward, kind="stable")[: _SAMPLE_WINDOW * explored]
            chosen.append(_draw(generator, candidates[~tried][best], reward[best], explored))
        return self.plan_for(observation, np.concatenate(chosen), state)

    def _straggler_penalty(self, observation: Observation, devices: Ints, percentile: float) -> Floats:
        problem, plan = self.problem, self.problem.scenario.policy.plan
        duration_s = cost.device_time_s(
            problem.cycles(devices, plan.batch),
            problem.fleet.freq_max_hz[devices],
            problem.payload_bits(problem.codec.nearest_width(plan.bits)),
            problem.max_rate_bps(observation, devices, problem.scenario.channel.bandwidth_hz / plan.devices),
        )
        return np.minimum(np.percentile(duration_s, percentile) / duration_s, 1) ** _STRAGGLER_POWER

    def update(self, observation: Observation, decision: Decision, feedback: Feedback, state: State) -> State:
        state = dict(super().update(observation, decision, feedback, state))
        heard = decision.devices[feedback.delivered]
        utility, last_round = state["utility"].copy(), state["last_round"].copy()
        utility[heard] = (decision.batch * feedback.loss_rms)[feedback.delivered]
        if len(exploited := heard[last_round[heard] > 0]):
            state["window_utility"] += float(utility[exploited].mean())
        last_round[heard] = observation.round
        if observation.round % _PACER_ROUNDS == 0:
            now, before = state["window_utility"], state["last_window_utility"]
            if before and abs(now - before) <= 0.1 * before:
                state["percentile"] = min(state["percentile"] + _PACER_PERCENTILES, 100.0)
            elif before and abs(now - before) >= 5 * before:
                state["percentile"] = max(state["percentile"] - _PACER_PERCENTILES, _PACER_PERCENTILES)
            state |= {"window_utility": 0.0, "last_window_utility": now}
        return state | {"utility": utility, "last_round": last_round}


def _scores(state: State, devices: Ints, round_number: int) -> Floats:
    """The clipped, normalised utility, plus a bonus for not having been heard lately."""
    utility = state["utility"][devices]
    clipped = np.minimum(utility, np.quantile(utility, _CLIP_QUANTILE))
    normalised = (clipped - utility.min()) / max(np.ptp(utility), 1e-4)
    return normalised + np.sqrt(0.1 * np.log(round_number) / state["last_round"][devices])


def _draw(generator: np.random.Generator, devices: Ints, weights: Floats, count: int) -> Ints:
    weights = weights + 1e-12 * (weights.max() or 1)
    return generator.choice(devices, count, replace=False, p=weights / weights.sum())
