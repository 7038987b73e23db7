"""The pace: the effective samples a second that reach the target in time.

Energy goes with the cube of the pace, so even effort is cheapest: the samples that `forecast` still expects
are spread over the time left.
"""

import math

from joulefl.allocator.base import Problem
from joulefl.allocator.joule import forecast, learning_curve
from joulefl.allocator.joule.learning_curve import Fit
from joulefl.core.records import Feedback, Observation, Score, State
from joulefl.core.settings.run import Targets

#: The reserve: a share of the time allowed, and a number of the intervals between evaluations.
_RESERVE, _RESERVE_INTERVALS = 0.015, 1.15
#: The samples to come are spread over at least this share of the time allowed.
_LEAST_HORIZON = 0.27
#: The forecast may be too hopeful, so at least this share of the samples seen is always still to come.
_UNFORESEEN = 0.39
#: Past this multiple of the time allowed, haste no longer buys anything.
_FAR_LATE = 1.3
#: How far, in logs, the test error may lie from the validation error.
_TEST_SPREAD = 0.06
#: Estimates are pooled until they hold this many samples. Beyond sampling noise, a curve wobbles this much.
_POINT_SAMPLES, _WOBBLE = 64, 0.06
#: The policy rests once it is this many spreads past the target, and until it is under this many.
_REST_SPREADS, _WAKE_SPREADS = 1.3, 0.3
#: A point this many standard errors above the curve means that the data has changed.
_DRIFT_SIGMAS = 3.5


def start(targets: Targets) -> State:
    return _new_curve() | {"began_s": 0.0, "target": targets.accuracy, "resting": False}


def _new_curve() -> State:
    return {"seen": 0.0, "seen_at_start": 0.0, "curve": learning_curve.no_points(), "pool": [0.0, 0]}


def samples_per_s(problem: Problem, observation: Observation, state: State) -> float:
    """Return the pace, which is 0 while the target is held."""
    if state["resting"]:
        return 0.0
    # Between the target and the certainty of it, the pace falls with the chance that it is still unmet.
    doubt = math.erfc(max(_spreads_past_target(problem, observation.targets, state), 0) / math.sqrt(2))
    return doubt * _full_pace(problem, observation, state)


def _full_pace(problem: Problem, observation: Observation, state: State) -> float:
    targets, seen = observation.targets, state["seen"]
    needed = forecast.needed_samples(problem, _error(problem, targets, targets.accuracy), seen, _curve(state))
    remaining = max(needed - seen, _UNFORESEEN * seen, 1)
    within_s, elapsed_s = targets.within_s, observation.time_s - state["began_s"]
    if elapsed_s > _FAR_LATE * within_s:
        return max((seen - state["seen_at_start"]) / elapsed_s, 2 * remaining / within_s)
    interval_s = problem.scenario.evaluation.period_rounds * targets.latency_s
    reserve_s = _RESERVE * within_s + min(_RESERVE_INTERVALS * interval_s, within_s / 5)
    return remaining / max(within_s - reserve_s - elapsed_s, _LEAST_HORIZON * within_s)


def update(
    problem: Problem, observation: Observation, feedback: Feedback, worth: float, state: State
) -> State:
    """Return the pace's state after a round that taught `worth` effective samples."""
    targets, seen = observation.targets, state["seen"] + worth
    new = {name: state[name] for name in start(targets)}
    new |= {"seen": seen, "curve": learning_curve.aged(state["curve"], state["seen"], seen)}
    drifted = False
    if feedback.estimate:
        new, drifted = _observe(problem, targets, feedback.estimate, new)
    if drifted or state["resting"] or targets.accuracy != state["target"]:  # The time allowed starts again.
        began_s = observation.time_s + feedback.latency_s
        new |= {"began_s": began_s, "seen_at_start": new["seen"], "target": targets.accuracy}
    sureness = _spreads_past_target(problem, targets, new)
    return new | {"resting": sureness > (_WAKE_SPREADS if state["resting"] else _REST_SPREADS)}


def _observe(problem: Problem, targets: Targets, estimate: Score, state: State) -> tuple[State, bool]:
    """Add an estimate to the curve. If it is far worse than the curve allows, begin a new one and say so."""
    total, samples = state["pool"][0] + estimate.value * estimate.samples, state["pool"][1] + estimate.samples
    if samples < _POINT_SAMPLES:
        return state | {"pool": [total, samples]}, False
    error, curve = _error(problem, targets, total / samples), _curve(state)
    variance = 2 / samples
    if problem.ceiling == 1:  # A count of mistakes. Half a mistake more makes its logarithm unbiased.
        error = (error * samples + 0.5) / (samples + 1)
        variance = 1 / (samples * min(math.exp(curve.log_error), 1) if curve else samples * error)
    variance += _WOBBLE**2
    surprise = (math.log(error) - curve.log_error) / math.sqrt(variance + curve.spread**2) if curve else 0
    if surprise > _DRIFT_SIGMAS and total / samples < targets.accuracy:
        return state | _new_curve(), True
    sums = learning_curve.with_point(state["curve"], state["seen"], math.log(error), variance)
    return state | {"curve": sums, "pool": [0.0, 0]}, False


def _spreads_past_target(problem: Problem, targets: Targets, state: State) -> float:
    """Return how surely the target is met. A run that stops at its target never has one to hold."""
    curve = _curve(state)
    if curve is None or problem.scenario.run.stop_at_target:
        return -math.inf
    room = math.log(_error(problem, targets, targets.accuracy)) - curve.log_error
    return room / math.hypot(curve.spread, _TEST_SPREAD)


def _curve(state: State) -> Fit | None:
    return learning_curve.fit(state["curve"], state["seen"])


def _error(problem: Problem, targets: Targets, metric: float) -> float:
    """Return a metric's distance from perfect. Where the task does not say what that is, the target hints."""
    target, ceiling = targets.accuracy, problem.ceiling
    if ceiling is None:
        ceiling = 0 if target < 0 else 1 if target < 1 else 1.1 * target
    return max(ceiling - metric, (ceiling - target) / 10, 1e-4 if ceiling else 1e-30)
