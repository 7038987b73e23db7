"""Load an object that the user names as ``file.py:name`` or ``module:name``."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from joulefl.core.errors import InputError


def load_object(path: str) -> Any:
    """Import and return the object at an import path."""
    source, _, name = path.rpartition(":")
    if not source:
        raise InputError(f"{path!r} is not an import path: write file.py:name or module:name")
    if source.endswith(".py"):
        spec = importlib.util.spec_from_file_location(f"joulefl_plugin_{Path(source).stem}", source)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        module = importlib.import_module(source)
    return getattr(module, name)
