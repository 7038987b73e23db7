"""Photographs of clothes, in ten classes. Twenty devices hold very different shares of each class."""

import gzip
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from joulefl.tasks.suite.public_data import Download, Split, accuracy, owner, reading, samples
from joulefl.tasks.task import Task

DEVICES, TEST_SAMPLES_EACH = 20, 100
_SITE = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
_CREDIT = "Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research (MIT licence)"
FILES = [
    Download(name, _SITE + name, _CREDIT, f"md5:{md5}")
    for name, md5 in (
        ("train-images-idx3-ubyte.gz", "8d4fb7e6c68d591d4c3dfef9ec88bf0d"),
        ("train-labels-idx1-ubyte.gz", "25c81989df183df01b3e8a0aad5dffbe"),
        ("t10k-images-idx3-ubyte.gz", "bef4ecab320f06d8554ea6380940ec79"),
        ("t10k-labels-idx1-ubyte.gz", "bb300cfdad3c16e7a12a480ee83cd310"),
    )
]


def make_task(data_dir: Path | None = None) -> Task:
    return Task(
        model=make_model,
        loss=nn.functional.cross_entropy,
        metric=accuracy,
        federated_data=partial(read_share, data_dir),
        ceiling=1.0,
        thread_safe=True,
    )


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, kernel_size=5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, kernel_size=5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(512, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    ).to(memory_format=torch.channels_last)  # Pooling is then several times faster on a processor.


@cache
def read_share(data_dir: Path | None, device: int) -> Split:
    """A device's training images are skewed. Its test images are a run of the published test set."""
    images, labels, test_images, test_labels = (_read_idx(file.fetch(data_dir)) for file in FILES)
    own = _holders(labels) == owner(range(DEVICES), device, "shares")
    test = slice(device * TEST_SAMPLES_EACH, (device + 1) * TEST_SAMPLES_EACH)
    return samples(images[own] / 255, labels[own]), samples(test_images[test] / 255, test_labels[test])


def _holders(labels: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Deal out each class in shares drawn from a Dirichlet distribution with concentration 0.3."""
    generator, holders = np.random.default_rng(0), np.zeros(len(labels), np.int64)
    for label in range(10):
        members, shares = np.flatnonzero(labels == label), generator.dirichlet(np.full(DEVICES, 0.3))
        holders[members] = generator.choice(DEVICES, len(members), p=shares)
    return holders


@cache
def _read_idx(path: Path) -> NDArray[np.uint8]:
    with reading(path):
        data = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8)
        return data[16:].reshape(-1, 1, 28, 28) if "images" in path.name else data[8:]
