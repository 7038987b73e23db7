"""Tell by experiment whether a loss or a metric is a mean over samples.

An untrained model and a device with one class can make F1 look constant. So the outputs and the targets of a
real batch are replaced by random ones of the same form.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from joulefl.tasks.factory import seeded
from joulefl.tasks.metrics import Scored
from joulefl.tasks.structure import Axes, leaves, mapped

#: The made-up batch has this many samples, or fewer if it would hold more than `_MOST_NUMBERS`.
_SAMPLES, _MOST_NUMBERS = 64, 4_000_000


def agrees(whole: float, parts: Sequence[float], sizes: Sequence[int]) -> bool:
    """Return whether a batch's value is the mean of those of its parts, to rounding.

    >>> agrees(0.25, [1.0, 0.0], [1, 3]), agrees(0.5, [1.0, 0.0], [1, 3])
    (True, False)
    """
    error = abs(whole - float(np.average(parts, weights=sizes)))
    allowed = float(1e-3 * np.ptp(parts) + 1e-5 * np.abs(parts).max()) if np.isfinite(parts).all() else -1
    return error <= allowed


def is_mean(
    function: Callable[..., Any], axes: Axes, batch: Scored, count: int, relabel: bool = True
) -> bool | None:
    """Return None if there is no telling: the function fails on parts of a batch, or is always the same."""
    verdict = None
    with suppress(Exception), seeded(0):  # The batch may not be one that can be cut.
        for whole, parts, sizes in made_up_splits(axes, batch, count, relabel):
            with suppress(Exception):  # What is made up may be out of the function's range.
                value, values = float(function(*whole)), [float(function(*part)) for part in parts]
                if math.isfinite(value) and not agrees(value, values, sizes):
                    return False
                verdict = verdict or (math.isfinite(value) and len(set(values)) > 1) or None
    return verdict


def made_up_splits(
    axes: Axes, batch: Scored, count: int, relabel: bool = True
) -> Iterator[tuple[Scored, list[Scored], list[int]]]:
    """Yield batches like one of `count` samples, each with its uneven parts and their sizes."""
    numbers = sum(tensor.numel() for tensor in _tensors(batch)) / count
    size = int(np.clip(_MOST_NUMBERS / max(numbers, 1), 8, _SAMPLES))
    outputs, targets = axes.take(batch, np.arange(size) % count, count)
    scale = max([float(t.double().abs().mean()) for t in _tensors(targets)], default=1.0)
    widths = {width for tensor in _tensors(outputs)[:1] for width in tensor.shape[1:2] + tensor.shape[-1:]}
    for classes in (0, *sorted({2, *widths} - {0, 1})) if relabel else (0,):
        for draw in (torch.rand_like, torch.randn_like, lambda t: scale * (1 + torch.randn_like(t)).abs()):
            made_up = (
                mapped(lambda t, draw=draw: draw(t.float()) if t.is_floating_point() else t, outputs),  # type: ignore[misc]
                mapped(partial(_relabelled, classes), targets),
            )
            for sizes in ([2, 3], [2, size // 4, size - size // 4 - 2]):
                rows = np.arange(sum(sizes))
                parts = [axes.take(made_up, part, size) for part in np.split(rows, np.cumsum(sizes)[:-1])]
                yield axes.take(made_up, rows, size), parts, sizes


def _relabelled(classes: int, target: Tensor) -> Tensor:
    """Return the target itself for 0 `classes`. Negative labels mark padding, so they stay."""
    if not classes or target.is_complex():
        return target
    if target.dtype == torch.bool or (target.is_floating_point() and ((target == 0) | (target == 1)).all()):
        return torch.randint(2, target.shape).to(target.dtype)
    if target.is_floating_point():
        return target.nan_to_num(0, 0, 0) * (0.5 + torch.rand_like(target) / 2)
    return torch.where(target < 0, target, torch.randint(classes, target.shape).to(target.dtype))


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(nest) if isinstance(leaf, Tensor)]
