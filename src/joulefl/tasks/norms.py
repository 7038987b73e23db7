"""BatchNorm on the very small batches that save energy."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

BatchNorm = nn.modules.batchnorm._BatchNorm

#: Fewer values of a channel than this give no usable mean and variance. torch refuses one.
FEWEST_VALUES = 8
#: From this many samples on, a batch's statistics are near enough to the running ones.
FULL_BATCH = 8
#: In a smaller batch, the running statistics count as this many more samples.
_JOINED_SAMPLES = 2.3


class Norms:
    """The BatchNorm layers of a module that keep running statistics."""

    def __init__(self, module: nn.Module) -> None:
        self.layers = [m for m in module.modules() if isinstance(m, BatchNorm) and m.running_var is not None]
        self.mix_samples = any(
            isinstance(m, BatchNorm) and (m.training or m.running_var is None) for m in module.modules()
        )
        """Whether a sample's output, in training, depends on the others in its batch."""
        # Pretrained statistics are worth keeping, and count as the batches that they have seen.
        self._averaging = [
            (m, m.momentum or 0.0, 0 if fresh else int(m.num_batches_tracked or 0))
            for m in self.layers
            if (fresh := bool((m.running_var == 1).all())) or m.momentum is None  # type: ignore[union-attr]
        ]

    def warm(self, batches_seen: int) -> None:
        """Average all batches alike until a layer's own momentum is higher, so that it forgets its start."""
        for layer, momentum, seen_before in self._averaging:
            layer.__dict__["momentum"] = max(momentum, 1 / (seen_before + batches_seen + 1))

    def allow_small_batches(self, blend: bool) -> None:
        for layer in self.layers:
            layer.forward = partial(_forward, layer, blend and type(layer).forward is BatchNorm.forward)  # type: ignore[method-assign]


def _forward(layer: Any, blend: bool, inputs: Tensor) -> Any:
    if layer.training and inputs.numel() < FEWEST_VALUES * layer.num_features:
        return _with_running_statistics(layer, inputs)
    if layer.training and blend and len(inputs) < FULL_BATCH and 0 < (layer.momentum or 0) < 1:
        return _blended(layer, inputs)
    return type(layer).forward(layer, inputs)


def _with_running_statistics(layer: Any, inputs: Tensor) -> Any:
    """Updating them too would undo each step's change of mean and scale, and the weights would run away."""
    layer.training = False
    try:
        return type(layer).forward(layer, inputs)
    finally:
        layer.training = True


def _blended(layer: Any, inputs: Tensor) -> Tensor:
    """Normalize as if the batch had been joined by samples with the running statistics.

    On one image, BatchNorm would remove its own brightness and contrast, which scoring leaves in.
    """
    shape = (-1,) + (1,) * (inputs.dim() - 2)
    axes, share = [0, *range(2, inputs.dim())], len(inputs) / (len(inputs) + _JOINED_SAMPLES)
    centred = inputs - layer.running_mean.view(shape)
    shift, square = centred.mean(axes), (centred * centred).mean(axes)
    variance = torch.lerp(layer.running_var.clone(), square, share) - (share * shift) ** 2
    with torch.no_grad():
        layer.running_mean.add_(shift, alpha=layer.momentum)
        layer.running_var.lerp_((square - shift * shift).clamp_min_(0), layer.momentum)
    scale = (variance + layer.eps).rsqrt()
    scale = scale if layer.weight is None else scale * layer.weight
    offset = -share * shift * scale
    offset = offset if layer.bias is None else offset + layer.bias
    return torch.addcmul(offset.view(shape), centred, scale.view(shape))
