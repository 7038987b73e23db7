"""What the server does to each layer's gradient before Adam, and to its step after.

A round holds a handful of samples, and energy grows with the cube of the samples needed. So each layer's
shape is put to use to get more from each sample. docs/architecture.md has the reasons.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from joulefl.core.records import Layout
from joulefl.core.settings.optimizer import Optimizer

_REFERENCE_FAN_IN, _MOST_SCALE = 1000, 5.0
#: A dense layer on feature maps steps this many times as far, since its gradient is the least noisy.
_MAP_SCALE = 2.0
#: Narrower filters, such as those of a first layer, are not centred.
_WIDE_FILTER = 80
#: Smaller feature maps have been pooled already.
_LEAST_SIDE = 12
#: Whitening takes 4 operations a weight for each unit, so layers with more units are left alone.
_MOST_UNITS = 128
#: Directions with less than this share of the strongest one's energy are not raised in full.
_FAINTEST = 1e-4


@dataclass(frozen=True)
class _Layer:
    place: slice
    units: int
    scale: float
    centred_span: int
    """Each run of this many weights loses its mean. 0 for none."""
    blur: Tensor | None
    """[side, side]: smooths one axis of a feature map."""
    whitened: bool


class Shaping:
    """Both methods change their vector in place."""

    def __init__(self, settings: Optimizer, layout: Layout) -> None:
        self._layers, start, channels = [], 0, 0
        for shape, size in zip(layout.shapes.values(), layout.sizes, strict=True):
            if size:
                self._layers.append(_layer(settings, slice(start, start + size), shape, channels))
            if len(shape) > 1:
                channels = shape[0] if len(shape) == 4 else 0
            start += size

    def gradient(self, vector: Tensor) -> None:
        for layer in self._layers:
            if layer.centred_span:
                runs = vector[layer.place].view(-1, layer.centred_span)
                runs -= runs.mean(dim=1, keepdim=True)
            if layer.blur is not None:
                maps = vector[layer.place].view(-1, *layer.blur.shape)
                torch.matmul(layer.blur @ maps, layer.blur, out=maps)

    def step(self, vector: Tensor) -> None:
        for layer in self._layers:
            part = vector[layer.place]
            if layer.whitened:
                _whiten(part.view(layer.units, -1))
            part *= layer.scale


def _layer(settings: Optimizer, place: slice, shape: tuple[int, ...], channels: int) -> _Layer:
    """`channels` are those of the layer before, if that is a convolution of images."""
    units, fan_in = shape[0] if shape else 1, math.prod(shape[1:])
    side = math.isqrt(fan_in // channels) if channels and len(shape) == 2 else 0
    reads_maps = side >= _LEAST_SIDE and channels * side * side == fan_in
    span = side * side if reads_maps else fan_in if len(shape) > 2 and fan_in >= _WIDE_FILTER else 0
    blur = _gaussian(side, settings.smoothing * side) if reads_maps and settings.smoothing else None
    scale = min((_REFERENCE_FAN_IN / fan_in) ** settings.fan_in_power, _MOST_SCALE)
    return _Layer(
        place=place,
        units=units,
        scale=scale if blur is None else scale * _MAP_SCALE,
        centred_span=span if settings.centre_filters else 0,
        blur=blur,
        # Plain dense layers learned worse with it.
        whitened=settings.whiten and (reads_maps or len(shape) > 2) and 1 < units <= _MOST_UNITS,
    )


def _gaussian(side: int, spread: float) -> Tensor:
    places = torch.arange(side, dtype=torch.float32)
    kernel = torch.exp(-(((places[:, None] - places) / spread) ** 2) / 2)
    kernel[kernel < 1e-6] = 0  # Their products would be subnormal, which is slow.
    return kernel / kernel.sum(dim=1).max()


def _whiten(rows: Tensor) -> None:
    """Give the matrix equal singular values, and keep its norm."""
    gram = (rows @ rows.T).double()
    if not 0 < gram.trace() < math.inf:
        return
    energies, directions = torch.linalg.eigh(gram)
    energies = energies.clamp_min(0)
    gains = (energies + _FAINTEST * energies[-1]).rsqrt()
    gains *= (energies.sum() / (energies * gains**2).sum()).sqrt()
    rows.copy_(((directions * gains) @ directions.T).float() @ rows)
