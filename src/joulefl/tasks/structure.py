"""Move, cut and join what a model takes and returns: tensors in any nest of tuples, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from joulefl.core.records import Ints


def leaves(nest: Any) -> Iterator[Any]:
    """Yield whatever is not itself a nest."""
    if (children := _children(nest)) is None:
        yield nest
    else:
        for child in children.values():
            yield from leaves(child)


def mapped(change: Callable[[Tensor], Any], nest: Any) -> Any:
    """Return a nest with each of its tensors changed."""
    if isinstance(nest, Tensor):
        return change(nest)
    children = _children(nest)
    return (
        _rebuilt(nest, {key: mapped(change, child) for key, child in children.items()}) if children else nest
    )


def moved(nest: Any, device: torch.device | str) -> Any:
    """Return a nest on a device. What has a `to`, such as a packed sequence or a graph, moves itself."""
    if hasattr(nest, "to"):
        return nest.to(device)
    children = _children(nest)
    return (
        _rebuilt(nest, {key: moved(child, device) for key, child in children.items()}) if children else nest
    )


def detached(nest: Any) -> Any:
    """Return a nest on the processor, without its gradient."""
    return mapped(lambda tensor: tensor.detach().cpu(), nest)


class Axes:
    """Where the samples lie in a batch, found from one sample repeated twice and three times.

    A part with no single axis of samples, such as a cache or a batch's mean, becomes None when batches are
    cut or joined. Code that reads it then fails, where a guess would give a wrong number.

    >>> axes = Axes({"state": torch.zeros(1, 2, 8)}, {"state": torch.zeros(1, 3, 8)})
    >>> axes.join([{"state": torch.zeros(1, 5, 8)}, {"state": torch.zeros(1, 4, 8)}])["state"].shape
    torch.Size([1, 9, 8])
    """

    def __init__(self, two: Any, three: Any) -> None:
        self._axis: int | None = None
        self._rows_per_sample = 1
        self._children: dict[Any, Axes] | None = None
        self._is_list = False
        if isinstance(two, Tensor | np.ndarray):
            grown = [axis for axis, size in enumerate(two.shape) if (size,) != three.shape[axis : axis + 1]]
            if len(grown) == 1 and _lie_in_turn(two, three, grown[0]):
                self._axis, self._rows_per_sample = grown[0], two.shape[grown[0]] // 2
        elif (fewer := _children(two)) is not None and (more := _children(three)) is not None:
            if fewer.keys() == more.keys():
                self._children = {key: Axes(fewer[key], more[key]) for key in fewer}
            self._is_list = isinstance(two, list | tuple) and (len(fewer), len(more)) == (2, 3)

    def take(self, batch: Any, rows: Ints, count: int) -> Any:
        """Return some `rows` of a batch of `count` samples."""
        if self._children is not None:
            parts = _children(batch) or {}
            return _rebuilt(
                batch, {k: axes.take(parts[k], rows, count) for k, axes in self._children.items()}
            )
        if self._is_list:
            return [batch[row] for row in rows]
        each = self._rows_per_sample
        if self._axis is None or batch.shape[self._axis] != count * each:
            return None
        return batch[(slice(None),) * self._axis + ((rows[:, None] * each + np.arange(each)).ravel(),)]

    def join(self, batches: Sequence[Any]) -> Any:
        """Return batches as one."""
        if self._children is not None:
            parts = [_children(batch) or {} for batch in batches]
            joined = {key: axes.join([part[key] for part in parts]) for key, axes in self._children.items()}
            return _rebuilt(batches[0], joined)
        if self._is_list:
            return list(chain(*batches))
        if (axis := self._axis) is None or len({(b.shape[:axis], b.shape[axis + 1 :]) for b in batches}) > 1:
            return None
        return (
            torch.cat(list(batches), axis)
            if isinstance(batches[0], Tensor)
            else np.concatenate(batches, axis)
        )


def _lie_in_turn(two: Any, three: Any, axis: int) -> bool:
    """A sample may have several rows, as flattened tokens do. Then they must lie next to each other."""
    if (two.shape[axis], three.shape[axis]) == (2, 3):
        return True
    if not isinstance(two, Tensor) or 3 * two.shape[axis] != 2 * three.shape[axis]:
        return False
    return torch.allclose(two, three.narrow(axis, 0, two.shape[axis]), atol=1e-5)


def _children(nest: Any) -> dict[Any, Any] | None:
    if isinstance(nest, Mapping):
        return dict(nest)
    if isinstance(nest, list | tuple):
        return dict(enumerate(nest))
    if dataclasses.is_dataclass(nest):
        return {field.name: getattr(nest, field.name) for field in dataclasses.fields(nest)}
    return None


def _rebuilt(like: Any, children: dict[Any, Any]) -> Any:
    if isinstance(like, list | tuple):
        return getattr(type(like), "_make", type(like))(children.values())
    nest = copy.copy(like)
    for key, child in children.items():
        if isinstance(like, Mapping):
            nest[key] = child
        else:
            object.__setattr__(nest, key, child)  # The dataclass may be frozen.
    return nest
