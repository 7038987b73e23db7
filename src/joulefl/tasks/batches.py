"""Read batches and labels from a torch dataset."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from joulefl.core.records import Ints
from joulefl.tasks.structure import leaves, moved

Collate = Callable[[Any], Any] | None

#: A regression's targets are cut into this many ranges, which partitions then treat as classes.
_RANGES = 10
_COLLATE_HINT = "give the Task a collate function that makes (inputs, targets) from a list of items"


@dataclass(frozen=True)
class Part:
    """Some of a dataset's samples."""

    data: Any
    indices: Ints

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, which: Any) -> "Part":
        return Part(self.data, self.indices[which])

    def draw(self, generator: np.random.Generator, most: int | None) -> "Part":
        """Return at most `most` of the samples, none twice."""
        if most is None:
            return self
        return Part(self.data, generator.choice(self.indices, min(most, len(self)), replace=False))

    def batch(self, generator: np.random.Generator, size: int, distinct: bool) -> "Part":
        """Return `size` samples. Where samples meet, they should be `distinct`, if there are enough."""
        count = len(self.indices)
        if distinct and size <= count:
            return self[generator.choice(count, size, replace=False)]
        return self[generator.integers(count, size=size)]

    def fetch(self, collate: Collate, device: torch.device | None = None) -> tuple[Any, Any]:
        """Return the inputs and the targets as one batch, as a `DataLoader` would."""
        data = self.data
        if type(data) is TensorDataset and collate is None:
            rows = torch.from_numpy(self.indices)
            batch = [
                tensor.index_select(0, rows if tensor.is_cpu else rows.to(tensor.device))
                for tensor in data.tensors
            ]
        else:
            read = getattr(data, "__getitems__", None) or (lambda indices: [data[i] for i in indices])
            batch = (collate or _stacked)(read(self.indices.tolist()))
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise TypeError(f"each item of a dataset should be a pair, (input, target); or {_COLLATE_HINT}")
        return (batch[0], batch[1]) if device is None or device.type == "cpu" else moved(tuple(batch), device)


def _stacked(items: list[Any]) -> Any:
    try:
        return default_collate(items)
    except (RuntimeError, TypeError) as error:
        raise TypeError(f"the items do not stack, so {_COLLATE_HINT}. ({error})") from None


def arrays(nest: Any) -> list[NDArray[Any]]:
    """Return the numbers and the text in a nest, as arrays."""
    found = []
    for leaf in leaves(nest):
        if isinstance(leaf, Tensor):
            found.append(to_numpy(leaf))
        elif isinstance(leaf, str | bytes):
            found.append(np.frombuffer(leaf.encode() if isinstance(leaf, str) else leaf, np.uint8))
        elif isinstance(leaf, Number) or hasattr(leaf, "__array_interface__"):
            found.append(np.asarray(leaf))
    return [array for array in found if array.dtype.kind in "biuf"]


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """Return a tensor's values exactly, in a type that NumPy and safetensors have."""
    tensor = tensor.detach().cpu().to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    elif tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
        tensor = tensor.float()
    return tensor.numpy()


def labels(data: Any, collate: Collate) -> NDArray[Any]:
    """Return a class for each sample, for the partitions that go by class."""
    targets: Any
    if type(data) is TensorDataset and collate is None:
        targets = to_numpy(data.tensors[1])
    elif len(getattr(data, "targets", ())) == len(data):
        targets = data.targets
    else:
        targets = [Part(data, np.array([index])).fetch(collate)[1] for index in range(len(data))]
    if isinstance(targets, Tensor | np.ndarray) and targets.ndim == 1:
        values = np.asarray(targets)
    else:
        values = np.array([_label(target) for target in targets])
    if values.dtype.kind == "f" and len(np.unique(values)) > _RANGES and (values % 1 != 0).any():
        return np.searchsorted(np.quantile(values, np.arange(1, _RANGES) / _RANGES), values)
    return values


def _label(target: Any) -> Any:
    """Of several classes, as in a text, take the commonest; of several scores, the highest's place."""
    if not (parts := arrays(target)):
        raise TypeError("a target holds no number to take as its class: set task.partition to iid or unequal")
    row = next((part for part in parts if part.dtype.kind != "f"), parts[0]).ravel()
    if row.size <= 1:
        return row.sum()
    if row.dtype.kind == "f" or np.isin(row, (0, 1)).all():
        return row.argmax()
    return np.bincount(row[row >= 0], minlength=1).argmax()  # Padding is negative.
