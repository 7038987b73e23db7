"""Dithered quantization to evenly spaced levels, packed at a fixed width.

Subtracting the dither adds noise to a value of zero. So with `keep_zeros` one level is zero, the others lie
evenly on both sides of it, and nothing is subtracted. One bit has no room for both sides: there the dither's
sign picks the side, and the level is twice as far out, which keeps the mean.
"""

import struct
from math import copysign

import numpy as np

from joulefl.core.codecs.dither import chunks, dither
from joulefl.core.errors import PayloadError
from joulefl.core.records import Vector

MAX_WIDTH = 16
FLOAT_MAX = float(np.finfo(np.float32).max)
#: A range on the wire: its centre and half its length, which is negated for `keep_zeros`.
RANGE = struct.Struct("<ff")


def packed_bytes(count: int, width: int) -> int:
    """Return the length of `count` indices of `width` bits."""
    return (count * width + 7) // 8


def fitted_step(low: float, high: float, width: int, keep_zeros: bool) -> float:
    """Return the distance between the levels that `normalize` fits to values from `low` to `high`."""
    return max(high, -low) / (2 ** (width - 1) - 1 or 0.5) if keep_zeros else (high - low) / (2**width - 1)


def quantize(unit: Vector, width: int, seed: int | str, keep_zeros: bool = False) -> bytes:
    """Return the packed indices of values in [−1, 1]. Values outside it are clipped."""
    top, middle = np.float32(2**width - 1), np.float32(2 ** (width - 1) - 1)
    parts = []
    for chunk in chunks(len(unit)):
        noise = dither(seed, chunk)
        if not keep_zeros:
            scaled = np.rint((unit[chunk] + np.float32(1)) * (top / 2) + noise).clip(np.float32(0), top)
        elif width > 1:
            scaled = np.rint(unit[chunk] * middle + noise).clip(-middle, middle) + middle
        else:
            scaled = np.abs(unit[chunk] / 2 + noise) > 0.5
        indices = scaled.astype(_index_type(width))
        packed = indices if width % 8 == 0 else np.packbits(indices & _PLANES[width] != 0)
        parts.append(packed.tobytes())
    return b"".join(parts)


def restore(
    data: bytes, count: int, width: int, seed: int | str, keep_zeros: bool = False, subtractive: bool = True
) -> Vector:
    """Undo `quantize`. Subtracting the dither can take a value half a step outside [−1, 1]."""
    if len(data) != packed_bytes(count, width):
        raise PayloadError(f"the payload does not hold {count:,} values of {width} bits")
    unit, middle = np.empty(count, np.float32), np.float32(2 ** (width - 1) - 1)
    for chunk in chunks(count):
        part = unit[chunk]
        packed = np.frombuffer(data, np.uint8, packed_bytes(len(part), width), chunk.start * width // 8)
        if width % 8 == 0:
            part[:] = packed.view(_index_type(width))
        else:
            planes = np.unpackbits(packed, count=width * len(part)).reshape(width, -1)
            part[:] = np.bitwise_or.reduce(planes * _PLANES[width])
        if not keep_zeros:
            if subtractive:
                part -= dither(seed, chunk)
            part *= np.float32(2 / (2**width - 1))
            part -= np.float32(1)
        elif width > 1:
            part -= middle
            part /= middle
        else:
            part *= np.copysign(np.float32(2), dither(seed, chunk))
    return unit


def normalize(values: Vector, keep_zeros: bool = False) -> bytes:
    """Map `values` onto [−1, 1] in place, and return the `RANGE` that undoes it."""
    low, high = values.min(), values.max()
    centre = np.float32(0 if keep_zeros else (float(low) + float(high)) / 2)
    radius = abs(max(high - centre, centre - low))
    values -= centre
    if radius:
        values /= radius
    return RANGE.pack(centre, -radius if keep_zeros else radius)


def keeps_zeros(payload: bytes, offset: int = 0) -> bool:
    """Return whether the `RANGE` at `offset` was made with `keep_zeros`."""
    return copysign(1, _read_range(payload, offset)[1]) < 0


def denormalize(unit: Vector, payload: bytes, offset: int = 0) -> Vector:
    """Undo `normalize` in place, with the `RANGE` at `offset` in the payload."""
    centre, radius = _read_range(payload, offset)
    return rescale(unit, abs(radius), centre)


def rescale(values: Vector, factor: float, shift: float = 0.0) -> Vector:
    """Scale and shift in place values of up to 10⁸, saturating where float32 ends."""
    if max(factor, abs(shift)) > 1e30:
        values[:] = (values.astype(float) * factor + shift).clip(-FLOAT_MAX, FLOAT_MAX)
        return values
    values *= np.float32(factor)
    values += np.float32(shift)  # also turns −0 into 0, so that both ends of a link hold the same bits
    return values


def _read_range(payload: bytes, offset: int) -> tuple[float, float]:
    if len(payload) < offset + RANGE.size:
        raise PayloadError("the payload is cut short")
    centre, radius = RANGE.unpack_from(payload, offset)
    if not (abs(centre) <= FLOAT_MAX and abs(radius) <= FLOAT_MAX):
        raise PayloadError("the payload holds an impossible range")
    return centre, radius


def _index_type(width: int) -> str:
    return "u1" if width <= 8 else "<u2"


_PLANES = [(1 << np.arange(width)[:, None]).astype(_index_type(width)) for width in range(MAX_WIDTH + 1)]
