"""When scoring the model is worth its cost, and when more training is not."""

import math
from dataclasses import dataclass, field

from joulefl.core.metric import Metric
from joulefl.core.records import Score
from joulefl.core.settings.run import Targets

#: Scoring for its own sake waits for this many times its cost, which keeps it under a tenth of the bill, and
#: for this share of the work so far.
_RARELY, _LEAST_GROWTH = 12.0, 0.15
#: While the target is plausible, tests of cost c come every `_OFTEN`·√(c·work), which balances their cost
#: against training past the target. They never wait for more than `_MOST_GROWTH` of the rounds so far.
_OFTEN, _MOST_GROWTH = 0.6, 0.25
#: The trend averages the estimates of this share of the samples so far, and of at least so many.
_TREND_SHARE, _TREND_SAMPLES = 0.08, 128
#: Before a test has shown how far the averaged model is from the estimates, it may be this share of the
#: target's distance from perfect ahead of them. Afterwards the doubt is less.
_FIRST_DOUBT, _DOUBT = 0.25, 0.04
#: A gain below this share of the metric's scale is none.
_LEAST_GAIN = 0.003
#: Learning has stalled when the work has grown by this factor with no gain, after so many rounds. A stated
#: target gets more patience.
_STALL_BEST, _STALL_TARGET = (2.0, 30), (3.0, 100)
#: Scores that cannot be compared count as no gain once the work has grown by this factor since the last one.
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
    scored_j: float = 0.0
    scored_rounds: int = 0
    scored_s: float = 0.0
    level: float | None = None
    """The validation score at the last gain, and the work by then."""
    level_j: float = 0.0
    misses: int = 0
    """Validations since that gain."""
    level_devices: list[int] = field(default_factory=list)
    seen_devices: list[int] = field(default_factory=list)
    """The devices behind the last validation, and behind any."""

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
            self.offset = metric.sign * test - self.trend

    def is_rare_turn(self, cost_j: float) -> bool:
        return self.work_j - self.scored_j >= max(_RARELY * cost_j, _LEAST_GROWTH * self.scored_j, 1e-300)

    def is_test_turn(self, cost_j: float, metric: Metric, targets: Targets) -> bool:
        """Return whether the target is plausibly met, and the last test long enough ago."""
        target, new_rounds = metric.target(targets), self.trained_rounds - self.scored_rounds
        if target is None or not new_rounds:
            return False
        if self.trend is None:  # With no estimate, test whenever the rounds have doubled.
            return new_rounds >= max(self.scored_rounds, 16)
        room = (
            abs(target - metric.ceiling) if metric.ceiling is not None else min(abs(target), abs(1 - target))
        )
        doubt = room * (_FIRST_DOUBT if self.offset is None else _DOUBT)
        if self.trend + (self.offset or 0.0) + doubt < metric.sign * target:
            return False
        waited = self.work_j - self.scored_j >= _OFTEN * math.sqrt(cost_j * self.work_j)
        return waited or new_rounds >= max(_MOST_GROWTH * self.scored_rounds, 4)

    def validated(self, score: float, metric: Metric, devices: list[int]) -> None:
        """Take in a validation score. One from other devices than the last cannot be held against it."""
        gain = _LEAST_GAIN * max(abs(metric.ceiling or 0.0), abs(score))
        if (
            self.level is not None
            and devices != self.level_devices
            and set(devices) <= set(self.seen_devices)
        ):
            self.level, self.misses = (
                metric.sign * score,
                self.misses + (self.level_j < self.work_j / _BLIND_GROWTH),
            )
        elif self.level is None or devices != self.level_devices or metric.sign * score > self.level + gain:
            self.level, self.level_j, self.misses = metric.sign * score, self.work_j, 0
        else:
            self.misses += 1
        self.level_devices, self.seen_devices = devices, sorted({*devices, *self.seen_devices})

    def start_again(self) -> None:
        """Give learning a new chance, since there is more to learn from or other targets to meet."""
        self.level_j, self.misses = self.work_j, 0

    def has_stalled(self, targets: Targets) -> bool:
        growth, least_rounds = _STALL_BEST if targets.best else _STALL_TARGET
        return (
            self.misses >= 2 and self.scored_j >= growth * self.level_j and self.scored_rounds >= least_rounds
        )
