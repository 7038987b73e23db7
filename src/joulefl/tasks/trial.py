"""Try a task on a few samples before the run: find its mistakes, and measure what it needs."""

import copy
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from joulefl.core.records import Ints, Vector
from joulefl.core.shaping import FLOPS_PER_CYCLE
from joulefl.tasks.additivity import agrees, is_mean, made_up_splits
from joulefl.tasks.batches import Part
from joulefl.tasks.class_weights import ClassWeights, class_weights_of
from joulefl.tasks.factory import seeded
from joulefl.tasks.flat_module import FlatModule
from joulefl.tasks.flops import FlopCounter
from joulefl.tasks.kinds import flattened_maps
from joulefl.tasks.metrics import Scored, States
from joulefl.tasks.structure import Axes, detached, moved
from joulefl.tasks.task import Task

Loss = Callable[[Any, Any], Tensor]

#: The batch of a task whose samples affect each other's gradients.
NORMAL_BATCH = 32
_ROWS = np.arange(6)
_PARTS = np.split(_ROWS, [1, 3])


@dataclass(frozen=True)
class Findings:
    """What a trial shows."""

    cycles_per_sample: float
    min_batch: int
    loss: Loss
    """The task's loss, made to work on the model's torch device."""
    class_weights: ClassWeights | None
    is_mean: bool | None
    """Whether the metric is a mean over samples; None if there is no telling."""
    merges: bool | None
    """Whether the metric of a batch follows from the tallies of its parts."""
    training_axes: Axes
    scoring_axes: Axes
    maps: dict[str, tuple[int, int]]


