"""`joulefl.encode` and `joulefl.decode`: payloads that describe themselves, for use outside a run."""

import struct
import zlib
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from joulefl.core import rng
from joulefl.core.codecs import entropy, levels
from joulefl.core.codecs.budget import MAX_BITS, MIN_BITS, budget_bytes
from joulefl.core.codecs.float32 import Float32Codec
from joulefl.core.errors import InputError, PayloadError
from joulefl.core.records import Vector
from joulefl.core.settings.codec import CodecSettings

#: The longest vector: 1 GiB of float32.
MAX_VALUES = 1 << 28
#: A payload has a byte for every so many values at least, which bounds what decoding it can allocate.
VALUES_PER_BYTE = 128

_TAGS = {"entropy": 0xE1, "uniform": 0xE2, "none": 0xE3}
_HEADER = struct.Struct("<BII")  # tag, values, seed
_CHECK_BYTES = 2


def encode(vector: ArrayLike, bits: float = 2.0, seed: int = 0, codec: str = "entropy") -> bytes:
    """Compress m values into at most ``max(⌈m·bits/8⌉, 32)`` bytes, which `decode` restores without bias.

    `vector` is any array of finite numbers, and is flattened. `bits` is from 0.1 to 16. Use a new `seed` for
    each vector, so that the errors are independent. `codec` is "entropy", "uniform", or "none", which ignores
    `bits` and keeps the float32 values exactly, in 4m + 11 bytes. A zero always decodes to zero.

    >>> gradient = np.random.default_rng(0).normal(size=10_000)
    >>> len(encode(gradient, bits=2)) <= 2_500
    True
    """
    values = _checked(vector, bits, seed, codec)
    key = rng.key(int(seed), "payload") % 2**32
    if codec == "none" or not len(values):
        body = values.astype("<f4", copy=False).tobytes()
    else:
        budget = int(budget_bytes(len(values), float(bits))) - _HEADER.size - _CHECK_BYTES
        body = (entropy.encode_within if codec == "entropy" else _encode_uniform)(values, budget, key)
    content = (_HEADER.pack(_TAGS[codec], len(values), key) + body).ljust(
        len(values) // VALUES_PER_BYTE, b"\0"
    )
    return content + _check(content)


def decode(payload: bytes) -> Vector:
    """Return the flat float32 estimate in a payload from `encode`, or raise `PayloadError`."""
    if not isinstance(payload, bytes | bytearray | memoryview):
        raise PayloadError(f"a payload is bytes, not {type(payload).__name__}")
    payload = bytes(payload)
    content = payload[:-_CHECK_BYTES]
    if len(content) < _HEADER.size or content[0] not in _TAGS.values():
        raise PayloadError("these bytes are not a payload from joulefl.encode")
    tag, count, key = _HEADER.unpack_from(content)
    if (
        payload[-_CHECK_BYTES:] != _check(content)
        or count > MAX_VALUES
        or count // VALUES_PER_BYTE > len(content)
    ):
        raise PayloadError("the payload is damaged or cut short")
    body = content[_HEADER.size :]
    if tag == _TAGS["none"] or not count:
        return Float32Codec(CodecSettings(), (count,)).decode(body, 32, key)
    return (entropy.decode_weights if tag == _TAGS["entropy"] else _decode_uniform)(body, count, key)


def _check(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")[:_CHECK_BYTES]


def _checked(vector: ArrayLike, bits: float, seed: int, codec: str) -> Vector:
    if not isinstance(codec, str) or codec not in _TAGS:
        raise InputError(f"codec is {codec!r}: choose {', '.join(_TAGS)}")
    if codec != "none" and not (isinstance(bits, Real) and MIN_BITS <= bits <= MAX_BITS):
        raise InputError(f"bits is {bits!r}: give a number from {MIN_BITS:g} to {MAX_BITS:g}")
    if not isinstance(seed, Integral):
        raise InputError(f"seed is {seed!r}: give a whole number")
    try:
        values = np.asarray(vector)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the vector is not an array of numbers: {error}") from None
    if values.dtype.kind not in "biuf":
        raise InputError(f"the vector holds {values.dtype}, not real numbers")
    if values.size > MAX_VALUES:
        raise InputError(f"the vector has {values.size:,} values, and the limit is {MAX_VALUES:,}")
    with np.errstate(over="ignore"):
        values = values.astype(np.float32, copy=False).ravel()
    if not np.isfinite(values).all():
        raise InputError("the vector holds NaN, an infinity, or a value too large for float32")
    return values


def _uniform_parts(count: int, length: int) -> list[tuple[int, int]]:
    """Share a body of `length` bytes among `count` values: return (values, width) for each part.

    The headers must fit the budget too, so some values get one bit less than the others, which may be none.
    """
    capacity = 8 * (length - levels.RANGE.size)
    width = capacity // count
    wide = (capacity - width * count) // 8 * 8 if width < levels.MAX_WIDTH else 0
    parts = [(wide, width + 1), (count - wide, min(width, levels.MAX_WIDTH))]
    return [(values, width) for values, width in parts if values and width]


def _encode_uniform(values: Vector, budget: int, seed: int) -> bytes:
    unit = np.roll(values, -(seed % len(values)))  # each value is as likely as any other to get fewer bits
    keep_zeros = not unit.all()
    body, start = levels.normalize(unit, keep_zeros), 0
    for count, width in _uniform_parts(len(unit), budget):
        body += levels.quantize(unit[start : start + count], width, f"{seed}.{start}", keep_zeros)
        start += count
    return body.ljust(budget, b"\0")


def _decode_uniform(body: bytes, total: int, seed: int) -> Vector:
    if len(body) <= levels.RANGE.size:
        raise PayloadError("the payload is cut short")
    keep_zeros = levels.keeps_zeros(body)
    unit, start, offset = np.zeros(total, np.float32), 0, levels.RANGE.size
    for count, width in _uniform_parts(total, len(body)):
        end = offset + levels.packed_bytes(count, width)
        unit[start : start + count] = levels.restore(
            body[offset:end], count, width, f"{seed}.{start}", keep_zeros
        )
        start, offset = start + count, end
    unit *= np.float32(total / start)  # those that were sent stand for those that were not
    return np.roll(levels.denormalize(unit, body), seed % total)
