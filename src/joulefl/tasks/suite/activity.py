"""What a person is doing, from a phone's accelerometer. Each of 30 people is a device."""

from functools import cache, partial
from pathlib import Path

import numpy as np
from torch import nn

from joulefl.tasks.suite.public_data import Download, Split, accuracy, owner, reading, samples, zipped_files
from joulefl.tasks.task import Task

#: Walking, going upstairs and downstairs, sitting, standing and lying. Higher labels are changes of posture.
ACTIVITIES = 6
#: The readings in a sample: 2.56 s at 50 Hz.
WINDOW = 128
ARCHIVE = Download(
    "hapt.zip",
    "https://archive.ics.uci.edu/static/public/341/"
    "smartphone+based+recognition+of+human+activities+and+postural+transitions.zip",
    "Smartphone-Based Recognition of Human Activities and Postural Transitions, recorded and labelled by "
    "Reyes-Ortiz, Anguita, Oneto and Parra (UCI data set 341; not for commercial use)",
)


def make_task(data_dir: Path | None = None) -> Task:
    return Task(
        model=make_model,
        loss=nn.functional.cross_entropy,
        metric=accuracy,
        federated_data=partial(read_person, data_dir),
        ceiling=1.0,
        thread_safe=True,
    )


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv1d(3, 32, kernel_size=7, stride=2),
        nn.BatchNorm1d(32),
        nn.ReLU(),
        nn.Conv1d(32, 64, kernel_size=5, stride=2),
        nn.BatchNorm1d(64),
        nn.ReLU(),
        nn.Conv1d(64, 64, kernel_size=3),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(64, ACTIVITIES),
    )


@cache
def read_person(data_dir: Path | None, device: int) -> Split:
    """Train on overlapping windows of the first three quarters of each bout, and test on the rest."""
    with reading(path := ARCHIVE.fetch(data_dir)):
        files = zipped_files(path)
        bouts = np.loadtxt(files["labels.txt"].read_text().splitlines(), dtype=int)
        person = owner(sorted(set(bouts[:, 1])), device, "people")
        bouts = bouts[(bouts[:, 1] == person) & (bouts[:, 2] <= ACTIVITIES)]
        recordings = {
            session: np.loadtxt(files[f"acc_exp{session:02}_user{person:02}.txt"].read_text().splitlines())
            for session in set(bouts[:, 0])
        }
    train, test = [], []
    for session, _, activity, start, end in bouts:
        bout = recordings[session][start:end]
        cut = len(bout) * 3 // 4
        train += [(window, activity - 1) for window in _windows(bout[:cut], stride=WINDOW // 4)]
        test += [(window, activity - 1) for window in _windows(bout[cut:], stride=WINDOW)]
    return samples(*zip(*train, strict=True)), samples(*zip(*test, strict=True))


def _windows(readings: np.ndarray, stride: int) -> list[np.ndarray]:
    return [readings[start : start + WINDOW].T for start in range(0, len(readings) - WINDOW + 1, stride)]
