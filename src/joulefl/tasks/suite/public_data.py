"""Public data sets: download one from its publisher, open its archive, and hand a device its samples."""

import io
import logging
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import numpy as np
import pooch
import torch
from torch.utils.data import TensorDataset

from joulefl.core.errors import InputError

log = logging.getLogger(__name__)
T = TypeVar("T")

#: A device's training samples, and its test samples.
Split = tuple[TensorDataset, TensorDataset]


@dataclass(frozen=True)
class Download:
    """One file of a public data set."""

    name: str
    url: str
    credit: str
    known_hash: str | None = None

    def fetch(self, data_dir: Path | None) -> Path:
        """Return the file in `data_dir`. With no folder, it is downloaded once, into the user's cache."""
        if data_dir is not None:
            for name in (self.name, PurePosixPath(self.url).name):
                if (data_dir / name).is_file():
                    return data_dir / name
            raise InputError(f"task.data_dir: {data_dir} has no {self.name}. Save {self.url} there")
        folder = pooch.os_cache("joulefl")
        if (folder / self.name).is_file():
            return folder / self.name
        log.info("%s", self.credit)
        try:
            return Path(pooch.retrieve(self.url, self.known_hash, self.name, folder, progressbar=True))
        except (OSError, ValueError) as error:
            raise InputError(
                f"could not download {self.url} ({type(error).__name__}). Try again, or save it as "
                f"{self.name} in a folder, and set task.data_dir to that folder"
            ) from error


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file if it turns out to be cut short, or to hold something else."""
    try:
        yield
    except InputError:
        raise
    except (OSError, EOFError, LookupError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is damaged, or is not this task's data ({error!r:.100}). Delete it, and fetch it again"
        ) from error


@cache
def zipped_files(path: Path) -> dict[str, zipfile.Path]:
    """Return an archive's files by name, in order, from all its folders and from archives inside it."""
    return dict(sorted(_walk(zipfile.ZipFile(path)), key=lambda named: named[0]))


def _walk(archive: zipfile.ZipFile) -> Iterator[tuple[str, zipfile.Path]]:
    for name in archive.namelist():
        if (file := zipfile.Path(archive, name)).name.startswith("."):  # What macOS adds to an archive.
            continue
        if file.suffix == ".zip":
            yield from _walk(zipfile.ZipFile(io.BytesIO(file.read_bytes())))
        else:
            yield file.name, file


def owner(owners: Sequence[T], device: int, kind: str) -> T:
    """Return whose data a device holds."""
    if not len(owners):
        raise LookupError(f"no {kind}")
    if device >= len(owners):
        raise InputError(f"devices.count should be at most {len(owners)}: this data has so many {kind}")
    return owners[device]


def samples(inputs: Any, targets: Any) -> TensorDataset:
    """Return arrays as a dataset of float32 and int64 tensors."""
    arrays = np.asarray(inputs), np.asarray(targets)
    return TensorDataset(
        *(torch.from_numpy(a.astype(np.float32 if a.dtype.kind == "f" else np.int64, "C")) for a in arrays)
    )


def accuracy(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return (output.argmax(1) == target).float().mean()
