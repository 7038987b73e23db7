"""The report of one run."""

from pathlib import Path
from typing import Any

from joulefl.core.metric import MSD, Metric
from joulefl.core.scenario import Scenario
from joulefl.core.settings.run import NO_DEADLINE_S
from joulefl.lab.outcome import metric_of
from joulefl.lab.plot_style import styled
from joulefl.lab.report.charts import run_charts
from joulefl.lab.report.digest import Digest
from joulefl.lab.report.page import write_page
from joulefl.server.callbacks import wording
from joulefl.server.runs.folder import is_finished, read_metric, read_scenario, read_summary
from joulefl.server.runs.record import Summary

#: A battery counts as flat at this share of its capacity, as in the alert BatteryFlat.
_FLAT_SHARE = 0.05


def write_run_report(folder: Path) -> Path:
    """Write a run's report, and return its path."""
    scenario, stored = read_scenario(folder), read_summary(folder)
    summary = stored if is_finished(folder) else None
    digest = Digest(folder, scenario.devices)
    metric = metric_of(stored) if stored else read_metric(folder) or _unnamed_metric(scenario)
    with styled():
        charts = list(run_charts(digest, metric, scenario))
    last = digest.spans[-1] if digest.spans else None
    shares = last.charge_shares if last else {}
    warnings = wording.warnings_of(summary) if summary else _warnings_so_far(digest)
    if flat := [name for name, share in shares.items() if share <= _FLAT_SHARE]:
        warnings.append(f"Batteries that are flat, or nearly: {wording.some_names(flat)}.")
    return write_page(
        folder,
        "run.html",
        scenario=scenario,
        summary=summary,
        totals=summary or _totals_so_far(digest),
        digest=digest,
        metric=metric,
        goal=_target(digest, summary, metric.target(scenario.targets)),
        deadline_s=scenario.targets.within_s if scenario.targets.within_s < NO_DEADLINE_S else None,
        warnings=warnings,
        charge_j=(last and last.last.charge_j) or {},
        charge_shares=shares,
        charts=charts,
    )


def _unnamed_metric(scenario: Scenario) -> Metric:
    """Return the metric of an unfinished run that did not store it."""
    return MSD if scenario.task.dataset == "lms" and not scenario.task.factory else Metric("score")


def _totals_so_far(digest: Digest) -> dict[str, Any]:
    """Return what stands in for the summary of an unfinished run."""
    worked, suspects = digest.total("worked_rounds"), _suspects(digest)
    return {
        "rounds": digest.rounds,
        "time_s": digest.time_s,
        "energy_j": digest.energy_j,
        "parts_j": digest.parts_j,
        "uplink_bytes": digest.uplink_bytes,
        "downlink_bytes": digest.downlink_bytes,
        "mean_latency_s": digest.total("latency_s") / worked if worked else None,
        "failures": digest.failures.total(),
        "test_accuracy": digest.scores[-1].value if digest.scores else None,
        "devices": {
            name: {"samples": usage.samples, "suspect": name in suspects}
            | ({"score": digest.device_scores[name]} if name in digest.device_scores else {})
            for name, usage in digest.devices.items()
        },
    }


def _suspects(digest: Digest) -> list[str]:
    return (digest.spans[-1].last.suspects if digest.spans else None) or []


def _warnings_so_far(digest: Digest) -> list[str]:
    return [wording.faulty(suspects)] if (suspects := _suspects(digest)) else []


def _target(digest: Digest, summary: Summary | None, at_first: float | None) -> float | None:
    """Return the target that was reached, or else the last: it can change while a run goes on."""
    until_s = summary["time_to_target_s"] if summary and summary["reached"] else digest.time_s
    return next((span.last.target for span in digest.spans if span.last.time_s >= until_s), at_first)
