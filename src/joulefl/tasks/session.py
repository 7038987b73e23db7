"""One device's steps on a torch task, in one round."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress

import numpy as np
import torch

from joulefl.core.records import Tally, Vector
from joulefl.tasks.base import Session
from joulefl.tasks.batches import Part
from joulefl.tasks.flat_module import FlatModule
from joulefl.tasks.metrics import Scored
from joulefl.tasks.structure import detached
from joulefl.tasks.task import Task
from joulefl.tasks.threads import one_thread
from joulefl.tasks.trial import Findings

#: Below this a gradient runs on one thread.
_ONE_THREAD_CYCLES = 1e9


class TorchSession(Session):
    """Trains `model`, which is loaded already. Whatever it sets up, `stack` undoes."""

    def __init__(
        self,
        task: Task,
        model: FlatModule,
        found: Findings,
        samples: Part,
        generator: np.random.Generator,
        batches_seen: int,
        sample_losses: bool,
        tally_of: Callable[[Scored, int], Tally],
        stack: ExitStack,
    ) -> None:
        self._task, self._model, self._found, self._samples = task, model, found, samples
        self._generator, self._batches_seen, self._sample_losses = generator, batches_seen, sample_losses
        self._tally_of, self._stack = tally_of, stack
        self._steps, self._squares = 0, 0.0

    def gradient(self, batch: int) -> Vector:
        model, found = self._model, self._found
        if not self._steps and batch * found.cycles_per_sample < _ONE_THREAD_CYCLES:
            self._stack.enter_context(one_thread())
        samples = self._samples.batch(self._generator, batch, distinct=found.min_batch > 1)
        with self._task.blame(f"training on a batch of {batch}"):
            inputs, targets = samples.fetch(self._task.collate, model.flat.device)
            model.norms.warm(self._batches_seen + self._steps)
            outputs = model.module(inputs)
            loss = found.loss(outputs, targets)
            gradient = model.gradient(loss)
        mean = loss.item()
        if not self._steps:
            self.loss, self._first = mean, ((outputs, targets), batch)
        self._squares += self._mean_square((outputs, targets), batch, mean)
        self._steps += 1
        return gradient

    def _mean_square(self, scored: Scored, batch: int, mean: float) -> float:
        """Where a sample has no loss of its own, as in a loss over pairs, the batch's mean stands in."""
        if self._sample_losses and batch > 1:
            with suppress(Exception), torch.no_grad():
                alone = (
                    self._found.training_axes.take(scored, row, batch) for row in np.arange(batch)[:, None]
                )
                square = float(np.mean([float(self._found.loss(*sample)) ** 2 for sample in alone]))
                if 0 < square < math.inf:
                    return square
        return mean * mean

    def move(self, change: Vector) -> None:
        self._model.move(change)

    def freeze_norms(self) -> None:
        for layer in self._model.norms.layers:
            self._stack.callback(layer.train, layer.training)
            layer.eval()

    def buffers(self) -> Vector:
        with self._task.blame("the model"):
            return self._model.buffers()

    @property
    def loss_rms(self) -> float:
        return math.sqrt(self._squares / self._steps)

    @property
    def tally(self) -> Tally:
        scored, batch = self._first
        return self._tally_of(detached(scored), batch)
