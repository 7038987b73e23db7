"""Gradients and scores of a torch `Task`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset, default_collate

from joulefl.core import rng
from joulefl.core.errors import InputError
from joulefl.core.plugins import load_object
from joulefl.core.records import Floats, Ints, Score, Vector
from joulefl.core.scenario import Scenario
from joulefl.tasks.base import Trainer, Update
from joulefl.tasks.cnn import accuracy, margin
from joulefl.tasks.flat_module import FlatModule
from joulefl.tasks.images import image_task
from joulefl.tasks.partition import Split, split
from joulefl.tasks.shortcuts import accuracy_if_met, sampled_accuracy
from joulefl.tasks.task import Task

_CPU_CHUNK, _GPU_CHUNK = 32, 2048
#: Below this a gradient runs on one thread, which is faster and gives the same bits on any number of cores.
_ONE_THREAD_CYCLES = 1e9


@dataclass(frozen=True)
class _Phase:
    """The data while one set of classes is in force."""

    task: Task
    split: Split
    test_indices: Ints


def make_torch_trainer(scenario: Scenario) -> "TorchTrainer":
    if scenario.task.factory:
        task = load_object(scenario.task.factory)()
        return TorchTrainer(scenario, lambda classes: task)
    return TorchTrainer(scenario, partial(image_task, scenario.task))


class TorchTrainer(Trainer):
    """`make_task` is given the classes in force, which `changes` may swap in mid-run."""

    def __init__(self, scenario: Scenario, make_task: Callable[[tuple[int, ...]], Task]) -> None:
        self._scenario, self._make_task, self._seed = scenario, make_task, scenario.run.seed
        self._phases: dict[tuple[int, ...], _Phase] = {}
        self._task = self._phase(1).task
        self._model = self._build(scenario.run.device)
        self._initial = self._model.values()
        self.layout = self._model.layout
        self.cycles_per_sample = self._task.cycles_per_sample or 1e7
        self.ceiling = 1.0 if self._task.metric is accuracy else None
        if scenario.evaluation.device:
            _require_device(scenario.evaluation.device)

    def _build(self, device: str) -> FlatModule:
        _require_device(device)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(rng.key(self._seed, "model"))
            return FlatModule(self._task.model(), device)

    @cached_property
    def _scorer(self) -> FlatModule:
        device = self._scenario.evaluation.device
        return self._model if device in (None, self._scenario.run.device) else self._build(str(device))

    def _phase(self, round_number: int) -> _Phase:
        scenario = self._scenario
        classes = scenario.changed("classes", round_number, scenario.task.classes)
        if classes not in self._phases:
            task = self._make_task(classes)
            parts = split(scenario, len(task.train), partial(_labels, task.train))  # type: ignore[arg-type]
            tested = np.random.default_rng(0).permutation(len(task.test))  # type: ignore[arg-type]
            self._phases[classes] = _Phase(task, parts, tested[: scenario.evaluation.test_samples])
        return self._phases[classes]

    def initial_values(self) -> Vector:
        return self._initial

    def samples(self, device: int) -> int:
        return len(self._phase(1).split.shards[device])

    def train(self, values: Vector, device: int, round_number: int, batch: int, model_steps: int) -> Update:
        phase, model, settings = self._phase(round_number), self._model, self._scenario.task
        shard, steps = phase.split.shards[device], settings.local_steps
        draws = rng.generator(self._seed, "batch", device, round_number).integers(
            len(shard), size=(steps, batch)
        )
        model.load(values, training=True)
        total, squares, metric = None, 0.0, math.nan
        with (
            _threads(1 if batch * self.cycles_per_sample < _ONE_THREAD_CYCLES else None),
            torch.enable_grad(),
        ):
            for step, indices in enumerate(shard[draws]):
                inputs, targets = _fetch(phase.task.train, indices, model.flat.device)
                model.warm_statistics(model_steps * steps + step)
                outputs = model.module(inputs)
                loss = phase.task.loss(outputs, targets)
                gradient = model.gradient(loss)
                total = gradient if total is None else total + gradient
                squares += _mean_square_loss(
                    phase.task, outputs.detach(), targets, loss.item(), self._scenario
                )
                if step == 0:
                    metric = float(phase.task.metric(outputs.detach(), targets))
                if step < steps - 1:
                    model.flat[: self.layout.weights].sub_(gradient, alpha=settings.local_learning_rate)
            assert total is not None
            mean = total.div_(steps).cpu().numpy()
        return Update(mean, model.buffers(), math.sqrt(squares / steps), metric)

    def score_on_device(
        self, values: Vector, device: int, round_number: int, samples: int, test: bool
    ) -> Score:
        phase = self._phase(round_number)
        shard = phase.split.shards[device]
        draws = rng.generator(self._seed, "fresh", device, round_number).integers(len(shard), size=samples)
        return self._score(values, phase.task.train, shard[draws])

    def validate(self, values: Vector, round_number: int) -> Score:
        phase = self._phase(round_number)
        pool = phase.split.validation
        samples = min(self._scenario.evaluation.validation_samples, len(pool))
        drawn = rng.generator(self._seed, "validation", round_number).choice(pool, samples, replace=False)
        return self._score(values, phase.task.train, drawn)

    def test(self, values: Vector, round_number: int, target: float | None) -> Score | None:
        phase, misses = self._phase(round_number), self._scenario.evaluation.misses
        data, indices = phase.task.test, phase.test_indices
        on_cpu = self._scorer.flat.is_cpu  # A GPU scores everything sooner than it scores a few pieces.
        if target is None or misses == "measure" or self._task.metric is not accuracy or not on_cpu:
            return self._score(values, data, indices)

        def margins(positions: Ints) -> Floats:
            return margin(*self._outputs(values, data, indices[positions])).double().numpy()

        if misses == "estimate":
            return sampled_accuracy(margins, len(indices), target)
        return accuracy_if_met(margins, _last_margins(self._scenario.task.dataset, len(indices)), target)

    def _score(self, values: Vector, data: Dataset[Any], indices: Ints) -> Score:
        """Return the metric of all outputs together, since not every metric is a mean over samples."""
        return Score(float(self._task.metric(*self._outputs(values, data, indices))), len(indices))

    def _outputs(self, values: Vector, data: Dataset[Any], indices: Ints) -> tuple[Tensor, Tensor]:
        """Return the model's outputs and the targets."""
        model = self._scorer
        model.load(values, training=False)
        chunk = _CPU_CHUNK if model.flat.is_cpu else _GPU_CHUNK
        outputs, targets = [], []
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            for start in range(0, len(indices), chunk):
                inputs, answers = _fetch(data, indices[start : start + chunk], model.flat.device)
                if self._task.metric is accuracy:
                    inputs = inputs.to(memory_format=torch.channels_last)
                outputs.append(model.module(inputs).cpu())
                targets.append(answers.cpu())
        return torch.cat(outputs), torch.cat(targets)

    def export(self, values: Vector, model_steps: int) -> dict[str, NDArray[Any]]:
        self._model.load(values, training=False)
        return self._model.export(model_steps)


