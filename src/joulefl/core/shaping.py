"""What the default optimizer does to each tensor, on the server and in a device's local steps alike.

A tensor is treated by what its module says that it is, never by its shape. docs/policies.md has the reasons.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from joulefl.core.records import Layout, Vector

#: The kinds of tensor that map a layer's inputs to its units, one unit to a row.
_MATRIX_KINDS = ("linear", "convolution", "recurrent", "attention")
#: The learning rate is that of a layer with this many inputs to each unit.
_REFERENCE_FAN_IN = 1000
#: Biases, norms and tables take steps of this many learning rates.
_VECTOR_SCALE = 4.0
#: A table, or a tensor of no known kind, whose first values are smaller than this takes smaller steps.
_USUAL_VALUE = 0.125
#: The blur's standard deviation, as a share of a feature map's side.
_BLUR = 0.075
#: Muon's polynomial (Jordan et al., 2024). Three passes raise a faint direction about 40 times.
_NEWTON_SCHULZ, _PASSES = (3.4445, -4.775, 2.0315), 3
#: To first order, a round may promise to remove at most this many times the loss.
_MOST_PROMISE = 1.5
#: The arithmetic of a cycle in a matrix product: the rate at which the papers' CNN takes their 10⁷ cycles.
FLOPS_PER_CYCLE = 14.0
#: The cycles of shaping's other passes over each weight.
_CYCLES_PER_WEIGHT = 8.0


@dataclass(frozen=True)
class Tensor:
    """One trainable tensor's place in the flat vector, and how it is stepped."""

    place: slice
    scale: float
    """The size of its steps, in learning rates."""
    rows: int = 0
    """The units of a weight matrix, and 0 for any other tensor."""
    feature_map: tuple[int, int] | None = None

    @property
    def size(self) -> int:
        return self.place.stop - self.place.start

    @property
    def is_matrix(self) -> bool:
        """A single row or column has no singular values to even out."""
        return 1 < self.rows < self.size


class Shaping:
    """The steps that need to know a model's tensors. Each changes its vector in place, and returns it."""

    def __init__(self, layout: Layout, first_weights: Vector) -> None:
        self.tensors = list(_tensors(layout, first_weights))

    def precondition(self, gradient: Vector) -> Vector:
        """Damp each row's mean, and blur the rows of a layer that reads feature maps.

        A layer's n inputs share an offset, so the loss curves about n times as sharply along their mean,
        which is therefore divided by √n. With the blur, an image also teaches its slightly shifted copies.
        """
        with one_blas_thread():
            for tensor, matrix in self._matrices(gradient):
                matrix -= (1 - matrix.shape[1] ** -0.5) * matrix.mean(axis=1, keepdims=True)
                if tensor.feature_map:
                    height, width = tensor.feature_map
                    maps = matrix.reshape(-1, height, width)
                    maps[:] = _blur(height) @ (maps.reshape(-1, width) @ _blur(width)).reshape(maps.shape)
        return gradient

    def orthogonalise(self, step: Vector) -> Vector:
        """Even out the singular values of each weight matrix, and keep its norm."""
        with one_blas_thread():
            for tensor, matrix in self._matrices(step):
                wide = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
                if tensor.is_matrix and (size := rms(wide)):
                    even = _newton_schulz((wide / np.float64(size)).astype(np.float32))
                    wide[:] = even * (size / rms(even))
        return step

    def scale(self, step: Vector) -> Vector:
        """Give each tensor its own step size: for a matrix, √(1000 / inputs to a unit) learning rates."""
        for tensor in self.tensors:
            step[tensor.place] *= tensor.scale
        return step

    def _matrices(self, vector: Vector) -> Iterator[tuple[Tensor, Vector]]:
        return ((each, vector[each.place].reshape(each.rows, -1)) for each in self.tensors if each.rows)


def trusted_rate(rate: float, slope: float, loss: float) -> float:
    """Lower a learning rate where the loss is steep: 1/result = 1/rate + slope / (1.5·|loss|).

    `slope` is the fall of the loss along the step, for each unit of learning rate. This is Polyak's bound.
    It shortens the steps of deep models, small batches and badly scaled inputs, whatever the loss's unit.

    >>> trusted_rate(0.01, slope=0.0, loss=2.0), trusted_rate(0.01, slope=300.0, loss=2.0)
    (0.01, 0.005)
    """
    room = _MOST_PROMISE * abs(loss)
    return rate * room / (room + rate * slope) if slope > 0 else rate


def shaping_cycles(layout: Layout) -> float:
    """Return the cycles of shaping one step."""
    flops = 0.0
    for (name, shape), size in zip(layout.shapes.items(), layout.sizes, strict=True):
        if size and _is_matrix(layout, name):
            side = min(shape[0], size // shape[0])
            # A product of a matrix with its own transpose takes half the work of any other.
            flops += (side > 1) * _PASSES * (3 * side * size + side**3)
            flops += 2 * size * sum(layout.maps.get(name, ()))
    return flops / FLOPS_PER_CYCLE + _CYCLES_PER_WEIGHT * layout.weights


def dot(first: Vector, second: Vector) -> float:
    """Return the inner product, in doubles: the squares of tiny or huge floats do not fit in a float."""
    return float(np.einsum("i,i", first, second, dtype=float))


def rms(values: Vector) -> float:
    flat = values.ravel("K")
    return math.sqrt(dot(flat, flat) / flat.size)


def one_blas_thread() -> AbstractContextManager[Any]:
    """Any other thread would spin after its work, on a core that a simulated device wants."""
    return _blas().limit(limits=1)


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _is_matrix(layout: Layout, name: str) -> bool:
    return layout.kinds.get(name) in _MATRIX_KINDS


def _tensors(layout: Layout, weights: Vector) -> Iterator[Tensor]:
    start = 0
    for (name, shape), size in zip(layout.shapes.items(), layout.sizes, strict=True):
        place, start = slice(start, start + size), start + size
        if not size:
            continue
        if _is_matrix(layout, name):
            # A matrix that starts at zero, as LoRA's second does, has few inputs and feeds many units.
            inputs = size // shape[0] if weights[place].any() else max(size // shape[0], shape[0])
            yield Tensor(place, math.sqrt(_REFERENCE_FAN_IN / inputs), shape[0], layout.maps.get(name))
        elif layout.kinds.get(name) in ("bias", "norm"):
            yield Tensor(place, _VECTOR_SCALE)
        else:
            yield Tensor(place, _VECTOR_SCALE * (min(rms(weights[place]) / _USUAL_VALUE, 1) or 1))


def _newton_schulz(wide: Vector) -> Vector:
    first, third, fifth = _NEWTON_SCHULZ
    for count in range(_PASSES):
        gram = wide @ wide.T
        if not count:  # The Gram matrix's norm bounds the largest singular value more tightly than its own.
            bound = rms(gram) * len(gram)
            gram, wide = gram / bound, wide / math.sqrt(bound)
        wide = first * wide + (third * gram + fifth * (gram @ gram.T)) @ wide
    return wide


@cache
def _blur(side: int) -> Vector:
    places = np.arange(side)
    kernel = np.exp(-(((places[:, None] - places) / (_BLUR * side)) ** 2) / 2)
    kernel[kernel < 1e-6] = 0  # Their products would be subnormal, which is slow.
    return (kernel / kernel.sum(axis=1).max()).astype(np.float32)
