"""A torch module whose trainable weights and buffers are held in one flat vector."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from joulefl.core.records import Layout, Vector
from joulefl.tasks.norms import Norms

#: Their float32 values must fit one message.
MAX_VALUES = 200_000_000
_COUNTER = "num_batches_tracked"


class FlatModule:
    """Loading a model is one copy, so one module serves every device of a simulation.

    Frozen weights stay out of the vector, and tied ones are in it once. Buffers are in it if they are in the
    state dict and float32 can hold them; whole numbers are rounded again after they were averaged.
    """

    def __init__(self, module: nn.Module, device: str) -> None:
        """Raise `ValueError` if the module cannot be trained."""
        _check(module)
        self.module = module.to(device)
        self.norms = Norms(module)
        saved = module.state_dict().keys()
        weights = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
        buffers = {name: b for name, b in module.named_buffers() if name in saved and _travels(name, b)}
        self.layout = Layout(
            *({name: tuple(t.shape) for name, t in part.items()} for part in (weights, buffers))
        )
        self._weights = list(weights.values())
        tensors = weights | buffers
        self.flat = torch.cat([t.detach().reshape(-1).to(self._weights[0].dtype) for t in tensors.values()])
        # A user's code may assign a new tensor to a buffer, so only BatchNorm's can be views.
        self._copied: list[tuple[nn.Module, str, torch.dtype, Tensor]] = []
        views = self.flat.split([tensor.numel() for tensor in tensors.values()])
        for (name, tensor), view in zip(tensors.items(), views, strict=True):
            path, _, leaf = name.rpartition(".")
            owner = module.get_submodule(path)
            if name in weights or (owner in self.norms.layers and tensor.dtype == view.dtype):
                tensor.data = view.view(tensor.shape)
            else:
                self._copied.append((owner, leaf, tensor.dtype, view.view(tensor.shape)))
        self.module.train()

    def load(self, values: Vector, training: bool) -> None:
        self.flat.copy_(torch.from_numpy(values if values.flags.writeable else values.copy()))
        for owner, name, dtype, view in self._copied:
            getattr(owner, name).data = (view if dtype.is_floating_point else view.round()).to(
                dtype, copy=True
            )
        if self.module.training != training:
            self.module.train(training)

    def values(self, start: int = 0) -> Vector:
        for owner, name, _, view in self._copied:
            view.copy_(getattr(owner, name).detach())
        return self.flat[start:].to("cpu", torch.float32, copy=True).numpy()

    def buffers(self) -> Vector:
        return self.values(self.layout.weights)

    def gradient(self, loss: Tensor) -> Tensor:
        """Return the loss's gradient as one vector, with zeros for weights that it does not depend on."""
        parts = torch.autograd.grad(loss, self._weights, allow_unused=True, materialize_grads=True)
        return torch.cat([(part.to_dense() if part.is_sparse else part).reshape(-1) for part in parts])

    def export(self, model_steps: int) -> dict[str, NDArray[Any]]:
        """Return the state dict. BatchNorm's counter says how many steps the model has taken."""
        return {
            name: np.array(model_steps) if name.endswith(_COUNTER) else tensor.cpu().numpy().copy()
            for name, tensor in self.module.state_dict().items()
        }


def _travels(name: str, buffer: Tensor) -> bool:
    """Leave out BatchNorm's counter, and constants such as a mask of infinities or a 64-bit key."""
    if name.endswith(_COUNTER) or buffer.is_complex():
        return False
    return bool((buffer.float().abs() < (torch.inf if buffer.is_floating_point() else 2**24)).all())


def _check(module: nn.Module) -> None:
    if not isinstance(module, nn.Module):
        raise ValueError(f"model should return a torch.nn.Module, not {type(module).__name__}")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise ValueError("the model has lazy layers: call it on one input before returning it")
    weights = [tensor for tensor in module.parameters() if tensor.requires_grad]
    if not weights:
        raise ValueError("the model has no trainable weights")
    if (types := {tensor.dtype for tensor in weights}) not in ({torch.float32}, {torch.float64}):
        raise ValueError(f"trainable weights should be all float32 or all float64, not {types}")
    if (count := sum(tensor.numel() for tensor in (*weights, *module.buffers()))) > MAX_VALUES:
        raise ValueError(
            f"the model has {count:,} trainable weights and buffers; the limit is {MAX_VALUES:,}"
        )
    if not all(isinstance(tensor, Tensor) for tensor in module.state_dict().values()):
        raise ValueError("the model's state dict should hold only tensors")
