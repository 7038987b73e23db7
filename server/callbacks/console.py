"""A run in the terminal: the progress bar, and the closing lines."""

from pathlib import Path
from typing import Self

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TextColumn

from joulefl.core.settings.run import NO_DEADLINE_S
from joulefl.server.callbacks import wording
from joulefl.server.callbacks.base import Callback, Status
from joulefl.server.callbacks.wording import score_text, three_digits
from joulefl.server.runs.folder import REPORT
from joulefl.server.runs.record import Round, Summary


class ProgressBar(Callback):
    """Shows the score, the joules and the seconds. The bar fills toward the nearest limit, or pulses."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = BarColumn(bar_width=16), TextColumn("{task.description}", markup=False)
        self._progress = Progress(*columns, console=console, refresh_per_second=4)
        self._progress.add_task("", total=None)
        self._score = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._progress.live.is_started:
            self._progress.stop()

    def start(self, status: Status) -> None:
        self._progress.start()

    def after_round(self, status: Status, record: Round) -> None:
        totals, (task,) = status.totals, self._progress.tasks
        if record.score is not None:
            self._score = f"  {status.metric.name} {score_text(record.score)}"
        done = share_done(status)
        task.total, task.completed = (None, 0.0) if done is None else (1.0, done)
        spent = f"{three_digits(totals.energy_j)} J  {three_digits(totals.time_s)} s"
        task.description = f"round {totals.rounds:,}{self._score}  {spent}"

    def end(self, status: Status, summary: Summary) -> None:
        (task,) = self._progress.tasks
        task.total = task.completed = 1.0


def share_done(status: Status) -> float | None:
    """Return the largest share that is used of the rounds, the time and the energy. None if all are open."""
    totals, run, targets = status.totals, status.scenario.run, status.targets
    has_deadline = targets.within_s < NO_DEADLINE_S and (run.stop_at_target or targets.best or not run.rounds)
    limits = run.rounds, targets.within_s if has_deadline else None, targets.energy_j
    used = totals.rounds, totals.time_s, totals.energy_j
    return max((min(u / limit, 1.0) for u, limit in zip(used, limits, strict=True) if limit), default=None)


def describe(summary: Summary, folder: Path) -> str:
    """Return the few lines that close a run."""
    lines = [*_bill(summary), _scores(summary)]
    if summary["stopped"] != "target":
        lines.append(wording.why_stopped(summary))
    lines += wording.warnings_of(summary)
    traffic = f"{decimal(summary['uplink_bytes'])} up and {decimal(summary['downlink_bytes'])} down"
    lines.append(f"Policy {summary['policy']}: {wording.rounds_text(summary['rounds'])}, {traffic}.")
    if summary["mean_latency_s"] is not None:
        mean_ms, p95_ms = (three_digits(summary[key] * 1e3) for key in ("mean_latency_s", "p95_latency_s"))
        lines.append(f"Latency: mean {mean_ms} ms, 95th percentile {p95_ms} ms.")
    if summary["measured_energy_j"] is not None:
        lines.append(f"The devices' meters read {three_digits(summary['measured_energy_j'])} J.")
    if summary["failures"]:
        lines.append(f"Dropped gradients: {summary['failures']:,}.")
    return "\n".join([*lines, f"Report: {folder / REPORT}"])


def _bill(summary: Summary) -> list[str]:
    def spent(time_key: str, energy_key: str) -> str:
        seconds, joules = three_digits(summary[time_key]), three_digits(summary[energy_key])
        return f"{seconds} s, on {joules} J ({summary['energy_source']})"

    whole, parts = spent("time_s", "energy_j"), wording.main_parts(summary["parts_j"])
    if summary["target"] == "best":
        first = f"Trained the best model that it could in {whole}."
    elif not summary["reached"]:
        first = f"Did not reach the target in {whole}."
    else:
        first = f"Reached the target in {spent('time_to_target_s', 'energy_to_target_j')}."
        if summary["energy_j"] > summary["energy_to_target_j"]:
            return [first, f"The whole run took {whole}: {parts}."]
    return [first, f"That is the whole bill: {parts}."]


def _scores(summary: Summary) -> str:
    score = wording.final_score(summary)
    text = f"Test {summary['metric']}: {'none that is finite' if score is None else score_text(score)}"
    remarks = [] if summary["higher_is_better"] else ["lower is better"]
    if summary["target"] != "best":
        remarks.append(f"target {score_text(summary['target'])}")
    if summary["model_round"] != summary["rounds"]:
        remarks.append(f"the model of round {summary['model_round']:,}")
    text += f" ({', '.join(remarks)})." if remarks else "."
    devices = summary["devices"].items()
    scores = sorted((device["score"], name) for name, device in devices if device.get("score") is not None)
    if len(scores) > 1:
        low, high = (f"{score_text(value)} ({name})" for value, name in (scores[0], scores[-1]))
        text += f" On single devices, from {low} to {high}."
    return text
