"""A user's own learning task."""

import inspect
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.utils.data import IterableDataset

from joulefl.core.errors import InputError
from joulefl.core.plugins import blame, defined_at
from joulefl.core.records import Curvature

_DATA = ("train", "test", "device_data", "federated_data")


@dataclass(frozen=True)
class Task:
    """What `task.factory` returns. Give `train` and `test`, or `device_data`, or `federated_data`.

    A dataset is anything with a length and an index. Without `collate`, its items are (input, target).

    >>> import torch
    >>> data = [(torch.randn(4), index % 2) for index in range(100)]
    >>> def accuracy(output, target):
    ...     return (output.argmax(1) == target).float().mean()
    >>> task = Task(lambda: nn.Linear(4, 2), nn.CrossEntropyLoss(), accuracy, train=data[:80], test=data[80:])
    """

    model: Callable[[], nn.Module]
    """Makes the model, which is called on a batch of inputs."""
    loss: Callable[[Any, Any], Tensor]
    """(output, target) to the mean loss of a batch."""
    metric: Callable[[Any, Any], Tensor | float]
    """A torchmetrics `Metric`, or a function from (output, target) to a number where higher is better."""
    train: Any = None
    """Split between the server's validation and the devices."""
    test: Any = None
    device_data: Callable[[Path], Any] | None = None
    """A device's folder to its dataset, or to its (train, test) pair. Only that device calls it."""
    cycles_per_sample: float | None = None
    """Processor cycles for one sample's gradient. When unset, they are counted."""
    ceiling: float | None = None
    """The metric of a perfect model, such as 1 for accuracy, if there is one."""
    curvature: Curvature | None = None
    """Of a strongly convex task. With it, the policy `paper` is Algorithm 1."""
    collate: Callable[[Any], Any] | None = None
    """As a `DataLoader`'s `collate_fn`: a list of items to (inputs, targets)."""
    federated_data: Callable[[int], Any] | None = None
    """A device's index to its dataset or its (train, test) pair, for a set that is divided already."""
    mean_over_devices: bool = False
    """Score by the mean of the devices' own scores, weighted by their samples."""
    min_batch: int | None = None
    """The least batch to train on. When unset, 1 if samples do not affect each other's loss, and else 32."""
    thread_safe: bool = False
    """True if training draws no random numbers and changes no shared state. A simulation then trains several
    devices at once."""
    where: str = field(init=False, compare=False, repr=False)
    """The file and line that made the task."""

    def __post_init__(self) -> None:
        frame: Any = inspect.currentframe()
        caller = frame.f_back.f_back  # past __init__
        object.__setattr__(self, "where", f"{caller.f_code.co_filename}:{caller.f_lineno}")
        if isinstance(self.model, nn.Module):
            self.refuse("model should be a function that makes the module, as in model=lambda: Net()")
        optional = [
            name for name in ("device_data", "federated_data", "collate") if getattr(self, name) is not None
        ]
        for name in ("model", "loss", "metric", *optional):
            if not callable(getattr(self, name)):
                self.refuse(f"{name} should be a function, not {type(getattr(self, name)).__name__}")
            if name in ("loss", "metric") and isinstance(getattr(self, name), type):
                self.refuse(f"{name} is a class: write {getattr(self, name).__name__}()")
        if isinstance(self.loss, nn.Module) and any(p.requires_grad for p in self.loss.parameters()):
            self.refuse("only the model trains, but the loss has weights: move them there, or freeze them")
        given = {name for name in _DATA if getattr(self, name) is not None}
        if given not in ({"train", "test"}, {"device_data"}, {"federated_data"}):
            self.refuse(
                "give train and test, for joulefl to split, or else device_data or federated_data alone"
            )
        if self.min_batch is not None and not (isinstance(self.min_batch, int) and self.min_batch > 0):
            self.refuse(f"min_batch should be a positive whole number, not {self.min_batch!r}")
        cycles = self.cycles_per_sample
        if cycles is not None and not (isinstance(cycles, Real) and 0 < cycles < math.inf):
            self.refuse(f"cycles_per_sample should be a positive number, not {cycles!r}")

    def size(self, data: Any, name: str) -> int:
        """Return the length of one of the task's datasets, or refuse what is not a dataset."""
        if isinstance(data, IterableDataset) or not (
            hasattr(data, "__len__") and hasattr(data, "__getitem__")
        ):
            self.refuse(f"{name} should be a dataset with a length and an index, not {type(data).__name__}")
        with blame(f"the length of {name}", self.where):
            return len(data)

    def refuse(self, reason: str, part: str = "") -> NoReturn:
        """Raise `InputError` at the definition of a `part` such as "loss", or where the task was made."""
        raise InputError(f"{defined_at(getattr(self, part, None), self.where)}: {reason}")

    def blame(self, what: str) -> AbstractContextManager[None]:
        """Report an exception at the user's own line, or where the task was made."""
        return blame(what, self.where)
