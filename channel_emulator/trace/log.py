"""What a log's columns mean: which holds the times, whose each reading is, and what was measured."""

import csv
import logging
import re
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pandas as pd

from joulefl.channel_emulator.trace.table import is_numeric, listed, numbers, read_table, refuse, words
from joulefl.channel_emulator.trace.times import seconds
from joulefl.core.errors import InputError
from joulefl.core.settings.channel import ChannelSettings

logger = logging.getLogger(__name__)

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
_DEVICES = (
    r"(device|dev|client|node|ue|sensor|link|station|sta|user) ?(id|name|address|addr|no|number)?",
    r"(mac|host|imei|beacon|tag|receiver|transmitter) ?(id|name|address|addr|no|number)?",
)
_BLANKS = ("", "-", "--", "na", "n/a", "#n/a", "nan", "null", "none")
#: Columns of numbers that are no readings.
_OTHERS = r"(unnamed|index|row|seq|id|lat|latitude|lon|lng|longitude|alt|altitude|distance|speed|noise)\b.*"


def read_log(settings: ChannelSettings) -> tuple[str, pd.DataFrame]:
    """Return the quantity in `settings.trace`, and its readings as columns `link`, `time_s` and `db`."""
    try:
        return _read(Path(str(settings.trace)), settings)
    except (ValueError, OSError, csv.Error) as error:  # Ours, and those of pandas.
        raise InputError(f"{settings.trace}: {str(error).strip()}") from None


def _read(path: Path, settings: ChannelSettings) -> tuple[str, pd.DataFrame]:
    table, time, unit_row = _table_with_times(path, settings.trace_time_column)
    blank = table.apply(lambda cells: cells.str.lower()).isin(_BLANKS)
    others = table.mask(blank).drop(columns=time).dropna(axis=1, how="all")
    device = _device(others, settings)
    values = _values(others.drop(columns=device or []), settings)
    if len(values) > 1 and device and others[device].nunique() > 1:
        raise InputError(f"set channel.trace_value_columns to one of {listed(values)}")

    others = others.dropna(subset=values, how="all")
    owners = _owners(table[device][others.index]) if device else pd.Series("", others.index)
    time_s = seconds(table[time][others.index], owners, unit_row, settings)
    readings = pd.concat({name: numbers(others[name].dropna()) for name in values})
    readings = readings.rename_axis(["column", "line"]).reset_index(name="read")
    quantity = _quantity(values, read := readings.read, settings)
    readings["db"] = 10 * np.log10(read.where(read > 0)) if quantity == "gain" else read
    readings = readings[_possible(readings, quantity, settings)]

    links = {name: _link(name) or name for name in values}
    link = readings.column.map(links) if len(set(links.values())) == len(links) else readings.column
    if len(values) == 1 and device:
        link = readings.line.map(owners)
    elif len(values) == 1 and settings.trace_device_column is None:
        _require_one_link(others.drop(columns=values), time_s, path)
    return quantity, pd.DataFrame({"link": link, "time_s": readings.line.map(time_s), "db": readings.db})


def _table_with_times(path: Path, time_column: str | None) -> tuple[pd.DataFrame, str, str]:
    """Return the log's cells, the name of its column of times, and that column's cell in a row of units.

    A column of dates beside one of times of day is joined to it.
    """
    patterns = (re.escape(words(time_column)),) if time_column else _TIMES
    table = read_table(path, lambda name: bool(_matching([name], patterns)))
    time, unit_row = _matching(list(table), patterns)[0], ""
    if len(table) > 1 and not re.search(r"\d", "".join(table.iloc[0])):
        unit_row, table = table[time].iloc[0], table.iloc[1:]
    dates = _matching(list(table), ("date",))
    if dates and dates[0] != time and table[time].head().str.match(r"\d\d?(:|\.\d\d\.)").any():
        table[time] = table.pop(dates[0]) + " " + table[time]
    return table, time, unit_row


def is_time(column: str) -> bool:
    return bool(_matching([column], _TIMES))


def _matching(columns: list[str], patterns: tuple[str, ...]) -> list[str]:
    """Return the columns that match, those of earlier patterns first."""
    return [name for pattern in patterns for name in columns if re.fullmatch(pattern, words(name))]


def _named(columns: list[str], name: str, key: str) -> str:
    found = [name] if name in columns else _matching(columns, (re.escape(words(name)),))
    if not found:
        raise InputError(f"channel.{key}: no column {name!r} holds anything, unlike {listed(columns)}")
    return found[0]


def _measuring(columns: list[str], quantity: str) -> list[str]:
    return [name for name in columns if re.search(rf"\b({QUANTITIES[quantity][0]})(\b|\d)", words(name))]


