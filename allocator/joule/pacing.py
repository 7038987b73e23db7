"""The pace: the effective samples a second that reach the target in time, and the power that budgets allow.

Under κf³ energy goes with the cube of the pace, so even effort is cheapest: what the target may still need
is spread over the time left.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from joulefl.allocator.base import Problem
from joulefl.allocator.joule import forecast
from joulefl.core.records import Feedback, Observation, Score, State
from joulefl.core.settings.run import NO_DEADLINE_S

#: The share of the time allowed that is kept in reserve, and the least that work is spread over.
_RESERVE, _LEAST_HORIZON = 0.08, 0.1
#: At least this share of the samples seen is taken to be still to come, and more after a vague guess; and
#: at most this multiple.
_LEAST_TO_COME, _MOST_TO_COME = 0.08, 3.0
#: Training batches say nothing of what is to come once they have been this near the target, in log error.
_NEAR = 0.1
#: A target is out of reach if the curve puts it beyond this multiple of the samples seen.
_OUT_OF_REACH = 100.0
#: The best model is taken to need this many times the samples of a usual target.
_BEST_MULTIPLE = 20.0
#: A point of the curve waits for this many scored samples, and for the work to grow by this factor.
_POINT_SAMPLES, _POINT_GROWTH, _POINTS = 32, 1.18, 10
#: The present level of the estimates averages about this many samples, or this many rounds if they hold more.
_LEVEL_SAMPLES, _LEVEL_ROUNDS = 128, 4
#: The policy rests this far past a held target, in log error, and wakes this far short of it.
_REST, _WAKE = 0.2, 0.05
#: An error this much above the least so far, in logs, means that the data has changed.
_DRIFT = 1.0


@dataclass(frozen=True)
class Pace:
    """What the next round should achieve."""

    samples_per_s: float
    """Infinite for as many as the budgets allow."""
    horizon_s: float = math.inf
    """The time that the budgets must last."""


def start() -> State:
    """Return the state before round 1.

    `seen` counts effective samples, and `scored` the samples behind the estimates. `level` is their recent
    mean. `goal` and `least` are the log errors of the target and of the best level so far, and `lead` is how
    far the level's log error lies above the test's. `points` are the learning curve, and `pool` is its next
    point so far: the sum of the scores, their samples, and what had been seen when it began.
    """
    return _new_curve() | {"began_s": 0.0, "goal": 0.0, "resting": False, "level": 0.0, "scored": 0}


def _new_curve() -> State:
    curve = {"points": np.zeros((0, 2)), "pool": [0.0, 0, 0.0], "lead": 0.0, "least": 1e300}
    return curve | {"seen": 0.0, "seen_at_start": 0.0}


def pace(problem: Problem, observation: Observation, state: State) -> Pace:
    targets, seen = observation.targets, state["seen"]
    within_s, guess = targets.within_s, forecast.first_guess(problem.scenario.policy.expected_samples)
    if within_s >= NO_DEADLINE_S or state["resting"]:
        return Pace(0.0)
    usual = math.exp(guess.mean)
    if targets.best:
        left_s = max(within_s - observation.time_s, targets.latency_s)
        if targets.energy_j or problem.scenario.devices.battery_j:
            return Pace(math.inf, left_s)
        return Pace(max(_BEST_MULTIPLE * usual, 2 * seen) / max(left_s, within_s / 2))

    elapsed_s = observation.time_s - state["began_s"]
    so_far = (seen - state["seen_at_start"]) / max(elapsed_s, targets.latency_s)
    curve = _curve(problem, guess, state)
    if curve and seen > usual and curve.mean > math.log(_OUT_OF_REACH * seen):
        return Pace(min(so_far, usual / within_s))
    if elapsed_s > (1 + 2 * _LEAST_HORIZON) * within_s:  # Haste no longer buys anything.
        return Pace(so_far)
    least = (_LEAST_TO_COME + guess.spread / 4) * seen
    if curve:  # A guess that the run has passed must not hold the curve back.
        guess = replace(guess, mean=max(guess.mean, math.log(seen))) & curve
    to_come = guess.to_plan(seen)
    to_come = min(max(to_come, least), _MOST_TO_COME * max(seen, usual))
    left_s = max((1 - _RESERVE) * within_s - elapsed_s, _LEAST_HORIZON * within_s)
    return Pace(to_come / left_s, max(left_s, to_come / so_far) if so_far else left_s)


def _curve(problem: Problem, guess: forecast.Belief, state: State) -> forecast.Belief | None:
    """Return what the learning curve says, where it can be believed.

    A model fits its training batches before it fits the test, so they can only tell that more is needed.
    """
    if problem.curvature is not None or problem.scenario.evaluation.source != "training":
        return forecast.from_curve(
            state["points"], state["goal"] + state["lead"], problem.curvature is not None
        )
    goal = state["goal"] + max(state["lead"], 0)
    curve = forecast.from_curve(state["points"], goal) if state["least"] > goal + _NEAR else None
    return curve if curve and curve.mean > guess.mean else None


def update(
    problem: Problem, observation: Observation, feedback: Feedback, worth: float, state: State
) -> State:
    """Return the pace's state after a round that taught `worth` effective samples."""
    new = {name: state[name] for name in start()} | {"seen": state["seen"] + worth}
    if (target := problem.metric.target(observation.targets)) is None:
        return new | {"resting": False}
    new["goal"] = goal = _log_error(problem, target, target)
    if feedback.estimate:
        new |= _with_estimate(problem, target, feedback.estimate, new)
    error, is_known = _log_error(problem, target, new["level"]), new["scored"] >= _LEVEL_SAMPLES
    # Training batches may score better or worse than the test. A test on the devices bounds their lead.
    if feedback.met is not None and is_known:
        bound = error - goal
        new["lead"] = max(new["lead"], bound) if feedback.met else min(new["lead"], bound - _WAKE)
    gap, holds = error - goal - new["lead"], is_known and not problem.scenario.run.stop_at_target
    new["resting"] = holds and gap < (_WAKE if state["resting"] else -_REST)
    drifted = holds and gap > 0 and error > new["least"] + _DRIFT
    if drifted:
        new |= _new_curve()
    elif is_known:
        new["least"] = min(new["least"], error)
    if drifted or state["resting"] or (goal != state["goal"] and state["seen"]):  # The time starts again.
        new |= {"began_s": observation.time_s + feedback.latency_s, "seen_at_start": new["seen"]}
    return new


