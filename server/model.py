"""The global model: its optimizer, and the running average that is scored."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from joulefl.core.progress import step_worth
from joulefl.core.records import Layout, State, Vector
from joulefl.core.scenario import Scenario

if TYPE_CHECKING:
    from torch import Tensor

    from joulefl.server.shaping import Shaping

#: The average is polynomial, with weight (this + 1) / (steps + this) on the newest weights, until that is
#: below 1 - optimizer.average: it forgets the random start quickly.
_AVERAGE_ORDER = 3
_ADAPTIVE = ("adam", "adagrad")
_MOMENTS = {"adam": 2, "adagrad": 1, "momentum": 1, "sgd": 0, "fedavg": 0}


class GlobalModel:
    """Steps one flat vector with torch's functional optimizers, whose state is plain arrays."""

    def __init__(self, scenario: Scenario, layout: Layout, values: Vector) -> None:
        self._settings = settings = scenario.optimizer
        self._local_rate = scenario.task.local_steps * scenario.task.local_learning_rate
        self.weights, self.buffers = values[: layout.weights].copy(), values[layout.weights :].copy()
        self.steps = 0
        self._average = self.weights.copy()
        self._moments = np.zeros((_MOMENTS[settings.name], layout.weights), np.float32)
        self._shaping: Shaping | None = None
        if settings.name in _ADAPTIVE:
            from joulefl.server import shaping

            self._shaping = shaping.Shaping(settings, layout)

    def step(self, gradient: Vector, buffers: Vector, samples: int) -> None:
        """Step along the gradient of `samples` samples. The buffers are simply replaced."""
        # Scaling both the gradient and the step by the root of the samples keeps the second moment level,
        # and lets each sample move the weights equally far in a small round and in a large one.
        reference = self._settings.reference_samples if self._settings.name in _ADAPTIVE else 0
        size = math.sqrt(step_worth(samples) / step_worth(reference)) if reference else 1.0
        self.weights = self.weights + self._change(size * gradient, size)
        self.buffers = buffers
        self.steps += 1
        share = max(1 - self._settings.average, (_AVERAGE_ORDER + 1) / (self.steps + _AVERAGE_ORDER))
        self._average = self.weights if share == 1 else self._average + share * (self.weights - self._average)

    def scored_values(self) -> Vector:
        """Return the model that is validated, tested and saved. Buffers are running averages already."""
        return np.concatenate([self._average, self.buffers])

    def _learning_rate(self) -> float:
        settings = self._settings
        if settings.name == "fedavg":
            return self._local_rate
        warmup = min(1, (self.steps + 1) / max(settings.warmup_steps, 1))
        decay = (1 + self.steps / settings.decay_steps) ** -0.5 if settings.decay_steps else 1
        return settings.learning_rate * warmup * decay

    def _change(self, gradient: Vector, size: float) -> Vector:
        """Return the optimizer's step, by letting it move a vector of zeros."""
        if not len(self._moments):  # Plain SGD, as LMS uses, need not wait for torch to load.
            return np.float32(-self._learning_rate()) * gradient

        import torch

        from joulefl.tasks.threads import one_thread

        with one_thread():  # Any other thread would then spin, on a core that a simulated device wants.
            change, direction = torch.zeros(len(gradient)), torch.from_numpy(gradient)
            if self._shaping:
                self._shaping.gradient(direction)
            self._optimize(change, direction, size)
            if self._shaping:
                self._shaping.step(change)
        return change.numpy()

    def _optimize(self, weights: "Tensor", gradient: "Tensor", size: float) -> None:
        import torch
        from torch.optim.adagrad import adagrad
        from torch.optim.adam import adam
        from torch.optim.sgd import sgd

        settings, count = self._settings, [torch.tensor(float(self.steps))]
        lists: list[Any] = [[tensor] for tensor in (weights, gradient, *map(torch.from_numpy, self._moments))]
        options: dict[str, Any] = {"lr": size * self._learning_rate(), "weight_decay": 0.0, "maximize": False}
        options |= {"fused": True} if settings.name == "adam" else {"foreach": False}
        if settings.name == "adam":
            momentum = settings.momentum ** max(size**2, 1)  # A large round needs less of the last one.
            options |= {"beta1": momentum, "beta2": settings.second_moment, "amsgrad": False}
            lists += [[], count]
            adam(*lists, eps=1e-8, **options)
        elif settings.name == "adagrad":
            lists.append(count)
            adagrad(*lists, lr_decay=0.0, eps=1e-10, **options)
        else:
            sgd(*lists, momentum=settings.momentum, dampening=0.0, nesterov=False, **options)

    def state(self) -> State:
        arrays = {"weights": self.weights, "buffers": self.buffers, "average": self._average}
        return arrays | {"moments": self._moments, "steps": self.steps}

    def restore(self, state: State) -> None:
        self.weights, self.buffers, self._average = state["weights"], state["buffers"], state["average"]
        self._moments, self.steps = state["moments"].copy(), state["steps"]