def _link(column: str) -> str:
    """Return what a column's name says besides what was measured: ``kitchen_rssi_dbm`` is ``kitchen``."""
    measures = "|".join(names for names, _, _ in reversed(QUANTITIES.values()))
    return " ".join(re.sub(rf"\b({measures}|dbm?)\b", "", words(column)).split())


def _device(table: pd.DataFrame, settings: ChannelSettings) -> str | None:
    """Return the column that says whose reading a row holds, if the user or its own name says so."""
    if (name := settings.trace_device_column) is not None:
        return _named(list(table), name, "trace_device_column") if name else None
    found = next(filter(None, (_matching(list(table), (pattern,)) for pattern in _DEVICES)), [])
    varying = [name for name in found if table[name].nunique() > 1]
    if len(varying) > 1 and len(table[varying].drop_duplicates()) > table[varying].nunique().min():
        raise InputError(f"set channel.trace_device_column to one of {listed(varying)}")
    return next(iter(varying + found), None)


def _owners(cells: pd.Series) -> pd.Series:
    """Return each row's device. Names that differ only in case, spacing or a full stop are one device's."""
    refuse(cells, cells == "", "names no device")
    folded = {name: " ".join(normalize("NFKC", name).casefold().rstrip(".").split()) for name in set(cells)}
    return cells.map(folded)


def _values(table: pd.DataFrame, settings: ChannelSettings) -> list[str]:
    """Return the column of readings, or one for each link."""
    columns = list(table)
    if settings.trace_value_columns:
        return [_named(columns, name, "trace_value_columns") for name in settings.trace_value_columns]
    named = {kind: _measuring(columns, kind) for kind in QUANTITIES}
    rows = {kind: table[names].notna().any(axis=1).sum() for kind, names in named.items()}
    # The best quantity that has over half as many readings as the commonest one.
    fuller = (named[kind] for kind in QUANTITIES if 2 * rows[kind] > max(rows.values()))
    if values := named.get(settings.trace_quantity or "") or next(fuller, None):
        # Beside "RSRP", a "neighbour RSRP" is no second device. A "RSRP 2" may be.
        plain = [name for name in values if not _link(name)]
        return plain if plain and not any(re.search(r"\d", _link(name)) for name in values) else values
    others = _matching(columns, (_OTHERS, *_TIMES))
    if values := [name for name in columns if name not in others and is_numeric(table[name])]:
        return values
    raise InputError("found no readings: channel.trace_value_columns names their columns")


def _require_one_link(others: pd.DataFrame, time_s: pd.Series, path: Path) -> None:
    """Point to a column of labels that take turns, as devices' names would."""
    times = time_s.sort_values().head(1000)
    for name, labels in others.loc[times.index].items():
        if not 1 < labels.nunique() < len(labels) or (is_numeric(labels) and words(str(name)) != "id"):
            continue
        advice = f'set channel.trace_device_column to {name!r} if it names devices, or to "" for one link'
        if times.nunique() <= 0.6 * len(times) and not pd.concat([times, labels], axis=1).duplicated().any():
            raise InputError(f"rows of one time differ in {name!r}: {advice}")
        if (labels != labels.shift()).mean() > 0.5 and labels.nunique() < len(labels) / 2:
            logger.warning("%s is read as one link: %s", path, advice)


def _quantity(columns: list[str], values: pd.Series, settings: ChannelSettings) -> str:
    if settings.trace_quantity:
        return settings.trace_quantity
    named, typical = next((kind for kind in QUANTITIES if _measuring(columns, kind)), None), values.median()
    if named:
        return "gain-db" if named == "gain" and typical < 0 else named
    if -130 < typical < -20 or 0 < typical < 1e-3:  # Unnamed, but typical of dBm or of a linear gain.
        return "rssi" if typical < 0 else "gain"
    raise InputError(f"set channel.trace_quantity to what {listed(columns)} hold: {', '.join(QUANTITIES)}")


def _possible(readings: pd.DataFrame, quantity: str, settings: ChannelSettings) -> pd.Series:
    """Return which readings a radio could have made, and report the others."""
    _, low, high = QUANTITIES[quantity]
    if quantity.startswith("gain") and settings.trace_mean_gain_db is not None:
        high = 100
    elif quantity.startswith("gain") and readings.db.median() > -10:
        raise InputError("these are relative gains: set channel.trace_mean_gain_db")
    possible = readings.db.between(low, high, inclusive="neither")
    bad = readings[~possible].sort_values("line")
    where = [f"line {row.line}, {row.column!r}: {row.read:g}" for row in bad.head(5).itertuples()]
    if len(bad) > len(readings) / 2:
        raise InputError(
            f"most readings are impossible for {quantity} ({where[0]}): see channel.trace_quantity"
        )
    if where:
        logger.warning("%s: skipped %d impossible readings (%s)", settings.trace, len(bad), "; ".join(where))
    return possible
