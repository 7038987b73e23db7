"""A log of the devices' income over time, such as a solar panel's."""

import csv
import re
from pathlib import Path

import numpy as np
import pandas as pd

from joulefl.channel_emulator.trace.log import is_time
from joulefl.channel_emulator.trace.table import is_numeric, listed, numbers, read_table, refuse, words
from joulefl.channel_emulator.trace.times import SPREADSHEET_DAYS, seconds
from joulefl.core.errors import InputError
from joulefl.core.records import Floats
from joulefl.core.settings.channel import ChannelSettings

_UNITS_W = {"mw": 1e-3, "milliwatts": 1e-3, "kw": 1e3, "kilowatts": 1e3}
_UNITS_W |= dict.fromkeys(("uw", "µw", "μw", "microwatts"), 1e-6)
_MEASURE = r"\b(harvest|power|income|solar|[mkuµμ]?w|(micro|milli|kilo)?watts?)\b"
#: What a panel's log holds besides power: energy, current, voltage, and light on an area.
_OTHER_MEASURE = r"\b([mk]?wh|k?j|energy|ma|current|m?v|volts?|voltage|m[2²]|lux|irradiance)\b"
#: An income has no settings for its columns, so these take the place of the advice for a channel's log.
_ADVICE = {
    r"set channel\.trace_time_unit": "name the column time (s) or time (days)",
    r"(set|see) channel\.trace_date_format[^)]*": "write times as seconds, or as 2026-06-21 13:00:00",
    r"channel\.trace_time_column names that column": "Name that column time",
}


def read_harvest(path: str, names: tuple[str, ...]) -> tuple[Floats, Floats]:
    """Return ascending times from 0, and the watts at each as [time, device].

    Beside its times, the file has one column for all devices, or one named after each.
    """
    try:
        return _read(Path(path), names)
    except (ValueError, OSError, csv.Error) as error:  # Ours, and those of pandas.
        message = str(error).strip()
        for setting, advice in _ADVICE.items():
            message = re.sub(setting, advice, message)
        raise InputError(f"devices.harvest_w: {path}: {message}") from None


def _read(path: Path, names: tuple[str, ...]) -> tuple[Floats, Floats]:
    table = read_table(path, is_time)
    times = [column for column in table if is_time(column)]
    own = _columns_of(names, table.drop(columns=times))
    watts = {column: _watts(table[column]) for column in dict.fromkeys(own)}
    cells = table[times].agg(" ".join, axis=1) if len(times) > 1 else table[times[0]]
    times_s = seconds(cells, pd.Series("", table.index), "", ChannelSettings())
    refuse(cells, times_s.duplicated(), "is there twice")
    if words(str(cells.name)) in ("time", "timestamp") and is_numeric(cells) and times_s.max() < 1000:
        why = "may be seconds or a spreadsheet's days: set channel.trace_time_unit"
        refuse(cells, numbers(cells).between(*SPREADSHEET_DAYS), why)
    order = np.argsort(times_s.to_numpy())
    return times_s.to_numpy()[order], np.column_stack([watts[column] for column in own])[order]


def _columns_of(names: tuple[str, ...], table: pd.DataFrame) -> list[str]:
    """Return each device's column: the one of its name, or else the file's one column of power."""
    devices = {_whose(name) for name in names}
    columns = [column for column in table if _whose(column) in devices]
    if columns:
        by_device = {_whose(column): column for column in columns}
        if len(by_device) < len(columns):
            raise InputError(f"two of the columns {listed(columns)} are one device's")
        if missing := [name for name in names if _whose(name) not in by_device]:
            raise InputError(f"it needs a column for each device. None is named {listed(missing)}")
        return [by_device[_whose(name)] for name in names]
    for column in table:
        labels = table[column].drop_duplicates()
        if not is_numeric(labels) and len(devices) > 1:
            refuse(labels, labels.map(_whose).isin(devices), "is a device: give each a column of its own")
    columns = [
        name for name in table if (table[name] != "").any() and not re.search(_OTHER_MEASURE, words(name))
    ]
    columns = [name for name in columns if re.search(_MEASURE, words(name))] or columns
    if len(columns) != 1:
        found = listed(list(table))
        raise InputError(f"it needs one column of watts, or one named after each device, but has {found}")
    return columns * len(names)


def _whose(column: str) -> str:
    """Return a column's name without what it measures: ``roof_power_mW`` is ``roof``."""
    return " ".join(re.sub(_MEASURE, "", words(column)).split()) or words(column)


def _watts(cells: pd.Series) -> Floats:
    values = numbers(cells)
    refuse(cells, ~values.between(0, 1e9), "is no income: it should be 0 or more")
    scale = next((_UNITS_W[word] for word in words(str(cells.name)).split() if word in _UNITS_W), 1.0)
    return values.to_numpy() * scale
