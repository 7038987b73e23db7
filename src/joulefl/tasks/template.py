"""The task and the scenario that `joulefl init --task` writes."""

import json
import os
from pathlib import Path

from joulefl.core.errors import InputError
from joulefl.core.files import write_atomically

_TASK = '''\
"""A task for joulefl. Put your own data, model, loss and metric in the place of these."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import joulefl


def make_data(count):
    """Made-up points, inside or outside a sphere. Any dataset of (input, target) will do."""
    inputs = torch.randn(count, 4)
    return TensorDataset(inputs, (inputs.norm(dim=1) > 1.8).long())


def make_model():
    return nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2))


def accuracy(output, target):
    """Higher is better. For what is no mean over samples, such as F1 or R², use a torchmetrics Metric."""
    return (output.argmax(1) == target).float().mean()


def make_task():
    return joulefl.Task(
        model=make_model,
        loss=nn.functional.cross_entropy,
        metric=accuracy,
        ceiling=1.0,  # The score of a perfect model.
        # joulefl splits `train` among the devices. To keep each device's data on that device, replace both
        # lines by device_data=read_device, a function from a device's folder to its dataset.
        train=make_data(5000),
        test=make_data(1000),
    )
'''

_SCENARIO = """\
# Run it with `joulefl run` and this file's name. `joulefl init` writes a file that lists every setting.

[task]
factory = {factory}
# data_dir = "data"  # For device_data: it holds a folder for each device, device-1 and so on.

[devices]
count = 4

[targets]
accuracy = 0.9  # A value of the task's metric. Without this line: the best model that the limits allow.
within_s = 60
# energy_j = 10
"""


def write_project(path: Path, scenario: Path) -> None:
    """Write a working task and its scenario. Neither may exist."""
    if path.suffix != ".py":
        raise InputError(f"{path}: a task is a Python file, so its name should end in .py")
    factory = Path(os.path.relpath(path.resolve(), scenario.resolve().parent)).as_posix()
    quoted = json.dumps(f"{factory}:make_task", ensure_ascii=False)
    files = {path: _TASK, scenario: _SCENARIO.format(factory=quoted)}
    for file in files:
        if file.exists():
            raise InputError(f"{file} exists already: name another file")
    for file, text in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, text.encode())
