"""Gradients and scores of a torch `Task`. Subclasses say where the data is."""

import copy
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property

import numpy as np
import torch

from joulefl.core import rng
from joulefl.core.errors import InputError
from joulefl.core.records import Curvature, Score, Tally, Vector
from joulefl.core.scenario import Scenario
from joulefl.tasks.base import Cohort, HeldOut, Session, Tensors, Trainer, mean_tally
from joulefl.tasks.batches import Part
from joulefl.tasks.cohort import TorchCohort, linear_layers
from joulefl.tasks.digests import model_identity
from joulefl.tasks.factory import code_identity, seeded, without_chance
from joulefl.tasks.flat_module import FlatModule
from joulefl.tasks.input_forms import describe_inputs, example_inputs
from joulefl.tasks.metrics import Scored, States, describe, is_torchmetric
from joulefl.tasks.session import TorchSession
from joulefl.tasks.structure import detached
from joulefl.tasks.task import Task
from joulefl.tasks.threads import one_thread
from joulefl.tasks.trial import NORMAL_BATCH, Findings, Trial

#: A processor scores batches of about this much work, within these sizes. A GPU takes the largest.
_CHUNK_CYCLES, _LEAST_CHUNK, _MOST_CHUNK = 1e8, 32, 512
#: The statistics of an earlier run's model count as this many batches.
_EARLIER_BATCHES = 100
#: On less work for a sample than this, threads would mostly wait for the interpreter.
_THREAD_CYCLES = 1e5
#: Devices train together if a model has at most so many weights, and a gradient takes at most so many cycles.
_COHORT_WEIGHTS, _COHORT_CYCLES = 100_000, 3e6
#: A device's mean class weight is taken from at most this many of its samples.
_WEIGHED_SAMPLES = 2048


def build_model(task: Task, seed: int, device: str = "cpu") -> FlatModule:
    """Return the task's model before training, which depends on the seed alone."""
    _require_device(device)
    with seeded(rng.key(seed, "model")), task.blame("making the model"):
        module = task.model()
    try:
        return FlatModule(module, device)
    except ValueError as error:
        task.refuse(str(error), "model")


