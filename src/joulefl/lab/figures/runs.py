"""The runs behind the reproduced figures, each kept under a hash of its settings and so shared."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec import to_builtins

from joulefl.core.loader import load_scenario
from joulefl.core.scenario import Scenario
from joulefl.lab.batch import run_on
from joulefl.lab.workers import Workers
from joulefl.server.runs.folder import read_rounds

log = logging.getLogger(__name__)

Settings = Mapping[str, Any]

#: The downlink's time in the journal paper's (21), at the rate of its section V.
DOWNLINK: Settings = {"codec.charge_downlink": True, "channel.paper_downlink": True}


@dataclass(frozen=True)
class Setup:
    """An experiment of one of the papers. The user's `--set` goes on top of it."""

    preset: str
    runs: int
    """Seeds for each curve or point."""
    quick_runs: int
    settings: Settings = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    """One curve or point of a figure."""

    label: str
    settings: Settings
    """What sets it apart from the other cases. These win over the user's `--set`."""
    seed: int | None = None
    """Its only seed, if its settings come from another run of that seed."""


@dataclass(frozen=True)
class Runs:
    """Plays cases in the folders under `folder`, and keeps or resumes what is there already."""

    folder: Path
    workers: Workers
    overrides: Settings
    quick: bool
    count: int | None = None
    """Seeds for each case, in the place of the setup's."""

    def scenario(self, setup: Setup, settings: Settings, seed: int | None = None) -> Scenario:
        own = dict(setup.settings)
        if "task.dataset" in self.overrides:  # A factory would take the place of the user's choice.
            own.pop("task.factory", None)
        return load_scenario(setup.preset, {**own, **self.overrides, **settings}, seed)

    def play(self, setup: Setup, cases: Sequence[Case]) -> pd.DataFrame:
        """Return a row for each round of each seed of each case: `case`, `label`, `seed`, and `measure`'s."""
        for key in sorted({key for case in cases for key in case.settings} & set(self.overrides)):
            log.warning("This figure sets %s itself, so --set does not change it here", key)
        first = self.scenario(setup, {}).run.seed
        seeds = range(first, first + (self.count or (setup.quick_runs if self.quick else setup.runs)))
        planned = [
            (index, seed) for index, case in enumerate(cases) for seed in seeds if case.seed in (None, seed)
        ]
        scenarios = [self.scenario(setup, cases[index].settings, seed) for index, seed in planned]
        folders = [self.folder / _name(setup, scenario) for scenario in scenarios]
        distinct = dict(zip(folders, scenarios, strict=True))
        run_on(self.workers, [(scenario, folder) for folder, scenario in distinct.items()])
        tables = dict(self.workers.each(_table, folders))
        return pd.concat(
            tables[position].assign(case=index, label=cases[index].label, seed=seed)
            for position, (index, seed) in enumerate(planned)
        ).reset_index(drop=True)


def measure(line: dict[str, Any]) -> dict[str, Any]:
    """Return what the figures need of a round. Powers are the papers' (22) to (25): sums over the chosen."""
    devices, server = line["devices"], line["server"]
    local_w = sum(device["kappa"] * device["freq_hz"] ** 3 for device in devices)
    server_w = server["kappa"] * server["freq_hz"] ** 3 if devices else 0.0
    uplink_w = sum(device["tx_power_w"] for device in devices)
    return {
        **{key: line.get(key) for key in ("round", "target", "latency_limit_s", "msd_db", "estimate")},
        "latency_s": line["latency_s"] if devices else None,  # Empty rounds are left out of the mean.
        "uplink_power_w": uplink_w,
        "local_power_w": local_w,
        "server_power_w": server_w,
        "power_w": uplink_w + local_w + server_w,
        "freq_hz": sum(device["freq_hz"] for device in devices) / len(devices) if devices else None,
        "server_freq_hz": server["freq_hz"] if devices else None,
        "devices": len(devices),
        "bits": [device["bits"] for device in devices],
    }


def _table(folder: Path) -> pd.DataFrame:
    table = pd.DataFrame(measure(to_builtins(record)) for record in read_rounds(folder))
    return table.astype(
        dict.fromkeys(("msd_db", "estimate", "latency_s", "freq_hz", "server_freq_hz"), float)
    )


def _name(setup: Setup, scenario: Scenario) -> str:
    digest = blake2b(scenario.to_toml().encode(), digest_size=6).hexdigest()
    return f"{setup.preset}-{digest}"
