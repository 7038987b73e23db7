"""A log's column of times, as seconds."""

import re

import numpy as np
import pandas as pd

from joulefl.channel_emulator.trace.table import is_numeric, numbers, refuse, words
from joulefl.core.errors import InputError
from joulefl.core.settings.channel import ChannelSettings

_DAY_S = 86_400
_MAX_SPAN_S = 10 * 365 * _DAY_S
#: A spreadsheet stores a date as days since 1900. These are the years 1954 to 2119.
SPREADSHEET_DAYS = (2e4, 8e4)
#: Each unit's seconds and names. "xb5s" is what becomes of "µs" in a file that is not Unicode.
_UNITS = {
    "ns": (1e-9, "ns|nanos|nanoseconds?"),
    "us": (1e-6, "us|μs|µs|xb5s|usecs?|micros|microseconds?"),
    "ms": (1e-3, "ms|msecs?|millis|milliseconds?"),
    "s": (1.0, "s|secs?|seconds?"),
    "min": (60.0, "mins?|minutes?"),
    "h": (3600.0, "h|hrs?|hours?"),
    "day": (_DAY_S, "(?<!of )days?"),
}
_TIME_OF_DAY = r"(?i)\d\d?:[\d:.,]+( ?[ap]m|z|[-+][\d:]+)?"


def seconds(cells: pd.Series, links: pd.Series, unit_row: str, settings: ChannelSettings) -> pd.Series:
    """Return the seconds since the earliest of a column of numbers, epochs, times of day or dates."""
    form, first = settings.trace_date_format, cells.iloc[0]
    is_packed_date = re.fullmatch(r"(19|20)\d{12}", first)  # 20240304100000
    if not form and is_numeric(cells.head(1)) and not is_packed_date:
        times = numbers(cells)
        unit = settings.trace_time_unit or _unit(words(f"{cells.name} {unit_row}"), times)
        times = (times - times.min()) * _UNITS[unit][0]
    elif not form and cells.str.match(r"(2[4-9]|[3-9]\d|\d{3}):\d\d:").any():  # A stopwatch, past 24 hours.
        times = pd.to_timedelta(cells, errors="coerce").dt.total_seconds()
    else:
        times = _dates(cells, form)
        lacks_dates = not re.search("%[djxc]", form) if form else re.fullmatch(_TIME_OF_DAY, first)
        if lacks_dates:
            times = _past_midnight(cells, times, links)
    refuse(cells, ~((times - times.median()).abs() < _MAX_SPAN_S / 2), "is no time, or years from the others")
    return times - times.min()


def _unit(name: str, times: pd.Series) -> str:
    """Return the unit that a column's name states, or else the one that makes its numbers a recent date."""
    typical = times.median()
    named = (unit for unit, (_, names) in _UNITS.items() if re.search(rf"\b({names})\b", name))
    epochs = (unit for unit in ("ns", "us", "ms") if typical * _UNITS[unit][0] > 1e8)
    if unit := next(named, None) or next(epochs, None):
        return unit
    if SPREADSHEET_DAYS[0] < typical < SPREADSHEET_DAYS[1]:
        if "date" in name or times.max() - times.min() < 1:
            return "day"
        if np.median(np.diff(np.unique(times))) < 0.05:
            raise InputError("the times may be seconds or a spreadsheet's days: set channel.trace_time_unit")
    return "s"


def _dates(cells: pd.Series, form: str | None) -> pd.Series:
    """Return the seconds since the midnight before the earliest date."""
    text = cells
    if not form:
        # Loggers avoid colons, so that a time can name a file: 2024.03.04_10.00.00.
        text = text.str.replace(r"^(\d{4})\D(\d\d?)\D(\d\d?)[-_.](?=\d)", r"\1-\2-\3 ", regex=True)
        text = text.str.replace(r"(?<=\d)[ _T](\d\d?)[-_.](\d\d)[-_.](\d\d)(?!\d)", r" \1:\2:\3", regex=True)
        text = text.str.replace("_", " ").str.replace(r"(?<=:\d\d),(?=\d)", ".", regex=True)
        short = text.str.fullmatch(r"\d+:[\d.]+")
        refuse(cells, short, "may be hours or minutes: set channel.trace_date_format, such as %M:%S.%f")
        text = text.where(text.str.contains(r"\d\D+\d+\D+\d|\d\D+\d{4}|\d{8}"))  # "5" alone is no date.
    day_first = not form and _day_first(text)
    dates = pd.to_datetime(text, format=form or "mixed", dayfirst=day_first, utc=True, errors="coerce")
    refuse(cells, dates.isna(), "is not a time that can be read (see channel.trace_date_format)")
    return (dates - dates.min().normalize()).dt.total_seconds()


def _day_first(cells: pd.Series) -> bool:
    """Return whether dates such as 01/02/2024 have the day first. Refuse them if that matters and is open."""
    parts = cells.str.extract(r"\b(?<![-/.:])(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)(?!\d)(.?)").dropna()
    days = parts[[0, 2, 3]].astype(int).drop_duplicates()
    (left, right, year), dotted = days.max(), (parts[1] == ".").all()  # Dots never have the month first.
    # With a short year, 24/03/04 may have the year first, and 10.00.05 may be a time of day.
    settled = (year > 99 or (parts[4] != "").all()) if dotted else right > 12 or (year > 99 and left > 12)
    why = "may have the day or the month first: set channel.trace_date_format, such as %d/%m/%Y %H:%M:%S"
    refuse(cells, pd.Series(not settled, days.index[1:]), why)
    return bool(right <= 12)


def _past_midnight(cells: pd.Series, times: pd.Series, links: pd.Series) -> pd.Series:
    """Start times of day after the log's one long pause, or at midnight if it has none."""
    ordered = np.unique(times)
    pauses = np.diff(ordered, prepend=ordered[-1] - _DAY_S)
    if len(pauses) > 1 and pauses.max() > 2 * np.sort(pauses)[-2]:
        times = (times - ordered[pauses.argmax()]) % _DAY_S
    # Rows that follow the clock round, one way or the other, must not pass that start.
    steps = times.groupby(links).diff().dropna()
    turns = ((steps + _DAY_S / 2) % _DAY_S - _DAY_S / 2).groupby(links)
    in_order = (turns.transform("size") > 1) & ((turns.transform("min") > -5) | (turns.transform("max") < 5))
    refuse(cells, in_order & (steps.abs() > _DAY_S / 2), "may be on another day: add a column named date")
    return times
