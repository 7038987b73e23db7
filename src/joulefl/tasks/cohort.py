"""Several simulated devices' steps in one pass. On a small model, most of torch's time is overhead."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from joulefl.core.records import Tally, Vector
from joulefl.tasks.base import Cohort, mean_tally
from joulefl.tasks.batches import Part
from joulefl.tasks.flat_module import FlatModule
from joulefl.tasks.metrics import Scored, is_torchmetric
from joulefl.tasks.structure import detached, leaves, mapped
from joulefl.tasks.task import Task
from joulefl.tasks.trial import Findings


def linear_layers(model: FlatModule) -> dict[str, nn.Linear]:
    """Return a model's layers by the prefix of their tensors' names, or none unless all are linear."""
    layers = {
        f"{name}.".lstrip("."): layer
        for name, layer in model.module.named_modules()
        if type(layer) is nn.Linear
    }
    names = {prefix + leaf for prefix in layers for leaf in ("weight", "bias")}
    return layers if names == model.layout.shapes.keys() and not model.layout.buffers else {}


class TorchCohort(Cohort):
    """Maps a model of `linear_layers` over the devices, with `torch.vmap`.

    Each sample gets a copy of each bias, whose gradient is then that of the layer's outputs. The weight's
    gradient is its product with the inputs. `torch.func.grad` is slower, and takes a second to import.
    """

    def __init__(
        self,
        task: Task,
        model: FlatModule,
        found: Findings,
        weights: Vector,
        data: Sequence[tuple[Part, np.random.Generator]],
        tally_of: Callable[[Scored, int], Tally],
    ) -> None:
        self._task, self._model, self._found, self._data, self._tally_of = task, model, found, data, tally_of
        self._layers = linear_layers(model)
        self._weights = weights.copy()
        """One vector for all until they move, and then a row for each."""
        self._steps, self._squares = 0, np.zeros(len(data))

    def _views(self, vectors: Vector) -> dict[str, Tensor]:
        layout = self._model.layout
        parts = torch.from_numpy(vectors).split(list(layout.sizes), dim=-1)
        return {
            name: part.unflatten(-1, layout.shapes[name])
            for name, part in zip(layout.shapes, parts, strict=True)
        }

    def gradient(self, batch: int) -> Vector:
        devices, distinct, tensors = len(self._data), self._found.min_batch > 1, self._views(self._weights)
        inputs, targets = zip(
            *(
                samples.batch(draws, batch, distinct).fetch(self._task.collate)
                for samples, draws in self._data
            ),
            strict=True,
        )
        matrices = {f"{layer}weight": tensors[f"{layer}weight"] for layer in self._layers}
        biases = {
            f"{layer}bias": tensors[f"{layer}bias"].unsqueeze(-2).expand(devices, batch, -1).requires_grad_()
            for layer in self._layers
        }
        mapping = torch.vmap(self._forward, (0 if self._weights.ndim > 1 else None, 0, 0))
        outputs, layer_inputs = mapping(matrices, biases, default_collate([*inputs]))
        # Mapped, most losses would round differently.
        losses = torch.stack([*map(self._found.loss, _rows(outputs, devices), targets)])
        slopes = torch.autograd.grad(losses.sum(), [*biases.values()])
        gradients = np.empty((devices, self._model.layout.weights), np.float32)
        places = self._views(gradients)
        for (name, layer), slope in zip(self._layers.items(), slopes, strict=True):
            torch.bmm(slope.mT, layer_inputs[layer].detach(), out=places[f"{name}weight"])
            torch.sum(slope, dim=1, out=places[f"{name}bias"])
        if not self._steps:
            self._first = detached(outputs), targets, batch
        self._squares += losses.detach().double().numpy().ravel() ** 2
        self._steps += 1
        return gradients

    def _forward(
        self, matrices: dict[str, Tensor], biases: dict[str, Tensor], inputs: Any
    ) -> tuple[Any, dict[nn.Module, Tensor]]:
        """Return one device's outputs, and what went into each layer."""
        layer_inputs: dict[nn.Module, Tensor] = {}
        with ExitStack() as hooks:
            for layer in self._layers.values():
                hooks.enter_context(
                    layer.register_forward_pre_hook(
                        lambda layer, given: layer_inputs.update({layer: given[0]})
                    )
                )
            outputs = torch.func.functional_call(self._model.module, matrices | biases, (inputs,))
        return outputs, layer_inputs

    def move(self, change: Vector) -> None:
        self._weights = np.add(self._weights, change, out=self._weights if self._weights.ndim > 1 else None)

    @property
    def losses_rms(self) -> list[float]:
        return list(np.sqrt(self._squares / self._steps).tolist())

    @property
    def tallies(self) -> list[Tally]:
        outputs, targets, batch = self._first
        if self._found.is_mean and not is_torchmetric(self._task.metric):
            with suppress(Exception):  # Only a metric that stays in torch can be mapped.
                means: Any = torch.vmap(self._task.metric)(outputs, default_collate([*targets]))
                return [mean_tally(float(mean), batch) for mean in means.tolist()]
        return [
            self._tally_of(scored, batch)
            for scored in zip(_rows(outputs, len(targets)), targets, strict=True)
        ]


def _rows(nest: Any, count: int) -> list[Any]:
    """Undo the stacking of so many nests."""
    rows = {id(leaf): leaf.unbind() for leaf in leaves(nest)}

    def row_of(row: int) -> Any:
        return mapped(lambda leaf: rows[id(leaf)][row], nest)

    return [*map(row_of, range(count))]
