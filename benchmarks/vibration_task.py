"""A user's own task: tell a machine's state from its vibration. Each device reads its own windows.npz."""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import joulefl

STATES, WINDOW = 4, 512


def write_device(folder: Path, device: int, count: int = 2000) -> None:
    """Make up a device's recordings: a tone for each state in noise. Its own state is the most common."""
    random = np.random.default_rng(device)
    shares = 1 + 3 * (np.arange(STATES) == device)
    states = random.choice(STATES, count, p=shares / shares.sum())
    phases = 0.3 * (1 + states[:, None]) * np.arange(WINDOW) + random.uniform(0, 2 * np.pi, (count, 1))
    windows = 0.6 * np.sin(phases) + random.standard_normal((count, WINDOW))
    folder.mkdir(parents=True)
    np.savez(folder / "windows.npz", windows=windows[:, None].astype(np.float32), states=states)


def read_device(folder: Path) -> TensorDataset:
    with np.load(folder / "windows.npz") as file:
        return TensorDataset(torch.from_numpy(file["windows"]), torch.from_numpy(file["states"]))


def make_model() -> nn.Module:
    """About 60,000 weights."""
    return nn.Sequential(
        *(nn.Conv1d(1, 32, 15, stride=2), nn.ReLU()),
        *(nn.Conv1d(32, 64, 9, stride=2), nn.ReLU()),
        *(nn.Conv1d(64, 64, 9, stride=2), nn.ReLU()),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, STATES)),
    )


def make_task() -> joulefl.Task:
    return joulefl.Task(
        model=make_model,
        loss=nn.functional.cross_entropy,
        metric=lambda output, target: (output.argmax(1) == target).float().mean(),
        ceiling=1.0,
        device_data=read_device,
    )
