"""The task of the stored runs named own-*: each device makes up its own points on either side of a plane."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import joulefl


def read_device(folder):
    inputs = torch.randn(200, 4)
    return TensorDataset(inputs, (inputs.sum(1) > 0).long())


def make_task():
    return joulefl.Task(
        model=lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)),
        loss=nn.functional.cross_entropy,
        metric=lambda output, target: (output.argmax(1) == target).float().mean(),
        device_data=read_device,
        ceiling=1.0,
    )
