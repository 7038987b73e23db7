"""Fine dust (PM2.5) six hours ahead, from the last twelve. Each of 12 stations in Beijing is a device."""

import fnmatch
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

from joulefl.tasks.suite.public_data import Download, Split, owner, reading, samples, zipped_files
from joulefl.tasks.task import Task

PAST_HOURS, AHEAD_HOURS, TRAINING_HOURS = 12, 6, 3 * 365 * 24
#: The test takes one hour in this many of the fourth year, and so meets every time of day.
TEST_STRIDE_HOURS = 53
#: Of the targets of all twelve stations' test samples.
TEST_VARIANCE = 1.2877
#: Each pollutant's typical logarithm, and each weather reading's typical value and spread.
POLLUTANTS = {"PM2.5": 4, "PM10": 4, "SO2": 2, "NO2": 4, "CO": 7, "O3": 3.5}
WEATHER = {"TEMP": (13, 11), "PRES": (1010, 10), "DEWP": (2, 14), "WSPM": (2, 1.2)}
ARCHIVE = Download(
    "prsa.zip",
    "https://archive.ics.uci.edu/static/public/501/beijing+multi+site+air+quality+data.zip",
    "Beijing Multi-Site Air Quality, by Song Xi Chen and colleagues (UCI data set 501; CC BY 4.0)",
)


def make_task(data_dir: Path | None = None) -> Task:
    return Task(
        model=make_model,
        loss=nn.functional.mse_loss,
        metric=r_squared,
        federated_data=partial(read_station, data_dir),
        ceiling=1.0,
        thread_safe=True,
    )


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(144, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1))


def r_squared(output: Tensor, target: Tensor) -> Tensor:
    """The share of the test set's variance that is explained. With that fixed, it is a mean over samples."""
    return 1 - nn.functional.mse_loss(output, target) / TEST_VARIANCE


@cache
def read_station(data_dir: Path | None, device: int) -> Split:
    """Train on the first three years, and test on the fourth."""
    with reading(path := ARCHIVE.fetch(data_dir)):
        files = zipped_files(path)
        station = owner(fnmatch.filter(files, "PRSA_Data_*.csv"), device, "stations")
        table = _read_columns(files[station].read_text(), ["hour", *POLLUTANTS, *WEATHER])
    clock = table["hour"] * np.pi / 12
    features = np.column_stack(
        [np.log1p(table[name]) - typical for name, typical in POLLUTANTS.items()]
        + [(table[name] - typical) / spread for name, (typical, spread) in WEATHER.items()]
        + [np.sin(clock), np.cos(clock)]
    ).astype(np.float32)
    span = PAST_HOURS + AHEAD_HOURS
    windows = sliding_window_view(features, span, axis=0)  # [first hour, feature, hour]
    past, dust = windows[:, :, :PAST_HOURS].reshape(len(windows), -1), windows[:, :1, -1]
    train, test = slice(TRAINING_HOURS), slice(TRAINING_HOURS + span, None, TEST_STRIDE_HOURS)
    return samples(past[train], dust[train]), samples(past[test], dust[test])


def _read_columns(csv: str, names: list[str]) -> dict[str, np.ndarray]:
    """A gap takes the last reading before it. One at the very start takes the first reading."""
    header, *rows = csv.replace('"', "").replace(",NA", ",nan").splitlines()
    columns = np.loadtxt(rows, delimiter=",", usecols=[header.split(",").index(name) for name in names]).T
    filled = {}
    for name, column in zip(names, columns, strict=True):
        known = ~np.isnan(column)
        filled[name] = column[known][np.maximum(known.cumsum() - 1, 0)]
    return filled