class Trial:
    """Runs the untrained model on a few of `samples`, always from the same `values`."""

    def __init__(self, task: Task, model: FlatModule, values: Vector, samples: Part) -> None:
        self._task, self._model, self._values, self._samples = task, model, values, samples
        device = model.flat.device
        on_device = isinstance(task.loss, nn.Module) and device.type != "cpu"
        self._loss: Any = copy.deepcopy(task.loss).to(device) if on_device else task.loss  # type: ignore[attr-defined]

    def findings(self, states: States | None) -> Findings:
        """Raise `InputError` for what cannot work."""
        with warnings.catch_warnings(action="ignore"):
            # torch only warns when N×1 outputs meet N targets, and then learns their mean.
            warnings.filterwarnings("error", "Using a target size")
            with torch.enable_grad():
                class_weights = self._train_once()
                cycles = self._task.cycles_per_sample or self._count_cycles()
            with torch.no_grad():
                self._require_frozen()
                training_axes, scoring_axes = self._axes(training=True), self._axes(training=False)
                min_batch = self._task.min_batch or (1 if self._is_separable(training_axes) else NORMAL_BATCH)
                mean, merges = self._try_metric(states, scoring_axes)
                with flattened_maps(self._model.module) as maps:
                    self._run(_ROWS[:2], training=False)
        return Findings(
            cycles,
            min_batch,
            self._loss,
            class_weights,
            mean,
            merges,
            training_axes,
            scoring_axes,
            maps,
        )

    def _run(self, rows: Ints, training: bool, shift: float = 0.0) -> Scored:
        model = self._model
        model.load(self._values, training)
        if shift:
            model.move(np.full(model.layout.weights, shift, np.float32))
        with self._task.blame("the dataset"):
            inputs, targets = self._samples[rows % len(self._samples)].fetch(
                self._task.collate, model.flat.device
            )
        with self._task.blame("the model"):
            return model.module(inputs), targets

    def _train_once(self) -> ClassWeights | None:
        task, batch = self._task, self._run(_ROWS[:3], training=True)
        with task.blame("the loss"):
            loss = self._first_loss(batch)
            class_weights = class_weights_of(self._loss, batch)
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            task.refuse(
                "loss should return one number, as a tensor with a gradient: the batch's mean", "loss"
            )
        with task.blame("the loss's gradient"):
            self._model.gradient(loss)
        with task.blame("the model"):
            self._model.buffers()
        return class_weights

    def _require_frozen(self) -> None:
        """Refuse a frozen weight that follows the trained ones, as a moving average does."""
        frozen = {name: t for name, t in self._model.module.named_parameters() if not t.requires_grad}
        if sums := {name: float(tensor.sum().real) for name, tensor in frozen.items()}:
            self._run(_ROWS[:3], training=True, shift=0.01)
        for name, before in sums.items():
            if abs(float(frozen[name].sum().real) - before) > 1e-6 * abs(before):
                self._task.refuse(f"the model changes its frozen weight {name}: make that a buffer", "model")

    def _count_cycles(self) -> float:
        """Return the cycles of one sample's gradient, from its products and convolutions."""
        counter, rows = FlopCounter(), _ROWS[:3]
        with (
            suppress(Exception),  # The count so far stands, if a model fails without its fused kernels.
            torch.backends.mkldnn.flags(enabled=False),  # It cannot see into fused kernels either.
            torch.backends.cudnn.flags(enabled=False),
            sdpa_kernel(SDPBackend.MATH),
            counter,
        ):
            self._model.gradient(self._loss(*self._run(rows, training=True)))
        # Whatever the layers are, every weight's gradient has to be written.
        return max(counter.flops / len(rows) / FLOPS_PER_CYCLE, self._model.layout.weights)

    def _first_loss(self, batch: Scored) -> Any:
        """A function may close over tensors on the processor, such as class weights. Then it runs there."""
        if not self._model.flat.is_cpu:
            with suppress(RuntimeError):
                return self._loss(*batch)
            self._loss = lambda *batch: self._task.loss(*moved(batch, "cpu"))
        return self._loss(*batch)

    def _axes(self, training: bool) -> Axes:
        """One sample is repeated, so that padding adds no other difference in shape."""
        with suppress(Exception):
            return Axes(*(self._run(np.zeros(count, np.int64), training) for count in (2, 3)))
        return Axes(None, None)

    def _is_separable(self, axes: Axes) -> bool:
        """Return whether the loss of a batch is the mean of what its samples would have alone."""
        if self._model.norms.mix_samples:
            return False
        with suppress(Exception):  # What fails on a batch of one needs a normal batch too.
            batch = self._run(_ROWS, training=True)
            if is_mean(self._task.loss, axes, detached(batch), len(_ROWS)) is False:
                return False
            # Dropout hides the answer, so a model that has any is asked in eval mode.
            is_random = float(self._loss(*batch)) != float(self._loss(*self._run(_ROWS, training=True)))
            return self._adds_up(lambda rows: self._loss(*self._run(rows, training=not is_random)))
        return False

    def _adds_up(self, function: Callable[[Ints], Any]) -> bool:
        return agrees(float(function(_ROWS)), [float(function(rows)) for rows in _PARTS], [*map(len, _PARTS)])

    def _try_metric(self, states: States | None, axes: Axes) -> tuple[bool | None, bool | None]:
        """Return `is_mean` and `merges`. A metric may fail on a few samples, as AUC does on one class."""
        function = (lambda *batch: states.value([batch])) if states else self._task.metric
        batch = detached(self._run(_ROWS, training=False))
        try:
            value = function(*batch)
        except Exception:
            value = math.nan
        try:
            float(value)
        except (TypeError, ValueError, RuntimeError):
            self._task.refuse("metric should return one number for the whole batch", "metric")
        if (mean := is_mean(function, axes, batch, len(_ROWS))) is None and not self._may_be_mean(function):
            mean = False
        return mean, not states.holds_samples and _states_merge(states, axes, batch) if states else mean

    def _may_be_mean(self, function: Callable[..., Any]) -> bool:
        """Where outputs cannot be made up, real ones must do. Noise in them hides the answer."""

        def score(rows: Ints) -> float:
            return float(function(*detached(self._run(rows, training=False))))

        with suppress(Exception):
            return self._adds_up(score) or abs(score(_ROWS) - score(_ROWS)) > 0
        return False


def _states_merge(states: States, axes: Axes, batch: Scored) -> bool:
    """A state that was added without `dist_reduce_fx`, or with "mean", does not merge."""
    with suppress(Exception), seeded(0):
        for _, parts, sizes in made_up_splits(axes, batch, len(_ROWS)):
            with suppress(ValueError, RuntimeError, IndexError):
                value = float(states.value(parts))
                merged = states.score(
                    states.merge(states.tally([p], n) for p, n in zip(parts, sizes, strict=True))
                )
                if math.isfinite(value) and not math.isclose(value, merged, rel_tol=1e-3, abs_tol=1e-4):
                    return False
    return True
