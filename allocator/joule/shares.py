"""Whose turn it is, and how much each reply counts, so that every sample counts alike over time.

Each device has a queue F of the weight that it is owed. A round hands out a weight of 1, and adds to each
queue that device's share of all the samples. The queues stay bounded, so each device's mean weight tends to
its share, however seldom a costly device is chosen and whenever it is online.
"""

import numpy as np

from joulefl.core.records import Floats, Ints

#: An absent device is owed at most this many rounds of its share. The model has forgotten older rounds.
_MOST_ROUNDS = 40
#: A reply counts at least this much of its device's share, and at most this many times an equal part.
_LEAST_WEIGHT, _MOST_WEIGHT = 0.25, 3.0


def by_claim(owed: Floats, waited: Floats, shares: Floats, costs: Floats) -> Ints:
    """Return the order in which to take devices.

    A device gets turns in proportion to share / √cost, which gives the least variance for the cost.
    """
    claims = np.maximum(owed - owed.min(), shares * waited)
    return np.argsort(-claims / np.sqrt(costs), kind="stable")


def weights(owed: Floats, shares: Floats, taken: Floats) -> Floats:
    """Return the weights that leave the queues of those `taken` (1 or 0, [..., device]) level.

    That is the least drift Σ(F − w)² for Σw = 1, but for the bounds on a weight.

    >>> weights(np.array([0.9, 0.5, 0.1]), np.full(3, 1 / 3), np.array([1.0, 1.0, 0.0])).round(2).tolist()
    [0.7, 0.3, 0.0]
    """
    count = taken.sum(axis=-1, keepdims=True)
    level = ((taken * owed).sum(axis=-1, keepdims=True) - 1) / count
    bounded = taken * np.clip(
        owed - level, _LEAST_WEIGHT * shares, _MOST_WEIGHT * np.maximum(shares, 1 / count)
    )
    return bounded / bounded.sum(axis=-1, keepdims=True)


def after_round(owed: Floats, shares: Floats, devices: Ints, given: Floats) -> Floats:
    """Return the queues once `devices` have had the weights `given`. Their sum stays the same."""
    owed = owed.copy()
    owed[devices] -= given / given.sum()
    due = shares * (owed < np.maximum(_MOST_ROUNDS * shares, 1))
    return owed + due / due.sum() if due.any() else owed
