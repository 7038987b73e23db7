"""How fast Algorithm 2 should learn: its estimates (47) and (48), and the pace that a deadline sets."""

import math

import numpy as np

from joulefl.allocator.base import Problem
from joulefl.allocator.paper.queues import clip
from joulefl.core.records import Feedback, Observation, Score, State
from joulefl.core.settings.run import NO_DEADLINE_S, Targets

#: Smaller estimates are averaged with earlier ones until about this many samples stand behind them.
_POOLED_SAMPLES = 256
#: The same with `targets.rate`, where the estimate's lag turns into a swing about the target.
_POOLED_SAMPLES_FOR_RATE = 128
#: The same for the steadier estimate that says whether a deadline's work is done.
_LEVEL_SAMPLES = 1024
#: The error is taken to fall as the samples to the power of minus this.
_DECAY = 0.8
#: The most that one estimate counts for in the samples needed.
_TRUST = 0.25
#: The pace is set as if this share of the whole job were still to come after the deadline. That keeps a noisy
#: estimate near the end from causing a sprint or a stop, both of which waste energy.
_CUSHION = 0.25
#: For the target "best", Ḡ lies this share of the way from the present level to a perfect score.
_BEYOND = 0.3
#: With no deadline, the work is spread over this many rounds.
_MOST_ROUNDS = 200


class Pace:
    """Follows the learning curve. Its part of the state:

    - `history`: the pooled estimate Ĝ in the last K + 1 rounds, and `pooled`, the samples scored so far;
    - `first` and `level`: the first estimate, and a mean of the last few;
    - `met`: 1 while the target counts as met;
    - `samples`: how many were learned from, and `needed`, how many the target is thought to take;
    - `since_s`: when the present effort began, at the start or when the target was last lost.
    """

    def __init__(self, problem: Problem) -> None:
        self._settings, self._sign = problem.scenario.policy.paper, problem.metric.sign
        has_rate = problem.scenario.targets.rate is not None
        self._pooled_samples = _POOLED_SAMPLES_FOR_RATE if has_rate else _POOLED_SAMPLES
        self._stops_at_target = problem.scenario.run.stop_at_target
        self._ceiling = None if problem.ceiling is None else self._sign * problem.ceiling

    def start(self) -> State:
        history = np.zeros(self._settings.window_rounds + 1)
        state = {"history": history, "pooled": 0.0, "first": 0.0, "level": 0.0, "met": 0.0, "since_s": 0.0}
        return state | {"samples": 0.0, "needed": self._settings.samples_guess}

    def moved(self, observation: Observation, samples: float, feedback: Feedback, state: State) -> State:
        """Return the state after a round that learned from `samples`."""
        state = state | {"samples": state["samples"] + samples}
        history, score = state["history"], feedback.estimate
        if score is None or not math.isfinite(score.value) or score.samples < 1:
            state["history"] = np.append(history[1:], history[-1])
        else:
            state |= self._pooled(state, Score(self._sign * score.value, score.samples))
            state["needed"] = self._needed(state, observation.targets)
        met = self._met(state, observation.targets)
        if state["met"] and not met:
            state["since_s"] = observation.time_s
        return state | {"met": float(met)}

    def _goal(self, state: State, targets: Targets) -> float:
        """Return Ḡ, signed so that higher is better. For "best", it lies a little beyond the level."""
        if not targets.best:
            return self._sign * targets.accuracy
        level = float(state["level"])
        return level + _BEYOND * abs(level if self._ceiling is None else self._ceiling - level) + 1e-9

    def span(self, state: State, targets: Targets) -> float:
        """Return the size of the metric's scale: 1 for an accuracy."""
        if self._ceiling:
            return abs(self._ceiling)
        return max(
            abs(self._goal(state, targets) - state["first"]), 1e-3 * abs(self._goal(state, targets)), 1e-12
        )

    def gap(self, state: State, targets: Targets) -> float:
        """Return Ḡ − Ĝ as a share of `span`; 1 before the first estimate."""
        if not state["pooled"]:
            return 1.0
        return clip(
            (self._goal(state, targets) - float(state["history"][-1])) / self.span(state, targets), -1.0, 1.0
        )

    def rate(self, state: State) -> float:
        """Return α̂ of (48), read as the gain over the whole window."""
        return float(state["history"][-1] - state["history"][0])

    def wanted_samples(self, state: State, targets: Targets, time_s: float) -> float:
        """Return the samples a round that spread those still needed evenly over the time left."""
        left = max(state["needed"] - state["samples"], 0.0) + _CUSHION * state["needed"]
        if targets.rate is not None:
            gain = (max(self.gap(state, targets), 0.0) + _CUSHION) * self.span(state, targets)
            return float(left * targets.rate / (self._settings.window_rounds * gain))
        within_s = targets.within_s if targets.within_s < NO_DEADLINE_S else _MOST_ROUNDS * targets.latency_s
        within_s /= self._settings.pace
        horizon_s = max(state["since_s"] + within_s - time_s, 0.0) + _CUSHION * within_s
        return float(left * targets.latency_s / horizon_s)

    def _pooled(self, state: State, score: Score) -> State:
        pooled, history = state["pooled"] + score.samples, state["history"]

        def blended(old: float, samples: int) -> float:
            return old + score.samples / min(pooled, max(score.samples, samples)) * (score.value - old)

        moved = {"pooled": pooled, "level": blended(state["level"], _LEVEL_SAMPLES)}
        if not state["pooled"]:
            return moved | {"history": np.full_like(history, score.value), "first": score.value}
        return moved | {"history": np.append(history[1:], blended(history[-1], self._pooled_samples))}

    def _met(self, state: State, targets: Targets) -> bool:
        """Return the paper's Ĝ > Ḡ; or, so that no lucky estimate costs a deadline, a firmer test.

        A run that ends at its target has work left for as long as it lasts, whatever the estimate says.
        """
        if targets.rate is not None or not state["pooled"]:
            return self.gap(state, targets) < 0
        if self._stops_at_target:
            return False
        doubt = math.sqrt(self._allowed_error(state, targets) / min(state["pooled"], _LEVEL_SAMPLES))
        return bool(
            state["level"]
            > self._goal(state, targets) + (not state["met"]) * doubt * self.span(state, targets)
        )

    def _allowed_error(self, state: State, targets: Targets) -> float:
        if self._ceiling is None:
            return 0.1
        return max((self._ceiling - self._goal(state, targets)) / self.span(state, targets), 1e-3)

    def _needed(self, state: State, targets: Targets) -> float:
        """Move `needed` towards what the newest estimate implies, by more as learning goes on."""
        least = 1.0 if self._stops_at_target else 0.1
        error_ratio = max(1 + self.gap(state, targets) / self._allowed_error(state, targets), least)
        implied = max(state["samples"], 1.0) * error_ratio ** (1 / _DECAY)
        trust = _TRUST * min(3 * state["samples"] / min(state["needed"], implied), 1.0)
        return float(state["needed"] * (implied / state["needed"]) ** trust)
