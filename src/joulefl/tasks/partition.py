"""Split training data into the server's validation pool and one shard for each device."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from joulefl.core import rng
from joulefl.core.errors import InputError
from joulefl.core.records import Floats, Ints
from joulefl.core.scenario import Scenario

_VALIDATION_SHARE = 0.1
_MAX_VALIDATION_SAMPLES = 5000


@dataclass(frozen=True)
class Split:
    """Indices into the training data. No sample is in two places, and no shard is empty."""

    validation: Ints
    shards: list[Ints]


def split(scenario: Scenario, size: int, read_labels: Callable[[], Ints]) -> Split:
    """Return the split of `size` samples. `read_labels` is called only if the partition goes by class."""
    task, count = scenario.task, scenario.devices.count
    generator = rng.generator(scenario.run.seed, "partition")
    held_out = min(max(int(size * _VALIDATION_SHARE), 1), _MAX_VALIDATION_SAMPLES)
    validation, pool = np.split(generator.permutation(size), [held_out])
    if len(pool) < count:
        raise InputError(f"devices.count = {count}, but only {len(pool)} training samples are left to share")
    if task.partition == "iid":
        return Split(validation, np.array_split(pool, count))
    first, rest = np.split(pool, [count])  # One sample for each device, so that none is left without.
    if task.partition == "unequal":
        parts = _cut(rest, generator.lognormal(0, task.size_sigma, count))
    elif task.partition == "dirichlet":
        labels, alphas = read_labels()[rest], np.full(count, task.dirichlet_alpha)
        by_class = [_cut(rest[labels == label], generator.dirichlet(alphas)) for label in np.unique(labels)]
        parts = [np.concatenate([rest[:0], *(cuts[device] for cuts in by_class)]) for device in range(count)]
    else:
        total = min(count * task.shards_per_device, len(pool))
        slices = np.array_split(pool[np.argsort(read_labels()[pool], kind="stable")], total)
        hands = np.array_split(generator.permutation(total), count)
        return Split(validation, [np.concatenate([slices[i] for i in hand]) for hand in hands])
    return Split(validation, [np.append(part, own) for part, own in zip(parts, first, strict=True)])


def _cut(indices: Ints, shares: Floats) -> list[Ints]:
    return np.split(indices, np.round(np.cumsum(shares / shares.sum())[:-1] * len(indices)).astype(int))
