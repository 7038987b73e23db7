"""Load the code that a user names as ``file.py:name`` or ``module:name``, and point at its mistakes."""

import importlib
import inspect
import linecache
import sys
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from joulefl.core.errors import InputError, JouleflError
from joulefl.core.files import user_path

#: The top-level modules that were named, which count as the user's even where they are installed.
_named: set[str] = set()
#: Each file that was run: its module, and the text that it and its neighbours then had.
_files: dict[Path, tuple[ModuleType, dict[Path, bytes | None]]] = {}
#: Within `read_once`: the module of each file that has been loaded.
_held: ContextVar[dict[Path, ModuleType] | None] = ContextVar("held", default=None)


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
def read_once(files: dict[Path, ModuleType]) -> Iterator[None]:
    """Keep each file that is loaded in `files`, and never look at it again: an edit must not end a run."""
    token = _held.set(files)
    try:
        yield
    finally:
        _held.reset(token)


def is_out_of_memory(error: BaseException) -> bool:
    """Tell a failed allocation, which torch and `threading` report as a RuntimeError."""
    signs = (
        "can't allocate memory",
        "not enough memory",
        "out of memory",
        "bad_alloc",
        "can't start new thread",
    )
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


@contextmanager
def blame(what: str, otherwise: str = "") -> Iterator[None]:
    """Turn an exception into a `PluginError` that names the user's deepest line, or else `otherwise`."""
    try:
        yield
    except JouleflError:
        raise
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise MemoryError(str(error)) from error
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
    path, held = user_path(path).resolve(), _held.get()
    if held is None:
        return _current(path)
    if path not in held:
        held[path] = _current(path)
    return held[path]


def _current(path: Path) -> ModuleType:
    """Return a file's module, made anew if the file, or one that it imports beside it, has changed."""
    if (text := _text(path)) is None:
        raise InputError(f"{path}: no such file")
    module, texts = _files.get(path, (None, {}))
    if module and all(_text(file) == old for file, old in texts.items()):
        return module
    for name, file in _imported_beside(path).items():
        if file in texts:
            del sys.modules[name]
    before = _imported_beside(path).keys()
    module = _run_file(path, text)
    new = [file for name, file in _imported_beside(path).items() if name not in before]
    _files[path] = module, {file: _text(file) for file in [*texts, *new]} | {path: text}
    return module


def _text(file: Path) -> bytes | None:
    return file.read_bytes() if file.is_file() else None


def _imported_beside(path: Path) -> dict[str, Path]:
    """Return the files of the modules that were found in the folder of `path`, by their names."""
    beside = {entry.stem for entry in path.parent.glob("*")} - {"joulefl"}
    modules = {
        name: module for name, module in sys.modules.copy().items() if name.partition(".")[0] in beside
    }
    files = {name: Path(getattr(module, "__file__", None) or "") for name, module in modules.items()}
    return {
        name: file
        for name, file in files.items()
        if file.suffix == ".py" and file.is_relative_to(path.parent) and _is_users(name, str(file))
    }


def _run_file(path: Path, text: bytes) -> ModuleType:
    module = ModuleType(f"joulefl_plugin_{zlib.crc32(bytes(path)):08x}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # Dataclasses and pickle look it up.
    _search(path.parent)
    linecache.checkcache(str(path))
    with blame("importing the file", str(path)):
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    return module
