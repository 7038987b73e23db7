"""A torch module whose trainable weights and buffers are held in one flat vector."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from joulefl.core.records import Layout, Vector
from joulefl.tasks.base import Tensors
from joulefl.tasks.batches import to_numpy
from joulefl.tasks.kinds import kind_of
from joulefl.tasks.norms import Norms
from joulefl.tasks.threads import one_thread

#: Their float32 values must fit one message.
MAX_VALUES = 200_000_000
_COUNTER = "num_batches_tracked"
#: Stands in the vector for the infinity with which an observer marks that it has seen nothing yet.
_UNSET = 1.2345e-30


@dataclass(frozen=True)
class _Buffer:
    """A buffer that is copied to and from its `view` of the vector, since code may assign it a new tensor."""

    owner: nn.Module
    name: str
    view: Tensor
    initial: Tensor
    initial_view: Tensor

    def write(self) -> None:
        """What has not changed keeps its exact value, even where float32 cannot hold it."""
        values = self.view if self.initial.is_floating_point() else self.view.round()
        getattr(self.owner, self.name).data = torch.where(
            self.view == self.initial_view, self.initial, values.to(self.initial.dtype)
        )

    def read(self) -> None:
        values = getattr(self.owner, self.name).detach()
        if values.shape != self.view.shape:
            raise ValueError(f"the buffer {self.name} changes its shape: register it with persistent=False")
        self.view.copy_(torch.where(values == self.initial, self.initial_view, values))


class FlatModule:
    """Loading a model is one copy, so one module serves every device of a simulation.

    Frozen weights stay out of the vector, and tied ones are in it once. Buffers are in it if they are in the
    state dict and float32 can hold them; whole numbers are rounded again after they were averaged.
    """

    def __init__(self, module: nn.Module, device: str) -> None:
        """Raise `ValueError` if the module cannot be trained."""
        _check(module)
        self.module = module.to(device)
        self._kept_in_eval = [layer for layer in module.modules() if not layer.training]
        self._train()
        self.norms = Norms(module)
        for layer in module.modules():  # An observer of each channel takes its shape from the first weights.
            if callable(observer := getattr(layer, "weight_fake_quant", None)):
                with torch.no_grad():
                    observer(layer.weight)
        saved = module.state_dict().keys()
        weights = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
        buffers = {name: b for name, b in module.named_buffers() if name in saved and _travels(name, b)}
        parts = {name: _real(t.detach()).float() for name, t in weights.items()}
        parts |= {name: b.detach().float().nan_to_num(_UNSET, _UNSET, _UNSET) for name, b in buffers.items()}
        self.layout = Layout(
            {name: tuple(parts[name].shape) for name in weights},
            {name: tuple(parts[name].shape) for name in buffers},
            {name: kind for name in weights if (kind := kind_of(*self._owner(name)))},
        )
        self.flat = torch.cat([part.reshape(-1) for part in parts.values()])
        pieces = self.flat.split([part.numel() for part in parts.values()])
        views = {name: piece.view(parts[name].shape) for name, piece in zip(parts, pieces, strict=True)}
        self._weights, self._flat_weights = list(weights.values()), self.flat[: self.layout.weights]
        # A weight keeps its type, and its order in memory: channels_last makes convolutions faster.
        plain = {n for n, t in weights.items() if (t.dtype, t.stride()) == (torch.float32, views[n].stride())}
        self._shared = [(t, views[name]) for name, t in weights.items() if name in plain]
        self._copied = [(t, views[name]) for name, t in weights.items() if name not in plain]
        self._casts = any(t.dtype != torch.float32 for t in weights.values())
        self._buffers: list[_Buffer] = []
        for name, tensor in buffers.items():
            owner, leaf = self._owner(name)
            if owner in self.norms.layers and tensor.dtype == torch.float32:
                tensor.data = views[name]
            else:
                self._buffers.append(_Buffer(owner, leaf, views[name], tensor.clone(), views[name].clone()))
        self._places = [view.data_ptr() for _, view in self._shared]
        self._write_weights()

    def _owner(self, name: str) -> tuple[nn.Module, str]:
        path, _, leaf = name.rpartition(".")
        return self.module.get_submodule(path), leaf

    def _train(self) -> None:
        """Enter training mode, but for the layers that the user had put in eval mode."""
        self.module.train()
        for layer in self._kept_in_eval:
            layer.training = False
        self._is_training = True

    def _write_weights(self) -> None:
        # A module may give a weight new memory, as `flatten_parameters` does on a GPU.
        if [tensor.data_ptr() for tensor, _ in self._shared] != self._places:
            for tensor, view in self._shared:
                tensor.data = view
        for tensor, view in self._copied:
            _real(tensor.data).copy_(view)

    def load(self, values: Vector, training: bool) -> None:
        if not self._is_training:  # First, since a change of mode may move weights, as LoRA's does.
            self._train()
        with one_thread():
            self.flat.copy_(_tensor(values))
            self._write_weights()
            for buffer in self._buffers:
                buffer.write()
        if not training:
            self.module.eval()
            self._is_training = False

    def move(self, change: Vector) -> None:
        self._flat_weights.add_(_tensor(change).to(self.flat.device))
        self._write_weights()

    def values(self, start: int = 0) -> Vector:
        for buffer in self._buffers:
            buffer.read()
        return self.flat[start:].to("cpu", copy=True).numpy()

    def buffers(self) -> Vector:
        return self.values(self.layout.weights) if self.layout.buffer_shapes else np.zeros(0, np.float32)

    def gradient(self, loss: Tensor) -> Vector:
        """Return the loss's gradient as one vector, with zeros for weights that it does not depend on."""
        try:
            if loss.requires_grad:
                loss.backward()
            parts = [torch.zeros_like(t) if (part := t.grad) is None else part for t in self._weights]
        finally:
            for tensor in self._weights:
                tensor.grad = None
        if self._casts:
            parts = [_real(part.to_dense()).float() for part in parts]
        return (
            torch.cat([(part.to_dense() if part.is_sparse else part).ravel() for part in parts]).cpu().numpy()
        )

    def export(self, values: Vector, model_steps: int) -> Tensors:
        """Return the state dict. A BatchNorm that trains counts the steps that the model took."""
        self.load(values, training=True)
        counters = {name for name in stored_tensors(self.module) if name.endswith(_COUNTER)}
        counters = {name for name in counters if self._owner(name)[0].training}
        return {
            name: np.array(model_steps) if name in counters else to_numpy(tensor).copy()
            for name, tensor in stored_tensors(self.module).items()
        }

    def values_of(self, tensors: Tensors) -> Vector:
        """Undo `export`. Raise `ValueError` unless the tensors that do not train are this module's too."""
        own = stored_tensors(self.module)
        require_same_shapes(own, tensors)
        for name, tensor in self.module.named_parameters():
            if not tensor.requires_grad and not np.allclose(to_numpy(tensor), tensors[name], atol=1e-6):
                raise ValueError(
                    f"the frozen {name} differs. If it is drawn at random, use the same run.seed"
                )
        parts = [tensors[name].ravel() for name in self.layout.shapes | self.layout.buffer_shapes]
        return np.nan_to_num(np.concatenate(parts, dtype=np.float32), False, _UNSET, _UNSET, _UNSET)


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return what a model's file holds: the plain tensors of its state dict."""
    state = module.state_dict()
    return {
        name: value for name, value in state.items() if isinstance(value, Tensor) and not value.is_quantized
    }