class TorchTrainer(Trainer):
    """One module that serves every device, so a result must depend on the arguments alone."""

    _found: Findings
    """Set by `_try`, before any sample is trained on or scored."""

    def __init__(self, scenario: Scenario, task: Task) -> None:
        self._scenario, self._task, self._seed = scenario, task, scenario.run.seed
        self._code = code_identity(scenario.task)  # Now, before anyone edits the file.
        self._thread_safe = task.thread_safe and scenario.run.device == "cpu"
        self._model = self._build(scenario.run.device)
        self._initial, self.layout = self._model.values(), self._model.layout
        self._is_linear = bool(linear_layers(self._model))
        self._states = States(task.metric) if is_torchmetric(task.metric) else None
        self._over_devices = not self.server_has_data and (
            task.mean_over_devices or scenario.task.mean_over_devices
        )
        self.metric = describe(task.metric, task.ceiling, self._over_devices)
        self.curvature = _checked_curvature(task, scenario.devices.count, self.layout.weights)
        # Until there is a sample to try, take each weight to be used once.
        self.cycles_per_sample = task.cycles_per_sample or float(self.layout.weights)
        self.additive = self._states is None and not self._over_devices
        self.min_batch = task.min_batch or (NORMAL_BATCH if self._model.norms.mix_samples else 1)
        if scenario.evaluation.device:
            _require_device(scenario.evaluation.device)

    @abstractmethod
    def training_data(self, device: int, round_number: int) -> Part:
        """Return a device's training data."""

    @abstractmethod
    def _held_out(self, device: int, round_number: int, part: HeldOut, most: int | None) -> Part:
        """Return the samples that a device is to score."""

    def _build(self, device: str) -> FlatModule:
        model = build_model(self._task, self._seed, device)
        model.norms.allow_small_batches(self._scenario.task.blend_norms)
        return model

    @cached_property
    def _scorer(self) -> FlatModule:
        device = self._scenario.evaluation.device
        return self._model if device in (None, self._scenario.run.device) else self._build(str(device))

    def _try(self, samples: Part) -> None:
        with one_thread(), seeded(rng.key(self._seed, "trial"), self._model.flat.device):
            spread = samples.draw(np.random.default_rng(0), _LEAST_CHUNK)
            self._found = Trial(self._task, self._model, self._initial, spread).findings(self._states)
            with self._task.blame("the dataset"):
                self.inputs = describe_inputs(example_inputs(spread, self._task.collate))
        self.cycles_per_sample, self.min_batch = self._found.cycles_per_sample, self._found.min_batch
        self.additive = bool(self._found.is_mean)
        self.maps = {name: size for name, size in self._found.maps.items() if name in self.layout.shapes}

    def _chance(self, model: FlatModule, purpose: str, *indices: int) -> AbstractContextManager[None]:
        """Seed dropout and augmentation."""
        key = rng.key(self._seed, purpose, *indices)
        return nullcontext() if self._thread_safe else seeded(key, model.flat.device)

    @cached_property
    def identity(self) -> dict[str, str]:
        self._model.load(self._initial, training=True)
        return {"code": self._code} | model_identity(self._model.module) | self._data_identity()

    def _data_identity(self) -> dict[str, str]:
        return {}

    def initial_values(self) -> Vector:
        return self._initial

    def samples(self, device: int) -> int:
        return len(self.training_data(device, 1))

    def sample_weight(self, device: int) -> float:
        samples = self.training_data(device, 1).draw(np.random.default_rng(0), _WEIGHED_SAMPLES)
        if not len(samples) or (weights := self._found.class_weights) is None:
            return 1.0
        with self._chance(self._model, "weighing"), self._task.blame("the dataset"):
            total = sum(weights.total(part.fetch(self._task.collate)[1]) for part in self._chunks(samples))
        return total / len(samples)

    def twins(self, most: int) -> list[Trainer]:
        most = min(most, torch.get_num_threads() - 1)
        if not (self._thread_safe and most):
            return []
        for device in range(self._scenario.devices.count):  # Reading and trying change torch's global state.
            self.samples(device)
        twins = [copy.copy(self) for _ in range(most if self.cycles_per_sample >= _THREAD_CYCLES else 0)]
        for twin in twins:
            twin._model = twin._scorer = self._build("cpu")
            twin._states = self._states and States(self._task.metric)
        return [*twins]

    @contextmanager
    def training(
        self, values: Vector, device: int, round_number: int, model_steps: int, sample_losses: bool = False
    ) -> Iterator[Session]:
        (samples, generator), model = self._batches(device, round_number), self._model
        settings = self._scenario.task
        seen = model_steps * (settings.local_steps or 1) + (_EARLIER_BATCHES if settings.start_from else 0)
        model.load(values, training=True)
        with torch.enable_grad(), self._chance(model, "dropout", device, round_number), ExitStack() as stack:
            yield TorchSession(
                self._task,
                model,
                self._found,
                samples,
                generator,
                seen,
                sample_losses,
                self._batch_tally,
                stack,
            )

    def suits_cohort(self, batch: int) -> bool:
        is_small = self.layout.weights <= _COHORT_WEIGHTS and batch * self.cycles_per_sample <= _COHORT_CYCLES
        return is_small and self._is_linear and self._model.flat.is_cpu

    @contextmanager
    def cohort(self, weights: Vector, devices: Iterable[int], round_number: int) -> Iterator[Cohort]:
        data = [self._batches(device, round_number) for device in devices]
        self._model.load(self._initial, training=True)
        # Each device's draws have a seed of their own, which one pass cannot follow.
        with torch.enable_grad(), one_thread(), nullcontext() if self._thread_safe else without_chance():
            yield TorchCohort(self._task, self._model, self._found, weights, data, self._batch_tally)

    def _batches(self, device: int, round_number: int) -> tuple[Part, np.random.Generator]:
        """Return a device's samples, and what draws its batches in a round."""
        return self.training_data(device, round_number), rng.generator(
            self._seed, "batch", device, round_number
        )

    def _batch_tally(self, batch: Scored, samples: int) -> Tally:
        """A model may return something else in training than the metric reads. Then there is no estimate."""
        if self.mergeable:
            with suppress(Exception):
                if self._states:
                    return self._states.tally([batch], samples)
                return mean_tally(float(self._task.metric(*batch)), samples)
        return Tally()

    def tally(self, values: Vector, device: int, round_number: int, part: HeldOut, most: int | None) -> Tally:
        samples = self._held_out(device, round_number, part, most)
        if not (len(samples) and self._states and self.mergeable):
            return mean_tally(self._score(values, samples).value, len(samples))
        with self._scoring(values):
            return self._states.tally(map(self._outputs, self._chunks(samples)), len(samples))

    def tally_bytes(self, device: int) -> int:
        """A state is compressed, so it grows with its samples: up to in proportion, and to its full size."""
        samples = self.training_data(device, 1)[:_LEAST_CHUNK]
        if not (self._states and self.mergeable and len(samples)):
            return 0
        with self._scoring(self._initial):
            size = len(self._batch_tally(self._outputs(samples), len(samples)).state)
        growth = max(*self.held_out(device), len(samples)) / len(samples)
        return min(math.ceil(size * growth), size + self._states.size_bytes)

    def merge(self, tallies: Iterable[Tally]) -> Tally:
        return self._states.merge(tallies) if self._states and self.mergeable else super().merge(tallies)

    def score(self, tally: Tally) -> Score:
        if tally.samples and self._states and self.mergeable:
            return Score(self._states.score(tally), tally.samples)
        return super().score(tally)

    def _score(self, values: Vector, samples: Part) -> Score:
        """Return the metric of all the samples together."""
        if not len(samples):
            return Score(math.nan, 0)
        metric, chunks = self._task.metric, self._chunks(samples)
        with self._scoring(values):
            if self._states:
                return Score(float(self._states.value(map(self._outputs, chunks))), len(samples))
            if self._found.is_mean:
                means = (mean_tally(float(metric(*self._outputs(chunk))), len(chunk)) for chunk in chunks)
                return self.score(self.merge(means))
            if len(chunks) > 1:
                with suppress(Exception):  # What does not join, such as padded sequences, takes one batch.
                    joined = self._found.scoring_axes.join([self._outputs(chunk) for chunk in chunks])
                    return Score(float(metric(*joined)), len(samples))
            return Score(float(metric(*self._outputs(samples))), len(samples))

    @contextmanager
    def _scoring(self, values: Vector) -> Iterator[None]:
        """A small model gets one thread. On a busy machine, several would mostly wait for each other."""
        is_small = self.cycles_per_sample * _LEAST_CHUNK < _CHUNK_CYCLES
        self._scorer.load(values, training=False)
        with (
            one_thread() if is_small else nullcontext(),
            torch.no_grad(),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
            self._chance(self._scorer, "scoring"),
            self._task.blame("scoring the model"),
        ):
            yield

    def _chunks(self, samples: Part) -> list[Part]:
        """Cut into batches of nearly one size, so that none is a single sample that `squeeze` would spoil."""
        size = _CHUNK_CYCLES / self.cycles_per_sample if self._scorer.flat.is_cpu else _MOST_CHUNK
        count = math.ceil(len(samples) / min(max(size, _LEAST_CHUNK), _MOST_CHUNK))
        return [Part(samples.data, indices) for indices in np.array_split(samples.indices, count)]

    def _outputs(self, samples: Part) -> Scored:
        inputs, targets = samples.fetch(self._task.collate, self._scorer.flat.device)
        return detached((self._scorer.module(inputs), targets))

    def export(self, values: Vector, model_steps: int) -> Tensors:
        return self._model.export(values, model_steps)

    def values_of(self, tensors: Tensors) -> Vector:
        return self._model.values_of(tensors)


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
