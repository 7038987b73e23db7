"""A task whose data is split here: the server's validation pool, and a shard for each device."""

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from joulefl.core import rng
from joulefl.core.plugins import PluginError
from joulefl.core.records import Floats, Ints, Score, Vector
from joulefl.core.scenario import Scenario
from joulefl.tasks.base import HeldOut
from joulefl.tasks.batches import Part, labels
from joulefl.tasks.digests import data_identity
from joulefl.tasks.factory import load_task
from joulefl.tasks.partition import split
from joulefl.tasks.shortcuts import mean_if_met, sampled_mean
from joulefl.tasks.task import Task
from joulefl.tasks.torch_trainer import TorchTrainer

_SLOW_CYCLES = 2e6


@dataclass(frozen=True)
class _Phase:
    """The data while one set of classes is in force."""

    shards: list[Part]
    validation: Part
    test: Part


class SplitTrainer(TorchTrainer):
    """The task is made again whenever `changes` swap its classes in mid-run."""

    def __init__(self, scenario: Scenario, task: Task) -> None:
        self._phases: dict[tuple[int, ...], _Phase] = {}
        super().__init__(scenario, task)
        first = self._phase(1)
        self._try(Part(task.train, np.concatenate([shard.indices for shard in first.shards])))
        self.mergeable = bool(self._found.merges)
        # A metric is given enough samples to show a mistake of its own, and not a lack of classes.
        self._score(self._initial, first.test[: 2 if self.additive else 256 if self.mergeable else None])
        self._last_scores: dict[int, Floats] = {}

    def _phase(self, round_number: int) -> _Phase:
        scenario = self._scenario
        classes = scenario.changed("classes", round_number, scenario.task.classes)
        if classes not in self._phases:
            settings = scenario.task.model_copy(update={"classes": classes})
            task = self._task if settings == scenario.task else load_task(settings)
            if empty := [name for name in ("train", "test") if not task.size(getattr(task, name), name)]:
                task.refuse(f"{empty[0]} is empty")

            def read_labels() -> Ints:
                with task.blame("reading the labels for task.partition"):
                    return labels(task.train, task.collate)

            parts = split(scenario, len(task.train), read_labels)
            tested = np.random.default_rng(0).permutation(len(task.test))
            self._phases[classes] = _Phase(
                [Part(task.train, shard) for shard in parts.shards],
                Part(task.train, parts.validation),
                Part(task.test, tested[: scenario.evaluation.test_samples]),
            )
        return self._phases[classes]

    def training_data(self, device: int, round_number: int) -> Part:
        return self._phase(round_number).shards[device]

    def _held_out(self, device: int, round_number: int, part: HeldOut, most: int | None) -> Part:
        """The server holds what is held out, so a device scores a fresh draw of its own samples."""
        shard, generator = (
            self.training_data(device, round_number),
            rng.generator(self._seed, "fresh", device, round_number),
        )
        return shard if most is None else shard[generator.integers(len(shard), size=most)]

    def _data_identity(self) -> dict[str, str]:
        with self._task.blame("the dataset"):
            return {"data": data_identity(self._task.train, self._task.test)}

    def validate(self, values: Vector, round_number: int, most: int | None = None) -> Score:
        generator = rng.generator(self._seed, "validation", round_number)
        pool = self._phase(round_number).validation
        try:
            return self._score(
                values, pool.draw(generator, most or self._scenario.evaluation.validation_samples)
            )
        except PluginError:
            if self.additive:
                raise
            return Score(math.nan, 0)  # The metric works on the test set, so this draw lacks a class.

    def test(self, values: Vector, round_number: int, target: float | None) -> Score | None:
        samples, misses = self._phase(round_number).test, self._scenario.evaluation.misses
        # A GPU, or a small model, scores everything sooner than it scores a few samples one by one.
        is_slow = self._scorer.flat.is_cpu and self.cycles_per_sample >= _SLOW_CYCLES
        is_mean = self.additive and not self._states
        if target is None or misses == "measure" or not (is_slow and is_mean):
            return self._score(values, samples)

        def scores(positions: Ints) -> Floats:
            axes, each = self._found.scoring_axes, []
            for chunk in self._chunks(samples[positions]):
                batch, rows = self._outputs(chunk), np.arange(len(chunk))[:, None]
                each += [float(self._task.metric(*axes.take(batch, row, len(chunk)))) for row in rows]
            return np.array(each)

        with suppress(PluginError), self._scoring(values):  # A metric may fail on a single sample.
            if misses == "estimate" or self.metric.ceiling is None:
                return sampled_mean(scores, len(samples), target)
            last = self._last_scores.setdefault(len(samples), np.zeros(len(samples)))
            return mean_if_met(scores, last, target, self.metric.ceiling)
        return self._score(values, samples)
