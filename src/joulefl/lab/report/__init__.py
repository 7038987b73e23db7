"""`report.html`: one offline page about a run, a comparison or a sweep."""

from pathlib import Path

import numpy as np

from joulefl.core.errors import InputError
from joulefl.lab.plot_style import styled
from joulefl.lab.report.charts import run_charts
from joulefl.lab.report.digest import COMPONENTS, Digest
from joulefl.lab.report.metric import Metric
from joulefl.lab.report.page import write_page
from joulefl.lab.sweep.plan import MANIFEST
from joulefl.server.runs.folder import ROUNDS, SCENARIO, read_scenario, read_summary
from joulefl.server.runs.record import Summary


def write_report(folder: str | Path) -> Path:
    """Write the report of a folder, finished or not, and return its path."""
    folder = Path(folder)
    if (folder / MANIFEST).is_file():
        from joulefl.lab.report.sweep import write_sweep_report
        from joulefl.lab.sweep.results import read_results

        return write_sweep_report(read_results(folder))
    if (folder / SCENARIO).is_file():
        return _write_run_report(folder)
    raise InputError(f"{folder}: not the folder of a run, a comparison or a sweep")


def _write_run_report(folder: Path) -> Path:
    scenario, summary = read_scenario(folder), read_summary(folder)
    digest = Digest(folder / ROUNDS, scenario.devices)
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
        goal=metric.text(_target(digest, summary, metric)),
        charts=charts,
        components_j=dict(zip(COMPONENTS, components_j, strict=True)),
    )


def _target(digest: Digest, summary: Summary | None, metric: Metric) -> float:
    """Return the target that was reached, or else the last: it can change while a run goes on."""
    until_s = summary["time_to_target_s"] if summary and summary["reached"] else digest.time_s
    return next((span.last.target for span in digest.spans if span.last.time_s >= until_s), metric.target)
