"""`report.html`: one offline page about a run, a comparison or a sweep."""

import json
from pathlib import Path

import numpy as np

from joulefl.core.errors import InputError
from joulefl.core.loader import load_scenario
from joulefl.lab.plot_style import styled
from joulefl.lab.report_charts import run_charts
from joulefl.lab.report_digest import COMPONENTS, Digest
from joulefl.lab.report_metric import Metric
from joulefl.lab.report_page import write_page


def write_report(folder: str | Path) -> Path:
    """Write the report of a folder, finished or not, and return its path."""
    folder = Path(folder)
    if (folder / "scenario.toml").is_file():
        return _write_run_report(folder)
    raise InputError(f"{folder}: not the folder of a run, a comparison or a sweep")


def _write_run_report(folder: Path) -> Path:
    scenario = load_scenario(folder / "scenario.toml")
    summary = (
        json.loads((folder / "summary.json").read_bytes()) if (folder / "summary.json").exists() else None
    )
    digest = Digest(folder / "rounds.jsonl", scenario.devices.all_names)
    metric = Metric.of(scenario)
    with styled():
        charts = list(run_charts(digest, metric, scenario.targets.within_s))
    components_j = np.reshape([span.components_j for span in digest.spans], (-1, len(COMPONENTS))).sum(axis=0)
    return write_page(
        folder,
        "run.html",
        scenario=scenario,
        summary=summary,
        digest=digest,
        metric=metric,
        charts=charts,
        components_j=dict(zip(COMPONENTS, components_j, strict=True)),
    )
