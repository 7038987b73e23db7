"""What a log's columns mean: which holds the times, whose each reading is, and what was measured."""

import csv
import logging
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from joulefl.channel_emulator.trace.table import is_blank, listed, numbers, read_table, refuse, seconds, words
from joulefl.core.errors import InputError
from joulefl.core.settings.channel import ChannelSettings

logger = logging.getLogger(__name__)

MAX_SPAN_S = 10 * 365 * 86_400

#: Each quantity, best first: the words that name it, and the open range, in dB, that a radio can report.
#: 0 and 127 dBm are what drivers write for "no reading".
QUANTITIES = {
    "gain-db": (r"gain\b.*\bdb", -250, 0),
    "gain": (r"gain", -250, 0),
    "path-loss": (r"path ?loss|pl db", 0, 250),
    "rssi": (r"rssi?|rx ?(power|level|lev)|received power|signal(?! (to )?noise)", -150, 0),
    "rsrp": (r"rsrp", -160, -20),
    "snr": (r"si?nr|signal (to )?noise", -60, 100),
}
#: Names of the time's column and of the device's, best first.
_TIMES = (
    r".*\b(time ?stamp|date ?time)\b.*",
    r"(.*\b)?(time|epoch|elapsed|unix ?time|uptime)\b.*",
    r"(t|ts|date|utc|unix|seconds?|secs?|ms|millis|milliseconds)( .*)?",
)
_DEVICES = tuple(
    rf"({names})( ?(id|name|address|addr|no|number))?"
    for names in (
        "device|dev|client|node|ue|sensor|link|station|sta|user",
        "mac|bssid|host|imei|address|beacon|tag|receiver|transmitter|source|name",
    )
)
_OTHERS = r"(unnamed|index|row|seq|id|lat|latitude|lon|lng|longitude|alt|altitude|distance|speed|noise)\b.*"


@dataclass(frozen=True)
class Log:
    """A log's possible readings."""

    quantity: str
    readings: pd.DataFrame
    """Columns `link`, `time_s` (from 0) and `db`."""


def read_log(settings: ChannelSettings) -> Log:
    """Read `settings.trace`. Impossible readings are skipped and reported; other faults are refused."""
    try:
        return _read(Path(str(settings.trace)), settings)
    except (ValueError, OSError, csv.Error) as error:  # Ours, and those of pandas.
        raise InputError(f"{settings.trace}: {str(error).strip()}") from None


def _read(path: Path, settings: ChannelSettings) -> Log:
    patterns = (re.escape(words(settings.trace_time_column)),) if settings.trace_time_column else _TIMES
    table = read_table(path, lambda name: bool(_matching([name], patterns)))
    time = _matching(list(table), patterns)[0]
    unit_hint = ""
    if not re.search(r"\d", "".join(table.iloc[0])):  # A row of units.
        unit_hint, table = table[time].iloc[0], table.iloc[1:]
    if words("".join(table.iloc[-1:, 0])) in ("total", "totals", "sum", "mean", "average"):
        table = table.iloc[:-1]
    dates = _matching(list(table), ("date",))
    if dates and dates[0] != time and table[time].head().str.match(r"\d+:").any():
        table[time] = table.pop(dates[0]) + " " + table[time]
    device, values = _device_and_values(table.drop(columns=time), settings)

    cells = {name: table[name][~is_blank(table[name])] for name in values}
    parsed = {name: numbers(column) for name, column in cells.items()}
    for name, column in parsed.items():
        refuse(cells[name], column.isna(), "is not a number")
    value = pd.concat(parsed).rename_axis(["column", "line"]).reset_index(name="db")
    if value.empty:
        raise InputError(f"no readings in {listed(values)}")
    if empty := [name for name in values if cells[name].empty]:
        logger.warning("%s: no readings in %s", path, listed(empty))
    quantity = _quantity(values, value.db, settings)
    if quantity == "gain":
        value["db"] = 10 * np.log10(value.db.where(value.db > 0))

    table = table.loc[np.unique(value.line)]
    time_s = seconds(table[time], settings.trace_time_unit, settings.trace_date_format, unit_hint)
    refuse(table[time], (time_s - time_s.median()).abs() > MAX_SPAN_S / 2, "lies years from the other times")
    value["time_s"] = time_s[value.line].to_numpy()
    if device:
        refuse(table[device], table[device] == "", "names no device")
        value["link"] = table[device][value.line].to_numpy()
    else:
        measure = rf"\b({QUANTITIES[quantity][0]}|gain|dbm?)\b"
        links = {name: " ".join(re.sub(measure, "", words(name)).split()) or name for name in values}
        value["link"] = value.column.map(links) if len(set(links.values())) == len(links) else value.column
    possible = _possible(path, value, quantity, cells, relative=settings.trace_mean_gain_db is not None)
    return Log(quantity, value.loc[possible, ["link", "time_s", "db"]])


