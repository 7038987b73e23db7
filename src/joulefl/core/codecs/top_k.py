"""Top-k sparsification (Stich et al., NeurIPS 2018), with its places and values entropy-coded."""

import struct

import numpy as np

from joulefl.core.codecs import levels
from joulefl.core.codecs.budget import TIMED_BITS, BudgetCodec, budget_bytes, charged
from joulefl.core.codecs.dither import chunks
from joulefl.core.codecs.frames import Frame, read_frame
from joulefl.core.codecs.rate import RateControl
from joulefl.core.errors import PayloadError
from joulefl.core.records import Vector

_HEADER = struct.Struct("<ff")  # Δ, δ
#: A value is kept if its magnitude is at least this many steps.
_THRESHOLD = 2 / 3


class TopKCodec(BudgetCodec):
    """The values of largest magnitude, as many as the budget holds. It is biased, so it needs error feedback.

    The index of x is ``q = ⌊|x|/Δ + 1/3⌋``. Values with q = 0 are dropped, and the others decode to
    ``sign(x)·Δ·(q + δ)``, with the δ that leaves the least squared error. So a larger budget buys both more
    values and finer ones, and a value with its place takes 3 to 12 bits rather than the usual 64.

    >>> from joulefl.core.settings.codec import CodecSettings
    >>> codec = TopKCodec(CodecSettings(), (1000,))
    >>> estimate = codec.decode(codec.encode(np.arange(1000, dtype=np.float32), 0.5, seed=0), 0.5, seed=0)
    >>> bool(estimate[-100:].all() and not estimate[:100].any())
    True
    """

    error_feedback = True
    encode_cycles = charged(14.9, 10.9, 11.2, 13.1, 16.0, 18.2)
    decode_cycles = charged(1.4, 2.0, 3.0, 4.9, 7.3, 9.1)
    encode_cycles_per_weight = encode_cycles[TIMED_BITS.index(1)]
    decode_cycles_per_weight = decode_cycles[TIMED_BITS.index(1)]

    def encode(self, vector: Vector, bits: float, seed: int) -> bytes:
        return self._select(vector, bits)[0]

    def encode_with_estimate(self, vector: Vector, bits: float, seed: int) -> tuple[bytes, Vector]:
        payload, indices = self._select(vector, bits)
        return payload, _values(indices, *_HEADER.unpack_from(payload))

    def decode(self, payload: bytes, bits: float, seed: int) -> Vector:
        if len(payload) < _HEADER.size:
            raise PayloadError("the payload is cut short")
        step, shift = _HEADER.unpack_from(payload)
        if not (0 <= step <= levels.FLOAT_MAX and abs(shift) <= 1):
            raise PayloadError("the payload's header is damaged")
        vector, end = np.zeros(self.weights, np.float32), _HEADER.size
        for chunk in chunks(self.weights if step else 0):
            places, indices, end = read_frame(payload, end, chunk.stop - chunk.start)
            vector[chunk][places] = _values(indices, step, shift)
        self.require_length(payload, end)
        return vector

    def _select(self, vector: Vector, bits: float) -> tuple[bytes, Vector]:
        """Return the payload, and the signed indices in it."""
        vector, budget = vector.astype(np.float32, copy=False), int(budget_bytes(self.weights, bits))
        peak = max(float(vector.max()), -float(vector.min()))
        if not peak:
            return _HEADER.pack(0, 0), np.zeros_like(vector)
        step = min(_RATE.choose_step(vector, peak, 8 * (budget - _HEADER.size)), peak)
        indices = _round(vector, step)
        while True:
            frames = [Frame(indices[chunk]) for chunk in chunks(self.weights)]
            length, count = _HEADER.size + sum(map(len, frames)), sum(frame.count for frame in frames)
            if length <= budget:
                break
            dropped = self.weights - int(0.98 * count * budget / length)
            indices[np.argpartition(np.abs(vector), dropped - 1)[:dropped]] = 0
        shift = _signs(indices) @ (vector / np.float32(step) - indices) / max(count, 1)
        return b"".join((_HEADER.pack(step, shift), *map(bytes, frames))), indices


def _round(values: Vector, step: float) -> Vector:
    scaled = values / np.float32(step)
    # Shrinking by 1/6 before rounding moves the threshold from 1/2 to 2/3.
    scaled -= scaled.clip(np.float32(0.5 - _THRESHOLD), np.float32(_THRESHOLD - 0.5))
    return np.rint(scaled, out=scaled)


def _signs(indices: Vector) -> Vector:
    return indices.clip(np.float32(-1), np.float32(1))


def _values(indices: Vector, step: float, shift: float) -> Vector:
    return levels.rescale(indices + np.float32(shift) * _signs(indices), step)


_RATE = RateControl(
    lambda values, step: Frame(_round(values, step)),
    kept=lambda ratio: 1 / (1 + (_THRESHOLD / ratio) ** 8),
    margin=0.5,
)
