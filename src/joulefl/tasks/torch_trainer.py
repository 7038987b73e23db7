"""Gradients and scores of a torch `Task`. Subclasses say where the data is."""

import math
from abc import abstractmethod
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from joulefl.core import rng
from joulefl.core.errors import InputError
from joulefl.core.metric import Metric
from joulefl.core.records import Curvature, Score, Vector
from joulefl.core.scenario import Scenario
from joulefl.tasks.base import Trainer, Update
from joulefl.tasks.batches import Part, joined, moved, rows
from joulefl.tasks.factory import seeded
from joulefl.tasks.flat_module import FlatModule
from joulefl.tasks.task import Task
from joulefl.tasks.threads import one_thread
from joulefl.tasks.trial import try_task

_CPU_CHUNK, _GPU_CHUNK = 32, 2048
#: Below this a gradient runs on one thread.
_ONE_THREAD_CYCLES = 1e9


class TorchTrainer(Trainer):
    """One module that serves every device, so a result must depend on the arguments alone."""

    def __init__(self, scenario: Scenario, task: Task) -> None:
        self._scenario, self._task, self._seed = scenario, task, scenario.run.seed
        self.thread_safe, self._is_tried = task.thread_safe and scenario.run.device == "cpu", False
        self._model = self._build(scenario.run.device)
        self._initial = self._model.values()
        self.layout = self._model.layout
        # Until there is a sample to count on, take each weight to be used once.
        self.cycles_per_sample = task.cycles_per_sample or float(self.layout.weights)
        self.metric = Metric(ceiling=task.ceiling)
        self.curvature = _checked_curvature(task, scenario.devices.count, self.layout.weights)
        if scenario.evaluation.device:
            _require_device(scenario.evaluation.device)

    @abstractmethod
    def _training(self, device: int, round_number: int) -> Part:
        """Return a device's training data."""

    def _build(self, device: str) -> FlatModule:
        _require_device(device)
        with seeded(rng.key(self._seed, "model")), self._task.blame("making the model"):
            module = self._task.model()
        try:
            model = FlatModule(module, device)
        except ValueError as error:
            self._task.refuse(str(error), "model")
        model.norms.allow_small_batches(self._scenario.task.blend_norms)
        return model

    @cached_property
    def _scorer(self) -> FlatModule:
        device = self._scenario.evaluation.device
        return self._model if device in (None, self._scenario.run.device) else self._build(str(device))

    def _try_once(self, samples: Part) -> None:
        if not self._is_tried:
            self._model.load(self._initial, training=True)
            with self._chance(self._model, "trial"):
                self.cycles_per_sample = try_task(self._task, self._model, samples)
            self._is_tried = True

    def _chance(self, model: FlatModule, purpose: str, *indices: int) -> AbstractContextManager[None]:
        """Seed dropout and augmentation."""
        key = rng.key(self._seed, purpose, *indices)
        return nullcontext() if self.thread_safe else seeded(key, model.flat.device)

    def initial_values(self) -> Vector:
        return self._initial

    def samples(self, device: int) -> int:
        return len(self._training(device, 1))

    def train(self, values: Vector, device: int, round_number: int, batch: int, model_steps: int) -> Update:
        task, model, settings = self._task, self._model, self._scenario.task
        shard, steps = self._training(device, round_number), settings.local_steps
        draws = rng.generator(self._seed, "batch", device, round_number).integers(
            len(shard), size=(steps, batch)
        )
        model.load(values, training=True)
        total, squares, metric = None, 0.0, math.nan
        with (
            one_thread() if batch * self.cycles_per_sample < _ONE_THREAD_CYCLES else nullcontext(),
            torch.enable_grad(),
            self._chance(model, "dropout", device, round_number),
            self._task.blame(f"training on a batch of {batch}"),
        ):
            for step, drawn in enumerate(draws):
                inputs, targets = shard[drawn].fetch(task.collate, model.flat.device)
                model.norms.warm(model_steps * steps + step)
                outputs = model.module(inputs)
                loss = task.loss(outputs, targets)
                gradient = model.gradient(loss)
                total = gradient if total is None else total + gradient
                squares += self._mean_square_loss(outputs, targets, batch, loss.item())
                if step == 0 and self._scenario.evaluation.source == "training":
                    metric = float(task.metric(moved(outputs, "cpu"), moved(targets, "cpu")))
                if step < steps - 1:
                    model.flat[: self.layout.weights].sub_(gradient, alpha=settings.local_learning_rate)
            assert total is not None
            mean = total.div_(steps).to("cpu", torch.float32).numpy()
            return Update(mean, model.buffers(), math.sqrt(squares / steps), metric)

    def _mean_square_loss(self, outputs: Any, targets: Any, batch: int, mean: float) -> float:
        """Only Oort pays for each sample's own loss; for other policies the batch's mean stands in."""
        if self._scenario.policy.name != "oort" or batch == 1:
            return mean * mean
        with torch.no_grad():
            losses = [float(self._task.loss(*rows((outputs, targets), index))) for index in range(batch)]
        return float(np.mean(np.square(losses)))

    def _score(self, values: Vector, samples: Part) -> Score:
        """Return the metric of all outputs together, since not every metric is a mean over samples."""
        if not len(samples):
            return Score(math.nan, 0)
        with self._chance(self._scorer, "scoring"), self._task.blame("scoring the model"):
            return Score(float(self._task.metric(*self._outputs(values, samples))), len(samples))

    def _outputs(self, values: Vector, samples: Part) -> tuple[Any, Any]:
        """Return the model's outputs and the targets."""
        model = self._scorer
        model.load(values, training=False)
        chunk = _CPU_CHUNK if model.flat.is_cpu else _GPU_CHUNK
        outputs, targets = [], []
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            for start in range(0, len(samples), chunk):
                inputs, answers = samples[start : start + chunk].fetch(self._task.collate, model.flat.device)
                outputs.append(moved(model.module(inputs), "cpu"))
                targets.append(moved(answers, "cpu"))
        return joined(outputs), joined(targets)

    def export(self, values: Vector, model_steps: int) -> dict[str, NDArray[Any]]:
        self._model.load(values, training=False)
        return self._model.export(model_steps)


def _checked_curvature(task: Task, devices: int, weights: int) -> Curvature | None:
    if task.curvature is None:
        return None
    with task.blame("curvature"):
        parts = [
            np.asarray(part, float) for part in (task.curvature.hessians, task.curvature.noise_covariances)
        ]
    if any(part.shape != (devices, weights, weights) or not np.isfinite(part).all() for part in parts):
        task.refuse(f"curvature should hold two finite arrays of shape ({devices}, {weights}, {weights})")
    return Curvature(*parts)


def _require_device(device: str) -> None:
    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError):
        raise InputError(f"torch cannot use the device {device} on this machine: see run.device") from None
