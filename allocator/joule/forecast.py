"""How many samples the target needs: a first guess, which gives way to the learning curve.

A noisy forecast makes an uneven pace, which wastes energy. So the guess holds while the curve falls steeply.
A flat curve needs many samples for each small gain, and then the forecast errs on the high side.
"""

import math
from dataclasses import dataclass

from joulefl.allocator.base import Problem
from joulefl.allocator.joule.learning_curve import Fit

#: The first guess: these samples for an error of `_USUAL_ERROR` or more, growing with a power of its inverse.
_USUAL_SAMPLES, _USUAL_ERROR, _SAMPLES_POWER = 270.0, 0.1, 2.33
#: The whole curve's slope counts as flat below this, give or take the width.
_FLAT, _FLAT_WIDTH = 0.48, 0.022
#: A flat curve may have this much further to go than it seems, in log error.
_FLAT_MARGIN = 0.55
#: It is taken to fall at this multiple of its slope, and to need at most this multiple of the samples seen.
_FLAT_FALL, _MOST_GROWTH = 2.2, 15.0


@dataclass(frozen=True)
class _Faith:
    """How firmly the first guess is held against a steep curve."""

    even_at: float
    """The two count alike once this multiple of the guess has been seen."""
    early: float
    """How far above the target, in log error, the curve's trend is when a wobble first meets it."""


#: The guess was measured on the built-in CNN and small grey images, and says little of any other task.
_TRIED, _UNTRIED = _Faith(2.5, 0.17), _Faith(0.2, -0.05)


def needed_samples(problem: Problem, target_error: float, seen: float, curve: Fit | None) -> float:
    """Return the samples that the target needs in all. They may be fewer than those `seen`."""
    strictness = max(_USUAL_ERROR / target_error, 1) if problem.ceiling == 1 else 1
    guess = _USUAL_SAMPLES * strictness**_SAMPLES_POWER
    if curve is None or seen < 1:
        return guess
    task = problem.scenario.task
    faith = _UNTRIED if task.factory or task.dataset == "cifar10" else _TRIED
    gap, trust = curve.log_error - math.log(target_error), 1 / (1 + (faith.even_at * guess / seen) ** 2)
    # From here on, samples are in logs of their ratio to those seen.
    guessed = max(math.log(guess / seen), gap - faith.early)  # No curve keeps a slope above 1.
    steep = guessed + trust * ((gap - faith.early) / curve.slope - guessed)
    flat = min((max(gap, 0) + _FLAT_MARGIN) / (_FLAT_FALL * curve.slope), math.log(_MOST_GROWTH))
    flatness = 1 / (1 + math.exp((curve.slope - _FLAT) / _FLAT_WIDTH))
    return seen * math.exp(steep + flatness * (flat - steep))
