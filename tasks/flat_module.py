"""A torch module whose trainable weights and floating-point buffers are views of one flat vector."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from joulefl.core.records import Layout, Vector


class FlatModule:
    """Loading a model is one copy, so one module serves every device of a simulation."""

    def __init__(self, module: nn.Module, device: str) -> None:
        self.module = module.to(device)
        weights = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
        buffers = {name: tensor for name, tensor in module.named_buffers() if tensor.is_floating_point()}
        self.layout = Layout(
            *({name: tuple(t.shape) for name, t in part.items()} for part in (weights, buffers))
        )
        self._weights = list(weights.values())
        tensors = [*weights.values(), *buffers.values()]
        self.flat = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
        for tensor, view in zip(tensors, self.flat.split([t.numel() for t in tensors]), strict=True):
            tensor.data = view.view(tensor.shape)
        norms = (layer for layer in module.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm))
        self._norms = [(layer, layer.momentum or 0.0) for layer in norms]

    def load(self, values: Vector, training: bool) -> None:
        self.flat.copy_(torch.from_numpy(values if values.flags.writeable else values.copy()))
        if self.module.training != training:
            self.module.train(training)

    def values(self) -> Vector:
        return self.flat.cpu().numpy().copy()

    def buffers(self) -> Vector:
        return self.flat[self.layout.weights :].cpu().numpy().copy()

    def warm_statistics(self, batches_seen: int) -> None:
        """Let BatchNorm average all batches alike until its own momentum is higher, so it forgets its start."""
        for layer, momentum in self._norms:
            layer.__dict__["momentum"] = max(momentum, 1 / (batches_seen + 1))

    def gradient(self, loss: Tensor) -> Tensor:
        """Return the loss's gradient as one vector, with zeros for weights that it does not depend on."""
        parts = torch.autograd.grad(loss, self._weights, allow_unused=True, materialize_grads=True)
        return torch.cat([part.reshape(-1) for part in parts])

    def export(self, model_steps: int) -> dict[str, NDArray[Any]]:
        """Return the state dict. BatchNorm's counter says how many steps the model has taken."""
        tensors = {name: tensor.cpu().numpy().copy() for name, tensor in self.module.state_dict().items()}
        return tensors | {
            name: np.array(model_steps) for name in tensors if name.endswith("num_batches_tracked")
        }
