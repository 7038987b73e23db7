"""Tasks as users write them, for `task.factory`."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import Dataset, TensorDataset

import joulefl
from joulefl.core.records import Curvature
from joulefl.tasks.cnn import make_cnn


def accuracy(output, target):
    return (output.argmax(1) == target).float().mean()


def blobs(count, shape=(8,)):
    """Three classes, far from the origin. Unseeded, as users leave it."""
    labels = torch.randint(3, (count,))
    centres = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    return TensorDataset(3 + 2 * centres[labels] + torch.randn(count, *shape), labels)


def classify(model, shape=(8,), **fields):
    return joulefl.Task(model, cross_entropy, accuracy, blobs(600, shape), blobs(100, shape), **fields)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(8, 16).requires_grad_(False)
        self.norm, self.dropout = nn.BatchNorm1d(16), nn.Dropout(0.2)
        self.first, self.second = nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False)
        self.second.weight = self.first.weight
        self.head, self.unused = nn.Linear(16, 3), nn.Linear(2, 2)
        self.temperature = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("level", torch.tensor(0.0))
        self.register_buffer("order", torch.randperm(16))
        self.register_buffer("key", torch.tensor(2**40 + 1))
        self.register_buffer("mask", torch.tensor([0, 0, -torch.inf]))

    def forward(self, inputs):
        if self.training:
            self.calls += 1
            self.level = 0.5 * self.level + 0.5 * inputs.mean()
        hidden = self.dropout(self.norm(self.frozen(inputs)))[:, self.order]
        return self.temperature * self.head(self.second(self.first(hidden).tanh()))


def awkward():
    return classify(Awkward, cycles_per_sample=1e7)


def awkward_one_by_one():
    return classify(Awkward, cycles_per_sample=1e7, min_batch=1)


class Noisy(Dataset):
    """A dict of float64 inputs, augmented by NumPy's and Python's generators."""

    def __init__(self, count):
        self.inputs = np.random.randn(count, 3)  # noqa: NPY002

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        noise = 0.01 * (np.random.randn(3) + random.random())  # noqa: NPY002
        return {"x": self.inputs[index] + noise}, float(self.inputs[index] @ [1, -2, 0.5])


class FromDict(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs["x"])[:, 0]


def regression():
    return joulefl.Task(
        model=lambda: FromDict(3, 1).double(),
        loss=mse_loss,
        metric=lambda output, target: -mse_loss(output, target),
        train=Noisy(400),
        test=Noisy(50),
        cycles_per_sample=1e6,
    )


def quadratic(data_dir):
    eye = np.tile(np.eye(int((data_dir / "size").read_text())), (3, 1, 1))
    return classify(lambda: nn.Linear(8, 3), cycles_per_sample=1e6, curvature=Curvature(eye, eye))


def on_devices():
    """Sample i of a device whose file says "base count" has the target base + i."""

    def read(folder):
        base, count = map(int, (folder / "data").read_text().split())
        targets = torch.arange(base, base + count).float()[:, None]
        return TensorDataset(targets / 1000, targets)

    def metric(output, target):
        SCORED.append(set(target.flatten().tolist()))
        return target.mean()

    return joulefl.Task(lambda: nn.Linear(1, 1), mse_loss, metric, device_data=read, cycles_per_sample=1e6)


SCORED = []


def cnn():
    return classify(make_cnn, (1, 28, 28))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(32, 32, batch_first=True)

    def forward(self, inputs):
        return self.lstm(inputs)[0][:, -1]


def recurrent():
    return classify(Recurrent, (50, 32))


def resnet():
    from torchvision.models import resnet18

    return classify(lambda: resnet18(num_classes=3), (3, 32, 32), ceiling=1)
