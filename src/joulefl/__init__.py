"""Federated learning that reaches an accuracy target in time, on the least energy."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# Flower reads these when it is first imported, and every module of ours is imported after this one.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")

if TYPE_CHECKING:
    from joulefl.core.codecs.standalone import decode, encode
    from joulefl.core.errors import InputError, JouleflError
    from joulefl.core.records import Curvature
    from joulefl.lab.simulation import Result, run
    from joulefl.lab.stored_model import load_model
    from joulefl.tasks.task import Task

__all__ = [
    "Curvature",
    "InputError",
    "JouleflError",
    "Result",
    "Task",
    "decode",
    "encode",
    "load_model",
    "run",
]

_HOMES = {
    "Curvature": "core.records",
    "InputError": "core.errors",
    "JouleflError": "core.errors",
    "Result": "lab.simulation",
    "Task": "tasks.task",
    "decode": "core.codecs.standalone",
    "encode": "core.codecs.standalone",
    "load_model": "lab.stored_model",
    "run": "lab.simulation",
}


def __getattr__(name: str) -> Any:
    """Import each public name on first use, so that `joulefl --help` loads neither torch nor Flower."""
    if name not in _HOMES:
        raise AttributeError(f"module 'joulefl' has no attribute {name!r}")
    return getattr(import_module(f"joulefl.{_HOMES[name]}"), name)
