"""The server's optimizer: a chain of small steps that turns a gradient into a change of the weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from joulefl.core.progress import step_worth
from joulefl.core.records import Layout, Vector
from joulefl.core.scenario import Scenario
from joulefl.core.settings.optimizer import Optimizer

#: How many running means of the gradient, or of its square, each optimizer keeps.
MOMENTS = {"adam": 2, "adagrad": 1, "momentum": 1, "sgd": 0, "fedavg": 0, "fedadam": 2, "scaffold": 0}


@dataclass(frozen=True)
class Update:
    """A round's replies, combined."""

    gradient: Vector
    buffers: Vector
    samples: int
    """In one local step of all devices together."""
    steps: float = 1.0
    """The mean of their local steps."""


@dataclass(frozen=True)
class Context:
    """What a link of the chain knows besides its vector."""

    steps: int
    """Taken so far."""
    samples: int
    """Behind this gradient."""
    local_steps: float
    moments: Vector
    """[moment, weight]. The one link that owns them moves them in place."""


Transform = Callable[[Vector, Context], Vector]


def make_chain(scenario: Scenario, layout: Layout) -> list[Transform]:
    """Return the links that the scenario's optimizer applies, in order."""
    settings, task = scenario.optimizer, scenario.task

    def local_change(vector: Vector, context: Context) -> Vector:
        """From the devices' mean direction to how far they moved."""
        return np.float32(-context.local_steps * task.local_learning_rate) * vector

    if settings.name == "fedavg":
        return [local_change]
    if settings.name == "scaffold":
        return [local_change, lambda vector, _: np.float32(settings.learning_rate) * vector]
    if settings.name == "fedadam":
        return [local_change, partial(_fedadam, settings)]
    if settings.name == "sgd":  # As LMS uses it. It need not wait for torch to load.
        return [lambda vector, context: np.float32(-_learning_rate(settings, context)) * vector]
    if settings.name == "momentum":
        return [partial(_torch_step, settings)]
    from joulefl.server.shaping import Shaping

    shaping = Shaping(settings, layout)
    return [
        lambda vector, context: _size(settings, context) * vector,
        partial(_in_place, shaping.gradient),
        partial(_torch_step, settings),
        partial(_in_place, shaping.step),
    ]


def step_cycles(scenario: Scenario, layout: Layout) -> float:
    """Return the server's cycles for one step and the average: a few for each pass over the weights."""
    shaped = scenario.optimizer.name in ("adam", "adagrad")
    return layout.weights * (4.0 + 4.0 * MOMENTS[scenario.optimizer.name] + 8.0 * shaped)


def norm(vector: Vector) -> float:
    """It is infinite for values whose squares would overflow inside the optimizer."""
    with np.errstate(over="ignore", invalid="ignore"):  # einsum, unlike @, wakes no BLAS threads.
        return math.sqrt(np.einsum("i,i", vector, vector))


def _fedadam(settings: Optimizer, change: Vector, context: Context) -> Vector:
    """As Flower's `FedAdam`, whose correction of the moments' bias counts one round ahead."""
    (first, second), decays = context.moments, np.array([settings.momentum, settings.second_moment])
    first += (1 - settings.momentum) * (change - first)
    second += (1 - settings.second_moment) * (change * change - second)
    unbiased = 1 - decays ** (context.steps + 2)
    rate = settings.learning_rate * math.sqrt(unbiased[1]) / unbiased[0]
    return np.float32(rate) * first / (np.sqrt(second) + np.float32(settings.tau))


def _size(settings: Optimizer, context: Context) -> float:
    """Scaling both the gradient and the step by the root of the samples keeps the second moment level."""
    reference = settings.reference_samples if settings.name != "momentum" else 0
    return math.sqrt(step_worth(context.samples) / step_worth(reference)) if reference else 1.0


def _learning_rate(settings: Optimizer, context: Context) -> float:
    warmup = min(1, (context.steps + 1) / max(settings.warmup_steps, 1))
    decay = (1 + context.steps / settings.decay_steps) ** -0.5 if settings.decay_steps else 1
    return settings.learning_rate * warmup * decay


def _in_place(change: Callable[[Any], None], vector: Vector, context: Context) -> Vector:
    import torch

    from joulefl.tasks.threads import one_thread

    with one_thread():  # Any other thread would then spin, on a core that a simulated device wants.
        change(torch.from_numpy(vector))
    return vector


def _torch_step(settings: Optimizer, gradient: Vector, context: Context) -> Vector:
    """Return the step of one of torch's functional optimizers, by letting it move a vector of zeros."""
    import torch
    from torch.optim.adagrad import adagrad
    from torch.optim.adam import adam
    from torch.optim.sgd import sgd

    size, count = _size(settings, context), [torch.tensor(float(context.steps))]
    options: dict[str, Any] = {"lr": size * _learning_rate(settings, context), "weight_decay": 0.0}
    options |= {"maximize": False} | ({"fused": True} if settings.name == "adam" else {"foreach": False})

    def move(weights: Any) -> None:
        lists: list[Any] = [[weights], *([torch.from_numpy(each)] for each in (gradient, *context.moments))]
        if settings.name == "adam":
            lists += [[], count]
            beta1 = settings.momentum ** max(size**2, 1)  # A large round needs less of the last one.
            adam(*lists, eps=1e-8, beta1=beta1, beta2=settings.second_moment, amsgrad=False, **options)
        elif settings.name == "adagrad":
            lists.append(count)
            adagrad(*lists, lr_decay=0.0, eps=1e-10, **options)
        else:
            sgd(*lists, momentum=settings.momentum, dampening=0.0, nesterov=False, **options)

    return _in_place(move, np.zeros_like(gradient), context)
