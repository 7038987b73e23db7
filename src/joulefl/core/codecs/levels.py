"""Dithered quantization to evenly spaced levels, packed at a fixed width."""

import struct

import numpy as np

from joulefl.core.codecs.dither import chunks, dither
from joulefl.core.errors import PayloadError
from joulefl.core.records import Vector

MAX_WIDTH = 16
FLOAT_MAX = float(np.finfo(np.float32).max)
#: A range on the wire: its centre and half its length.
RANGE = struct.Struct("<ff")


def packed_bytes(count: int, width: int) -> int:
    """Return the length of `count` indices of `width` bits."""
    return (count * width + 7) // 8


def quantize(unit: Vector, width: int, seed: int | str) -> bytes:
    """Return the packed indices of values in [−1, 1]. Values outside it are clipped."""
    top = 2**width - 1
    parts = []
    for chunk in chunks(len(unit)):
        scaled = unit[chunk] + np.float32(1)
        scaled *= np.float32(top / 2)
        scaled += dither(seed, chunk)
        np.rint(scaled, out=scaled)
        indices = scaled.clip(np.float32(0), np.float32(top), out=scaled).astype(_index_type(width))
        packed = indices if width % 8 == 0 else np.packbits(indices & _PLANES[width] != 0)
        parts.append(packed.tobytes())
    return b"".join(parts)


def restore(data: bytes, count: int, width: int, seed: int | str, subtractive: bool = True) -> Vector:
    """Undo `quantize`. Subtracting the dither can take a value half a step outside [−1, 1]."""
    if len(data) != packed_bytes(count, width):
        raise PayloadError(f"the payload does not hold {count:,} values of {width} bits")
    unit = np.empty(count, np.float32)
    for chunk in chunks(count):
        part = unit[chunk]
        packed = np.frombuffer(data, np.uint8, packed_bytes(len(part), width), chunk.start * width // 8)
        if width % 8 == 0:
            part[:] = packed.view(_index_type(width))
        else:
            planes = np.unpackbits(packed, count=width * len(part)).reshape(width, -1)
            part[:] = np.bitwise_or.reduce(planes * _PLANES[width])
        if subtractive:
            part -= dither(seed, chunk)
        part *= np.float32(2 / (2**width - 1))
        part -= np.float32(1)
    return unit


def normalize(values: Vector) -> bytes:
    """Map `values` onto [−1, 1] in place, and return the `RANGE` that undoes it."""
    low, high = values.min(), values.max()
    centre = np.float32((float(low) + float(high)) / 2)
    radius = max(high - centre, centre - low)
    values -= centre
    if radius:
        values /= radius
    return RANGE.pack(centre, radius)


def denormalize(unit: Vector, payload: bytes, offset: int = 0) -> Vector:
    """Undo `normalize` in place, with the `RANGE` at `offset` in the payload."""
    if len(payload) < offset + RANGE.size:
        raise PayloadError("the payload is cut short")
    centre, radius = RANGE.unpack_from(payload, offset)
    if not (abs(centre) <= FLOAT_MAX and 0 <= radius <= FLOAT_MAX):
        raise PayloadError("the payload holds an impossible range")
    return rescale(unit, radius, centre)


def rescale(values: Vector, factor: float, shift: float = 0.0) -> Vector:
    """Scale and shift in place values of up to 10⁸, saturating where float32 ends."""
    if max(factor, abs(shift)) > 1e30:
        values[:] = (values.astype(float) * factor + shift).clip(-FLOAT_MAX, FLOAT_MAX)
        return values
    values *= np.float32(factor)
    if shift:
        values += np.float32(shift)
    return values


def _index_type(width: int) -> str:
    return "u1" if width <= 8 else "<u2"


_PLANES = [(1 << np.arange(width)[:, None]).astype(_index_type(width)) for width in range(MAX_WIDTH + 1)]
