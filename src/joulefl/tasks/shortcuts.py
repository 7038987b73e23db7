"""Two ways to learn that a classifier misses its target without scoring every test sample.

Scoring, not training, is most of a simulation's running time, and all tests but the last are misses.
"""

import math
from collections.abc import Callable

import numpy as np

from joulefl.core.records import Floats, Ints, Score

#: Maps positions in the test set to each one's margin: its true class's lead, positive if it is right.
Margins = Callable[[Ints], Floats]

#: A sample rules the target out when it misses by this many standard errors.
_MISS_SIGMAS = 4.0
_SAMPLE_STEP, _PROOF_STEP = 128, 32


def sampled_accuracy(margins: Margins, count: int, target: float) -> Score:
    """Score samples in their (random) order, and stop once those so far plainly miss the target."""
    right = 0
    for start in range(0, count, _SAMPLE_STEP):
        seen = min(start + _SAMPLE_STEP, count)
        right += int(np.sum(margins(np.arange(start, seen)) > 0))
        error = math.sqrt(target * (1 - target) / seen * (1 - seen / count))
        if (right + 1) / seen < target - _MISS_SIGMAS * error:
            break
    return Score(right / seen, seen)


def accuracy_if_met(margins: Margins, last_margins: Floats, target: float) -> Score | None:
    """Return the accuracy on all samples if it meets the target, and None as soon as it cannot.

    The samples that were hardest last time go first, so a miss shows after few. The order changes only the
    time taken, never the answer. `last_margins` is updated in place.
    """
    count, wrong = len(last_margins), 0
    order = np.argsort(last_margins, kind="stable")
    for start in range(0, count, _PROOF_STEP):
        positions = order[start : start + _PROOF_STEP]
        now = margins(positions)
        wrong += int(np.sum(~(now > 0)))
        last_margins[positions] += (np.nan_to_num(now) - last_margins[positions]) / 2
        if (count - wrong) / count < target:
            return None
    return Score((count - wrong) / count, count)
