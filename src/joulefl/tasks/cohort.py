"""Several simulated devices' steps in one pass. On a small model, most of torch's time is overhead."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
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
        if type(layer) is nn.Linear and "forward" not in vars(layer)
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
        self._valueless = {
            name: torch.empty(shape, device="meta") for name, shape in model.layout.shapes.items()
        }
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
        matrices = {name: tensors[f"{name}weight"] for name in self._layers}
        biases = {
            name: tensors[f"{name}bias"].unsqueeze(-2).expand(devices, batch, -1).requires_grad_()
            for name in self._layers
        }
        mapping = torch.vmap(self._forward, (0 if self._weights.ndim > 1 else None, 0, 0))
        outputs, layer_inputs = mapping(matrices, biases, default_collate([*inputs]))
        # Mapped, most losses would round differently.
        losses = torch.stack([*map(self._found.loss, _rows(outputs, devices), targets)])
        slopes = torch.autograd.grad(losses.sum(), [*biases.values()])
        gradients = np.empty((devices, self._model.layout.weights), np.float32)
        places = self._views(gradients)
        for name, slope in zip(self._layers, slopes, strict=True):
            torch.bmm(slope.mT, layer_inputs[name].detach(), out=places[f"{name}weight"])
            torch.sum(slope, dim=1, out=places[f"{name}bias"])
        if not self._steps:
            self._first = detached(outputs), targets, batch
        self._squares += losses.detach().double().numpy().ravel() ** 2
        self._steps += 1
        return gradients

    def _forward(
        self, matrices: dict[str, Tensor], biases: dict[str, Tensor], inputs: Any
    ) -> tuple[Any, dict[str, Tensor]]:
        """Return one device's outputs, and what went into each layer.

        Any other use of a weight would be missing from its gradient. So the model sees only its shape.
        """
        layer_inputs: dict[str, Tensor] = {}

        def apply(name: str, given: Tensor) -> Tensor:
            if name in layer_inputs:
                raise RuntimeError("a layer is used twice")
            layer_inputs[name] = given
            return nn.functional.linear(given, matrices[name], biases[name])

        with ExitStack() as undo:
            for name, layer in self._layers.items():
                vars(layer)["forward"] = partial(apply, name)
                undo.callback(vars(layer).pop, "forward")
            return torch.func.functional_call(self._model.module, self._valueless, (inputs,)), layer_inputs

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
