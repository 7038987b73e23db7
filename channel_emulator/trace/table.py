"""A log's text as a table of cells, indexed by line number."""

import csv
import io
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from json import detect_encoding
from pathlib import Path

import pandas as pd

from joulefl.core.errors import InputError

MAX_BYTES = 100_000_000
#: The header is sought in this many lines.
_HEAD_LINES = 100
_SNIFFER, _SEPARATORS = csv.Sniffer(), "\t;|, "
_SNIFFER.preferred = list(_SEPARATORS)  # A name may hold those that come after its separator.


def words(name: str) -> str:
    """Spell a name in plain words: ``timeStamp_(ms)`` is ``time stamp ms``."""
    name = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", re.sub("(?i)db", "db", name))
    return " ".join(re.findall(r"[^\W_]+", name.lower()))


def listed(names: list[str]) -> str:
    """Return the first dozen names, quoted, for a message."""
    return ", ".join(map(repr, names[:12])) + ", ..." * (len(names) > 12)


def refuse(cells: pd.Series, bad: pd.Series, why: str) -> None:
    """Raise an error that names the first bad cell, if there is one."""
    if bad.any():
        column = f", column {cells.name!r}" if isinstance(cells.name, str) else ""
        raise InputError(f"line {bad.idxmax()}{column}: {cells[bad.idxmax()]!r:.60} {why}")


def read_table(path: Path, is_time: Callable[[str], bool]) -> pd.DataFrame:
    """Return the cells under the header as text. `is_time` knows the name of the column of times."""
    if not path.is_file():
        raise InputError("no such file")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"a log may hold at most {MAX_BYTES:,} bytes")
    raw = path.read_bytes()  # Bytes that are not Unicode can only be in names, where they stay distinct.
    text = io.StringIO(raw.decode(detect_encoding(raw), errors="backslashreplace"), newline=None)
    separator, skipped, header = _find_header(list(islice(text, _HEAD_LINES)), is_time)
    text.seek(0)
    as_text = {"dtype": str, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
    table = pd.read_csv(text, sep=separator, skiprows=skipped, names=range(len(header) + 1), **as_text)
    table = table.apply(lambda cells: cells.str.strip())
    table.index += skipped + 1
    is_header = (table[0] == header[0]) & (table[1] == header[1])
    is_comment = table[0].str.match(r"#(?!\d|[A-Z/0]+[!?]?$)")  # Not device #1, nor a spreadsheet's #REF!.
    table = table[~is_header & ~is_comment & (table != "").any(axis=1)]
    spilled = table.pop(len(header))
    refuse(spilled, spilled != "", "lies past the last column of the header")
    names = [name for name in header if name]
    if len(set(names)) < len(names):
        raise InputError(f"line {skipped + 1}: two columns are named {max(names, key=names.count)!r}")
    return table.set_axis(header, axis=1)[names]


def _find_header(lines: list[str], is_time: Callable[[str], bool]) -> tuple[str, int, list[str]]:
    """Return the separator, the lines above the header, and the header: the widest row that heads times."""
    kept = [(at, line.removeprefix("# ")) for at, line in enumerate(lines) if words(line)]
    # A candidate's rank is its number of columns, then the share of the next lines that have a time.
    found, best = None, (2, 0.0)
    for place, (at, line) in enumerate(kept):
        names = line.strip()[:1000]
        separator = _SNIFFER.sniff(names, _SEPARATORS).delimiter if set(names) & set(_SEPARATORS) else ","
        rows = (csv.reader([text], delimiter=separator, skipinitialspace=True) for _, text in kept[place:])
        row, *below = ([cell.strip() for cell in next(cells)] for cells in islice(rows, 6))
        is_alike = found and len(row) == len(found[2]) and not re.search("time|date", words(line))
        if is_alike or (found and row == found[2]):
            continue  # The header's row of units, or the header again.
        columns = [index for index, name in enumerate(row) if is_time(name)]
        times = sum(any(re.search(r"\d", "".join(cells[c : c + 1])) for c in columns) for cells in below)
        if times and (rank := (min(sum(map(bool, row)), max(map(len, below))), times / len(below))) > best:
            found, best = (separator, at, row), rank
    if found is None:
        raise InputError(
            "found no header with a column of times and readings below it. channel.trace_time_column names "
            f"that column, and a workbook must be saved as CSV. Line 1 is {''.join(lines[:1]).strip()!r:.120}"
        )
    return found


def _parse(cells: pd.Series) -> pd.Series:
    """Return the cells' values, with NaN for any that is not a number. A comma is a decimal mark."""
    with suppress(ValueError):
        return cells.astype(float)
    plain = cells.str.replace("−", "-").str.replace(r"(?i)\s*(dbm?|s)$", "", regex=True)
    return pd.to_numeric(plain.str.replace(",", "."), errors="coerce").astype(float)


def is_numeric(cells: pd.Series) -> bool:
    return bool(_parse(cells.dropna().head(100)).notna().mean() >= 0.5)


def numbers(cells: pd.Series) -> pd.Series:
    """Return the cells' values, or raise an error that names one that is no number, or may be two."""
    refuse(cells, (values := _parse(cells)).isna(), "is not a number")
    commas, points = (cells[cells.str.contains(mark, regex=False)] for mark in ",.")
    marked = commas if len(commas) else points
    grouped = marked.str.fullmatch(r"[-+]?[1-9]\d{0,2}[,.]\d{3}").all()  # As thousands would be.
    if (len(commas) and (grouped or len(points))) or (grouped and values.drop(marked.index).max() >= 100):
        refuse(marked, marked.notna(), "can be read in two ways: write no separator between thousands")
    return values
