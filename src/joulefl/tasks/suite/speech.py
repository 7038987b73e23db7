"""Which digit was spoken. Each of six speakers is a device."""

import io
import re
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from scipy.io import wavfile
from torch import nn

from joulefl.tasks.suite.public_data import Download, Split, accuracy, owner, reading, samples, zipped_files
from joulefl.tasks.task import Task

#: Each recording is cut or padded to this many readings: about a second at 8 kHz.
LENGTH = 8064
#: A speaker says each digit 50 times. The first takes are the test set.
TEST_TAKES = 10
ARCHIVE = Download(
    "fsdd.zip",
    "https://github.com/Jakobovski/free-spoken-digit-dataset/archive/refs/heads/master.zip",
    "The Free Spoken Digit Dataset, by Zohar Jackson and its six speakers (CC BY-SA 4.0)",
)
_WINDOW = torch.hann_window(256)
_NAME = re.compile(r"(?P<digit>\d)_(?P<speaker>[a-z]+)_(?P<take>\d+)\.wav")


def make_task(data_dir: Path | None = None) -> Task:
    return Task(
        model=make_model,
        loss=nn.functional.cross_entropy,
        metric=accuracy,
        federated_data=partial(read_speaker, data_dir),
        ceiling=1.0,
    )


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, kernel_size=3, padding=1),
        nn.GroupNorm(4, 16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, kernel_size=3, padding=1),
        nn.GroupNorm(4, 32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(2048, 32),
        nn.ReLU(),
        nn.Linear(32, 10),
    ).to(memory_format=torch.channels_last)  # Pooling is then several times faster on a processor.


@cache
def read_speaker(data_dir: Path | None, device: int) -> Split:
    with reading(path := ARCHIVE.fetch(data_dir)):
        files = zipped_files(path)
        names = [name for name in map(_NAME.fullmatch, files) if name]
        speaker = owner(sorted({name["speaker"] for name in names}), device, "speakers")
        names = [name for name in names if name["speaker"] == speaker]
        sounds = [wavfile.read(io.BytesIO(files[name.string].read_bytes()))[1] for name in names]
    images = np.array([_spectrogram(sound) for sound in sounds])
    digits = np.array([int(name["digit"]) for name in names])
    test = np.array([int(name["take"]) < TEST_TAKES for name in names])
    return samples(images[~test], digits[~test]), samples(images[test], digits[test])


def _spectrogram(sound: np.ndarray) -> np.ndarray:
    """Return a sound's log power in 32 bands by 32 moments, at mean 0 and variance 1."""
    padded = torch.zeros(LENGTH, dtype=torch.float64)
    padded[: len(sound)] = torch.from_numpy(sound[:LENGTH] / 2**15)
    spectrum = torch.stft(padded, n_fft=256, hop_length=128, window=_WINDOW, return_complex=True)
    image = (nn.functional.avg_pool2d(spectrum[None, :128].abs() ** 2, (4, 2)) + 1e-6).log()
    return ((image - image.mean()) / image.std()).numpy()
