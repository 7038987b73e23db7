"""The files that a user names, and writing files safely."""

import errno
import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

SLASH_ADVICE = "write a path with / in the place of \\"
#: What Windows, a word processor or another locale leaves in a line that is not TOML.
_MISTAKES = (
    (r'^[^#]*"[^"]*\\', SLASH_ADVICE),
    ("^[^#]*[\u2018\u2019\u201c-\u201e]", 'use straight quotes: "'),
    ("^[^#]*\xa0", "it has a no-break space: type a plain one"),
    (r"^[^#\[]*= *-?\d+,\d", "write a number with a decimal point and no commas"),
)

#: A file's content in order, for one that is too large to copy.
Pieces = list[bytes | memoryview]


def user_path(typed: str | Path) -> Path:
    """Return a path with a leading ``~`` expanded. As in a shell, a ``~name`` of no user stays as it is."""
    return Path(os.path.expanduser(typed))  # noqa: PTH111 (pathlib's raises RuntimeError instead)


def read_toml(path: Path, kind: str, max_bytes: int) -> dict[str, Any]:
    """Return the table in a file of some `kind`, such as "profile". A ValueError says what is wrong."""
    try:
        if path.stat().st_size > max_bytes:
            raise ValueError(f"a {kind} may hold at most {max_bytes:,} bytes")
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{error}{_faulty_line(text, error)}") from None
    except UnicodeDecodeError:
        raise ValueError("not UTF-8 text, as TOML requires. Save it as UTF-8") from None
    except OSError as error:
        raise ValueError(str(error)) from None


def _faulty_line(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Quote the line that an error is on, with advice if the mistake is a common one."""
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1 if place else -1].strip(" \t")
    if not line or "\0" in line:
        return ""
    advice = next((f" ({advice})" for pattern, advice in _MISTAKES if re.search(pattern, line)), "")
    return f": {line:.120}{advice}"


@contextmanager
def naming_errors(path: str | Path) -> Iterator[None]:
    """Make an OSError name this file. That of a failed write names none."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


def is_full_disk(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def write_atomically(path: Path, data: bytes | Pieces, mode: int = 0o666, old: Path | None = None) -> None:
    """Replace a file so that a crash or a full disk leaves either the old content or the new.

    Given `old`, the file that is replaced moves there.
    """
    part = path.with_name(f".{path.name}.part")
    with naming_errors(path):
        try:
            part.unlink(missing_ok=True)  # One that a crash left may have another mode.
            with open(part, "xb", opener=partial(os.open, mode=mode)) as file:
                file.writelines(data if isinstance(data, list) else [data])
                file.flush()
                os.fsync(file.fileno())
            if old and path.exists():
                path.replace(old)
            part.replace(path)
        finally:
            part.unlink(missing_ok=True)
