"""The results of a comparison or a sweep as tables: for the terminal and the report, as CSV and as LaTeX."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from joulefl.core.files import write_atomically
from joulefl.lab.outcome import Mean, Outcome, differs_from_zero
from joulefl.lab.plot_style import metric_label, quantity
from joulefl.lab.print_style import latex_table
from joulefl.lab.sweep.plan import POLICY, changes_the_problem
from joulefl.lab.sweep.results import Results, Row
from joulefl.server.callbacks.wording import FORMAT_1, final_score, lacks_devices, some_names, three_digits
from joulefl.server.runs.record import PARTS

TABLE_CSV, RUNS_CSV, TABLE_TEX = "results.csv", "runs.csv", "results.tex"
_BEST_SCORING, _CHEAPEST = "the best-scoring row", "the cheapest row that always reached the target"
#: The headings, then the cells of each row. The first columns name the row.
Table = list[list[str]]


def main_table(results: Results) -> Table:
    """Return how each row fared."""
    metric, seeds, rows = results.metric, len(results.manifest.seeds), results.rows
    columns: dict[str, list[str]] = {}
    if not all(row.wants_best for row in rows if row.summaries):
        columns["Reached"] = ["–" if row.wants_best else f"{row.outcome.reached}/{seeds}" for row in rows]
        columns["In time"] = ["–" if row.wants_best else f"{row.outcome.in_time}/{seeds}" for row in rows]
    if any(row.wants_best for row in rows):
        columns["Stopped by"] = [_stopped(row) for row in rows]
    columns["Time (s)"] = [_bounded(row, row.outcome.time_s) for row in rows]
    columns["Energy (J)"] = [_bounded(row, row.outcome.energy_j) for row in rows]
    if results.leaders:
        columns["Ratio"] = [_bounded(row, results.ratio(row)) for row in rows]
    if not metric:
        columns["Metric"] = [metric_label(row.metric) if row.metric else "–" for row in rows]
    columns[f"Test {metric_label(metric)}" if metric else "Score"] = [str(row.outcome.final) for row in rows]
    return _table(results, columns)


def bill_table(results: Results) -> Table:
    """Return the means of whole runs: the parts of the bill, the bytes, and the latency of a round."""
    outcomes = [row.outcome for row in results.rows]

    def cells(means: Iterable[Mean], unit: str) -> list[str]:
        return ["–" if mean.value is None else quantity(mean.value, unit) for mean in means]

    used = [part for part in PARTS if any(outcome.parts_j[part].value for outcome in outcomes)]
    columns = {part: cells((outcome.parts_j[part] for outcome in outcomes), "J") for part in used}
    columns["Sent up"] = cells((outcome.uplink_bytes for outcome in outcomes), "B")
    columns["Sent down"] = cells((outcome.downlink_bytes for outcome in outcomes), "B")
    columns["Latency"] = cells((outcome.mean_latency_s for outcome in outcomes), "s")
    return _table(results, columns)


def _table(results: Results, columns: dict[str, list[str]]) -> Table:
    headings = ["Policy" if key == POLICY else key for key in results.keys] + list(columns)
    rows = zip(results.rows, *columns.values(), strict=True)
    return [headings, *([*row.shown.values(), *cells] for row, *cells in rows)]


def _bounded(row: Row, mean: Mean) -> str:
    return f"≥ {mean}" if row.outcome.missed and mean.value is not None else str(mean)


def _stopped(row: Row) -> str:
    reasons = Counter(summary["stopped"] for summary in row.summaries.values()).most_common()
    return ", ".join(f"{reason} {count}" for reason, count in reasons) or "–"


def notes(results: Results) -> list[str]:
    """Return what a reader of the main table must know."""
    rows, found = results.rows, ["Means over the seeds, with 95% intervals."]
    if all(row.wants_best for row in rows if row.summaries):
        found.append("Time and energy are modelled, and are the whole bill.")
    else:
        found.append("Time and energy are modelled, and are the whole bill up to the target.")
    if leaders := results.leaders.values():
        kinds = {_BEST_SCORING if row.wants_best else _CHEAPEST for row in leaders}
        among = " in the same problem" if len(results.problems) > 1 else ""
        found.append(f"Ratio: energy over that of {' or '.join(sorted(kinds))}{among}, paired by seed.")
    if any(row.outcome.missed for row in rows):
        found.append(
            "≥: a run that missed the target counts with all that it spent, so the mean is a lower bound."
        )
    if results.unfinished:
        found.append(f"Runs that have not finished ({results.unfinished:,}) are in no mean.")
    return found + list(_warnings(rows))


def _warnings(rows: list[Row]) -> Iterator[str]:
    for words, applies in (
        ("Some scores cover only a part of the devices", lacks_devices),
        ("Some runs have no finite score, and are not in its mean", lambda run: final_score(run) is None),
        ("Devices were named as faulty", lambda run: any(d.get("suspect") for d in run["devices"].values())),
        (f"{FORMAT_1} It was used", lambda run: run["format"] == 1),
    ):
        if labels := [f"“{row.label}”" for row in rows if any(map(applies, row.summaries.values()))]:
            yield f"{words}, in {some_names(labels)}."


def verdicts(results: Results) -> list[str]:
    """Return who leads in each problem. Rows of different problems are never held against each other."""
    problem_keys = [key for key in results.keys if changes_the_problem(key)]
    method_keys = [key for key in results.keys if key not in problem_keys]
    found = []
    if len(results.problems) > 1:
        found.append(
            f"Rows that differ in {' or '.join(problem_keys)} are different problems: none wins over another."
        )
    for problem, leader in results.leaders.items():
        name, outcome = leader.label_of(method_keys), leader.outcome
        spending = (
            f"{three_digits(outcome.energy_j.value or 0)} J in {three_digits(outcome.time_s.value or 0)} s"
        )
        if leader.wants_best:
            text = f"{name} has the best mean score, {three_digits(outcome.final.value or 0)}, on {spending}."
        else:
            text = f"{name} takes the least energy of the rows that always reached the target: {spending}."
            text += " It was late on some seeds." * (outcome.in_time < outcome.runs)
        rivals = [row for row in results.problems[problem] if row is not leader and row.summaries]
        if close := [row.label_of(method_keys) for row in rivals if _is_close(results, leader, row)]:
            text += f" These seeds do not tell it from {some_names([f'“{label}”' for label in close])}."
        found.append(f"With {leader.label_of(problem_keys)}: {text}" if len(results.problems) > 1 else text)
    return found


def _is_close(results: Results, leader: Row, row: Row) -> bool:
    """Return whether the paired interval leaves it open which of two rows is ahead."""
    if not leader.wants_best:
        low = results.ratio(row).low
        return not row.outcome.missed and (low is None or low <= 1)
    pairs = ((final_score(leader.summaries[seed]), final_score(run)) for seed, run in row.summaries.items())
    return not differs_from_zero(
        [ours - theirs for ours, theirs in pairs if ours is not None and theirs is not None]
    )


def write_tables(results: Results) -> None:
    """Write a CSV file with a line for each row, one with a line for each run, and the LaTeX table."""
    _write_csv(results.folder / TABLE_CSV, (_outcome_record(results, row) for row in results.rows))
    runs = (_run_record(row, seed) for row in results.rows for seed in results.manifest.seeds)
    _write_csv(results.folder / RUNS_CSV, runs)
    latex = latex_table(main_table(results), len(results.keys), notes(results))
    write_atomically(results.folder / TABLE_TEX, latex.encode(errors="replace"))


def _outcome_record(results: Results, row: Row) -> dict[str, Any]:
    record: dict[str, Any] = row.variant.settings | {"label": row.label, "codec": row.variant.codec}
    record["seeds"] = len(results.manifest.seeds)
    values = {each.name: getattr(row.outcome, each.name) for each in fields(Outcome)}
    parts_j = values.pop("parts_j")
    for name, value in (values | {"energy_ratio": results.ratio(row)}).items():
        if isinstance(value, Mean):
            ends = {f"{name}_low": value.low, f"{name}_high": value.high, f"{name}_ci95": value.margin}
            record |= {name: value.value} | ends
        else:
            record[name] = value
    record |= {f"parts_j.{part}": mean.value for part, mean in parts_j.items()}
    return record | {"metric": row.metric and row.metric.name, "energy_source": "modelled"}


def _run_record(row: Row, seed: int) -> dict[str, Any]:
    summary = row.summaries.get(seed, {})
    place = {"seed": seed, "folder": f"{row.variant.folder}/{seed}", "finished": bool(summary)}
    plain = {key: value for key, value in summary.items() if not isinstance(value, dict)}
    parts_j = {f"parts_j.{part}": joules for part, joules in summary.get("parts_j", {}).items()}
    return row.variant.settings | place | plain | parts_j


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
