"""Whose turn it is, and how much each reply counts, so that every sample counts alike over time.

Each device has a queue F of the weight that it is owed. A round hands out a weight of 1, and adds to each
queue that device's share of all the samples. The queues stay bounded, so each device's mean weight tends to
its share, however seldom a costly device is chosen and whenever it is online.
"""

import numpy as np

from joulefl.core.records import Bools, Floats, Ints

#: An absent device is owed at most this many rounds of its share, or what earns it a whole round.
#: The model has forgotten older rounds.
_MOST_ROUNDS = 40
#: A reply counts at least this much of its device's share, and at most this many times an equal part.
_LEAST_WEIGHT, _MOST_WEIGHT = 0.25, 3.0
#: The part of a debt that one turn repays.
_REPAID = 0.25
_PATIENT_TURNS = 2.0


def turns_owed(owed: Floats, waited: Floats, shares: Floats, count: float) -> Floats:
    """Return what each device is owed, in turns of a round that takes about `count` devices."""
    return count * np.maximum(owed - owed.min(), shares * waited)


def by_claim(turns: Floats, costs: Floats) -> Ints:
    """Return the order in which to take devices that are owed so many turns.

    A device gets turns in proportion to share / √cost, which gives the least variance for the cost. Once it
    is owed a few turns its claim grows exponentially, so that no cost keeps it out.
    """
    claims = np.log(turns / np.sqrt(costs) + 1e-300) + 2 * np.maximum(turns - _PATIENT_TURNS, 0)
    return np.argsort(-claims, kind="stable")


def weights(owed: Floats, shares: Floats, taken: Bools) -> Floats:
    """Return the weights of the devices `taken` ([..., device]).

    Turns go by share, so weights are equal, but for a device whose share exceeds what a turn in every round
    would give it. Uneven weights add noise, so what one is owed more than the others is repaid in parts.

    >>> weights(np.array([0.9, 0.1, 0.0]), np.full(3, 1 / 3), np.arange(3) < 2).round(2).tolist()
    [0.6, 0.4, 0.0]
    """
    count = taken.sum(axis=-1, keepdims=True)
    large = taken & (shares * count > 1)
    rest = 1 - (large * shares).sum(axis=-1, keepdims=True)
    usual = np.maximum(shares, rest / np.maximum(count - large.sum(axis=-1, keepdims=True), 1))
    more_owed = owed - (taken * owed).sum(axis=-1, keepdims=True) / count
    bounded = taken * np.clip(
        usual + _REPAID * more_owed, _LEAST_WEIGHT * shares, _MOST_WEIGHT * np.maximum(shares, 1 / count)
    )
    return bounded / bounded.sum(axis=-1, keepdims=True)


def after_round(owed: Floats, shares: Floats, devices: Ints, given: Floats) -> Floats:
    """Return the queues once `devices` have had the weights `given`. Their sum stays the same."""
    owed = owed.copy()
    owed[devices] -= given / given.sum()
    due = shares * (owed < np.maximum(_MOST_ROUNDS * shares, 1 / _REPAID))
    return owed + due / due.sum() if due.any() else owed
