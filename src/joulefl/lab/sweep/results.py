"""The results in a comparison's or a sweep's folder, as a table and as CSV."""

import csv
import io
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from joulefl.core.files import write_atomically
from joulefl.lab.outcome import Mean, Outcome, summarise
from joulefl.lab.report.metric import Metric
from joulefl.lab.sweep.plan import POLICY, Manifest, Variant
from joulefl.server.runs.folder import read_summary
from joulefl.server.runs.record import Summary

TABLE_CSV, RUNS_CSV = "results.csv", "runs.csv"


@dataclass(frozen=True)
class Row:
    """One variant."""

    variant: Variant
    summaries: dict[int, Summary]
    """Of its finished runs, by seed."""
    outcome: Outcome

    @property
    def label(self) -> str:
        return self.label_without("")

    def label_without(self, left_out: str) -> str:
        return ", ".join(
            _short(value) if key == POLICY else f"{key.rpartition('.')[2]} {_short(value)}"
            for key, value in self.variant.settings.items()
            if key != left_out
        )


@dataclass(frozen=True)
class Results:
    folder: Path
    manifest: Manifest
    rows: list[Row]

    @property
    def unfinished(self) -> int:
        return sum(len(self.manifest.seeds) - row.outcome.runs for row in self.rows)

    @property
    def cheapest(self) -> Row | None:
        """The variant with the least mean energy, among those that reached the target on every seed."""
        sure = [row for row in self.rows if row.outcome.reached == len(self.manifest.seeds)]
        return min(sure, key=lambda row: row.outcome.energy_j.value or 0, default=None)

    def table(self) -> list[list[str]]:
        """Return the headings, then the cells of each row."""
        metric, seeds = Metric.of(self.manifest.scenario), len(self.manifest.seeds)
        least_j = self.cheapest and self.cheapest.outcome.energy_j.value
        keys = ["Policy" if key == POLICY else key for key in self.rows[0].variant.settings]
        headings = ["Reached", "In time", "Time (s)", "Energy (J)", "× least", "Latency (ms)", metric.label]
        table = [keys + headings]
        for row in self.rows:
            outcome = row.outcome
            bound = "≥ " if outcome.reached < outcome.runs else ""
            table.append(
                [
                    *map(_short, row.variant.settings.values()),
                    f"{outcome.reached}/{seeds}",
                    f"{outcome.in_time}/{seeds}",
                    f"{bound}{outcome.time_s}",
                    f"{bound}{outcome.energy_j}",
                    f"{bound}{outcome.energy_j.value / least_j:,.2f}"
                    if least_j and outcome.energy_j.value
                    else "–",
                    outcome.mean_latency_s.text(1e3),
                    outcome.final.text(metric.scale),
                ]
            )
        return table

    def notes(self) -> list[str]:
        """Return what a reader of the table must know."""
        notes = ["Means over the seeds, with 95% intervals. Time and energy are modelled, up to the target."]
        if any(row.outcome.reached < row.outcome.runs for row in self.rows):
            notes.append(
                "≥: a run that missed the target counts with all that it spent, so the mean is a lower bound."
            )
        if self.unfinished:
            notes.append(
                f"Runs that have not finished ({self.unfinished:,}) are in no mean, and count as not reached."
            )
        return notes

    def write_csv(self) -> None:
        """Write one file with a line for each variant, and one with a line for each run."""
        _write_csv(self.folder / TABLE_CSV, (self._outcome_record(row) for row in self.rows))
        _write_csv(
            self.folder / RUNS_CSV,
            (
                row.variant.settings
                | {"seed": seed, "folder": f"{row.variant.folder}/{seed}", "finished": seed in row.summaries}
                | row.summaries.get(seed, {})
                for row in self.rows
                for seed in self.manifest.seeds
            ),
        )

    def _outcome_record(self, row: Row) -> dict[str, Any]:
        record: dict[str, Any] = row.variant.settings | {"codec": row.variant.codec}
        record["seeds"] = len(self.manifest.seeds)
        for field in fields(Outcome):
            if isinstance(value := getattr(row.outcome, field.name), Mean):
                record |= {field.name: value.value, f"{field.name}_ci95": value.margin}
            else:
                record[field.name] = value
        return record | {"energy_source": "modelled"}


def read_results(folder: Path) -> Results:
    """Return the results so far, of the runs that the folder's manifest names."""
    manifest, rows = Manifest.read(folder), []
    for variant in manifest.variants:
        found = {seed: read_summary(folder / variant.folder / str(seed)) for seed in manifest.seeds}
        summaries = {seed: summary for seed, summary in found.items() if summary}
        rows.append(Row(variant, summaries, summarise(list(summaries.values()))))
    return Results(folder, manifest, rows)


def _short(value: str) -> str:
    return value if len(value) <= 32 else f"…{value[-31:]}"


def _write_csv(path: Path, records: Iterable[dict[str, Any]]) -> None:
    rows = [{key: _inert(value) for key, value in record.items()} for record in records]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows(rows)
    write_atomically(path, text.getvalue().encode())


def _inert(value: Any) -> Any:
    """Keep a spreadsheet from running text as a formula. Numbers keep their signs."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        try:
            float(value)
        except ValueError:
            return f"'{value}"
    return value
