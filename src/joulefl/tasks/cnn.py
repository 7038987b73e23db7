"""The papers' classifier."""

import math

from torch import Tensor, nn

#: The journal paper's figure for one MNIST sample's gradient.
CYCLES_PER_PIXEL = 1e7 / 28**2
_CONVOLUTIONS = ((32, 5), (32, 5), (10, 3), (10, 3))


def make_cnn(channels: int = 1, side: int = 28, classes: int = 10) -> nn.Module:
    """Four convolutions, each with BatchNorm and ReLU, and a dense layer: 108,842 weights for MNIST."""
    layers: list[nn.Module] = []
    for filters, size in _CONVOLUTIONS:
        layers += [
            nn.Conv2d(channels, filters, size, padding=size // 2),
            nn.BatchNorm2d(filters),
            nn.ReLU(inplace=True),
        ]
        channels = filters
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * side * side, classes))


def margin(output: Tensor, target: Tensor) -> Tensor:
    """Return each sample's lead of the true class over the best of the others."""
    true_class = target[:, None]
    return output.gather(1, true_class)[:, 0] - output.scatter(1, true_class, -math.inf).amax(1)


def accuracy(output: Tensor, target: Tensor) -> float:
    """Return the share of correct predictions. A tie or a NaN is wrong."""
    return int((margin(output, target) > 0).sum()) / len(target)
