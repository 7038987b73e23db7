"""States as bytes: arrays go into safetensors, everything else into its JSON metadata, under a checksum."""

import json
import zlib
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from joulefl.core.files import Pieces
from joulefl.core.records import State

_KEY, _BLANK = b'"crc32":"', b"00000000"
_BLOCK_BYTES = 1 << 20
#: NumPy's names of types, and those of safetensors.
_TYPES = {"b1": "BOOL", "f2": "F16", "f4": "F32", "f8": "F64", "c8": "C64"} | {
    f"{sign}{size}": f"{sign.upper()}{8 * size}" for sign in "iu" for size in (1, 2, 4, 8)
}


def with_checksum(arrays: dict[str, NDArray[Any]], metadata: dict[str, str] | None = None) -> Pieces:
    """Return a safetensors file whose metadata holds its CRC-32, taken with zeros in that place.

    The pieces are the header and views of the arrays. The library's `save` would copy them twice.
    """
    header: dict[str, Any] = {"__metadata__": {"crc32": _BLANK.decode()} | (metadata or {})}
    views, end = Pieces(), 0
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize):  # Each is then aligned.
        if (kind := _TYPES.get(array.dtype.str[1:])) is None:
            raise TypeError(f"{name} is an array of {array.dtype}, which safetensors cannot store")
        views.append(array.astype(array.dtype.newbyteorder("<"), copy=False).ravel().view(np.uint8).data)
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": (end, end := end + array.nbytes)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    start = len(text).to_bytes(8, "little") + text
    crc = reduce(lambda crc, view: zlib.crc32(view, crc), views, zlib.crc32(start))
    return [start.replace(_KEY + _BLANK, _KEY + b"%08x" % crc, 1), *views]


def checksum_matches(path: Path) -> bool | None:
    """Return whether a safetensors file is as it was written, or None if it carries no checksum."""
    with path.open("rb") as file:
        length = file.read(8)
        header = file.read(min(int.from_bytes(length, "little"), path.stat().st_size))
        before, key, after = header.partition(_KEY)
        if not key:
            return None
        crc = zlib.crc32(length + before + key + _BLANK + after[len(_BLANK) :])
        while block := file.read(_BLOCK_BYTES):
            crc = zlib.crc32(block, crc)
    return after.startswith(b"%08x" % crc)


def states_file(parts: dict[str, State]) -> Pieces:
    """Return the file of several named states. Floats survive exactly."""
    arrays, plain = {}, {part: dict[str, object]() for part in parts}
    for part, state in parts.items():
        for name, value in state.items():
            if isinstance(value, np.ndarray):
                arrays[f"{part}/{name}"] = value
            else:
                plain[part][name] = value
    return with_checksum(arrays, {"states": json.dumps(plain, default=lambda number: number.item())})


def read_states(path: Path, arrays: bool = True) -> dict[str, State]:
    """Return the states in a file that `states_file` made, if need be without their `arrays`."""
    with safe_open(path, framework="numpy") as file:
        parts: dict[str, State] = json.loads(file.metadata()["states"])
        for key in file.keys() if arrays else ():
            part, _, name = key.partition("/")
            parts[part][name] = np.array(file.get_tensor(key))
    return parts
