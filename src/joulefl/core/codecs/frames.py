"""Lossless coding of one chunk of quantizer indices, at a cost that follows how many are not zero.

Each index that is not zero becomes a token and a few plain bits. The token names the octave of the gap
since the last one and the octave of the value; zstd Huffman-codes the tokens. The plain bits say where in
those octaves they lie. Gaps adapt to dense and empty stretches of a gradient with no table for each.
A sign is sent relative to the dither's, which nearly always decides it at low rates.
"""

import numpy as np
import zstandard
from numpy.typing import NDArray

from joulefl.core.codecs.dither import CHUNK
from joulefl.core.errors import PayloadError
from joulefl.core.records import Ints, Vector

#: Indices are smaller than this in magnitude.
INDEX_LIMIT = 1 << 20

# `take` is fastest with mode="wrap"; every index here is in range.
# A value is 2·|index|, plus 1 if its sign opposes the dither's. Class c starts at BASE[c] and spans BITS[c].
_VALUE_BASE, _VALUE_BITS = [2, 3, *(2**bits for bits in range(2, 21))], [0, 0, *range(2, 21)]
_GAP_BASE, _GAP_BITS = [2**bits for bits in range(12)], [*range(11), CHUNK.bit_length() - 1]
# A token is 21 times the class of its gap, plus the class of its value. These tables are indexed by token.
_GAP_BASES, _GAP_WIDTHS = np.repeat([_GAP_BASE, _GAP_BITS], len(_VALUE_BASE), axis=1)
_VALUE_BASES, _VALUE_WIDTHS = np.tile([_VALUE_BASE, _VALUE_BITS], len(_GAP_BASE))
_WIDTHS = _GAP_WIDTHS + _VALUE_WIDTHS
_MASKS = (1 << _WIDTHS) - 1
_BASES = (_GAP_BASES << _VALUE_WIDTHS) + _VALUE_BASES
# Tokens seldom repeat in runs, so zstd's search for matches is made as cheap as it can be.
_HUFFMAN = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7, write_content_size=True
)


class Frame:
    """One chunk of indices, tokenized."""

    def __init__(self, indices: Vector, noise: Vector) -> None:
        """`indices` are whole numbers, which were rounded with the dither `noise`."""
        self._prefix_bytes = _prefix_bytes(len(indices))
        places = np.flatnonzero(indices != 0)
        self.count = len(places)
        self._gaps = places.astype(np.int32)
        self._gaps[1:] -= self._gaps[:-1]
        self._gaps[:1] += 1
        kept = indices.take(places, mode="wrap")
        opposed = np.signbit(kept) ^ np.signbit(noise.take(places, mode="wrap"))
        self._values = np.abs(kept, out=kept)
        self._values *= np.float32(2)
        self._values += opposed
        tokens = np.minimum(_octave(self._gaps.astype(np.float32)), np.uint8(len(_GAP_BASE) - 1))
        tokens *= np.uint8(len(_VALUE_BASE))
        tokens += _octave(self._values)
        tokens -= self._values == 2
        self._coded = _compress(tokens) if self.count else b""
        self._tokens = tokens.astype(np.intp)
        self._widths = _WIDTHS.take(self._tokens, mode="wrap")

    def __len__(self) -> int:
        """Return the length of `bytes(self)`, which is cheaper to know than to make."""
        return self._prefix_bytes + len(self._coded) + (int(self._widths.sum()) + 7) // 8

    def __bytes__(self) -> bytes:
        """Return the length of the coded tokens, those tokens, and the plain bits."""
        fields = _VALUE_WIDTHS.take(self._tokens, mode="wrap")
        np.left_shift(self._gaps, fields, out=fields)
        fields += self._values.astype(np.int32)
        fields -= _BASES.take(self._tokens, mode="wrap")
        prefix = len(self._coded).to_bytes(self._prefix_bytes, "little")
        return prefix + self._coded + _pack(fields, self._widths)