def _with_estimate(problem: Problem, target: float, estimate: Score, state: State) -> State:
    scored = state["scored"] + estimate.samples
    window = _POINT_SAMPLES if state["resting"] else _LEVEL_SAMPLES  # Rare rounds must notice a change soon.
    share = estimate.samples / min(scored, max(window, _LEVEL_ROUNDS * estimate.samples))
    new = {"scored": scored, "level": state["level"] + share * (estimate.value - state["level"])}
    total, samples, since = state["pool"]
    total, samples, seen = (
        total + estimate.value * estimate.samples,
        samples + estimate.samples,
        state["seen"],
    )
    if samples < _POINT_SAMPLES or seen <= _POINT_GROWTH * since:
        return new | {"pool": [total, samples, since]}
    point = math.log((since + seen) / 2), _log_error(problem, target, total / samples)
    return new | {"pool": [0.0, 0, seen], "points": np.vstack([state["points"][1 - _POINTS :], point])}


def _log_error(problem: Problem, target: float, score: float) -> float:
    """Return the logarithm of a score's distance from perfect. Where that is unknown, the target hints."""
    metric, ceiling = problem.metric, problem.metric.ceiling
    if metric.key == "msd_db":
        return score * math.log(10) / 10
    if ceiling is None:
        best = metric.sign * target
        ceiling = metric.sign * (0 if best < 0 else 1 if best < 1 else 1.1 * best)
    return math.log(max(metric.sign * (ceiling - score), abs(ceiling - target) / 10, 1e-30))
