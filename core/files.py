"""The files that a user names, and writing files safely."""

import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def user_path(typed: str | Path) -> Path:
    """Return a path with a leading ``~`` expanded. As in a shell, a ``~name`` of no user stays as it is."""
    return Path(os.path.expanduser(typed))  # noqa: PTH111 (pathlib's raises RuntimeError instead)


def read_toml(path: Path, kind: str, max_bytes: int) -> dict[str, Any]:
    """Return the table in a file of some `kind`, such as "profile". A ValueError says what is wrong."""
    try:
        if path.stat().st_size > max_bytes:
            raise ValueError(f"a {kind} may hold at most {max_bytes:,} bytes")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("not UTF-8 text, as TOML requires. Save it as UTF-8") from None
    except OSError as error:
        raise ValueError(str(error)) from None


@contextmanager
def naming_errors(path: str | Path) -> Iterator[None]:
    """Make an OSError name this file. That of a failed write names none."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file so that a crash or a full disk leaves either the old content or the new."""
    part = path.with_name(f".{path.name}.part")
    with naming_errors(path):
        try:
            with part.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            part.replace(path)
        finally:
            part.unlink(missing_ok=True)