def read_frame(payload: bytes, offset: int, noise: NDArray[np.int32]) -> tuple[Ints, Vector, int]:
    """Return the places and the values of the indices that are not zero, and where the frame ends."""
    start = offset + _prefix_bytes(len(noise))
    end = start + int.from_bytes(payload[offset:start], "little")
    tokens = _decompress(payload[start:end], len(noise)).astype(np.intp)
    fields, end = _unpack(payload, end, _WIDTHS.take(tokens, mode="wrap"))
    fields &= _MASKS.take(tokens, mode="wrap")
    value_widths = _VALUE_WIDTHS.take(tokens, mode="wrap")
    places = fields >> value_widths
    fields -= np.left_shift(places, value_widths, out=value_widths)
    fields += _VALUE_BASES.take(tokens, mode="wrap")
    places += _GAP_BASES.take(tokens, mode="wrap")
    places[:1] -= 1
    np.cumsum(places, out=places)
    if len(places) and places[-1] >= len(noise):
        raise PayloadError("the payload holds too many values")
    values = fields.astype(np.int32)
    signs = (values << 31) ^ noise.take(places, mode="wrap")
    values >>= 1
    return places, np.copysign(values.astype(np.float32), signs.view(np.float32)), end


def _prefix_bytes(length: int) -> int:
    return 1 if length < 200 else 2 if length < 65_000 else 3


def _octave(values: Vector) -> NDArray[np.uint8]:
    """Return ⌊log₂⌋ of values of at least 1, which is the exponent in their bits."""
    return (values.view(np.int32) >> 23).astype(np.uint8) - np.uint8(127)


def _compress(tokens: NDArray[np.uint8]) -> bytes:
    frame = zstandard.ZstdCompressor(compression_params=_HUFFMAN).compress(tokens.data)
    return frame.removeprefix(zstandard.FRAME_HEADER)


def _decompress(coded: bytes, most: int) -> NDArray[np.uint8]:
    if not coded:
        return np.empty(0, np.uint8)
    frame = zstandard.FRAME_HEADER + coded
    try:
        if not 0 < zstandard.frame_content_size(frame) <= most:
            raise PayloadError("the payload holds too many values")
        tokens = np.frombuffer(zstandard.ZstdDecompressor().decompress(frame), np.uint8)
    except zstandard.ZstdError as error:
        raise PayloadError("the payload's tokens are damaged") from error
    if tokens.max() >= len(_WIDTHS):
        raise PayloadError("the payload holds an unknown token")
    return tokens


def _pack(fields: Ints, widths: Ints) -> bytes:
    """Lay fields of up to 37 bits end to end, lowest bit first. `fields` is overwritten."""
    starts, length = _starts(widths)
    # Sum the fields that start in each 16-bit word, then carry what spills into the next three.
    fields <<= starts & 15
    starts >>= 4
    sums = np.zeros(length // 2 + 1, "<i8")
    np.add.at(sums, starts, fields)
    lanes = sums.view("<u2").reshape(-1, 4)
    words = lanes[:, 0].copy()
    for lane in (1, 2, 3):
        words[lane:] |= lanes[:-lane, lane]
    return words.tobytes()[:length]


def _unpack(payload: bytes, offset: int, widths: Ints) -> tuple[Ints, int]:
    """Undo `_pack`, leaving stray bits above each field. Also return where the fields end."""
    starts, length = _starts(widths)
    if offset + length > len(payload):
        raise PayloadError("the payload is cut short")
    padded = payload[offset : offset + length] + bytes(8)
    windows = np.ndarray((length // 2 + 1,), "<i8", padded, strides=(2,))  # 64 bits from each 16-bit word
    fields = windows.take(starts >> 4, mode="wrap")
    starts &= 15
    fields >>= starts
    return fields, offset + length


def _starts(widths: Ints) -> tuple[Ints, int]:
    """Return the first bit of each field, and the bytes that all of them take."""
    edges = np.zeros(len(widths) + 1, np.int64)
    np.cumsum(widths, out=edges[1:])
    return edges[:-1], (int(edges[-1]) + 7) // 8
