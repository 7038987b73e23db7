"""States as bytes: arrays go into safetensors, everything else into its JSON metadata, under a checksum."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save

from joulefl.core.records import State

_KEY, _BLANK = b'"crc32":"', b"00000000"
_BLOCK_BYTES = 1 << 20


def with_checksum(arrays: dict[str, NDArray[Any]], metadata: dict[str, str] | None = None) -> bytearray:
    """Return a safetensors file whose metadata holds its CRC-32, taken with zeros in that place."""
    data = bytearray(save(arrays, (metadata or {}) | {"crc32": _BLANK.decode()}))
    start = data.index(_KEY + _BLANK) + len(_KEY)
    data[start : start + len(_BLANK)] = b"%08x" % zlib.crc32(data)
    return data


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


def states_to_bytes(parts: dict[str, State]) -> bytearray:
    """Return the file of several named states. Floats survive exactly."""
    arrays, plain = {}, {part: dict[str, object]() for part in parts}
    for part, state in parts.items():
        for name, value in state.items():
            if isinstance(value, np.ndarray):
                arrays[f"{part}/{name}"] = np.asarray(value, order="C")
            else:
                plain[part][name] = value
    return with_checksum(arrays, {"states": json.dumps(plain, default=lambda number: number.item())})


def read_states(path: Path, arrays: bool = True) -> dict[str, State]:
    """Return the states in a file that `states_to_bytes` made, if need be without their `arrays`."""
    with safe_open(path, framework="numpy") as file:
        parts: dict[str, State] = json.loads(file.metadata()["states"])
        for key in file.keys() if arrays else ():
            part, _, name = key.partition("/")
            parts[part][name] = np.array(file.get_tensor(key))
    return parts
