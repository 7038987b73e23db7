"""The global model, and the running average of it that is scored."""

import numpy as np

from joulefl.core.records import Layout, State, Vector
from joulefl.core.scenario import Scenario
from joulefl.server.optimizer import MOMENTS, Context, make_chain

#: The average is polynomial, with weight (this + 1) / (steps + this) on the newest weights, until that is
#: below 1 - optimizer.average: it forgets the random start quickly.
_AVERAGE_ORDER = 3


class GlobalModel:
    """One flat vector of weights, the buffers beside it, and the optimizer's state."""

    def __init__(self, scenario: Scenario, layout: Layout, values: Vector) -> None:
        self._decay, self._chain = scenario.optimizer.average, make_chain(scenario, layout)
        self.weights, self.buffers = values[: layout.weights].copy(), values[layout.weights :].copy()
        self.steps = 0
        self._average = self.weights.copy()
        self._moments = np.zeros((MOMENTS[scenario.optimizer.name], layout.weights), np.float32)

    def step(self, gradient: Vector, buffers: Vector, samples: int) -> None:
        """Step along the gradient of `samples` samples. The buffers are simply replaced."""
        change, context = gradient, Context(self.steps, samples, self._moments)
        for transform in self._chain:
            change = transform(change, context)
        self.weights, self.buffers, self.steps = self.weights + change, buffers, self.steps + 1
        share = max(1 - self._decay, (_AVERAGE_ORDER + 1) / (self.steps + _AVERAGE_ORDER))
        self._average = self.weights if share == 1 else self._average + share * (self.weights - self._average)

    def scored_values(self) -> Vector:
        """Return the model that is validated, tested and saved. Buffers are running averages already."""
        return np.concatenate([self._average, self.buffers])

    def state(self) -> State:
        arrays = {"weights": self.weights, "buffers": self.buffers, "average": self._average}
        return arrays | {"moments": self._moments, "steps": self.steps}

    def restore(self, state: State) -> None:
        self.weights, self.buffers, self._average = state["weights"], state["buffers"], state["average"]
        self._moments, self.steps = state["moments"].copy(), state["steps"]
