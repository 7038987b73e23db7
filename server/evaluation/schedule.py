"""When scoring the model is worth its cost, and when more training is not."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from joulefl.core.metric import Metric
from joulefl.core.records import Score
from joulefl.core.settings.run import Targets

#: Scoring for its own sake waits for this many times its cost, which keeps it under a tenth of the bill, and
#: for this share of the work so far.
RARELY, _LEAST_GROWTH = 12.0, 0.15
#: While the target is plausible, tests of cost c come every `_OFTEN`·√(c·work), which balances their cost
#: against training past the target. They never wait for more than `_MOST_GROWTH` of the rounds so far.
_OFTEN, _MOST_GROWTH = 0.6, 0.25
#: The trend averages the estimates of this share of the samples so far, and of at least so many.
_TREND_SHARE, _TREND_SAMPLES = 0.08, 128
#: Before a test has shown how far the averaged model is from the estimates, it may be ahead of them by this
#: share of the target's shortfall from perfect, or of the metric's scale if that is less. Then by the third.
_FIRST_MARGIN, _MOST_FIRST_MARGIN, _MARGIN = 0.25, 0.025, 0.04
#: A gain below this share of the metric's scale is none.
_LEAST_GAIN = 0.003
#: Learning has stalled when the work has grown by this factor with no gain, after so many rounds. A stated
#: target gets more patience, and more again if the score lacks only this share of the target's own shortfall.
_STALL_BEST, _STALL_TARGET, _STALL_NEAR_TARGET = (2.0, 30), (3.0, 100), (8.0, 200)
_NEAR = 0.05
#: Where devices come and go, two validations may have none in common. That counts as no gain only once the
#: work has grown by this factor since the last gain.
_BLIND_GROWTH = 8.0


@dataclass
class Schedule:
    """Work is counted in the joules of the rounds that trained, so waiting is never taken for a plateau."""

    work_j: float = 0.0
    trained_rounds: int = 0
    samples: float = 0.0
    trend: float | None = None
    """The recent estimates, with the sign that makes higher better."""
    offset: float | None = None
    """The last test's lead over the trend."""
    test: float = 0.0
    tested_j: float = 0.0
    """Its score, with the trend's sign, and the work by then."""
    scored_j: float = 0.0
    scored_rounds: int = 0
    scored_s: float = 0.0
    progress: float = 0.0
    """What the kept model's validation score has gained since the last gain that counted."""
    gained_j: float = 0.0
    misses: int = 0
    """The work by that gain, and the validations since."""
    seen_devices: list[int] = field(default_factory=list)
    """Those behind any validation so far."""

    def trained(self, energy_j: float) -> None:
        self.work_j += energy_j
        self.trained_rounds += 1

    def estimated(self, estimate: Score, metric: Metric) -> None:
        self.samples += estimate.samples
        window = min(max(_TREND_SHARE * self.samples, _TREND_SAMPLES), self.samples)
        share, before = min(estimate.samples / window, 1.0), self.trend or 0.0
        self.trend = before + share * (metric.sign * estimate.value - before)

    def scored(self, time_s: float, test: float | None, metric: Metric) -> None:
        self.scored_j, self.scored_rounds, self.scored_s = self.work_j, self.trained_rounds, time_s
        if test is not None and self.trend is not None:
            self.test, self.tested_j = metric.sign * test, self.work_j
            self.offset = self.test - self.trend

    def is_curve_due(self, cost_j: float) -> bool:
        """Return whether scoring is due for the learning curve and the best model alone."""
        return self.work_j - self.scored_j >= max(RARELY * cost_j, _LEAST_GROWTH * self.scored_j, 1e-300)

    def is_small_part(self, cost_j: float) -> bool:
        return self.work_j >= RARELY * cost_j

    def is_test_due(self, cost_j: float, metric: Metric, targets: Targets) -> bool:
        """Return whether the target is plausibly met, and the last test long enough ago."""
        target, new_rounds = metric.target(targets), self.trained_rounds - self.scored_rounds
        if target is None or not new_rounds:
            return False
        if self.trend is None:  # With no estimate, test whenever the rounds have doubled.
            return new_rounds >= max(self.scored_rounds, 16)
        if not self._is_plausible(target, metric):
            return False
        waited = self.work_j - self.scored_j >= _OFTEN * math.sqrt(cost_j * self.work_j)
        return waited or new_rounds >= max(_MOST_GROWTH * self.scored_rounds, 4)

    def _is_plausible(self, target: float, metric: Metric) -> bool:
        """Estimates are noisy, so the last test counts too: its error may fall as the root of the work."""
        assert self.trend is not None
        goal, shortfall = metric.sign * target, _shortfall(target, metric)
        if self.offset is None:
            scale = _scale(target, metric)
            return self.trend + min(_FIRST_MARGIN * shortfall, _MOST_FIRST_MARGIN * scale) >= goal
        if self.trend + self.offset + _MARGIN * shortfall >= goal:
            return True
        return shortfall * math.sqrt(self.work_j) >= (shortfall + goal - self.test) * math.sqrt(self.tested_j)

    def validated(self, gain: float | None, score: float, metric: Metric, devices: Collection[int]) -> None:
        """Take in a validation by which the kept model gained so much, or None if no device scored both."""
        self.progress += gain or 0.0
        if self.progress > _LEAST_GAIN * _scale(score, metric) or not set(devices) <= set(self.seen_devices):
            self.start_again()
        else:
            self.misses += gain is not None or self.work_j > _BLIND_GROWTH * self.gained_j
        self.seen_devices = sorted({*devices, *self.seen_devices})

    def start_again(self) -> None:
        """Give learning a new chance: it has gained, or has more to learn from or other targets to meet."""
        self.progress, self.gained_j, self.misses = 0.0, self.work_j, 0

    def has_stalled(self, score: float | None, metric: Metric, targets: Targets) -> bool:
        """`score` is the kept model's on the test, if that is known."""
        growth, least_rounds = _STALL_BEST
        if (target := metric.target(targets)) is not None:
            is_near = score is not None and 0 < metric.sign * (target - score) < _NEAR * _shortfall(
                target, metric
            )
            growth, least_rounds = _STALL_NEAR_TARGET if is_near else _STALL_TARGET
        has_grown = self.scored_j >= growth * self.gained_j and self.scored_rounds >= least_rounds
        return self.misses >= 2 and has_grown


def _scale(score: float, metric: Metric) -> float:
    return max(abs(metric.ceiling or 0.0), abs(score))


def _shortfall(target: float, metric: Metric) -> float:
    """Return how far a target is from a perfect score. Where that is unknown, it is taken to be 0 or 1."""
    return abs(target - metric.ceiling) if metric.ceiling is not None else min(abs(target), abs(1 - target))
