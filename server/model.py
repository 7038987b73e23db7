"""The global model, and the running average of it that is scored."""

from dataclasses import replace

import numpy as np

from joulefl.core.records import Layout, State, Vector
from joulefl.core.scenario import Scenario
from joulefl.server.optimizer import MOMENTS, Context, Update, make_chain, norm

#: The average is polynomial, with weight (this + 1) / (steps + this) on the newest weights, until that is
#: below 1 - optimizer.average: it forgets the random start quickly.
_AVERAGE_ORDER = 3
_STEP_MEMORY = 0.8


class GlobalModel:
    """One flat vector of weights, the buffers beside it, and the optimizer's state."""

    def __init__(self, scenario: Scenario, layout: Layout, values: Vector) -> None:
        self._scenario, self._layout = scenario, layout
        self._moments = np.zeros((MOMENTS.get(scenario.optimizer.name, 0), layout.weights), np.float32)
        self._first_weights = values[: layout.weights]
        self._chain, self._memory = make_chain(scenario, layout, self._first_weights), State()
        self.steps, self.step_norm = 0, 0.0
        """The steps taken, and the length of the last few."""
        self.start_from(values)

    def start_from(self, values: Vector) -> None:
        self.weights, self.buffers = np.split(values.astype(np.float32, copy=False), [self._layout.weights])
        self.average = self.weights

    def learn_maps(self, maps: dict[str, tuple[int, int]]) -> None:
        """Take in what a device has seen of the model at work. See `Layout.maps`."""
        if maps and not self._layout.maps:
            self._layout = replace(self._layout, maps=maps)
            self._chain = make_chain(self._scenario, self._layout, self._first_weights)

    def step(self, update: Update) -> None:
        """Step along an update's gradient. The buffers are simply replaced."""
        change, context = update.gradient, Context(self.steps, update, self._moments, self._memory)
        for transform in self._chain:
            change = transform(change, context)
        self.weights, self.buffers, self.steps = self.weights + change, update.buffers, self.steps + 1
        self.step_norm = max(norm(change), _STEP_MEMORY * self.step_norm)
        decay = self._scenario.optimizer.average
        share = max(1 - decay, (_AVERAGE_ORDER + 1) / (self.steps + _AVERAGE_ORDER))
        if share == 1:
            self.average = self.weights
        else:  # A new array, since a model that was scored may be the old one.
            moved = np.subtract(self.weights, self.average, out=change)
            moved *= share
            self.average = np.add(self.average, moved, out=moved)

    @property
    def noise_norm(self) -> float:
        """How far the weights stray from their average: a change well below this makes no difference."""
        return max(norm(self.weights - self.average), self.step_norm)

    def scored_values(self) -> Vector:
        """Return the model that is validated, tested and saved. Buffers are running averages already."""
        return np.concatenate([self.average, self.buffers])

    def state(self) -> State:
        arrays = {"weights": self.weights, "buffers": self.buffers, "average": self.average}
        memory = {f"memory.{name}": value for name, value in self._memory.items()}
        return arrays | memory | {"moments": self._moments, "steps": self.steps, "step_norm": self.step_norm}

    def restore(self, state: State) -> None:
        self.weights, self.buffers, self.average = state["weights"], state["buffers"], state["average"]
        self._moments, self.steps = state["moments"].copy(), state["steps"]
        self.step_norm = state["step_norm"]
        self._memory = {key.removeprefix("memory."): state[key] for key in state if key.startswith("memory.")}
