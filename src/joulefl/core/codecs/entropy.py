"""Dithered quantization with one step, as fine as the budget allows, and entropy-coded indices."""

import struct
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from joulefl.core.codecs import levels
from joulefl.core.codecs.base import Codec
from joulefl.core.codecs.dither import UNIT, chunks, dither, dither_words
from joulefl.core.codecs.frames import Frame, read_frame
from joulefl.core.codecs.rate import choose_step, round_to_step
from joulefl.core.errors import PayloadError
from joulefl.core.records import Vector

MIN_BITS, MAX_BITS = 0.1, 16.0
#: No budget is smaller than this.
MIN_BYTES = 32
#: Weights that share one λ.
BLOCK = 4096
_WHOLE_SHARE = 128
#: Cycles a weight, from benchmarks/codec_quality.py. The work follows how many indices are not zero.
_TIMED_BITS = (0.25, 0.5, 1, 2, 4, 8)
_ENCODE_CYCLES, _DECODE_CYCLES = (24, 25, 30, 45, 56, 59), (5.6, 7.6, 11, 17, 23, 28)

# A payload's first byte is 8 times its width, plus its attempt. Width 0 means frames.
_ATTEMPTS = 8
_HEADER = struct.Struct("<Bf")
_ZEROS = _HEADER.pack(0, 0.0)
#: Comes before that byte, with a bit for each tensor, when some tensors are all zero.
_MASKED = b"\xff"


def budget_bytes(weights: int, bits: Any) -> Any:
    """Return the most bytes that `weights` values may take at `bits` each."""
    return np.maximum(np.ceil(weights * bits / 8), MIN_BYTES)


class EntropyCodec(Codec):
    """Any budget from 0.1 to 16 bits a weight, never exceeded.

    With a dither d uniform on [−1/2, 1/2], the index of x is ``q = round(x/Δ + d)`` and its estimate is
    ``Δ·(q − λ·d)``, which is unbiased for any λ. Subtracting all the dither (λ = 1) leaves a variance of
    Δ²/12. Subtracting none leaves Δ²·v, where v is the mean of f·(1 − f) and f the fractional part of x/Δ;
    that is far less when most of x is small beside Δ. The best is λ = 6v, with Δ²·(v − 3v²), so each block
    of weights carries its own.
    """

    encode_cycles_per_weight = float(_ENCODE_CYCLES[_TIMED_BITS.index(1)])
    decode_cycles_per_weight = float(_DECODE_CYCLES[_TIMED_BITS.index(1)])
    widths = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)

    def nearest_width(self, bits: float) -> float:
        return min(max(bits, MIN_BITS), MAX_BITS)

    def encode_effort(self, bits: Any) -> Any:
        return np.interp(bits, _TIMED_BITS, _ENCODE_CYCLES) / self.encode_cycles_per_weight

    def decode_effort(self, bits: Any) -> Any:
        return np.interp(bits, _TIMED_BITS, _DECODE_CYCLES) / self.decode_cycles_per_weight

    def payload_bits(self, bits: Any) -> Any:
        return 8 * budget_bytes(self.weights, bits)

    def encode(self, vector: Vector, bits: float, seed: int) -> bytes:
        budget, prefix = int(budget_bytes(self.weights, bits)), b""
        # A tensor with no gradient must get no noise, which Adam would turn into full steps.
        idle = [not (vector[tensor.start] or vector[tensor].any()) for tensor in self.tensors]
        if any(idle) and self._mask_end <= budget // 4:
            prefix = _MASKED + np.packbits(idle).tobytes()
        return prefix + encode_within(vector, budget - len(prefix), seed)

    def decode(self, payload: bytes, bits: float, seed: int) -> Vector:
        if not payload.startswith(_MASKED):
            return decode_weights(payload, self.weights, seed)
        vector = decode_weights(payload[self._mask_end :], self.weights, seed)
        for tensor in compress(self.tensors, np.unpackbits(np.frombuffer(payload[1 : self._mask_end], "u1"))):
            vector[tensor] = 0
        return vector

    @property
    def _mask_end(self) -> int:
        return len(_MASKED) + levels.packed_bytes(len(self.tensors), 1)


