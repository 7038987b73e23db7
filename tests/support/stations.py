"""A user's task whose devices each keep their readings in a file, with faults that can be switched on."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

import joulefl

CENTRES = np.random.default_rng(0).normal(size=(4, 10))


def log_readings(folder, device, count):
    """Write a device's first `count` readings. Most are of its own class."""
    kinds, noise = (np.random.default_rng([device, part]) for part in range(2))
    labels = np.where((draws := kinds.random(count)) < 0.9, device % 4, (4000 * draws).astype(int) % 4)
    inputs = CENTRES[labels] + noise.normal(size=(count, 10))
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "readings.npy", np.column_stack([inputs, labels]).astype(np.float32))


class Readings(Dataset):
    """While a file FOLDER.glitch exists, the inputs are multiplied by the number in it."""

    def __init__(self, folder):
        table = torch.from_numpy(np.load(folder / "readings.npy"))
        self.inputs, self.labels, self.switch = (
            table[:, :-1],
            table[:, -1].long(),
            folder.with_suffix(".glitch"),
        )

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.__getitems__([index])[0]

    def __getitems__(self, rows):
        factor = float(self.switch.read_text()) if self.switch.exists() else 1.0
        return list(zip(self.inputs[rows] * factor, self.labels[rows], strict=True))


def model():
    return nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 4))


def accuracy(output, target):
    return (output.argmax(1) == target).float().mean()


def task():
    return joulefl.Task(model, nn.functional.cross_entropy, accuracy, device_data=Readings, ceiling=1.0)


def shared(data_dir):
    data = Readings(data_dir)
    return joulefl.Task(model, nn.functional.cross_entropy, accuracy, train=data, test=data, ceiling=1.0)
