"""The papers' classifier."""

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


def accuracy(output: Tensor, target: Tensor) -> float:
    """Return the share of correct predictions. A tie is wrong."""
    return int(((output >= output.gather(1, target[:, None])).sum(1) == 1).sum()) / len(target)
