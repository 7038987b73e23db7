"""A log's text as a table of cells, and its cells as numbers and times. Rows are indexed by line number."""

import csv
import io
import re
import warnings
from collections.abc import Callable
from itertools import islice
from json import detect_encoding
from pathlib import Path

import pandas as pd
from pandas.tseries.api import guess_datetime_format

from joulefl.core.errors import InputError

MAX_BYTES = 100_000_000
#: The header is sought in this many lines.
HEAD_LINES = 100

#: The first bytes of .xlsx and .ods files, and of .xls files.
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_BLANKS = ("", "-", "--", "na", "n/a", "#n/a", "nan", "null", "none")
_STARTS_AS_TIME = re.compile(r"[-+]?[.,]?\d|([a-z]{3,9},? +){1,2}\d.*\d{4}", re.IGNORECASE)
_TIME_UNITS = {
    "ns": (1e-9, "ns|nanos|nanoseconds?"),
    "us": (1e-6, "us|μs|µs|xb5s|usecs?|micros|microseconds?"),
    "ms": (1e-3, "ms|msecs?|millis|milliseconds?"),
    "s": (1.0, "s|secs?|seconds?"),
    "min": (60.0, "mins?|minutes?"),
    "h": (3600.0, "h|hrs?|hours?"),
    "day": (86_400.0, "days?"),
}


def words(name: str) -> str:
    """Spell a name in plain words: ``timeStamp_(ms)`` is ``time stamp ms``."""
    name = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", re.sub("(?i)db", "db", name))
    return " ".join(re.findall(r"[^\W_]+", name.lower()))


def listed(names: list[str]) -> str:
    """Return the first dozen names, quoted, for a message."""
    return ", ".join(map(repr, names[:12])) + ", ..." * (len(names) > 12)


