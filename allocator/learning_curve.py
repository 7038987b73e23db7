"""A power law fitted to the last stretch of the learning curve: log error = level − slope · log samples."""

import math
from dataclasses import dataclass

import numpy as np

from joulefl.core.records import Floats

#: A point's weight falls with this power of the samples seen since, because curves flatten as they go.
_FORGETTING_POWER = 1.5
_USUAL_SLOPE, _SLOPE_SPREAD = 0.55, 0.2
_LEAST_SLOPE, _MOST_SLOPE = 0.15, 0.7


@dataclass(frozen=True)
class Fit:
    """The curve near a number of samples. Errors are natural logarithms."""

    log_error: float
    spread: float
    """The standard error of `log_error`."""
    slope: float


def no_points() -> Floats:
    """Return the sums of an empty fit: Σw, Σwx, Σwy, Σwx², Σwxy."""
    return np.zeros(5)


def with_point(sums: Floats, samples: float, log_error: float, variance: float) -> Floats:
    x = math.log1p(samples)
    return sums + np.array([1, x, log_error, x * x, x * log_error]) / variance


def aged(sums: Floats, samples_before: float, samples_now: float) -> Floats:
    return sums * ((1 + samples_before) / (1 + samples_now)) ** _FORGETTING_POWER


def fit(sums: Floats, samples: float) -> Fit | None:
    """Return the weighted least-squares line at `samples`, its slope drawn toward the usual one."""
    weight, sum_x, sum_y, sum_xx, sum_xy = sums.tolist()
    if weight < 1e-9:
        return None
    mean_x, mean_y, prior = sum_x / weight, sum_y / weight, _SLOPE_SPREAD**-2
    precision = max(sum_xx - sum_x * mean_x, 0) + prior
    slope = (sum_x * mean_y - sum_xy + prior * _USUAL_SLOPE) / precision
    ahead = math.log1p(samples) - mean_x
    spread = math.sqrt(1 / weight + ahead**2 / precision)
    # Curves flatten, so a steep stretch just behind promises less than it seems to.
    return Fit(mean_y - max(slope, 0) * ahead, spread, max(min(slope, _MOST_SLOPE), _LEAST_SLOPE))
