"""Divide a device's own samples into training, validation and test, so that none changes sides later.

A sample's side follows from its content, so rows may be added, dropped or reordered. Content is no guide
where it is augmented at random, or scaled by the statistics of all the rows. Then the side follows from the
sample's position, which holds as long as new rows come last. So it does for overlapping windows of a series.
They are held out in runs, since a model that has trained on a window's neighbours has all but seen it.
So is a dataset that is too slow to read whole.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import TensorDataset

from joulefl.core.records import Floats, Ints
from joulefl.tasks.batches import Part, arrays, to_numpy

#: A device holds out one sample in this many for validation, and as many for the test.
_ONE_IN = 10
#: At most this many numbers of each of a sample's tensors are looked at.
_COLUMNS = 64
#: Overlap is judged on the first rows: each of so many against the next, and against the one so many later.
_NEIGHBOURS = 8
#: The first n windows of a series make this many times the cube root of n runs.
_RUNS = 8
#: A dataset is too slow to read whole if it has more than so many rows, and each takes longer than this.
_FEW_ROWS, _SLOW_READ_S = 64, 0.1


@dataclass(frozen=True)
class Holdings:
    train: Part
    validation: Part
    test: Part


def hold_out(parts: Sequence[Part], rule: str, key: int) -> Holdings:
    """Divide a device's dataset, or the first of its (train, test) pair. `rule` is `task.hold_out`."""
    own, *given = parts
    if rule == "shuffled":
        own = own[np.random.default_rng(key).permutation(len(own))]
        sides = np.arange(len(own)) // max(len(own) // _ONE_IN, 1) + 2 * (len(own) < 3)
    else:
        sides = _sides(own)
    if given:
        return Holdings(own[sides > 0], own[sides == 0], given[0])
    return Holdings(own[sides > 1], own[sides == 0], own[sides == 1])


def _sides(samples: Part) -> Ints:
    """Return a number below `_ONE_IN` for each sample. Each ten samples that are alike get one of each."""
    if _is_slow(samples.data, len(samples)) or _overlap(samples.data, len(samples)):
        return 3 * (_RUNS * np.cbrt(np.arange(len(samples)) + 0.5)).astype(np.int64) % _ONE_IN
    keys = np.zeros(len(samples), np.uint64)
    tables = _tables(samples.data) if len(samples) else []
    for table in [] if any(map(_is_scaled_by_itself, tables)) else tables:
        weights = _mixed(np.arange(1, table.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
        keys = _mixed(keys + table.astype(np.float32).view(np.uint32).astype(np.uint64) @ weights)
    order = np.argsort(keys, kind="stable")
    earlier_alike = np.empty(len(keys), np.int64)
    earlier_alike[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    tens, places = np.divmod(earlier_alike, _ONE_IN)
    return (3 * places + (_mixed(keys + tens.astype(np.uint64)) >> np.uint64(32)).astype(np.int64)) % _ONE_IN


def _is_slow(data: Any, rows: int) -> bool:
    """One quick read decides, since a cold cache or a busy machine can only make a read slower."""

    def read_s(index: int) -> float:
        began_s = monotonic()
        data[index]
        return monotonic() - began_s

    return rows > _FEW_ROWS and all(read_s(index) > _SLOW_READ_S for index in range(5))


def _overlap(data: Any, rows: int) -> bool:
    """Return whether a row repeats far more of the row before it than of an earlier one, as windows do."""
    if rows < 2 * _NEIGHBOURS:
        return False
    triples = []
    for index in range(2 * _NEIGHBOURS):
        numbers = np.concatenate([np.zeros(0), *map(np.ravel, arrays(data[index]))])
        if len(numbers) < _NEIGHBOURS:
            return False
        triples.append(numbers[:-2] + np.e * numbers[1:-1] + np.pi * numbers[2:])
    near, far = (
        sum(np.isin(triples[row + gap], triples[row], invert=True).mean() for row in range(_NEIGHBOURS))
        for gap in (1, _NEIGHBOURS)
    )
    return near < 0.6 * far


def _tables(data: Any) -> list[NDArray[Any]]:
    """Return [sample, number] for each tensor of a sample, or nothing if they differ from read to read."""
    if type(data) is TensorDataset:
        return [_thinned(to_numpy(tensor).reshape(len(data), -1)) for tensor in data.tensors]
    if hasattr(data, "class_to_idx") and hasattr(data, "samples"):  # torchvision's folders: the files' names.
        rows = [arrays("/".join(Path(path).parts[-2:]).encode()[-_COLUMNS:]) for path, _ in data.samples]
    else:
        if not np.array_equal(_first_numbers(data), _first_numbers(data), equal_nan=True):
            return []
        rows = [[_thinned(part.ravel()).copy() for part in arrays(data[i])] for i in range(len(data))]
    tables = []
    for parts in zip_longest(*rows, fillvalue=np.zeros(0)):
        tables.append(table := np.zeros((len(parts), max(map(len, parts))), np.float32))
        for row, part in zip(table, parts, strict=True):
            row[: len(part)] = part
    return tables


def _first_numbers(data: Any) -> Floats:
    items = [data[index] for index in range(min(len(data), 16))]
    return np.concatenate([np.zeros(0), *map(np.ravel, arrays(items))])


def _thinned(numbers: NDArray[Any]) -> NDArray[Any]:
    return numbers[..., :: -(-numbers.shape[-1] // _COLUMNS) or 1]


def _is_scaled_by_itself(table: NDArray[Any]) -> bool:
    """Look for the exact marks of standardising, by column or as a whole, and of min-max scaling."""
    rows, columns = table.shape
    if table.dtype.kind != "f" or rows < 3 or not (table[:_COLUMNS] % 1).any():
        return False
    with np.errstate(all="ignore"):
        means = table.mean(0, np.float64)
        squares = np.einsum("ij,ij->j", table, table, dtype=np.float64) / rows
        if _is_standard(means, squares, rows).sum() >= min(columns, 2):
            return True
        if _is_standard(means.mean(), squares.mean(), table.size):
            return True
    spans_unit = np.allclose(table.min(0), 0, atol=1e-6) and np.allclose(table.max(0), 1, atol=1e-6)
    return bool(spans_unit and np.median((table > 1 - 1e-6).sum(0)) <= 2)  # Pixels reach 1 again and again.


def _is_standard(mean: Any, square: Any, count: int) -> Any:
    """Numbers that were merely drawn with a mean of 0 and a variance of 1 come so near once in 100,000."""
    off = np.minimum(abs(square - 1), abs(square - (1 - 1 / count)))
    return (abs(mean) < 1e-3 / count**0.5) & (off < 1e-2 / count**0.5)


def _mixed(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return well-mixed bits, by the last step of SplitMix64."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))
