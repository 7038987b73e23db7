"""Dithered quantization with one step, as fine as the budget allows, and entropy-coded indices."""

import struct
from functools import cache

import numpy as np
from numpy.typing import NDArray

from joulefl.core.codecs import levels, lossless
from joulefl.core.codecs.budget import TIMED_BITS, BudgetCodec, budget_bytes, charged
from joulefl.core.codecs.dither import CHUNK, chunks, dither
from joulefl.core.codecs.frames import Frame, read_frame
from joulefl.core.codecs.rate import RateControl
from joulefl.core.errors import PayloadError
from joulefl.core.records import Vector

#: Weights that share one λ.
BLOCK = 4096
_WHOLE_SHARE = 128

# A payload's first byte is 8 times its width, plus its attempt. Width 0 means frames.
_ATTEMPTS = 8
_HEADER = struct.Struct("<Bf")
_ZEROS = _HEADER.pack(0, 0.0)
#: Comes before that byte, with a map of the values that are not zero, when only those follow.
_MAPPED = b"\xfe"
#: A map that takes more of the budget than this adds more error than λ = 0 does.
_MAP_SHARE = 0.15


class EntropyCodec(BudgetCodec):
    """Unbiased, and a value that is exactly zero decodes to exactly zero.

    With a dither d uniform on [−1/2, 1/2], the index of x is ``q = round(x/Δ + d)`` and its estimate is
    ``Δ·(q − λ·d)``, which is unbiased for any λ. Subtracting all the dither (λ = 1) leaves a variance of
    Δ²/12. Subtracting none leaves Δ²·v, where v is the mean of f·(1 − f) and f the fractional part of x/Δ;
    that is far less when most of x is small beside Δ. The best is λ = 6v, with Δ²·(v − 3v²), so each block
    of weights carries its own.

    Zeros mostly come in rows and columns, so a map of them is short, and they are left out of the rest.
    Where the map would be long, λ = 0 keeps them.
    """

    encode_cycles = charged(11.7, 10.2, 11.3, 13.8, 17.1, 19.4)
    decode_cycles = charged(2.7, 4.4, 5.6, 7.7, 10.5, 11.8)
    encode_cycles_per_weight = encode_cycles[TIMED_BITS.index(1)]
    decode_cycles_per_weight = decode_cycles[TIMED_BITS.index(1)]

    def encode(self, vector: Vector, bits: float, seed: int) -> bytes:
        return encode_within(vector, int(budget_bytes(self.weights, bits)), seed)

    def encode_with_estimate(self, vector: Vector, bits: float, seed: int) -> tuple[bytes, Vector]:
        estimate = np.zeros(self.weights, np.float32)
        return encode_within(vector, int(budget_bytes(self.weights, bits)), seed, estimate), estimate

    def decode(self, payload: bytes, bits: float, seed: int) -> Vector:
        return decode_weights(payload, self.weights, seed)


def encode_within(vector: Vector, budget: int, seed: int, out: Vector | None = None) -> bytes:
    """Return a payload of at most `budget` bytes. `out`, all zeros, receives what it decodes to."""
    vector = vector.astype(np.float32, copy=False)
    present = vector != 0
    count = np.count_nonzero(present)
    if not count:
        return _ZEROS
    if count == len(vector):
        return _encode(vector, budget, seed, False, out)
    packed = np.packbits(present)
    prefix = _MAPPED + lossless.compress(packed.data, len(packed), repeats=True)
    if len(prefix) > _MAP_SHARE * budget:
        return _encode(vector, budget, seed, True, out)
    estimate = None if out is None else np.empty(count, np.float32)
    payload = prefix + _encode(vector[present], budget - len(prefix), seed, False, estimate)
    if out is not None:
        out[present] = estimate
    return payload


def decode_weights(payload: bytes, weights: int, seed: int) -> Vector:
    """Return the estimate of a vector of this length. Zero bytes after the payload are ignored."""
    if not payload.startswith(_MAPPED):
        return _decode(payload, weights, seed)
    packed, end = lossless.decompress(payload, len(_MAPPED), levels.packed_bytes(weights, 1))
    if len(packed) != levels.packed_bytes(weights, 1):
        raise PayloadError("the payload's map of zeros is cut short")
    present = np.unpackbits(np.frombuffer(packed, np.uint8), count=weights).view(bool)
    vector = np.zeros(weights, np.float32)
    vector[present] = _decode(payload[end:], int(np.count_nonzero(present)), seed)
    return vector


