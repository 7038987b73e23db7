"""Power laws fitted to the learning curve: log error = level − slope · log samples.

Curves flatten as they go, so one line follows the last stretch and says where the curve is. Another
takes in the whole curve, and gives a slope that is steady enough to plan with.
"""

import math
from dataclasses import dataclass

import numpy as np

from joulefl.core.records import Floats

#: For the two lines: a point's weight falls with this power of the samples seen since.
_RECENT_FORGETTING, _WHOLE_FORGETTING = 0.9, 0.1
_USUAL_SLOPE, _SLOPE_SPREAD = 0.95, 0.225
_LEAST_SLOPE, _MOST_SLOPE = 0.15, 1.0


@dataclass(frozen=True)
class Fit:
    """The curve near a number of samples. Errors are natural logarithms."""

    log_error: float
    spread: float
    """The standard error of `log_error`."""
    slope: float


def no_points() -> Floats:
    """Return the sums of two empty lines: Σw, Σwx, Σwy, Σwx², Σwxy."""
    return np.zeros((2, 5))


def with_point(sums: Floats, samples: float, log_error: float, variance: float) -> Floats:
    x = math.log1p(samples)
    return sums + np.array([1, x, log_error, x * x, x * log_error]) / variance


def aged(sums: Floats, samples_before: float, samples_now: float) -> Floats:
    ratio = (1 + samples_before) / (1 + samples_now)
    return sums * [[ratio**_RECENT_FORGETTING], [ratio**_WHOLE_FORGETTING]]


def fit(sums: Floats, samples: float) -> Fit | None:
    """Return the curve at `samples`, or None if it has no points."""
    recent, whole = sums.tolist()
    if recent[0] < 1e-9:
        return None
    slope = _line(whole, samples, _USUAL_SLOPE).slope
    here = _line(recent, samples, slope)
    return Fit(here.log_error, here.spread, max(min(slope, _MOST_SLOPE), _LEAST_SLOPE))


def _line(sums: list[float], samples: float, usual_slope: float) -> Fit:
    """Return the weighted least-squares line at `samples`, its slope drawn toward the usual one."""
    weight, sum_x, sum_y, sum_xx, sum_xy = sums
    mean_x, mean_y, prior = sum_x / weight, sum_y / weight, _SLOPE_SPREAD**-2
    precision = max(sum_xx - sum_x * mean_x, 0) + prior
    slope = (sum_x * mean_y - sum_xy + prior * usual_slope) / precision
    ahead = math.log1p(samples) - mean_x
    return Fit(mean_y - max(slope, 0) * ahead, math.sqrt(1 / weight + ahead**2 / precision), slope)
