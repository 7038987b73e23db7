"""The server's optimizer: a chain of small steps from a round's replies to a change of the weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from joulefl.core.progress import step_worth
from joulefl.core.records import Layout, State, Vector
from joulefl.core.scenario import Scenario
from joulefl.core.settings.optimizer import Optimizer
from joulefl.core.shaping import Shaping, dot, shaping_cycles, trusted_rate

#: How many running means of the gradient, or of its square, each optimizer keeps.
MOMENTS = {"muon": 2, "adam": 2, "fedadam": 2, "adagrad": 1, "momentum": 1}
#: The momentum of the step along the devices' own changes.
_OUTER_MOMENTUM = 0.5
#: What the running slope and loss keep of themselves in each round.
_SLOPE_MEMORY = 0.7
#: A tensor whose gradient keeps its direction to this cosine steps so many times further in each round.
_STEADY, _HASTE, _MOST_HASTE = 0.9, 1.3, 1e6


@dataclass(frozen=True)
class Update:
    """A round's replies, combined."""

    gradient: Vector
    """Under muon with local steps, minus the devices' change of the weights."""
    buffers: Vector
    samples: int
    """In one local step of all devices together."""
    steps: float = 1.0
    """The mean of their local steps."""
    loss: float = 1.0


@dataclass(frozen=True)
class Context:
    """What a link of the chain knows besides its vector. The one link that owns a value moves it in place."""

    steps: int
    """Taken so far."""
    update: Update
    moments: Vector
    """[moment, weight]"""
    memory: State
    """Numbers and small arrays, each absent until its link has run."""


Transform = Callable[[Vector, Context], Vector]


def make_chain(scenario: Scenario, layout: Layout, first_weights: Vector) -> list[Transform]:
    """Return the links that the scenario's optimizer applies, in order."""
    settings, task = scenario.optimizer, scenario.task

    def local_change(vector: Vector, context: Context) -> Vector:
        """From the devices' mean direction to how far they moved."""
        return np.float32(-context.update.steps * task.local_learning_rate) * vector

    if settings.name == "muon":
        return _muon(settings, Shaping(layout, first_weights))
    if settings.name == "fedavg":
        return [local_change]
    if settings.name == "scaffold":
        return [local_change, lambda vector, _: np.float32(settings.rate) * vector]
    if settings.name == "fedadam":
        return [local_change, partial(_fedadam, settings)]
    if settings.name == "sgd":  # As LMS uses it. It need not wait for torch to load.
        return [
            lambda vector, context: np.float32(-settings.rate * settings.schedule(context.steps)) * vector
        ]
    if settings.shaped:
        return _shaped(Shaping(layout, first_weights), partial(_torch_step, settings))
    return [partial(_torch_step, settings)]


def step_cycles(scenario: Scenario, layout: Layout) -> tuple[float, float]:
    """Return the server's cycles for its passes over the weights, and those of shaping one step."""
    name = scenario.optimizer.name
    return layout.weights * (4.0 + 4.0 * MOMENTS.get(name, 0)), shaping_cycles(layout) * (name == "muon")


def norm(vector: Vector) -> float:
    """It is infinite for values whose squares would overflow inside the optimizer."""
    return math.sqrt(np.einsum("i,i", vector, vector))  # Unlike @, it wakes no BLAS threads and never warns.


def _shaped(shaping: Shaping, link: Transform) -> list[Transform]:
    return [
        lambda gradient, _: shaping.precondition(gradient.copy()),
        link,
        lambda step, _: shaping.scale(shaping.orthogonalise(step)),
    ]


def _muon(settings: Optimizer, shaping: Shaping) -> list[Transform]:
    """A gradient goes through every link. Devices that took local steps have applied such links already."""
    links: list[Transform] = [
        *_shaped(shaping, partial(_adam, settings, shaping)),
        partial(_descend, settings),
    ]

    def step(vector: Vector, context: Context) -> Vector:
        is_local, memory = settings.sends_change(context.update.steps), context.memory
        if memory.get("is_local") != is_local:  # The first moment holds gradients or changes, never both.
            context.moments[0], memory["is_local"] = 0, is_local
            memory["first_weight"] = float(context.steps > 0)  # Left uncorrected, it warms up again.
        for link in [_nesterov] if is_local else links:
            vector = link(vector, context)
        return vector

    return [step]