def encode_within(vector: Vector, budget: int, seed: int) -> bytes:
    """Return a payload of at most `budget` bytes.

    Encoding the vector again whenever a payload came out too long would favour the dithers that round
    toward zero. So what is encoded again is that payload's estimate, which keeps the mean exact.
    """
    vector = vector.astype(np.float32, copy=False)
    for attempt in range(_ATTEMPTS):
        payload = _attempt(vector, budget, seed, attempt)
        if len(payload) <= budget:
            return payload
        vector = decode_weights(payload, len(vector), seed)
    return _ZEROS  # values so near the end of float32 that no step is coarse enough


def decode_weights(payload: bytes, weights: int, seed: int) -> Vector:
    """Return the estimate of a vector of this length. Zero bytes after the payload are ignored."""
    if len(payload) < _HEADER.size:
        raise PayloadError("the payload is cut short")
    mode, step = _HEADER.unpack_from(payload)
    width, attempt = divmod(mode, _ATTEMPTS)
    key = f"{seed}.{attempt}"
    if 0 < width <= levels.MAX_WIDTH:
        unit = levels.restore(payload[1 + levels.RANGE.size :], weights, width, key)
        return levels.denormalize(unit, payload, 1)
    if width or not 0 <= step <= levels.FLOAT_MAX:
        raise PayloadError("the payload's header is damaged")
    vector, offset = (np.empty if step else np.zeros)(weights, np.float32), _HEADER.size
    for chunk in chunks(weights if step else 0):
        offset = _read_chunk(payload, offset, dither_words(key, chunk), vector[chunk])
        levels.rescale(vector[chunk], step)
    if payload[offset:].strip(b"\0"):
        raise PayloadError("the payload is too long")
    return vector


def _attempt(vector: Vector, budget: int, seed: int, attempt: int) -> bytes:
    """Return a payload that is very likely within the budget."""
    key, weights = f"{seed}.{attempt}", len(vector)
    low, high = float(vector.min()), float(vector.max())
    if low == high == 0:
        return _ZEROS
    # A Huffman table does not pay on a short vector, so a fixed width stands in when its step is finer.
    width = min(8 * (budget - 1 - levels.RANGE.size) // weights, levels.MAX_WIDTH)
    if weights > 64 or not width:
        frame_bits = 8 * (budget - _HEADER.size - _blocks(weights))
        step = choose_step(vector, max(high, -low), frame_bits * 0.8**attempt)
        if not width or step * (2**width - 1) < high - low:
            parts = (_write_chunk(vector[chunk], step, dither(key, chunk)) for chunk in chunks(weights))
            return b"".join((_HEADER.pack(attempt, step), *parts))
    unit = vector.copy()
    return bytes([width * _ATTEMPTS + attempt]) + levels.normalize(unit) + levels.quantize(unit, width, key)


def _write_chunk(values: Vector, step: float, noise: Vector) -> bytes:
    return _shares(values, step).tobytes() + bytes(Frame(round_to_step(values, step, noise), noise))


def _read_chunk(payload: bytes, offset: int, noise: NDArray[np.int32], out: Vector) -> int:
    """Write a chunk's estimate, in steps, to `out`. Return where the next chunk starts."""
    blocks, whole = _blocks(len(out)), len(out) // BLOCK
    places, indices, end = read_frame(payload, offset + blocks, noise)
    factors = np.frombuffer(payload, np.uint8, blocks, offset) * (-UNIT / _WHOLE_SHARE)
    out[:] = noise
    rows = out[: whole * BLOCK].reshape(whole, BLOCK)
    rows *= factors[:whole, None]
    out[whole * BLOCK :] *= factors[-1]
    np.add.at(out, places, indices)
    return end


def _shares(values: Vector, step: float) -> NDArray[np.uint8]:
    """Return each block's λ, in units of 1/`_WHOLE_SHARE`, from a sample of its values."""
    stride = 1 if len(values) < BLOCK else 16
    fractions = values[::stride] / np.float32(step)
    fractions -= np.floor(fractions)
    starts = np.arange(0, len(fractions), BLOCK // stride)
    counts = np.minimum(len(fractions) - starts, BLOCK // stride)
    variances = np.add.reduceat(fractions * (1 - fractions), starts) / counts
    return np.rint(_WHOLE_SHARE * 6 * variances).astype(np.uint8)


def _blocks(weights: int) -> int:
    return -(-weights // BLOCK)