def _matching(columns: list[str], patterns: tuple[str, ...]) -> list[str]:
    """Return the columns that match, those of earlier patterns first."""
    return [name for pattern in patterns for name in columns if re.fullmatch(pattern, words(name))]


def _named(columns: list[str], name: str, key: str) -> str:
    found = [name] if name in columns else _matching(columns, (re.escape(words(name)),))
    if not found:
        raise InputError(f"no column {name!r}, which channel.{key} names. There are {listed(columns)}")
    return found[0]


def _measuring(columns: list[str], quantity: str) -> list[str]:
    return [name for name in columns if re.search(rf"\b({QUANTITIES[quantity][0]})(\b|\d)", words(name))]


def _device_and_values(table: pd.DataFrame, settings: ChannelSettings) -> tuple[str | None, list[str]]:
    """Return the column of devices and the one of readings, or None and a column for each device."""
    columns = list(table)
    device = next(iter(_matching(columns, _DEVICES)), None)
    if settings.trace_device_column:
        device = _named(columns, settings.trace_device_column, "trace_device_column")
    rest = [name for name in columns if name != device]
    head = table.head(1000)
    filled = {name: head[name][~is_blank(head[name])] for name in rest}
    texts = [name for name in rest if numbers(filled[name].str.replace(",", "")).isna().mean() > 0.5]
    if settings.trace_value_columns:
        values = [_named(rest, name, "trace_value_columns") for name in settings.trace_value_columns]
    else:
        kinds = [settings.trace_quantity] if settings.trace_quantity else []
        unnamed = [name for name in rest if name not in texts and not _matching([name], (_OTHERS,))]
        values = next(filter(None, (_measuring(rest, kind) for kind in (*kinds, *QUANTITIES))), unnamed)
    if not values or (settings.trace_device_column and len(values) > 1):
        raise InputError(f"set channel.trace_value_columns to the column of readings among {listed(rest)}")
    if len(values) > 1 and device and table[device][table[device] != ""].nunique() > 1:
        raise InputError(f"set channel.trace_value_columns to one of {listed(values)}")
    if len(values) == 1 and not device:
        labels = [name for name in rest if name in texts or words(name) == "id"]
        labels = [
            name for name in labels if name not in values and 1 < filled[name].nunique() < len(filled[name])
        ]
        if len(labels) > 1:
            raise InputError(f"set channel.trace_device_column to one of {listed(labels)}")
        device = next(iter(labels), None)
    return device if len(values) == 1 else None, values


def _quantity(columns: list[str], values: pd.Series, settings: ChannelSettings) -> str:
    if settings.trace_quantity:
        return settings.trace_quantity
    named, typical = next((kind for kind in QUANTITIES if _measuring(columns, kind)), None), values.median()
    if named:
        return "gain-db" if named == "gain" and typical < 0 else named
    if -130 < typical < -20:
        return "rssi"
    if 0 < typical < 1e-3:
        return "gain"
    raise InputError(
        f"cannot tell what {listed(columns)} measured: set channel.trace_quantity to one of "
        f"{', '.join(QUANTITIES)}, and channel.trace_value_columns if these are not the readings"
    )


def _possible(
    path: Path, value: pd.DataFrame, quantity: str, cells: dict[str, pd.Series], *, relative: bool
) -> pd.Series:
    """Return which readings a radio could have made, and report the others."""
    _, low, high = QUANTITIES[quantity]
    if quantity.startswith("gain") and relative:
        high = 100
    elif quantity.startswith("gain") and value.db.median() > -10:
        raise InputError(f"{listed(list(cells))} holds relative gains: set channel.trace_mean_gain_db")
    possible = value.db.between(low, high, inclusive="neither")
    bad = value[~possible].sort_values("line")
    if len(bad):
        where = [f"line {r.line}, {r.column!r}: {cells[r.column][r.line]}" for r in bad.head(5).itertuples()]
        if len(bad) > len(value) / 2:
            raise InputError(f"most readings are impossible for {quantity} ({where[0]}): see trace_quantity")
        more = ["..."] * (len(bad) > len(where))
        logger.warning("%s: skipped %d impossible readings (%s)", path, len(bad), "; ".join(where + more))
    return possible
