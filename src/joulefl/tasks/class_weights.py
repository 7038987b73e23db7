"""How much a device's samples weigh in a loss that divides by the sum of its class weights.

torch's cross-entropy is Σ wᵢℓᵢ / Σ wᵢ over a batch. On a device that holds mostly one class, its weight
cancels in any batch. The loss of all the data is the mean of the devices' losses only if each one counts by
its samples times their mean weight. Targets that are ignored, such as padding, have a weight of 0.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, nll_loss
from torch.overrides import TorchFunctionMode

from joulefl.tasks.metrics import Scored
from joulefl.tasks.structure import leaves


@dataclass(frozen=True)
class ClassWeights:
    """The weights of a loss's classes, and which tensor of a batch's targets holds those classes."""

    weights: Tensor | None
    ignored: int
    leaf: int

    def total(self, targets: Any) -> float:
        classes = [*leaves(targets)][self.leaf].ravel()
        counted = classes[classes != self.ignored]
        return float(len(counted) if self.weights is None else self.weights[counted].sum())


def class_weights_of(loss: Callable[..., Any], batch: Scored) -> ClassWeights | None:
    """Watch a loss at work. Return None unless it takes one mean cross-entropy, whose divisor can vary.

    >>> weighted = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 19.0]))
    >>> class_weights_of(weighted, (torch.zeros(1, 2), torch.tensor([0]))).total(torch.tensor([0, 1, 1]))
    39.0
    """
    with _Watcher() as watcher:
        loss(*batch)
    if len(watcher.calls) != 1 or (call := watcher.calls[0])["reduction"] != "mean":
        return None
    classes, weights = call["target"], call["weight"]
    for index, leaf in enumerate(leaves(batch[1])):
        if (
            isinstance(leaf, Tensor)
            and leaf.dtype == torch.int64
            and torch.equal(leaf.ravel(), classes.ravel())
        ):
            if weights is None and leaf.dim() == 1:
                return None
            return ClassWeights(
                None if weights is None else weights.detach().cpu(), call["ignore_index"], index
            )
    return None


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[dict[str, Any]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (cross_entropy, nll_loss):
            call = inspect.signature(function).bind(*args, **kwargs or {})
            call.apply_defaults()
            self.calls.append(call.arguments)
        return function(*args, **kwargs or {})