def read_table(path: Path, is_time: Callable[[str], bool]) -> pd.DataFrame:
    """Return the cells under the header as text, with "" for a blank. `is_time` knows the time's column."""
    if not path.is_file():
        raise InputError("no such file")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"a log may hold at most {MAX_BYTES:,} bytes")
    raw = path.read_bytes()
    if raw.startswith(_WORKBOOKS):
        raise InputError("this is a workbook or an archive, not text. Save the sheet as CSV")
    text = io.StringIO(raw.decode(detect_encoding(raw), errors="backslashreplace"), newline=None)
    head = [line.removeprefix("# ") for line in islice(text, HEAD_LINES)]  # As numpy.savetxt marks a header.
    separator, skipped, header = _find_header(head, is_time)
    text.seek(0)
    table = pd.read_csv(
        text,
        sep=separator,
        skiprows=skipped,
        names=range(len(header) + 1),
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    table.index += skipped + 1
    table = table.apply(lambda cells: cells.str.strip())
    is_header = (table[0] == header[0]) & (table[1] == header[1])
    is_comment = table[0].str.match(r"#(?!\d|[A-Z/0]+[!?]?$)")  # Not device #1, nor a spreadsheet's #REF!.
    table = table[~is_header & ~is_comment & (table != "").any(axis=1)]
    if table.empty:
        raise InputError(f"no readings below the header on line {skipped + 1}")
    spilled = table.pop(len(header))
    refuse(spilled, spilled != "", "lies past the last column of the header")
    names = [name for name in header if name]
    if len(set(names)) < len(names):
        raise InputError(f"line {skipped + 1}: two columns are named {max(names, key=names.count)!r}")
    return table.set_axis(header, axis=1)[names]


def _find_header(lines: list[str], is_time: Callable[[str], bool]) -> tuple[str, int, list[str]]:
    """Return the separator, the lines above the header, and the header: the fullest row that heads times."""
    found, best = None, (2, 0.0)
    for separator in ",;\t| ":
        if found and separator == " ":
            break
        split = (next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in lines)
        rows = [(at, [cell.strip() for cell in row]) for at, row in enumerate(split) if "".join(row).strip()]
        for place, (at, row) in enumerate(rows):
            if found and (row == found[2] or (at == found[1] + 1 and _TIME_UNITS.keys() & set(row))):
                continue  # The header again, or its row of units.
            columns = [index for index, name in enumerate(row) if is_time(name)]
            below = [later for _, later in rows[place + 1 : place + 6]]
            times = sum(any(_STARTS_AS_TIME.match("".join(r[c : c + 1])) for c in columns) for r in below)
            if times and (rank := (sum(map(bool, row)), times / len(below))) > best:
                found, best = (separator, at, row), rank
    if found is None:
        raise InputError(
            "found no header with a column of times and readings below it. Line 1 is "
            f"{''.join(lines[:1]).strip()!r:.120}. channel.trace_time_column names the column of times"
        )
    return found


def refuse(cells: pd.Series, bad: pd.Series, why: str) -> None:
    """Raise an error that names the first bad cell, if there is one."""
    if bad.any():
        column = f", column {cells.name!r}" if isinstance(cells.name, str) else ""
        raise InputError(f"line {bad.idxmax()}{column}: {cells[bad.idxmax()]!r:.60} {why}")


def is_blank(cells: pd.Series) -> pd.Series:
    return cells.isin([cell for cell in cells.unique() if cell.lower() in _BLANKS])


def numbers(cells: pd.Series) -> pd.Series:
    """Return the cells' values, with NaN for any that is not a number."""
    try:
        return cells.mask(cells == "").astype(float)
    except ValueError:
        plain = cells.str.replace("−", "-").str.replace(
            r"(?i)\s*(dbm?|s)$|(?<=\d)[\s'’](?=\d{3}\b)", "", regex=True
        )
    commas = plain[plain.str.fullmatch(r"[-+]?[\d.]*,[\d,.]+([eE][-+]?\d+)?")]
    if commas.str.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?").all():
        grouped = commas.str.contains(r",.*[,.]").any() or plain.str.contains(".", regex=False).any()
        refuse(commas, commas.notna() & (not grouped), "can be read in two ways: use a decimal point only")
        plain = plain.str.replace(",", "")
    elif commas.str.contains(r"\d\.\d{3}.*,").any():
        plain = plain.str.replace(".", "")
    return pd.to_numeric(plain.str.replace(",", "."), errors="coerce").astype(float)


def seconds(cells: pd.Series, unit: str | None, date_format: str | None, unit_hint: str) -> pd.Series:
    """Return the seconds since the earliest of a column of numbers, epochs, times of day or dates.

    `unit` and `date_format` are the user's settings, and `unit_hint` is from the log's row of units.
    """
    if date_format:
        times = _dates(cells, date_format)
    elif cells.head(HEAD_LINES).str.fullmatch(r"(19|20)\d{12}").all():
        times = _dates(cells, "%Y%m%d%H%M%S")
    elif numbers(cells.head(HEAD_LINES).str.replace(",", "")).notna().mean() >= 0.5:
        times = numbers(cells)
        times = (times - times.min()) * _unit_s(f"{cells.name} {unit_hint}", times, unit)
    elif re.fullmatch(r"\d+:\d\d:\d\d([.,]\d+)?", cells.iloc[0]):
        times = pd.to_timedelta(cells.str.replace(",", "."), errors="coerce").dt.total_seconds()
        times += 86_400 * (times.diff() / -86_400).round().fillna(0).cumsum()  # Past midnight.
    else:
        times = _dates_as_written(cells)
    refuse(
        cells, ~(times.abs() < float("inf")), "is not a time like the others (see channel.trace_date_format)"
    )
    return times - times.min()


def _unit_s(name: str, times: pd.Series, unit: str | None) -> float:
    typical = times.median()
    named = (key for key, (_, names) in _TIME_UNITS.items() if re.search(rf"\b({names})\b", words(name)))
    epochs = (key for key in ("ns", "us", "ms") if typical * _TIME_UNITS[key][0] > 1e8)
    spreadsheet_day = 2e4 < typical < 8e4 and ("date" in words(name) or times.max() - times.min() < 1)
    return _TIME_UNITS[unit or next(named, None) or next(epochs, "day" if spreadsheet_day else "s")][0]


def _dates(cells: pd.Series, form: str, day_first: bool = False) -> pd.Series:
    dates = pd.to_datetime(cells, format=form, dayfirst=day_first, utc=True, errors="coerce")
    return (dates - dates.min()).dt.total_seconds()


def _day_first_orders(cells: pd.Series) -> tuple[bool, ...]:
    """Return whether the day comes first, or both answers if the dates allow both."""
    if re.match(r"\d+\.\d+\.\d", cells.iloc[0]):  # 01.02.2024 is only ever written day first.
        return (True,)
    left, right = cells.str.extract(r"^(\d\d?)[-/](\d\d?)[-/]").astype(float).max()
    return (True,) if left > 12 else (False,) if right > 12 else (False, True)


def _dates_as_written(cells: pd.Series) -> pd.Series:
    """Read dates both month first and day first, and refuse them if the two readings differ."""
    first = cells.iloc[0]
    if re.match(r"\d{4}[-/.]\d\d?[-/.]\d", first):
        times = _dates(cells.str.replace(",", ".").str.removesuffix(" UTC"), "ISO8601")
        return _dates(cells, "mixed") if times.isna().mean() > 0.5 else times
    refuse(cells, cells.head(1).str.count(r"\d+") < 2, "is not a time")
    orders = _day_first_orders(cells)
    short = cells.head(1).str.fullmatch(r"\d+:[\d.,]+")
    refuse(cells, short, "may be hours or minutes: set channel.trace_date_format, such as %M:%S.%f")
    with warnings.catch_warnings(action="ignore"):  # pandas warns when a date allows one order only.
        forms = [guess_datetime_format(first, dayfirst=day_first) for day_first in orders]
        readings = [
            _dates(cells, form or "mixed", day_first) for day_first, form in zip(orders, forms, strict=True)
        ]
        if all(times.isna().any() for times in readings):  # Such as fractions of a second on some lines only.
            readings = [_dates(cells, "mixed", day_first) for day_first in orders]
    readings.sort(key=lambda times: times.isna().sum())
    one, other = readings[0], readings[-1]
    if other.notna().all():
        why = "may have the day or the month first: set channel.trace_date_format, such as %d/%m/%Y %H:%M:%S"
        refuse(cells, one.diff().fillna(0) != other.diff().fillna(0), why)
    return one
