"""The papers' dithered uniform quantizer, (6) to (8) of the journal paper."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from joulefl.core.codecs.base import Codec
from joulefl.core.codecs.dither import chunks, dither
from joulefl.core.errors import PayloadError
from joulefl.core.records import Vector

MAX_WIDTH = 16


class UniformCodec(Codec):
    """2^b levels, a step Δ = A/(2^b − 1) apart, over a range A.

    With a dither d uniform on [−1/2, 1/2], the index of x is ``round((x − low)/Δ + d)``. Subtracting d
    again leaves an error of variance Δ²/12 whatever x is; without that it is at most Δ²/4.
    A fixed range is [−A/2, A/2], and values outside it are clipped, which biases them.
    """

    encode_cycles_per_weight = 5.0
    decode_cycles_per_weight = 4.0
    widths = tuple(map(float, range(1, 9)))

    def nearest_width(self, bits: float) -> float:
        return float(min(max(round(bits), 1), MAX_WIDTH))

    def payload_bits(self, bits: Any) -> Any:
        return 8 * (self._header_bytes + np.ceil(self.weights * bits / 8))

    def encode(self, vector: Vector, bits: float, seed: int) -> bytes:
        if self.settings.range is None:
            edges = np.array(
                [np.minimum.reduceat(vector, self._starts), np.maximum.reduceat(vector, self._starts)]
            )
            header = edges.T.astype("<f4").tobytes()
        else:
            header = b""
        width = int(bits)
        indices = np.empty(self.weights, np.uint8 if width <= 8 else np.uint16)
        for chunk, low, step in self._grids(header, width):
            scaled = (vector[chunk] - low) / np.where(step > 0, step, 1) + dither(seed, chunk)
            indices[chunk] = np.rint(scaled).clip(0, 2**width - 1)
        return header + pack(indices, width)

    def decode(self, payload: bytes, bits: float, seed: int) -> Vector:
        width = int(bits)
        self.require_length(payload, int(self.payload_bits(width)) // 8)
        indices = unpack(payload[self._header_bytes :], width, self.weights)
        vector = np.empty(self.weights, np.float32)
        for chunk, low, step in self._grids(payload[: self._header_bytes], width):
            levels = indices[chunk] - dither(seed, chunk) if self.settings.subtractive else indices[chunk]
            vector[chunk] = low + step * levels
        return vector

    @cached_property
    def _starts(self) -> NDArray[np.intp]:
        return np.unique(np.cumsum((0, *self.sizes)))[:-1]

    @cached_property
    def _header_bytes(self) -> int:
        return 8 * len(self._starts) if self.settings.range is None else 0

    def _grids(self, header: bytes, width: int) -> Iterator[tuple[slice, Any, Any]]:
        if self.settings.range is not None:
            for chunk in chunks(self.weights):
                yield chunk, -self.settings.range / 2, self.settings.range / (2**width - 1)
            return
        low, high = np.frombuffer(header, "<f4").reshape(-1, 2).T
        if not (np.isfinite(low) & np.isfinite(high) & (low <= high)).all():
            raise PayloadError("the payload holds an impossible range")
        step = (high - low) / np.float32(2**width - 1)
        for chunk in chunks(self.weights):
            counts = np.diff(np.append(self._starts, self.weights).clip(chunk.start, chunk.stop))
            yield chunk, low.repeat(counts), step.repeat(counts)


def pack(indices: NDArray[Any], width: int) -> bytes:
    planes = (1 << np.arange(width)).astype(indices.dtype)[:, None]
    return np.packbits((indices & planes) != 0).tobytes()


def unpack(data: bytes, width: int, count: int) -> NDArray[Any]:
    planes = np.unpackbits(np.frombuffer(data, np.uint8), count=width * count).reshape(width, count)
    weights = (1 << np.arange(width)).astype(np.uint8 if width <= 8 else np.uint16)
    return (planes * weights[:, None]).sum(0, dtype=weights.dtype)