def _nesterov(change: Vector, context: Context) -> Vector:
    """As DiLoCo (Douillard et al., 2023) steps along the devices' mean change."""
    momentum = context.moments[0]
    momentum *= _OUTER_MOMENTUM
    momentum += change
    return -(change + _OUTER_MOMENTUM * momentum)


def _adam(settings: Optimizer, shaping: Shaping, gradient: Vector, context: Context) -> Vector:
    """Return Adam's direction.

    Such steps have a fixed size, so a tensor far from its optimum would take too many. It speeds up for as
    long as its gradient points the same way.
    """
    (first, second), memory = context.moments, context.memory
    haste = memory["haste"] = np.array(memory.get("haste", np.ones(len(shaping.tensors))))
    for name, decay in (("first_weight", settings.momentum), ("second_weight", settings.second_moment)):
        memory[name] = decay * memory.get(name, 0.0) + 1 - decay
    correction, step = math.sqrt(memory["second_weight"]) / memory["first_weight"], np.empty_like(gradient)
    for index, tensor in enumerate(shaping.tensors):
        own, mean, square = gradient[tensor.place], first[tensor.place], second[tensor.place]
        steady = dot(own, mean) > _STEADY * math.sqrt(dot(own, own) * dot(mean, mean))
        haste[index] = min(haste[index] * _HASTE, _MOST_HASTE) if steady else max(haste[index] / _HASTE**3, 1)
        mean += (1 - settings.momentum) * (own - mean)
        square += (1 - settings.second_moment) * (own * own - square)
        size = np.sqrt(square) + np.float32(1e-20)
        step[tensor.place] = mean / size * float(correction * haste[index])
    return step


def _descend(settings: Optimizer, step: Vector, context: Context) -> Vector:
    update, memory = context.update, context.memory
    for name, value in (("slope", max(dot(update.gradient, step), 0.0)), ("loss", abs(update.loss))):
        memory[name] = _SLOPE_MEMORY * memory.get(name, 0.0) + value
    rate = trusted_rate(settings.rate, memory["slope"], memory["loss"])
    return np.float32(-rate * settings.schedule(context.steps)) * step


def _fedadam(settings: Optimizer, change: Vector, context: Context) -> Vector:
    """As Flower's `FedAdam`, whose correction of the moments' bias counts one round ahead."""
    (first, second), decays = context.moments, np.array([settings.momentum, settings.second_moment])
    first += (1 - settings.momentum) * (change - first)
    second += (1 - settings.second_moment) * (change * change - second)
    unbiased = 1 - decays ** (context.steps + 2)
    rate = settings.rate * math.sqrt(unbiased[1]) / unbiased[0]
    return np.float32(rate) * first / (np.sqrt(second) + np.float32(settings.tau))


def _torch_step(settings: Optimizer, gradient: Vector, context: Context) -> Vector:
    """Return the step of one of torch's functional optimizers, by letting it move a vector of zeros."""
    import torch
    from torch.optim.adagrad import adagrad
    from torch.optim.adam import adam
    from torch.optim.sgd import sgd

    from joulefl.tasks.threads import one_thread

    # Scaling both the gradient and the step by the root of the samples keeps the second moment level.
    reference = settings.reference_samples if settings.name != "momentum" else 0
    size = math.sqrt(step_worth(context.update.samples) / step_worth(reference)) if reference else 1.0
    change, count = np.zeros_like(gradient), [torch.tensor(float(context.steps))]
    lists: list[Any] = [[torch.from_numpy(each)] for each in (change, size * gradient, *context.moments)]
    rate = size * settings.rate * settings.schedule(context.steps)
    options: dict[str, Any] = {"lr": rate, "weight_decay": 0.0, "maximize": False}
    with one_thread():  # Any other thread would then spin, on a core that a simulated device wants.
        if settings.name == "adam":
            beta1 = settings.momentum ** max(size**2, 1)  # A large round needs less of the last one.
            options |= {"beta1": beta1, "beta2": settings.second_moment, "amsgrad": False}
            options |= {"eps": 1e-8, "fused": True}
            lists += [[], count]
            adam(*lists, **options)
        elif settings.name == "adagrad":
            lists.append(count)
            options |= {"lr_decay": 0.0, "eps": 1e-10, "foreach": False}
            adagrad(*lists, **options)
        else:
            options |= {"momentum": settings.momentum, "dampening": 0.0, "nesterov": False, "foreach": False}
            sgd(*lists, **options)
    return change
