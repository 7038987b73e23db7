"""A user's own learning task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset


@dataclass(frozen=True)
class Task:
    """What `task.factory` returns."""

    model: Callable[[], nn.Module]
    loss: Callable[[Tensor, Tensor], Tensor]
    """(output, target) to the mean loss of a batch."""
    metric: Callable[[Tensor, Tensor], Tensor | float]
    """(output, target) to a scalar, where higher is better."""
    train: Dataset[Any]
    test: Dataset[Any]
    cycles_per_sample: float | None = None
    """Processor cycles for one sample's gradient."""
