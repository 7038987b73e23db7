"""A task whose data is split here: the server's validation pool, and a shard for each device."""

from dataclasses import dataclass

import numpy as np

from joulefl.core import rng
from joulefl.core.records import Floats, Ints, Score, Vector
from joulefl.core.scenario import Scenario
from joulefl.tasks.batches import Part, labels, rows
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
        self._try_once(first.shards[0])
        self._score(self._initial, first.test[:2])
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
                    return labels(task.train)

            parts = split(scenario, len(task.train), read_labels)
            tested = np.random.default_rng(0).permutation(len(task.test))
            self._phases[classes] = _Phase(
                [Part(task.train, shard) for shard in parts.shards],
                Part(task.train, parts.validation),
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
        # A GPU, or a small model, scores everything sooner than it scores a few samples one by one.
        is_slow = self._scorer.flat.is_cpu and self.cycles_per_sample >= _SLOW_CYCLES
        if target is None or misses == "measure" or not is_slow:
            return self._score(values, samples)

        def scores(positions: Ints) -> Floats:
            batch = self._outputs(values, samples[positions])
            each = np.array([float(self._task.metric(*rows(batch, row))) for row in range(len(positions))])
            if not np.isclose(each.mean(), float(self._task.metric(*batch))):
                raise ValueError("the metric is not a mean over samples")
            return each

        try:
            with self._chance(self._scorer, "scoring"):
                if misses == "estimate" or self.ceiling is None:
                    return sampled_mean(scores, len(samples), target)
                last = self._last_scores.setdefault(len(samples), np.zeros(len(samples)))
                return mean_if_met(scores, last, target, self.ceiling)
        except Exception:
            return self._score(values, samples)
