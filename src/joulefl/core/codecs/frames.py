"""Lossless coding of one chunk of quantizer indices, at a cost that follows how many are not zero.

Each index that is not zero becomes a token and a few plain bits. The token names the octave of the gap
since the last one and the octave of the value; zstd Huffman-codes the tokens. The plain bits say where in
those octaves they lie. Gaps adapt to dense and empty stretches of a gradient with no table for each.

The arithmetic is on 8 and 32 bits, which NumPy does several times faster than a look-up in a table.
"""

import numpy as np
from numpy.typing import NDArray

from joulefl.core.codecs import lossless
from joulefl.core.codecs.dither import CHUNK
from joulefl.core.errors import PayloadError
from joulefl.core.records import Ints, Vector

Bytes = NDArray[np.uint8]

#: Indices are smaller than this in magnitude.
INDEX_LIMIT = 1 << 20

# A value is 2·|index|, plus 1 for a minus. Classes 0 and 1 are the values 2 and 3. Any other class of
# values, or of gaps, starts at 2^class and has as many plain bits. The last class of gaps spans a chunk.
_VALUE_CLASSES = 21
_LAST_GAP_CLASS = 11
_LAST_GAP_BITS = CHUNK.bit_length() - 1


class Frame:
    """One chunk of indices, tokenized."""

    def __init__(self, indices: Vector, likely_signs: Vector | None = None) -> None:
        """`indices` are whole numbers. Each sign is sent relative to that in `likely_signs`."""
        (places,) = (indices != 0).nonzero()
        self.count = len(places)
        ends = places.astype(np.int32)
        self._gaps = ends + 1
        np.subtract(ends[1:], ends[:-1], out=self._gaps[1:])
        # `take` is fastest with mode="wrap"; every index in this file is in range.
        kept = indices.take(places, mode="wrap")
        minus = np.signbit(kept)
        if likely_signs is not None:
            minus ^= np.signbit(likely_signs.take(places, mode="wrap"))
        kept += kept
        self._values = np.abs(kept, out=kept).astype(np.int32)
        self._values += minus
        self._value_classes = _octave(kept) - (self._values == 2).view(np.uint8)
        self._gap_classes = _octave(self._gaps.astype(np.float32))
        self._gap_classes[self._gap_classes > _LAST_GAP_CLASS] = _LAST_GAP_CLASS
        tokens = self._gap_classes * _VALUE_CLASSES + self._value_classes
        self._coded = lossless.compress(tokens.data, len(indices))
        self._value_widths, self._widths = _widths(self._gap_classes, self._value_classes)

    def __len__(self) -> int:
        """Return the length of `bytes(self)`, which is cheaper to know than to make."""
        return len(self._coded) + (int(self._widths.sum(dtype=np.int32)) + 7) // 8

    def __bytes__(self) -> bytes:
        """Return the coded tokens, then the plain bits."""
        kind = _field_type(self._widths)
        value_widths = self._value_widths.astype(kind)
        fields = self._gaps - (1 << self._gap_classes.astype(kind))
        fields <<= value_widths
        fields += self._values & ((1 << value_widths) - 1)
        return self._coded + _pack(fields.astype(np.int64), self._widths)


def read_frame(payload: bytes, offset: int, length: int) -> tuple[Ints, Vector, int]:
    """Return the places and the values of the indices that are not zero, and where the frame ends."""
    data, end = lossless.decompress(payload, offset, length)
    tokens = np.frombuffer(data, np.uint8)
    gap_classes = tokens // _VALUE_CLASSES
    if gap_classes.max(initial=0) > _LAST_GAP_CLASS:
        raise PayloadError("the payload holds an unknown token")
    value_classes = tokens - gap_classes * _VALUE_CLASSES
    narrow_widths, widths = _widths(gap_classes, value_classes)
    kind = _field_type(widths)
    windows, end = _unpack(payload, end, widths)
    fields, value_widths = windows.astype(kind), narrow_widths.astype(kind)
    fields &= (1 << widths.astype(kind)) - 1
    gaps = fields >> value_widths
    fields -= gaps << value_widths
    gaps += 1 << gap_classes.astype(kind)
    gaps[:1] -= 1
    places = np.add.accumulate(gaps.astype(np.int64))
    if len(places) and places[-1] >= length:
        raise PayloadError("the payload holds too many values")
    values = fields.astype(np.int32, copy=False)
    values += 1 << value_classes.astype(np.int32)
    values += value_classes < 2  # these two start one above their power of two
    indices = (values >> 1).astype(np.float32)
    indices.view(np.int32)[:] |= values << 31
    return places, indices, end


def _octave(values: Vector) -> Bytes:
    """Return ⌊log₂⌋ of values of at least 1, which is the exponent in their bits."""
    return (values.view(np.int32) >> 23).astype(np.uint8) - 127


def _widths(gap_classes: Bytes, value_classes: Bytes) -> tuple[Bytes, Bytes]:
    """Return how many plain bits each token has for its value, and in all."""
    value_widths = value_classes - (value_classes == 1).view(np.uint8)
    widths = gap_classes + value_widths
    widths[gap_classes == _LAST_GAP_CLASS] += _LAST_GAP_BITS - _LAST_GAP_CLASS
    return value_widths, widths


def _field_type(widths: Bytes) -> type[np.signedinteger]:
    return np.int32 if widths.max(initial=0) < 31 else np.int64


def _pack(fields: Ints, widths: Bytes) -> bytes:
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


def _unpack(payload: bytes, offset: int, widths: Bytes) -> tuple[Ints, int]:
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


def _starts(widths: Bytes) -> tuple[Ints, int]:
    """Return the first bit of each field, and the bytes that all of them take."""
    edges = np.empty(len(widths) + 1, np.int64)
    edges[0], edges[1:] = 0, widths
    np.add.accumulate(edges, out=edges)
    return edges[:-1], (int(edges[-1]) + 7) // 8
