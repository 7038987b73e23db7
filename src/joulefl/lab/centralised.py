"""Train on all devices' data pooled, in a plain torch loop: the score that a federated run can hope for."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset

from joulefl.core import rng
from joulefl.core.errors import InputError, JouleflError
from joulefl.core.loader import load_scenario
from joulefl.core.records import Vector
from joulefl.core.scenario import Scenario
from joulefl.tasks import make_trainer
from joulefl.tasks.base import HeldOut
from joulefl.tasks.batches import Part, to_numpy
from joulefl.tasks.factory import load_task, seeded
from joulefl.tasks.flat_module import stored_tensors
from joulefl.tasks.torch_trainer import TorchTrainer, build_model

#: The peak step sizes that are tried, each on this share of the steps.
_RATES, _TRIAL_SHARE = (3e-4, 1e-3, 3e-3, 1e-2), 0.1
_CHECKPOINTS, _VALIDATION_SAMPLES, _WEIGHT_DECAY = 10, 5000, 0.05


@dataclass(frozen=True)
class Centralised:
    """The checkpoint that did best on validation data."""

    metric: str
    score: float
    """On the same test samples as a federated run's."""
    learning_rate: float
    step: int


def train_centrally(
    scenario: str | Path | Scenario, steps: int = 4000, batch: int = 64, learning_rate: float | None = None
) -> Centralised:
    """Train with AdamW on a one-cycle schedule. Without a `learning_rate`, short trials choose its peak."""
    if steps < 1 or batch < 1 or not (learning_rate is None or 0 < learning_rate < math.inf):
        raise InputError("the steps, the batch and the learning rate should be positive")
    pooled = _Pooled(load_scenario(scenario, {"evaluation.validation_samples": _VALIDATION_SAMPLES}))
    if learning_rate is None:
        trial_steps = math.ceil(_TRIAL_SHARE * steps)
        learning_rate = max(_RATES, key=lambda rate: pooled.train(trial_steps, batch, rate, 1).validation)
    best = pooled.train(steps, batch, learning_rate, _CHECKPOINTS)
    if best.validation == -math.inf:
        raise JouleflError(
            f"no checkpoint had a finite validation score, at a step size of {learning_rate:g}"
        )
    return Centralised(
        pooled.trainer.metric.name, pooled.score(best.values, "test"), learning_rate, best.step
    )


@dataclass(frozen=True)
class _Checkpoint:
    validation: float
    """Signed so that higher is better."""
    step: int
    values: Vector


class _Pooled:
    """The samples that the devices would train on. What they hold out stays held out."""

    def __init__(self, scenario: Scenario) -> None:
        if not isinstance(trainer := make_trainer(scenario), TorchTrainer):
            raise InputError("a centralised run needs a torch task, and lms is not one")
        self.trainer, self._scenario, self._task = trainer, scenario, load_task(scenario.task)
        parts = [trainer.training_data(device, 1) for device in range(scenario.devices.count)]
        self._data: ConcatDataset[Any] = ConcatDataset([Subset(p.data, p.indices.tolist()) for p in parts])
        if not len(self._data):
            raise InputError("no device has any training samples")

    def train(self, steps: int, batch: int, rate: float, checkpoints: int) -> _Checkpoint:
        task, run, trainer = self._task, self._scenario.run, self.trainer
        module, device = build_model(task, run.seed, run.device).module, torch.device(run.device)
        optimizer = torch.optim.AdamW(module.parameters(), rate, weight_decay=_WEIGHT_DECAY)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps + 1, pct_start=0.15)
        batch, order = min(max(batch, trainer.min_batch), len(self._data)), torch.zeros(0)
        best = _Checkpoint(-math.inf, 0, trainer.initial_values())
        with seeded(rng.key(run.seed, "centralised"), device), task.blame("training centrally"):
            for step in range(1, steps + 1):
                if len(order) < batch:
                    order = torch.randperm(len(self._data))
                drawn, order = order[:batch], order[batch:]
                inputs, targets = Part(self._data, drawn.numpy()).fetch(task.collate, device)
                task.loss(module(inputs), targets).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                if (steps - step) % math.ceil(steps / checkpoints) == 0:
                    values = trainer.values_of({k: to_numpy(v) for k, v in stored_tensors(module).items()})
                    if (score := trainer.metric.sign * self.score(values, "validation")) >= best.validation:
                        best = _Checkpoint(score, step, values)
        return best

    def score(self, values: Vector, part: HeldOut) -> float:
        trainer, devices = self.trainer, range(self._scenario.devices.count)
        if not trainer.server_has_data:
            return trainer.score(
                trainer.merge(trainer.tally(values, d, 1, part, None) for d in devices)
            ).value
        score = trainer.test(values, 1, None) if part == "test" else trainer.validate(values, 1)
        return score.value if score else math.nan
