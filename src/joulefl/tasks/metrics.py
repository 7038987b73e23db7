"""A task's metric: its name and direction, and the state of a torchmetrics `Metric` as a `Tally`."""

import copy
import math
import sys
import warnings
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import torch

from joulefl.core.errors import PayloadError
from joulefl.core.metric import Metric
from joulefl.core.records import Tally
from joulefl.tasks.base import Tensors
from joulefl.tasks.batches import to_numpy

#: A batch's outputs and targets.
Scored = tuple[Any, Any]

_MAX_STATE_BYTES = 1 << 27
#: The reductions whose result may be reduced again, so that a merged tally is no larger than one.
_ASSOCIATIVE = ("dim_zero_sum", "dim_zero_max", "dim_zero_min")


def is_torchmetric(metric: Any) -> bool:
    """Whoever made one has imported torchmetrics, so nobody else waits for that."""
    return "torchmetrics" in sys.modules and isinstance(metric, sys.modules["torchmetrics"].Metric)


def describe(metric: Any, ceiling: float | None, over_devices: bool) -> Metric:
    """Return the name, direction and ceiling of a function or a torchmetrics `Metric`.

    >>> describe(lambda output, target: 0.0, None, over_devices=True).name
    'mean score over devices'
    """
    function, direction = getattr(metric, "func", metric), getattr(metric, "higher_is_better", None)
    name = getattr(function, "__name__", type(function).__name__).strip("_")
    name = "score" if name in ("<lambda>", "metric", "CompositionalMetric") else name
    if ceiling is None and direction is not None:
        ceiling = getattr(metric, "plot_upper_bound" if direction else "plot_lower_bound", None)
    return Metric(f"mean {name} over devices" if over_devices else name, direction is not False, ceiling)


class States:
    """Scores by a torchmetrics `Metric`, and merges its states as distributed training would.

    In a tally each state has a first axis over the parts that were merged but not yet reduced.
    """

    def __init__(self, metric: Any) -> None:
        self._metric = copy.deepcopy(metric).cpu()
        self._metric.reset()
        self._slots = {
            f"{path}.{name}": (part, name, reduce)
            for path, part in self._metric.named_modules()
            if is_torchmetric(part)
            for name, reduce in part._reductions.items()
        }
        self._empty = {
            key: copy.deepcopy(getattr(part, name)) for key, (part, name, _) in self._slots.items()
        }
        self.holds_samples = any(
            isinstance(self._empty[key], list) or getattr(reduce, "__name__", "") == "dim_zero_cat"
            for key, (_, _, reduce) in self._slots.items()
        )

    @property
    def size_bytes(self) -> int:
        """Of the states before they are compressed."""
        return sum(torch.as_tensor(state).nbytes for state in self._empty.values())

    def value(self, batches: Iterable[Scored]) -> Any:
        """Return the metric of all the batches together."""
        self._update(batches)
        return self._compute()

    def tally(self, batches: Iterable[Scored], samples: int) -> Tally:
        self._update(batches)
        states = {
            key: to_numpy(torch.as_tensor(getattr(p, name))) for key, (p, name, _) in self._slots.items()
        }
        return _packed(samples, {key: state[None] for key, state in states.items()})

    def merge(self, tallies: Iterable[Tally]) -> Tally:
        if not (filled := [tally for tally in tallies if tally.samples]):
            return Tally()
        parts, merged = [self._unpacked(tally) for tally in filled], {}
        for key, (_, _, reduce) in self._slots.items():
            if len({part[key].shape[1:] for part in parts}) > 1:
                raise PayloadError(f"the tallies' states {key} differ in shape")
            merged[key] = np.concatenate([part[key] for part in parts])
            if getattr(reduce, "__name__", "") in _ASSOCIATIVE:
                merged[key] = reduce(torch.from_numpy(merged[key]))[None].numpy()
        return _packed(sum(tally.samples for tally in filled), merged)

    def score(self, tally: Tally) -> float:
        """Return NaN where the metric is undefined, as R² is on one sample."""
        states = self._unpacked(tally)
        self._metric.reset()
        try:
            for key, (part, name, reduce) in self._slots.items():
                stack = torch.tensor(states[key])
                setattr(part, name, stack[0] if len(stack) == 1 else reduce(stack) if reduce else stack)
            return float(self._compute())
        except (ValueError, RuntimeError, ArithmeticError):
            return math.nan
        finally:
            for key, (part, name, _) in self._slots.items():  # `reset` may keep a state's shape and type.
                setattr(part, name, self._empty[key].clone())

    def _update(self, batches: Iterable[Scored]) -> None:
        self._metric.reset()
        for outputs, targets in batches:
            self._metric.update(outputs, targets)

    def _compute(self) -> Any:
        with warnings.catch_warnings(action="ignore"):  # Such as that merged states saw no `update`.
            return self._metric.compute()

    def _unpacked(self, tally: Tally) -> Tensors:
        try:
            states = safetensors.numpy.load(zlib.decompressobj().decompress(tally.state, _MAX_STATE_BYTES))
        except (zlib.error, safetensors.SafetensorError, KeyError, TypeError, ValueError):
            raise PayloadError("a tally's state cannot be read") from None
        if tally.samples < 0 or states.keys() != self._slots.keys():
            raise PayloadError("a tally is not of this task's metric")
        for key, state in states.items():
            empty = self._empty[key]  # A state of one number may grow to one for each output.
            if not (state.ndim and len(state)) or (empty.numel() > 1 and state.shape[1:] != empty.shape):
                raise PayloadError(f"a tally's state {key} has the shape {state.shape}")
        return states


def _packed(samples: int, states: Tensors) -> Tally:
    contiguous = {key: np.ascontiguousarray(state) for key, state in states.items()}
    return Tally(samples, zlib.compress(safetensors.numpy.save(contiguous), 1))
