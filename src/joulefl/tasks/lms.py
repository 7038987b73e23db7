"""Federated least mean squares, the task of the journal paper's section V-A. It needs numpy alone."""

import math
from bisect import bisect_right
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np

from joulefl.core.metric import MSD
from joulefl.core.records import Curvature, Floats, Layout, Score, Tally, Vector
from joulefl.core.rng import generator, key
from joulefl.core.scenario import Scenario
from joulefl.tasks.base import HeldOut, Session, Tensors, Trainer, mean_tally

#: The most entries in the devices' Hessians together. A larger task has no `curvature`.
MAX_CURVATURE_ENTRIES = 20_000_000
#: The data is a stream with no end. Policies that weigh devices by their data see this size for each.
_STREAM_SAMPLES = 1_000_000
_NO_BUFFERS = np.zeros(0, np.float32)


class LmsTrainer(Trainer):
    """Estimate, and track, the vector w° from samples y = x·w° + v that each device draws afresh.

    The loss of a sample is (y − x·w)²/2, so its gradient is −x(y − x·w). With x ~ N(0, σx²·I) and
    v ~ N(0, σv²), a device's Hessian is σx²·I, and the covariance of its gradient at w° is σv²σx²·I: the
    H and R of the paper's (13) and (15). The metric, wherever it is taken, is the true ‖w − w°‖² in dB.
    """

    metric = MSD
    cycles_per_sample = 5e6

    def __init__(self, scenario: Scenario) -> None:
        self._task, self._seed = scenario.task, scenario.run.seed
        lms = self._task.lms
        self.layout = Layout({"weights": (lms.weights,)})
        self.noise_variances: Floats = generator(self._seed, "lms noise").uniform(
            0, lms.noise_variance_max, scenario.devices.count
        )
        shifts = sorted((c.round, c.optimum_shift) for c in scenario.changes if c.optimum_shift)
        self._shift_rounds = [round_number for round_number, _ in shifts]
        self._optima = [self._direction(0) * lms.optimum_norm]
        for index, (_, distance) in enumerate(shifts, 1):
            self._optima.append(self._optima[-1] + self._direction(index) * distance)
        # Re-keying one generator for each draw takes a fraction of the time of making a new one.
        self._random = generator(self._seed, "lms samples")
        self._random_state: Any = self._random.bit_generator.state

    @cached_property
    def curvature(self) -> Curvature | None:  # type: ignore[override]
        lms, count = self._task.lms, len(self.noise_variances)
        if count * lms.weights**2 > MAX_CURVATURE_ENTRIES:
            return None
        hessians = np.tile(lms.input_variance * np.eye(lms.weights), (count, 1, 1))
        return Curvature(hessians, hessians * self.noise_variances[:, None, None])

    def optimum(self, round_number: int) -> Floats:
        """Return w° in a round."""
        return self._optima[bisect_right(self._shift_rounds, round_number)]

    def samples(self, device: int) -> int:
        return _STREAM_SAMPLES

    def training(
        self, values: Vector, device: int, round_number: int, model_steps: int, sample_losses: bool = False
    ) -> AbstractContextManager[Session]:
        self._random_state["state"]["state"] = key(self._seed, "batch", device, round_number)
        self._random.bit_generator.state = self._random_state
        stds = math.sqrt(self._task.lms.input_variance), math.sqrt(self.noise_variances[device])
        return nullcontext(_LmsSession(values - self.optimum(round_number), self._random, *stds))

    def tally(self, values: Vector, device: int, round_number: int, part: HeldOut, most: int | None) -> Tally:
        return mean_tally(_decibels(values - self.optimum(round_number)), 1)

    def initial_values(self) -> Vector:
        return np.zeros(self.layout.weights, np.float32)

    def validate(self, values: Vector, round_number: int, most: int | None = None) -> None:
        return None

    def test(self, values: Vector, round_number: int, target: float | None) -> Score:
        return Score(_decibels(values - self.optimum(round_number)), 1)

    def export(self, values: Vector, model_steps: int) -> Tensors:
        return {"weights": values}

    def values_of(self, tensors: Tensors) -> Vector:
        if {name: tensor.shape for name, tensor in tensors.items()} != self.layout.shapes:
            raise ValueError(f"the stored model is not one of LMS with {self.layout.weights} weights")
        return tensors["weights"].astype(np.float32)

    def _direction(self, index: int) -> Floats:
        direction = generator(self._seed, "lms optimum", index).standard_normal(self.layout.weights)
        return direction / math.sqrt(direction.dot(direction))


class _LmsSession(Session):
    """Draws samples at w° + `deviation`."""

    def __init__(
        self, deviation: Floats, random: np.random.Generator, input_std: float, noise_std: float
    ) -> None:
        self._start = self._deviation = deviation
        self._random, self._input_std, self._noise_std = random, input_std, noise_std
        self._first_batch, self._samples, self._squares = 0, 0, 0.0

    def gradient(self, batch: int) -> Vector:
        deviation, input_std = self._deviation, self._input_std
        if batch == 1:  # The papers' case, in scalars.
            draws = self._random.standard_normal(len(deviation) + 1)
            error = input_std * float(draws[1:].dot(deviation)) - self._noise_std * float(draws[0])
            gradient, loss = draws[1:] * (input_std * error), error * error / 2
            self._squares += loss * loss
        else:
            draws = self._random.standard_normal((batch, len(deviation) + 1))
            errors = input_std * draws[:, 1:].dot(deviation) - self._noise_std * draws[:, 0]
            losses = errors * errors / 2
            gradient, loss = errors.dot(draws[:, 1:]) * (input_std / batch), float(losses.sum()) / batch
            self._squares += float(losses.dot(losses))
        if not self._samples:
            self.loss, self._first_batch = loss, batch
        self._samples += batch
        return gradient.astype(np.float32)

    def move(self, change: Vector) -> None:
        self._deviation = self._deviation + change

    def buffers(self) -> Vector:
        return _NO_BUFFERS

    @property
    def loss_rms(self) -> float:
        return math.sqrt(self._squares / self._samples)

    @property
    def tally(self) -> Tally:
        return mean_tally(_decibels(self._start), self._first_batch)


def _decibels(deviation: Floats) -> float:
    return 10 * math.log10(deviation.dot(deviation) + 1e-30)
