"""Make a trainer from a `Task` that a test builds on the spot."""

from torch import nn
from torch.nn import functional as F

import joulefl
from joulefl.core.loader import load_scenario
from joulefl.tasks import make_trainer

FIELDS = {}


def make_task():
    return joulefl.Task(**FIELDS)


def accuracy(output, target):
    return (output.argmax(1) == target).float().mean()


def scenario_of(settings=None, **fields):
    """By default it is a linear classifier of 4 inputs into 2 classes, on 4 devices."""
    FIELDS.clear()
    FIELDS.update(model=lambda: nn.Linear(4, 2), loss=F.cross_entropy, metric=accuracy, cycles_per_sample=1e7)
    FIELDS.update(fields)
    return load_scenario(
        "mnist", {"task.factory": "given_task:make_task", "devices.count": 4} | (settings or {})
    )


def trainer_of(settings=None, **fields):
    return make_trainer(scenario_of(settings, **fields))
