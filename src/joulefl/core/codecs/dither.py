"""The dither that both ends of a link draw from a shared seed.

It is made by SHAKE-128 and 32-bit integer arithmetic alone, so it is the same on every processor and
with every version of NumPy, and it costs about a cycle a weight.
"""

from collections.abc import Iterator
from functools import cache
from hashlib import shake_128

import numpy as np
from numpy.typing import NDArray

from joulefl.core import rng
from joulefl.core.records import Vector

#: Weights that are handled at once, so that the work stays in the processor's cache.
CHUNK = 1 << 17
UNIT = np.float32(2.0**-32)


def upload_seed(run_seed: int, device: int, round_number: int) -> int:
    """Return the seed with which a device encodes a round's gradient, and the server decodes it."""
    return rng.key(run_seed, "dither", device, round_number)


def chunks(length: int) -> Iterator[slice]:
    """Cut ``range(length)`` into slices of `CHUNK`."""
    return (slice(start, min(start + CHUNK, length)) for start in range(0, length, CHUNK))


def _words(text: str, count: int) -> NDArray[np.int32]:
    return np.frombuffer(shake_128(text.encode()).digest(4 * count), "<i4")


@cache
def _table() -> NDArray[np.int32]:
    return _words("joulefl dither", CHUNK)


def dither_words(seed: int | str, chunk: slice) -> NDArray[np.int32]:
    """Return the dither of one of the `chunks`, in units of `UNIT`.

    A fixed random table goes through ``a·t + b mod 2³²``, with a and b drawn for this seed and chunk.
    That makes the values pairwise independent, which is all that a mean and a variance depend on.
    """
    keys = _words(f"{seed} {chunk.start}", 2)
    words = _table()[: chunk.stop - chunk.start] * keys[0]
    words += keys[1]
    return words


def dither(seed: int | str, chunk: slice) -> Vector:
    """Return the dither of one of the `chunks`, uniform on [−1/2, 1/2]."""
    values = dither_words(seed, chunk).astype(np.float32)
    values *= UNIT
    return values
