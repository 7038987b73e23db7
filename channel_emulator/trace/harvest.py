"""A log of the devices' income over time, such as a solar panel's."""

import csv
import re
from pathlib import Path

import numpy as np
import pandas as pd

from joulefl.channel_emulator.trace.log import is_time
from joulefl.channel_emulator.trace.table import listed, numbers, read_table, refuse, words
from joulefl.channel_emulator.trace.times import seconds
from joulefl.core.errors import InputError
from joulefl.core.records import Floats
from joulefl.core.settings.channel import ChannelSettings

_UNITS_W = {"mw": 1e-3, "milliwatts": 1e-3, "kw": 1e3, "kilowatts": 1e3}
_MEASURE = r"\b(harvest|power|income|solar|[mk]?w|(milli|kilo)?watts?)\b"


def read_harvest(path: str, names: tuple[str, ...]) -> tuple[Floats, Floats]:
    """Return ascending times from 0, and the watts at each as [time, device].

    Beside its times, the file has one column for all devices, or one named after each.
    """
    try:
        return _read(Path(path), names)
    except (ValueError, OSError, csv.Error) as error:  # Ours, and those of pandas.
        advice = re.sub(
            r"(set |see )?channel\.trace_\w+( names that column)?", "write times as seconds", str(error)
        )
        raise InputError(f"devices.harvest_w: {path}: {advice.strip()}") from None


def _read(path: Path, names: tuple[str, ...]) -> tuple[Floats, Floats]:
    table = read_table(path, is_time)
    times = [column for column in table if is_time(column)]
    cells = table[times].agg(" ".join, axis=1) if len(times) > 1 else table[times[0]]
    columns = [column for column in table if column not in times and (table[column] != "").any()]
    by_device = {_whose(column): column for column in columns}
    missing = [name for name in names if _whose(name) not in by_device]
    if missing and len(columns) != 1:
        raise InputError(
            f"it needs one column of watts, or one for each device. None is named {listed(missing)}"
        )
    watts = {column: _watts(table[column]) for column in (columns if missing else by_device.values())}
    times_s = seconds(cells, pd.Series("", table.index), "", ChannelSettings())
    refuse(cells, times_s.duplicated(), "is there twice")
    order = np.argsort(times_s.to_numpy())
    own = [watts[columns[0] if missing else by_device[_whose(name)]] for name in names]
    return times_s.to_numpy()[order], np.column_stack(own)[order]


def _whose(column: str) -> str:
    return " ".join(re.sub(_MEASURE, "", words(column)).split()) or words(column)


def _watts(cells: pd.Series) -> Floats:
    values = numbers(cells)
    refuse(cells, ~values.between(0, 1e9), "is no income: it should be 0 or more")
    scale = next((_UNITS_W[word] for word in words(str(cells.name)).split() if word in _UNITS_W), 1.0)
    return values.to_numpy() * scale
