"""Changes of a model as bytes, applied alike by the server and by a device."""

from typing import Any
from zlib import crc32

import numpy as np
import zstandard

from joulefl.core import rng
from joulefl.core.codecs import make_codec
from joulefl.core.errors import PayloadError
from joulefl.core.messages import to_bytes, to_vector
from joulefl.core.records import Vector
from joulefl.core.settings.codec import CodecSettings
from joulefl.core.shaping import dot

#: The width at which the weights themselves are sent.
WHOLE = 32.0
MOST_BITS = 16.0
#: Coding saves too little on fewer weights than this, beside a message's header.
_LEAST_WEIGHTS = 128


class DeltaCodec:
    """A delta is a float32 scale, then the entropy codec's payload of a change of the weights.

    What one delta misses stays in the difference between the server's weights and the device's, and goes
    out with the next. The least-squares scale makes that difference shrink at any number of bits.
    The sizes and cycles take a number or an array of widths, of which `WHOLE` may be one.
    """

    def __init__(self, sizes: tuple[int, ...], seed: int) -> None:
        self._coded, self._plain = (make_codec(CodecSettings(name=n), sizes) for n in ("entropy", "none"))
        self._seed, self._most_bits = seed, MOST_BITS if sum(sizes) >= _LEAST_WEIGHTS else 0.0
        self.decode_cycles_per_weight = self._coded.decode_cycles_per_weight

    def is_whole(self, bits: Any) -> Any:
        return bits > self._most_bits

    def payload_bits(self, bits: Any) -> Any:
        """Return the most bits that are sent."""
        return np.where(self.is_whole(bits), WHOLE * self._plain.weights, self._coded.payload_bits(bits) + 32)

    def encode_cycles(self, bits: Any) -> Any:
        """The server also works out what the device will hold, which is a decoding."""
        coded = self._coded.encode_cycles_per_weight * self._coded.encode_effort(bits) * self._coded.weights
        plain = self._plain.encode_cycles_per_weight * self._plain.weights
        return np.where(self.is_whole(bits), plain, coded + self.decode_cycles(bits))

    def decode_cycles(self, bits: Any, per_weight: Any = None) -> Any:
        """`per_weight` are a processor's own cycles at 1 bit."""
        coded = (
            self.decode_cycles_per_weight if per_weight is None else per_weight
        ) * self._coded.decode_effort(bits)
        return (
            np.where(self.is_whole(bits), self._plain.decode_cycles_per_weight, coded) * self._plain.weights
        )

    def encode(self, base: Vector, change: Vector, bits: float, key: tuple[int, int]) -> tuple[bytes, Vector]:
        """Return the delta, and what `apply` makes of it. `key` picks the dither."""
        payload, estimate = self._coded.encode_with_estimate(
            change, bits, rng.key(self._seed, "downlink", *key)
        )
        power = dot(estimate, estimate)
        scale = np.array([dot(estimate, change) / power if power else 0], dtype=np.float32)
        return to_bytes(scale) + payload, _moved(base, scale, estimate)

    def apply(self, base: Vector, delta: bytes, key: tuple[int, int]) -> Vector:
        estimate = self._coded.decode(delta[4:], MOST_BITS, rng.key(self._seed, "downlink", *key))
        return _moved(base, to_vector(delta[:4], 1), estimate)


def _moved(base: Vector, scale: Vector, estimate: Vector) -> Vector:
    """Return base + scale · estimate, in the memory of `estimate`."""
    estimate *= scale
    estimate += base
    return estimate


def checksum(weights: Vector) -> int:
    return crc32(weights.data)


def pack_buffers(buffers: Vector, base: Vector) -> bytes:
    """Return buffers without loss. Values that equal those of `base`, as a mask's do, take next to no room.

    >>> base = np.ones(1000, np.float32)
    >>> len(pack_buffers(base, base)), len(pack_buffers(np.append(base[1:], np.float32(2)), base)) < 40
    (0, True)
    """
    if (own := to_bytes(buffers)) == (old := to_bytes(base)):
        return b""
    changed = np.frombuffer(own, "<u4") ^ np.frombuffer(old, "<u4")
    return min(changed.tobytes(), zstandard.compress(changed.data, 1), key=len)


def unpack_buffers(data: bytes, base: Vector) -> Vector:
    """Undo `pack_buffers`, or raise `PayloadError`."""
    if not data:
        return base
    try:
        if len(data) < base.nbytes == zstandard.frame_content_size(data):
            data = zstandard.decompress(data)
    except zstandard.ZstdError:
        raise PayloadError("the buffers are damaged") from None
    return (to_vector(data, len(base)).view("<u4") ^ np.frombuffer(to_bytes(base), "<u4")).view("<f4")
