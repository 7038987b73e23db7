"""Two ways to learn that a mean over samples misses its target without scoring every test sample.

Scoring, not training, is most of a simulation's running time, and all tests but the last are misses.
"""

import math
from collections.abc import Callable

import numpy as np

from joulefl.core.records import Floats, Ints, Score

#: Maps positions in the test set to each one's score, where higher is better.
Scores = Callable[[Ints], Floats]

#: A sample rules the target out when it misses by this many standard errors.
_MISS_SIGMAS = 4.0
_SAMPLE_STEP, _PROOF_STEP = 128, 32


def sampled_mean(scores: Scores, count: int, target: float) -> Score:
    """Score samples in their (random) order, and stop once those so far plainly miss the target.

    Scores from a to b whose mean is t have a variance of at most (b − t)(t − a): Bhatia and Davis's bound.
    """
    seen = np.zeros(0)
    for start in range(0, count, _SAMPLE_STEP):
        seen = np.append(seen, scores(np.arange(start, min(start + _SAMPLE_STEP, count))))
        low, high, size = min(seen.min(), target), max(seen.max(), target), len(seen)
        error = math.sqrt((high - target) * (target - low) / size * (1 - size / count))
        if seen.mean() + (high - low) / size < target - _MISS_SIGMAS * error:
            break
    return Score(float(seen.mean()), len(seen))


def mean_if_met(scores: Scores, last_scores: Floats, target: float, ceiling: float) -> Score | None:
    """Return the mean of all scores if it meets the target, and None as soon as it cannot.

    The samples that were hardest last time go first, so a miss shows after few. The order changes only the
    time taken, never the answer. `last_scores` is updated in place.
    """
    best = np.full(len(last_scores), float(ceiling))
    order = np.argsort(last_scores, kind="stable")
    for positions in np.split(order, range(_PROOF_STEP, len(order), _PROOF_STEP)):
        best[positions] = scores(positions)
        last_scores[positions] += (best[positions] - ceiling - last_scores[positions]) / 2
        if best.mean() < target:
            return None
    return Score(float(best.mean()), len(best))
