"""The parts of a torch task's identity that its model and its data give."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from joulefl.core.identity import digest
from joulefl.tasks.batches import arrays, to_numpy
from joulefl.tasks.factory import seeded
from joulefl.tasks.flat_module import stored_tensors

#: Of a dataset that makes its items one by one, at most this many are read, or this many numbers.
_MOST_ITEMS, _MOST_NUMBERS = 2048, 4_000_000


def model_identity(module: nn.Module) -> dict[str, str]:
    """Return the digests of the "model", its layers and shapes, and of its initial and frozen "weights"."""
    tensors = stored_tensors(module)
    layers = [type(layer).__name__ for layer in module.modules() if layer.__module__.startswith("torch.nn.")]
    trained = [name for name, tensor in module.named_parameters() if tensor.requires_grad]
    shapes = [(name, *tensor.shape) for name, tensor in tensors.items()]
    values = (
        to_numpy(tensor) for name, tensor in tensors.items() if not name.endswith("num_batches_tracked")
    )
    return {"model": digest(repr([layers, trained, shapes])), "weights": digest("", values)}


def data_identity(*datasets: Any) -> str:
    """Return the digest of datasets: all their `tensors`, or else their `targets` and some items."""
    return digest(repr([*map(len, datasets)]), (array for data in datasets for array in _contents(data)))


def _contents(data: Any) -> list[NDArray[Any]]:
    if isinstance(getattr(data, "tensors", None), tuple):
        return arrays(data.tensors)
    targets = [np.ravel(array) for array in arrays(getattr(data, "targets", None))]
    first, again = (_items(data, 16) for _ in range(2))
    if digest("", first) != digest("", again):  # It is augmented by a generator of its own.
        return _by_kind(targets)
    each = max(sum(array.size for array in first) / min(len(data), 16), 1)
    return _by_kind(targets) + _items(data, int(np.clip(_MOST_NUMBERS / each, 16, _MOST_ITEMS)))


def _items(data: Any, most: int) -> list[NDArray[Any]]:
    indices = np.linspace(0, len(data) - 1, min(most, len(data))).round().astype(int).tolist()
    with seeded(0):
        return _by_kind([array.ravel() for index in indices for array in arrays(data[index])])


def _by_kind(rows: list[NDArray[Any]]) -> list[NDArray[Any]]:
    """Join the floats, and join the whole numbers."""
    groups = ([row for row in rows if (row.dtype.kind == "f") == real] for real in (True, False))
    return [np.concatenate(group) for group in groups if group]
