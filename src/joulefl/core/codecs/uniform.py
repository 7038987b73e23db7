"""The papers' dithered uniform quantizer, (6) to (8) of the journal paper."""

from functools import cached_property
from typing import Any

import numpy as np

from joulefl.core.codecs import levels
from joulefl.core.codecs.base import Codec
from joulefl.core.records import Vector


class UniformCodec(Codec):
    """2^b levels, a step Δ = A/(2^b − 1) apart, over a range A.

    With a dither d uniform on [−1/2, 1/2], the index of x is ``round((x − low)/Δ + d)``. Subtracting d
    again leaves an error of variance Δ²/12 whatever x is; without that it is at most Δ²/4.
    A fixed range is [−A/2, A/2], and values outside it are clipped, which biases them.
    A fitted range keeps exact zeros, as `levels` describes, when a tensor holds them beside other values.
    """

    encode_cycles_per_weight = 8.0
    decode_cycles_per_weight = 5.0
    widths = tuple(map(float, range(1, 9)))

    def nearest_width(self, bits: float) -> float:
        return float(min(max(round(bits), 1), levels.MAX_WIDTH))

    def payload_bits(self, bits: Any) -> Any:
        return 8 * (self._header_bytes + np.ceil(self.weights * bits / 8))

    def encode(self, vector: Vector, bits: float, seed: int) -> bytes:
        if self.settings.range is None:
            unit = vector.astype(np.float32)
            parts, zeros = [unit[tensor] for tensor in self.tensors], unit == 0
            keep_zeros = any(zeros[tensor].any() and not zeros[tensor].all() for tensor in self.tensors)
            header = b"".join(levels.normalize(part, keep_zeros) for part in parts)
            return header + levels.quantize(unit, int(bits), seed, keep_zeros)
        radius = np.float32(self.settings.range / 2)
        return levels.quantize(
            vector.astype(np.float32, copy=False).clip(-radius, radius) / radius, int(bits), seed
        )

    def decode(self, payload: bytes, bits: float, seed: int) -> Vector:
        indices = payload[self._header_bytes :]
        keep_zeros = self.settings.range is None and levels.keeps_zeros(payload)
        vector = levels.restore(indices, self.weights, int(bits), seed, keep_zeros, self.settings.subtractive)
        if self.settings.range is not None:
            return levels.rescale(vector, self.settings.range / 2)
        for index, tensor in enumerate(self.tensors):
            levels.denormalize(vector[tensor], payload, index * levels.RANGE.size)
        return vector

    @cached_property
    def _header_bytes(self) -> int:
        return levels.RANGE.size * len(self.tensors) if self.settings.range is None else 0