@lru_cache(maxsize=4)
def _last_margins(dataset: str, count: int) -> Floats:
    """Which test samples are hard, kept from run to run in this process. It only saves time."""
    return np.zeros(count)


def _mean_square_loss(task: Task, outputs: Tensor, targets: Tensor, mean: float, scenario: Scenario) -> float:
    """Only Oort pays for each sample's own loss; for other policies the batch's mean stands in."""
    if scenario.policy.name != "oort" or len(targets) == 1:
        return mean * mean
    losses = [
        float(task.loss(output, target))
        for output, target in zip(outputs.split(1), targets.split(1), strict=True)
    ]
    return float(np.mean(np.square(losses)))


def _fetch(data: Dataset[Any], indices: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
    if isinstance(data, TensorDataset):
        inputs, targets = data[torch.from_numpy(indices)]
    else:
        inputs, targets = default_collate([data[index] for index in indices.tolist()])
    return inputs.to(device), targets.to(device)


def _labels(data: Any) -> Ints:
    return np.asarray(
        data.targets if hasattr(data, "targets") else [int(data[i][1]) for i in range(len(data))]
    )


def _require_device(device: str) -> None:
    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError):
        raise InputError(f"torch cannot use the device {device} on this machine: see run.device") from None


@contextmanager
def _threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    if count is None or count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
