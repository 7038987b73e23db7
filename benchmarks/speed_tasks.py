"""The speed benchmark's tasks: two of the suite's on any number of devices, a large model and a tiny one."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from joulefl import Task
from joulefl.tasks.suite import activity as activity_task
from joulefl.tasks.suite import air as air_task
from joulefl.tasks.suite.public_data import accuracy


def air(data_dir: Path | None = None) -> Task:
    return _repeated(air_task.make_task(data_dir), owners=12)


def activity(data_dir: Path | None = None) -> Task:
    return _repeated(activity_task.make_task(data_dir), owners=30)


def _repeated(task: Task, owners: int) -> Task:
    return replace(task, federated_data=lambda device: task.federated_data(device % owners))


def resnet() -> Task:
    """torchvision's ResNet-18, on random images of CIFAR's size."""
    from torchvision.models import resnet18

    train, test = (TensorDataset(torch.randn(n, 3, 32, 32), torch.arange(n) % 10) for n in (400, 32))
    return Task(lambda: resnet18(num_classes=10), nn.functional.cross_entropy, accuracy, train, test)


def linear() -> Task:
    """So small that a round's time is all the runtime's."""

    def own_data(device: int) -> TensorDataset:
        return TensorDataset(torch.randn(40, 20), torch.arange(40) % 10)

    return Task(lambda: nn.Linear(20, 10), nn.functional.cross_entropy, accuracy, federated_data=own_data)