def _encode(vector: Vector, budget: int, seed: int, keep_zeros: bool, out: Vector | None) -> bytes:
    """Encode until the payload fits.

    Encoding the vector again whenever a payload came out too long would favour the dithers that round
    toward zero. So what is encoded again is that payload's estimate, which keeps the mean exact.
    """
    for attempt in range(_ATTEMPTS):
        payload = _attempt(vector, budget, seed, attempt, keep_zeros, out)
        if len(payload) <= budget:
            return payload
        vector = _decode(payload, len(vector), seed)
        if not vector.any():
            break
    if out is not None:
        out[:] = 0
    return _ZEROS  # values so near the end of float32 that no step is coarse enough


def _decode(payload: bytes, weights: int, seed: int) -> Vector:
    if len(payload) < _HEADER.size:
        raise PayloadError("the payload is cut short")
    mode, step = _HEADER.unpack_from(payload)
    width, attempt = divmod(mode, _ATTEMPTS)
    key = f"{seed}.{attempt}"
    if 0 < width <= levels.MAX_WIDTH:
        start = 1 + levels.RANGE.size
        end = start + levels.packed_bytes(weights, width)
        unit = levels.restore(payload[start:end], weights, width, key, levels.keeps_zeros(payload, 1))
        vector = levels.denormalize(unit, payload, 1)
    elif width or not 0 <= step <= levels.FLOAT_MAX:
        raise PayloadError("the payload's header is damaged")
    else:
        vector, end = (np.empty if step else np.zeros)(weights, np.float32), _HEADER.size
        for chunk in chunks(weights if step else 0):
            end = _read_chunk(payload, end, step, dither(key, chunk), vector[chunk])
    if payload[end:].strip(b"\0"):
        raise PayloadError("the payload is too long")
    return vector


def _attempt(
    vector: Vector, budget: int, seed: int, attempt: int, keep_zeros: bool, out: Vector | None
) -> bytes:
    """Return a payload that is very likely within the budget."""
    key, weights = f"{seed}.{attempt}", len(vector)
    low, high = float(vector.min()), float(vector.max())
    # A Huffman table does not pay on a short vector, so a fixed width stands in when its step is finer.
    width = min(8 * (budget - 1 - levels.RANGE.size) // weights, levels.MAX_WIDTH)
    if weights > 64 or not width:
        frame_bits = 8 * (budget - _HEADER.size - _blocks(weights)) * 0.8 ** max(attempt - 1, 0)
        step = _RATE.choose_step(vector, max(high, -low), frame_bits)
        if not width or step < levels.fitted_step(low, high, width, keep_zeros):
            parts = [_HEADER.pack(attempt, step)]
            for chunk in chunks(weights):
                values, noise = vector[chunk], dither(key, chunk)
                indices = _round(values, step, noise)
                shares = np.zeros(_blocks(len(values)), np.uint8) if keep_zeros else _shares(values, step)
                parts += shares.tobytes(), bytes(Frame(indices, noise))
                if out is not None:
                    _subtracted_dither(noise, shares, out[chunk])
                    out[chunk] += indices
                    levels.rescale(out[chunk], step)
            return b"".join(parts)
    unit = vector.copy()
    header = bytes([width * _ATTEMPTS + attempt]) + levels.normalize(unit, keep_zeros)
    payload = header + levels.quantize(unit, width, key, keep_zeros)
    if out is not None:
        out[:] = _decode(payload, weights, seed)
    return payload


def _read_chunk(payload: bytes, offset: int, step: float, noise: Vector, out: Vector) -> int:
    """Write a chunk's estimate to `out`. Return where the next chunk starts."""
    blocks = _blocks(len(out))
    places, indices, end = read_frame(payload, offset + blocks, len(out))
    _subtracted_dither(noise, np.frombuffer(payload, np.uint8, blocks, offset), out)
    # A sign was sent relative to the dither's, which nearly always decides it at low rates.
    indices.view(np.int32)[:] ^= noise.take(places, mode="wrap").view(np.int32) & -(1 << 31)
    np.add.at(out, places, indices)
    levels.rescale(out, step)
    return end


def _round(values: Vector, step: float, noise: Vector) -> Vector:
    indices = values / np.float32(step)
    indices += noise
    return np.rint(indices, out=indices)


def _subtracted_dither(noise: Vector, shares: NDArray[np.uint8], out: Vector) -> None:
    """Write −λ·d to `out`."""
    factors, whole = shares * np.float32(-1 / _WHOLE_SHARE), len(out) // BLOCK
    cut = whole * BLOCK
    np.multiply(noise[:cut].reshape(whole, BLOCK), factors[:whole, None], out[:cut].reshape(whole, BLOCK))
    np.multiply(noise[cut:], factors[-1], out[cut:])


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


def _trial_frame(values: Vector, step: float) -> Frame:
    noise = _trial_dither()[: len(values)]
    return Frame(_round(values, step, noise), noise)


@cache
def _trial_dither() -> Vector:
    return dither("trial", slice(0, CHUNK))


_RATE = RateControl(_trial_frame, kept=lambda ratio: np.minimum(ratio, 1), margin=3)
