"""A task whose data is split here: the server's validation pool, and a shard for each device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from joulefl.core import rng
from joulefl.core.records import Floats, Ints, Score, Vector
from joulefl.core.scenario import Scenario
from joulefl.tasks.batches import Part, labels
from joulefl.tasks.cnn import margin
from joulefl.tasks.partition import split
from joulefl.tasks.shortcuts import accuracy_if_met, sampled_accuracy
from joulefl.tasks.task import Task
from joulefl.tasks.torch_trainer import TorchTrainer


@dataclass(frozen=True)
class _Phase:
    """The data while one set of classes is in force."""

    task: Task
    shards: list[Part]
    validation: Part
    test: Part


class SplitTrainer(TorchTrainer):
    """`make_task` is given the classes in force, which `changes` may swap in mid-run."""

    def __init__(self, scenario: Scenario, make_task: Callable[[tuple[int, ...]], Task]) -> None:
        self._scenario, self._make_task = scenario, make_task
        self._phases: dict[tuple[int, ...], _Phase] = {}
        first = self._phase(1)
        super().__init__(scenario, first.task)
        self._try_once(first.shards[0])
        if scenario.task.factory:
            self._score(self._initial, first.test[:2])

    def _phase(self, round_number: int) -> _Phase:
        scenario = self._scenario
        classes = scenario.changed("classes", round_number, scenario.task.classes)
        if classes not in self._phases:
            task = self._make_task(classes)
            train: Any = task.train

            def read_labels() -> Ints:
                with task.blame("reading the labels for task.partition"):
                    return labels(train)

            parts = split(scenario, len(train), read_labels)
            tested = np.random.default_rng(0).permutation(task.size(task.test, "test"))
            self._phases[classes] = _Phase(
                task,
                [Part(train, shard) for shard in parts.shards],
                Part(train, parts.validation),
                Part(task.test, tested[: scenario.evaluation.test_samples]),
            )
        return self._phases[classes]

    def _training(self, device: int, round_number: int) -> Part:
        return self._phase(round_number).shards[device]

    def score_on_device(
        self, values: Vector, device: int, round_number: int, samples: int, test: bool
    ) -> Score:
        shard = self._training(device, round_number)
        draws = rng.generator(self._seed, "fresh", device, round_number).integers(len(shard), size=samples)
        return self._score(values, shard[draws])

    def validate(self, values: Vector, round_number: int) -> Score:
        generator = rng.generator(self._seed, "validation", round_number)
        pool = self._phase(round_number).validation
        return self._score(values, pool.draw(generator, self._scenario.evaluation.validation_samples))

    def test(self, values: Vector, round_number: int, target: float | None) -> Score | None:
        samples, misses = self._phase(round_number).test, self._scenario.evaluation.misses
        on_cpu = self._scorer.flat.is_cpu  # A GPU scores everything sooner than it scores a few pieces.
        if target is None or misses == "measure" or not self._is_built_in or not on_cpu:
            return self._score(values, samples)

        def margins(positions: Ints) -> Floats:
            return margin(*self._outputs(values, samples[positions])).double().numpy()

        if misses == "estimate":
            return sampled_accuracy(margins, len(samples), target)
        return accuracy_if_met(margins, _last_margins(self._scenario.task.dataset, len(samples)), target)


@lru_cache(maxsize=4)
def _last_margins(dataset: str, count: int) -> Floats:
    """Which test samples are hard, kept from run to run in this process. It only saves time."""
    return np.zeros(count)
