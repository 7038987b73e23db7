"""Load the code that a user names as ``file.py:name`` or ``module:name``, and point at its mistakes."""

import importlib
import inspect
import linecache
import sys
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from joulefl.core.errors import InputError, JouleflError
from joulefl.core.files import user_path

#: The top-level modules that were named, which count as the user's even where they are installed.
_named: set[str] = set()


class PluginError(InputError):
    """A user's own code failed."""

    def __init__(self, place: str, detail: str) -> None:
        super().__init__(place, detail)
        self.public = place
        """The part that may leave a device: an exception's own text can quote the data."""

    def __str__(self) -> str:
        return ": ".join(self.args)


def load_object(path: str) -> Any:
    """Import and return the object at an import path. A file runs once, and again if it has changed.

    As for a script, the file's folder (for a module, the working folder) is searched for what it imports.
    """
    source, _, name = path.rpartition(":")
    if not source or not name.isidentifier():
        raise InputError(f"{path!r} is not an import path: write file.py:name or module:name")
    module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    if not hasattr(module, name):
        own = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise InputError(
            f"{source} defines no {name}. It defines: {', '.join(own) or 'no function or class'}"
        )
    return getattr(module, name)


@contextmanager
def blame(what: str, otherwise: str = "") -> Iterator[None]:
    """Turn an exception into a `PluginError` that names the user's deepest line, or else `otherwise`."""
    try:
        yield
    except JouleflError:
        raise
    except (Exception, SystemExit) as error:
        lines = [
            (frame.f_code.co_filename, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if _is_users(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)
        ]
        text = str(error).strip()
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            lines, text = [(error.filename, error.lineno)], error.msg
        place = "{}:{}".format(*lines[-1]) if lines else otherwise
        source = f"\n    {linecache.getline(*lines[-1]).strip()}" if lines else ""
        heading = f"{place}: {what} raised {type(error).__name__}".removeprefix(": ")
        raise PluginError(heading, text + source) from error


def defined_at(thing: Any, otherwise: str) -> str:
    """Return ``file:line`` of a user's function or class, or `otherwise` for anything else."""
    try:
        file = inspect.getfile(thing)
        return (
            f"{file}:{inspect.getsourcelines(thing)[1]}" if _is_users(thing.__module__, file) else otherwise
        )
    except (TypeError, OSError):
        return otherwise


def _is_users(module: str, file: str) -> bool:
    package = module.partition(".")[0]
    if package in _named:
        return True
    installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return not (
        installed or package == "joulefl" or package in sys.stdlib_module_names or file.startswith("<")
    )


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # Last, so that a file of the user's never hides a library.


def _import_module(name: str) -> ModuleType:
    package = name.partition(".")[0]
    if package == "joulefl":
        return importlib.import_module(name)
    _search(Path.cwd())
    _named.add(package)
    with blame(f"importing {name}"):
        return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = user_path(path).resolve()
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    return _run_file(path, path.read_bytes())


@cache
def _run_file(path: Path, text: bytes) -> ModuleType:
    module = ModuleType(f"joulefl_plugin_{zlib.crc32(bytes(path)):08x}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # Dataclasses and pickle look it up.
    _search(path.parent)
    linecache.checkcache(str(path))
    with blame("importing the file", str(path)):
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    return module
