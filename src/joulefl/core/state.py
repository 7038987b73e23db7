"""States as bytes: arrays go into safetensors, and everything else into its JSON metadata."""

import json
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from joulefl.core.records import State


def states_to_bytes(parts: dict[str, State]) -> bytes:
    """Return the file of several named states. Floats survive exactly."""
    arrays, plain = {}, {part: dict[str, object]() for part in parts}
    for part, state in parts.items():
        for name, value in state.items():
            if isinstance(value, np.ndarray):
                arrays[f"{part}/{name}"] = np.asarray(value, order="C")
            else:
                plain[part][name] = value
    return save(arrays, {"states": json.dumps(plain, default=lambda number: number.item())})


def read_states(path: Path) -> dict[str, State]:
    """Return the states in a file that `states_to_bytes` made."""
    with safe_open(path, framework="numpy") as file:
        parts: dict[str, State] = json.loads(file.metadata()["states"])
        for key in file.keys():  # noqa: SIM118 (not a dict)
            part, _, name = key.partition("/")
            parts[part][name] = np.array(file.get_tensor(key))
    return parts
