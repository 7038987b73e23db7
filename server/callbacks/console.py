"""A run in the terminal: the progress bar, and the closing lines."""

import math
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from joulefl.server.callbacks.base import Callback, Status
from joulefl.server.runs.folder import REPORT
from joulefl.server.runs.record import Round, Summary


class ProgressBar(Callback):
    """Shows the metric, the joules and the latency. The bar fills toward the deadline, or the last round."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = BarColumn(bar_width=16), TextColumn("{task.description}", markup=False)
        self._progress = Progress(*columns, console=console, refresh_per_second=4)
        self._task = self._progress.add_task("", total=1.0)
        self._metric = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._progress.live.is_started:
            self._progress.stop()

    def start(self, status: Status) -> None:
        self._progress.start()

    def after_round(self, status: Status, record: Round) -> None:
        totals, run, name = status.totals, status.scenario.run, status.metric.name
        if record.score is not None:
            self._metric = f"  {name} {record.score:.3f}"
        done = max(
            totals.rounds / (run.rounds or math.inf),
            run.stop_at_target * totals.time_s / status.targets.within_s,
        )
        latency_ms = record.latency_s * 1e3
        text = f"round {totals.rounds}{self._metric}  {totals.energy_j:.3g} J  latency {latency_ms:.0f} ms"
        self._progress.update(self._task, completed=min(done, 1.0), description=text)


def describe(summary: Summary, folder: Path) -> str:
    """Return the few lines that close a run."""
    verb, time_s, energy_j = "Did not reach", summary["time_s"], summary["energy_j"]
    if summary["reached"]:
        verb, time_s, energy_j = "Reached", summary["time_to_target_s"], summary["energy_to_target_j"]
    lines = [f"{verb} the target in {time_s:.3g} s, on {energy_j:.3g} J ({summary['energy_source']})."]
    if summary["limit"]:
        lines.append(summary["limit"])
    name = "msd_db" if "msd_db" in summary else "test_accuracy"
    metric = "not finite" if summary[name] is None else f"{summary[name]:.4g}"
    lines.append(f"Policy {summary['policy']}, {summary['rounds']} rounds, {name} {metric}.")
    if summary["mean_latency_s"] is not None:
        mean_ms, p95_ms = summary["mean_latency_s"] * 1e3, summary["p95_latency_s"] * 1e3
        lines.append(f"Latency: mean {mean_ms:.4g} ms, 95th percentile {p95_ms:.4g} ms.")
    if summary["validation_energy_j"]:
        lines.append(f"Validation took {summary['validation_energy_j']:.3g} J more (modelled).")
    if summary["measured_energy_j"] is not None:
        lines.append(f"The devices' meters read {summary['measured_energy_j']:.3g} J.")
    if summary["failures"]:
        lines.append(f"Dropped gradients: {summary['failures']}.")
    return "\n".join([*lines, f"Report: {folder / REPORT}"])
