"""The built-in image data sets: the shipped sample of MNIST, folders of idx files, and torchvision's."""

import gzip
import struct
import zlib
from collections.abc import Callable
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from joulefl.core.errors import InputError
from joulefl.tasks.cnn import CYCLES_PER_PIXEL, accuracy, make_cnn
from joulefl.tasks.task import Task

_SAMPLE = Path(__file__).parent / "data" / "mnist-sample.npz"
_TORCHVISION = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}
DATASETS = ("mnist-sample", *_TORCHVISION)
_IDX_NAMES = [f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]

#: Training images (N×C×H×W) and labels, then test images and labels.
Arrays = tuple[NDArray[np.uint8], ...]


class Images:
    """Images kept as bytes, read on first use and served as floats in [0, 1]. An index may be an array."""

    def __init__(self, read: Callable[[], Arrays], classes: tuple[int, ...]) -> None:
        self._read, self._classes = read, classes

    @cached_property
    def tensors(self) -> tuple[Tensor, Tensor]:
        images, labels = self._read()
        if self._classes:
            kept = np.isin(labels, self._classes)
            images, labels = images[kept], np.argmax(labels[kept, None] == self._classes, axis=1)
        return torch.from_numpy(images), torch.from_numpy(labels).long()

    @property
    def targets(self) -> Tensor:
        return self.tensors[1]

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        return self.tensors[0][index] / 255, self.targets[index]

    __getitems__ = __getitem__


def image_task(
    dataset: str = "mnist-sample", data_dir: Path | None = None, classes: tuple[int, ...] = ()
) -> Task:
    """Return the papers' CNN on a public data set, or on some of its `classes`, numbered from 0."""
    read = cache(partial(_load, dataset, data_dir))
    channels, side = read()[0].shape[1:3] if data_dir else (3, 32) if dataset == "cifar10" else (1, 28)
    return Task(
        model=partial(make_cnn, channels, side, len(classes) or 10),
        loss=torch.nn.functional.cross_entropy,
        metric=accuracy,
        train=Images(lambda: read()[:2], classes),
        test=Images(lambda: read()[2:], classes),
        cycles_per_sample=CYCLES_PER_PIXEL * side**2,
        ceiling=1.0,
        collate=lambda batch: (batch[0].to(memory_format=torch.channels_last), batch[1]),  # It is faster.
        thread_safe=True,
        min_batch=1,  # As in the papers. See task.blend_norms.
    )


def _load(dataset: str, folder: Path | None) -> Arrays:
    if dataset == "mnist-sample":
        with np.load(_SAMPLE) as sample:
            return tuple(sample[f"{p}_{kind}"] for p in ("train", "test") for kind in ("images", "labels"))
    if folder is None:
        return _from_torchvision(dataset, Path(torch.hub.get_dir()).parent / "datasets", download=True)
    if not folder.is_dir():
        raise InputError(f"task.data_dir: {folder} is not a folder")
    if dataset == "cifar10":
        return _from_torchvision(dataset, folder, download=False)
    raw = folder / _TORCHVISION[dataset] / "raw"
    paths = [_find_idx(raw if raw.is_dir() else folder, name) for name in _IDX_NAMES]
    return _from_idx(tuple((path, path.stat().st_mtime_ns) for path in paths))


def _find_idx(folder: Path, name: str) -> Path:
    """Find a file as mirrors and unzippers spell it: gzipped or not, in any case, with .idx or -idx."""
    for path in sorted(folder.iterdir()):
        if path.is_file() and path.name.lower().removesuffix(".gz").replace(".idx", "-idx") == name:
            return path
    raise InputError(f"task.data_dir: {folder} has no {name} or {name}.gz")


@lru_cache(maxsize=1)
def _from_idx(stamped_paths: tuple[tuple[Path, int], ...]) -> Arrays:
    paths = [path for path, _ in stamped_paths]
    arrays = [_read_idx(path, dimensions) for path, dimensions in zip(paths, (3, 1, 3, 1), strict=True)]
    for images, labels, path in ((arrays[0], arrays[1], paths[1]), (arrays[2], arrays[3], paths[3])):
        if len(images) != len(labels) or not len(labels) or labels.max() > 9:
            raise InputError(f"{path}: expected a label from 0 to 9 for each of the {len(images)} images")
        if images.shape[1:] != (arrays[0].shape[1],) * 2:
            raise InputError(f"{path.parent}: the images must be square, and all of one size")
    return arrays[0][:, None], arrays[1], arrays[2][:, None], arrays[3]


def _read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        magic, *shape = struct.unpack_from(f">{dimensions + 1}I", data)
        if magic != 0x800 + dimensions:
            raise InputError(f"{path}: not an idx file of bytes in {dimensions} dimensions")
        return np.frombuffer(data, dtype=np.uint8, offset=4 * (dimensions + 1)).reshape(shape).copy()
    except InputError:
        raise
    except (OSError, EOFError, ValueError, struct.error, zlib.error):
        raise InputError(f"{path}: the file is truncated, damaged or unreadable. Fetch it again") from None


def _from_torchvision(dataset: str, root: Path, download: bool) -> Arrays:
    from torchvision import datasets

    arrays: list[NDArray[np.uint8]] = []
    for train in (True, False):
        try:
            part = getattr(datasets, _TORCHVISION[dataset])(str(root), train=train, download=download)
        except (RuntimeError, OSError):
            action = "download" if download else "read"
            raise InputError(
                f"could not {action} {dataset} in {root}: set task.data_dir to a folder that holds it whole"
            ) from None
        images = np.asarray(part.data)
        images = images[:, None] if images.ndim == 3 else np.ascontiguousarray(images.transpose(0, 3, 1, 2))
        arrays += [images, np.asarray(part.targets).astype(np.uint8)]
    return tuple(arrays)
