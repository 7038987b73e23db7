"""How many effective samples the target needs: a first guess, which gives way to the learning curve.

Beliefs are normal in the logarithm of the samples. The curve is a line through its last few points of log
error against log samples: a power law.
"""

import math
from dataclasses import dataclass

import numpy as np

from joulefl.core.records import Floats

#: What a small model usually needs, and the spread of that, in logs. A stated guess is held more firmly.
USUAL_SAMPLES, _USUAL_SPREAD, _STATED_SPREAD = 1900.0, 0.7, 0.15
#: The 85th percentile, in standard deviations, and how much each unit of spread slows the start.
_IN_TIME, _SLOWER_START = 1.04, 0.38
_LEAST_POINTS = 4
#: The forecast's standard deviation in log samples is at least this, and this share of how far the line is
#: extrapolated, since real curves bend.
_LEAST_SPREAD, _BEND = 0.3, 0.5


@dataclass(frozen=True)
class Belief:
    """The logarithm of the samples that the target needs in all."""

    mean: float
    spread: float

    def __and__(self, other: "Belief") -> "Belief":
        """Combine two independent beliefs."""
        mine, theirs = self.spread**-2, other.spread**-2
        return Belief((mine * self.mean + theirs * other.mean) / (mine + theirs), (mine + theirs) ** -0.5)

    def to_plan(self, seen: float) -> float:
        """Return the samples to spread over the time left, after those `seen`.

        The deadline is kept for the belief's 85th percentile. Later samples are less likely to be needed, so
        under κf³ the cheapest pace starts a little slower and rises (Lorch and Smith, 2001).

        >>> round(Belief(math.log(100), 0.0).to_plan(seen=30))
        70
        """
        enough = math.exp(min(self.mean + _IN_TIME * self.spread, 100))
        return (enough - seen) / (1 + _SLOWER_START * self.spread)


def first_guess(stated: float | None) -> Belief:
    return Belief(math.log(stated or USUAL_SAMPLES), _STATED_SPREAD if stated else _USUAL_SPREAD)


def from_curve(points: Floats, goal: float, geometric: bool = False) -> Belief | None:
    """Return when a line through `points` ([point, (log samples, log error)]) falls to `goal`.

    A `geometric` curve, as of a strongly convex task, keeps its present fall for each sample.
    """
    if len(points) < _LEAST_POINTS:
        return None
    (x, y), (mean_x, mean_y) = (points - points.mean(axis=0)).T, points.mean(axis=0).tolist()
    slope = float(-(x @ y) / (x @ x))
    noise = math.sqrt(np.square(y + slope * x).sum() / (len(x) - 2))
    doubt = noise / math.sqrt(x @ x)
    slope = max(slope, doubt, 1e-9)  # A curve that seems flat may be falling within its noise.
    ahead = (mean_y - goal) / slope
    if geometric and ahead > 0:
        ahead = math.log1p(ahead)
    bend = _BEND * (ahead - x[-1])
    spread = math.hypot(_LEAST_SPREAD, bend, ahead * doubt / slope, noise / slope / math.sqrt(len(x)))
    return Belief(mean_x + ahead, spread)
