"""Know a task by its content, not by its path. Joining, resuming, loading and comparing use this one check.

It catches mistakes, such as an old copy of a file. It is no defence against a device that lies.
"""

import ast
import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from joulefl.core.errors import InputError

_PARTS = {
    "code": "code",
    "model": "model's layers",
    "weights": "initial or frozen weights",
    "data": "shared data",
}
#: Floats are the same if they differ by less than this share of their tensor's norm. Processors round
#: differently, by about a thousandth of it.
_TOLERANCE = 1e-4
_BLOCK, _PROJECTIONS, _PRIME = 1024, 4, 2**31 - 1


def require_same_task(expected: Mapping[str, str], found: Mapping[str, str], what: str) -> None:
    """Raise `InputError`, naming the parts that differ. A part that only one side knows is not compared.

    >>> require_same_task({"code": "1f", "data": "a0"}, {"code": "1f", "data": "b7"}, "this device's task")
    Traceback (most recent call last):
    joulefl.core.errors.InputError: this device's task differs from the run's in its shared data. ...
    """
    if parts := differences(expected, found):
        names = " and its ".join(_PARTS.get(part, part) for part in parts)
        raise InputError(
            f"{what} differs from the run's in its {names}. To go on regardless, set task.accept_changes"
        )


def differences(expected: Mapping[str, str], found: Mapping[str, str]) -> list[str]:
    """Return the parts that both know, and that differ. Equal content may have unequal digests."""
    return [part for part in expected if part in found and not _same(expected[part], found[part])]


def _same(one: str, other: str) -> bool:
    (exact, *numbers), (other_exact, *other_numbers) = one.split(" ~"), other.split(" ~")
    try:
        pairs = zip(map(float, numbers), map(float, other_numbers), strict=True)
        return exact == other_exact and all(abs(a - b) <= _TOLERANCE for a, b in pairs)
    except ValueError:
        return False


def digest(text: str, arrays: Iterable[NDArray[Any]] = ()) -> str:
    """Return a hash of the text and of whole numbers, then a few projections of the floats.

    A hash of floats would differ between x86 and ARM, whose last bits do. Projections differ only slightly.
    """
    exact, projections = hashlib.sha256(text.encode()), np.zeros(_PROJECTIONS)
    for index, array in enumerate(arrays):
        exact.update(repr(array.shape).encode())
        if array.dtype.kind == "f":
            projections += _projections(array.ravel(), index)
        else:
            exact.update(np.ascontiguousarray(array).data)
    return " ~".join([exact.hexdigest()[:16], *(f"{p:.6f}" for p in projections if projections.any())])


def _projections(numbers: NDArray[Any], index: int) -> NDArray[np.float64]:
    """Return the direction of `numbers` along fixed, random-looking vectors, plus the log of their norm."""
    columns = _noise(np.arange(min(len(numbers), _BLOCK)))
    total, square = np.zeros(_PROJECTIONS), 0.0
    for start in range(0, len(numbers), _BLOCK**2):
        piece = numbers[start : start + _BLOCK**2].astype(np.float64)
        piece[~np.isfinite(piece)] = -1.0
        rows = np.pad(piece, (0, -len(piece) % len(columns))).reshape(-1, len(columns))
        total += (rows @ columns * _noise(np.arange(len(rows)) + start // _BLOCK + 7919 * index)).sum(0)
        square += float(piece @ piece)
    return total / math.sqrt(square) + math.log(square) * _noise(np.array([index]))[0] if square else total


def _noise(indices: NDArray[Any]) -> NDArray[np.float64]:
    """Return [index, projection], of size 0.5 to 1.5 and either sign, the same in every version of NumPy."""
    cells = (indices[:, None] * _PROJECTIONS + np.arange(1, _PROJECTIONS + 1)) % _PRIME
    for _ in range(3):
        cells = (cells * cells + 1_013_904_223) % _PRIME
    return (cells / _PRIME + 0.5) * (1 - 2 * (cells & 1))


def code_digest(file: Path, name: str, root: Path, package: str = "") -> str:
    """Return the digest of the function `name` in a file, and of the files under `root` that it imports.

    Comments, docstrings, layout and the block under `if __name__ == "__main__"` do not count. Given a
    `package`, only its modules do. Nothing is run.
    """
    files, texts = [file], [name]
    for path in files:  # The loop appends the files that each one imports.
        try:
            tree = ast.parse(path.read_bytes())
        except (SyntaxError, ValueError, OSError):
            continue
        tree.body = [node for node in tree.body if not _is_main_block(node)]
        texts.append(_canonical(tree))
        for module in _imports(tree, path, root):
            for candidate in (module.with_name(f"{module.name}.py"), module / "__init__.py"):
                if (
                    candidate not in files
                    and candidate.is_relative_to(root / package)
                    and candidate.is_file()
                ):
                    files.append(candidate)
    return digest("\n".join(texts))


def _is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == "__name__ == '__main__'"


def _imports(tree: ast.Module, path: Path, root: Path) -> Iterator[Path]:
    """Yield where each imported module, and each package above it, would be."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, prefix = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                place = path.joinpath(*[".."] * level).resolve() if level else root
                for part in f"{prefix}.{alias.name}".strip(".").split("."):
                    place = place / part
                    if place == root / "joulefl":
                        break
                    yield place


def _canonical(node: Any) -> str:
    """Like `ast.dump`, whose text differs between versions of Python by the fields that are empty."""
    if isinstance(node, list):
        return ",".join(text for child in node if (text := _canonical(child)))
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    if isinstance(node, ast.Constant):
        return "" if node.value == "" else ascii(node.value)
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = (
        f"{key}({_canonical(value)})" for key, value in ast.iter_fields(node) if value not in (None, [])
    )
    return f"{type(node).__name__}({''.join(fields)})"
