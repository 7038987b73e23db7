"""Read batches and labels from a torch dataset."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.data import TensorDataset, default_collate

from joulefl.core.records import Ints

#: A regression's targets are cut into this many ranges, which partitions then treat as classes.
_RANGES = 10


@dataclass(frozen=True)
class Part:
    """Some of a dataset's samples."""

    data: Any
    indices: Ints

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, which: Any) -> "Part":
        return Part(self.data, self.indices[which])

    def draw(self, generator: np.random.Generator, most: int) -> "Part":
        """Return at most `most` of the samples, none twice."""
        return Part(self.data, generator.choice(self.indices, min(most, len(self)), replace=False))

    def fetch(self, collate: Callable[[Any], Any] | None, device: torch.device) -> tuple[Any, Any]:
        """Return the inputs and the targets as one batch, as a `DataLoader` would."""
        data = self.data
        if type(data) is TensorDataset and collate is None:
            batch = data[torch.from_numpy(self.indices)]
        else:
            read = getattr(data, "__getitems__", None) or (lambda indices: [data[i] for i in indices])
            batch = (collate or default_collate)(read(self.indices.tolist()))
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise TypeError("each item of a dataset should be a pair: (input, target)")
        return (batch[0], batch[1]) if device.type == "cpu" else moved(tuple(batch), device)


def moved(batch: Any, device: torch.device | str) -> Any:
    """Return a batch on a device, without its gradient."""
    if isinstance(batch, Tensor):
        return batch.detach().to(device)
    return tree_map_only(Tensor, lambda tensor: moved(tensor, device), batch)


def rows(batch: Any, index: int) -> Any:
    """Return one sample of a batch, as a batch of one."""
    return tree_map_only(Tensor, lambda tensor: tensor[index : index + 1], batch)


def joined(batches: list[Any]) -> Any:
    """Return batches as one. A model that squeezes its output leaves a batch of one with no first axis."""
    return tree_map(lambda *tensors: torch.cat(torch.atleast_1d(tensors)), *batches)


def labels(data: Any) -> Ints:
    """Return a class for each sample: its target, the largest of several, or the decile of a real one."""
    if type(data) is TensorDataset:
        targets: Any = data.tensors[1]
    elif len(getattr(data, "targets", ())) == len(data):
        targets = data.targets
    else:
        targets = [np.asarray(data[index][1]) for index in range(len(data))]
    table = np.asarray(targets).reshape(len(data), -1)
    values = table.argmax(axis=1) if table.shape[1] > 1 else table[:, 0]
    if values.dtype.kind == "f" and len(np.unique(values)) > _RANGES:
        return np.searchsorted(np.quantile(values, np.arange(1, _RANGES) / _RANGES), values)
    return values