def require_same_shapes(own: dict[str, Tensor], stored: Tensors) -> None:
    """Raise `ValueError`, naming the first tensor that differs."""
    for name in [*own, *stored]:
        here = tuple(_real(own[name]).shape) if name in own else "absent"
        there = stored[name].shape if name in stored else "absent"
        if here != there:
            raise ValueError(f"{name} is {here} in the task's model, but {there} in the stored one")


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _tensor(values: Vector) -> Tensor:
    return torch.from_numpy(values if values.flags.writeable else values.copy())


def _travels(name: str, buffer: Tensor) -> bool:
    """Leave out BatchNorm's counter, and constants such as a mask with infinities or a 64-bit key."""
    if name.endswith(_COUNTER) or buffer.is_complex() or buffer.layout != torch.strided:
        return False
    fits = buffer.float().abs() < (torch.inf if buffer.is_floating_point() else 2**24)
    return bool(fits.all() or not buffer.isfinite().any())


def _check(module: Any) -> None:
    if not isinstance(module, nn.Module):
        raise ValueError(f"model should return a torch.nn.Module, not {type(module).__name__}")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise ValueError("the model has lazy layers: call it on one input before returning it")
    weights = [tensor for tensor in module.parameters() if tensor.requires_grad]
    if not weights:
        raise ValueError("the model has no trainable weights")
    if (count := sum(tensor.numel() for tensor in (*weights, *module.buffers()))) > MAX_VALUES:
        raise ValueError(
            f"the model has {count:,} trainable weights and buffers; the limit is {MAX_VALUES:,}"
        )
