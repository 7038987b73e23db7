"""BatchNorm on the very small batches that save energy."""

from typing import Any

from torch import Tensor, nn

BatchNorm = nn.modules.batchnorm._BatchNorm

#: Fewer values of a channel than this give no usable mean and variance. torch refuses one.
FEWEST_VALUES = 8


class Norms:
    """The BatchNorm layers of a module that keep running statistics."""

    def __init__(self, module: nn.Module) -> None:
        self.layers = [m for m in module.modules() if isinstance(m, BatchNorm) and m.running_var is not None]
        # Pretrained statistics are worth keeping.
        self._fresh = [(m, m.momentum or 0.0) for m in self.layers if (m.running_var == 1).all()]  # type: ignore[union-attr]

    def warm(self, batches_seen: int) -> None:
        """Average all batches alike until a layer's own momentum is higher, so that it forgets its start."""
        for layer, momentum in self._fresh:
            layer.__dict__["momentum"] = max(momentum, 1 / (batches_seen + 1))

    def allow_small_batches(self) -> None:
        """Let a layer that gets too few values normalize with its running statistics, and leave them be.

        Updating them too would undo each step's change of mean and scale, and the weights would run away.
        """
        for layer in self.layers:
            layer.register_forward_pre_hook(_before)
            layer.register_forward_hook(_after, always_call=True)


def _before(layer: Any, arguments: tuple[Tensor, ...]) -> None:
    inputs = arguments[0]
    if layer.training and inputs.numel() < FEWEST_VALUES * layer.num_features:
        layer.training, layer.paused = False, True


def _after(layer: Any, *_: object) -> None:
    if vars(layer).pop("paused", False):
        layer.training = True
