"""A log's text as a table of cells, and its cells as numbers and times. Rows are indexed by line number."""

import csv
import io
import re
import warnings
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import charset_normalizer
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from joulefl.core.errors import InputError

MAX_BYTES = 100_000_000
#: The header is sought in this many lines.
HEAD_LINES = 100

_BLANKS = ("", "-", "--", "na", "n/a", "#n/a", "nan", "null", "none")
_STARTS_AS_TIME = re.compile(r"[-+]?[.,]?\d|([a-z]{3,9},? +){1,2}\d.*\d{4}", re.IGNORECASE)
_TIME_UNITS = {
    "ns": (1e-9, "ns|nanos|nanoseconds?"),
    "us": (1e-6, "us|μs|µs|usecs?|micros|microseconds?"),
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


def read_table(path: Path, is_time: Callable[[str], bool]) -> pd.DataFrame:
    """Return the cells under the header as text, with "" for a blank. `is_time` knows the time's column."""
    if not path.is_file():
        raise InputError("no such file")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"a log may hold at most {MAX_BYTES:,} bytes")
    decoded = charset_normalizer.from_path(path).best()
    if decoded is None:
        raise InputError("not text. Save the log as CSV")
    text = io.StringIO(str(decoded), newline=None)
    separator, skipped, header = _find_header(list(islice(text, HEAD_LINES)), is_time)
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
    table = table[~is_header & ~table[0].str.startswith("#")]
    spilled = table.pop(len(header))
    refuse(spilled, spilled != "", "lies past the last column of the header")
    names = [name for name in header if name]
    if len(set(names)) < len(names):
        raise InputError(f"line {skipped + 1}: two columns are named {max(names, key=names.count)!r}")
    return table.set_axis(header, axis=1)[names]


def _find_header(lines: list[str], is_time: Callable[[str], bool]) -> tuple[str, int, list[str]]:
    """Return the separator, the lines above the header, and the header: the fullest row that heads times."""
    found, width = None, 1
    for separator in ",;\t| ":
        if found and separator == " ":
            break
        split = (next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in lines)
        rows = [(at, [cell.strip() for cell in row]) for at, row in enumerate(split) if "".join(row).strip()]
        for place, (at, row) in enumerate(rows):
            below = next((later for _, later in rows[place + 1 :] if not later[0].startswith("#")), [])
            pairs = zip(row, below, strict=False)
            if sum(map(bool, row)) > width and any(is_time(n) and _STARTS_AS_TIME.match(c) for n, c in pairs):
                found, width = (separator, at, row), sum(map(bool, row))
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
            r"(?i)\s*dbm?$|(?<=\d)[\s'’](?=\d{3}\b)", "", regex=True
        )
    commas = plain[plain.str.fullmatch(r"[-+]?[\d.]*,[\d,.]+([eE][-+]?\d+)?")]
    if commas.str.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?").all():
        grouped = commas.str.contains(r",.*[,.]").any() or plain.str.contains(".", regex=False).any()
        refuse(commas, commas.notna() & (not grouped), "can be read in two ways: use a decimal point only")
        plain = plain.str.replace(",", "")
    elif commas.str.contains(r"\d\.\d{3}.*,").any():
        plain = plain.str.replace(".", "")
    return pd.to_numeric(plain.str.replace(",", "."), errors="coerce").astype(float)


def seconds(cells: pd.Series, unit: str | None, date_format: str | None) -> pd.Series:
    """Return the seconds since the earliest of a column of numbers, epochs, times of day or dates."""
    if date_format:
        times = _dates(cells, date_format)
    elif cells.head(HEAD_LINES).str.fullmatch(r"(19|20)\d{12}").all():
        times = _dates(cells, "%Y%m%d%H%M%S")
    elif numbers(cells.head(HEAD_LINES).str.replace(",", "")).notna().mean() >= 0.5:
        times = numbers(cells)
        times = (times - times.min()) * _unit_s(str(cells.name), times.median(), unit)
    elif re.fullmatch(r"\d+:\d\d:\d\d([.,]\d+)?", cells.iloc[0]):
        times = pd.to_timedelta(cells.str.replace(",", "."), errors="coerce").dt.total_seconds()
        times += 86_400 * (times.diff() / -86_400).round().fillna(0).cumsum()  # Past midnight.
    else:
        times = _dates_as_written(cells)
    refuse(
        cells, ~(times.abs() < float("inf")), "is not a time like the others (see channel.trace_date_format)"
    )
    return times - times.min()


def _unit_s(name: str, typical: float, unit: str | None) -> float:
    named = (key for key, (_, names) in _TIME_UNITS.items() if re.search(rf"\b({names})\b", words(name)))
    epochs = (key for key in ("ns", "us", "ms") if typical * _TIME_UNITS[key][0] > 1e8)
    spreadsheet_day = "date" in words(name) and 2e4 < typical < 8e4
    return _TIME_UNITS[unit or next(named, None) or next(epochs, "day" if spreadsheet_day else "s")][0]


def _dates(cells: pd.Series, form: str, day_first: bool = False) -> pd.Series:
    dates = pd.to_datetime(cells, format=form, dayfirst=day_first, utc=True, errors="coerce")
    return (dates - dates.min()).dt.total_seconds()


def _dates_as_written(cells: pd.Series) -> pd.Series:
    """Read dates both month first and day first, and refuse them if the two readings differ."""
    first = cells.iloc[0]
    if re.match(r"\d{4}[-/.]\d\d?[-/.]\d", first):
        times = _dates(cells.str.replace(",", ".").str.removesuffix(" UTC"), "ISO8601")
        return _dates(cells, "mixed") if times.isna().mean() > 0.5 else times
    short = cells.head(1).str.fullmatch(r"\d+:[\d.,]+")
    refuse(cells, short, "may be hours or minutes: set channel.trace_date_format, such as %M:%S.%f")
    with warnings.catch_warnings(action="ignore"):  # pandas warns when a date allows one order only.
        forms = [guess_datetime_format(first, dayfirst=day_first) for day_first in (False, True)]
        readings = [_dates(cells, form or "mixed", day_first) for day_first, form in enumerate(forms)]
        if all(times.isna().any() for times in readings):  # Such as fractions of a second on some lines only.
            readings = [_dates(cells, "mixed", day_first) for day_first in (False, True)]
    one, other = sorted(readings, key=lambda times: times.isna().sum())
    if other.notna().all():
        why = "may have the day or the month first: set channel.trace_date_format, such as %d/%m/%Y %H:%M:%S"
        refuse(cells, one.diff().fillna(0) != other.diff().fillna(0), why)
    return one
