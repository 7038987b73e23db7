"""The report of a comparison or a sweep."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis

from joulefl.lab.outcome import Mean, spent
from joulefl.lab.plot_style import COLOURS, GREY, INK, LIMIT, styled, with_unit
from joulefl.lab.report.digest import Digest
from joulefl.lab.report.metric import Metric
from joulefl.lab.report.page import Chart, chart, new_axes, write_page
from joulefl.lab.sweep.results import Results, Row
from joulefl.server.runs.folder import ROUNDS, read_scenario

#: Up to this many variants, each has a colour of its own. A larger grid is drawn by its table's numbers.
_FEW = len(COLOURS)
_MAX_NUMBERED = 60
_CURVES_OF_EACH = 3


def write_sweep_report(results: Results) -> Path:
    """Write the CSV files and the report, and return the report's path."""
    results.write_csv()
    metric = Metric.of(results.manifest.scenario)
    with styled():
        charts = list(_charts(results, metric))
    return write_page(results.folder, "sweep.html", results=results, metric=metric, charts=charts)


def frontier(rows: Sequence[Row]) -> list[Row]:
    """Return, fastest first, the rows that always reached the target and that none beats on both counts."""
    front: list[Row] = []
    for row in sorted((row for row in rows if row.outcome.all_reached), key=_place):
        if not front or _place(row)[1] < _place(front[-1])[1]:
            front.append(row)
    return front


def _place(row: Row) -> tuple[float, float]:
    return row.outcome.time_s.value or 0, row.outcome.energy_j.value or 0


def _charts(results: Results, metric: Metric) -> Iterator[Chart]:
    if not any(row.summaries for row in results.rows):
        return
    yield _frontier(results)
    for key in results.rows[0].variant.settings:
        if trend := _trend(results.rows, key):
            yield trend
    if len(results.rows) <= _FEW and (curves := _learning_curves(results, metric)):
        yield curves


def _scale(axes: Axes, axis: Axis, values: Sequence[float], unit: str) -> None:
    """Choose a logarithmic scale for values that span a decade, and otherwise a linear one."""
    if min(values) > 0 and max(values) >= 10 * min(values):
        axes.set(**{"xscale" if axis is axes.xaxis else "yscale": "log"})
    elif unit:
        axes.set(**{"xlim" if axis is axes.xaxis else "ylim": (0, 1.1 * axis.get_view_interval()[1])})
    with_unit(axis, unit)


def _bar(mean: Mean) -> list[list[float]]:
    """Return an error bar. With few seeds an interval can reach below zero, where no axis goes."""
    return [[min(mean.margin or 0, 0.9 * (mean.value or 0))], [mean.margin or 0]]


def _side_legend(axes: Axes) -> None:
    box = axes.get_position()
    axes.set_position((box.x0, box.y0, 0.66, box.height + 0.2 / axes.figure.bbox_inches.height))  # type: ignore[union-attr]
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1))


def _frontier(results: Results) -> Chart:
    axes = new_axes("Time to the target", "Energy to the target", wide=True, height_in=4.4)
    rows, front, few = results.rows, frontier(results.rows), len(results.rows) <= _FEW
    if len(front) > 1:
        axes.plot(*zip(*map(_place, front), strict=True), color=GREY, label="Frontier", zorder=1)
    points = [_place(row) for row in rows if row.summaries]
    for index, row in enumerate(rows):
        if not row.summaries:
            continue
        colour, outcome = COLOURS[index if few else row in front], row.outcome
        style: dict[str, Any] = {"color": colour, "marker": "o", "linestyle": "", "zorder": 3}
        style |= {
            "markersize": 7 if few else 5,
            "markerfacecolor": colour if outcome.all_reached else "white",
        }
        if few:
            seeds = [spent(summary) for summary in row.summaries.values()][:200]
            axes.plot(*zip(*seeds, strict=True), ".", color=colour, alpha=0.35, markeredgewidth=0)
            axes.errorbar(
                *_place(row), _bar(outcome.energy_j), _bar(outcome.time_s), color=colour, linewidth=1
            )
            style["label"] = f" {row.label[-42:]}"
            points += seeds
        elif len(rows) <= _MAX_NUMBERED or row in front:
            axes.annotate(str(index + 1), _place(row), (4, 4), textcoords="offset points", size=8, color=INK)
        axes.plot(*_place(row), **style)
    times_s, energies_j = zip(*points, strict=True)
    within_s = results.manifest.scenario.targets.within_s
    if "targets.within_s" not in rows[0].variant.settings and within_s < 3 * max(times_s):
        axes.axvline(within_s, label="Deadline", **LIMIT)
    _scale(axes, axes.xaxis, times_s, "s")
    _scale(axes, axes.yaxis, energies_j, "J")
    if few:
        _side_legend(axes)
    caption = "Bars are 95% intervals, and dots single seeds." if few else "Numbers are rows of the table."
    if any(row.outcome.reached < row.outcome.runs for row in rows):
        caption += " A hollow mark had runs that missed the target: it belongs further up and to the right."
    return chart(axes, "Energy against time", f"Lower and further left is better. {caption}", legend=not few)


def _trend(rows: Sequence[Row], key: str) -> Chart | None:
    """Return energy against a varied number, with a line for each combination of the other keys."""
    lines: dict[str, list[tuple[float, Row]]] = {}
    for row in rows:
        try:
            x = float(row.variant.settings[key])
        except ValueError:
            return None
        if row.summaries:
            lines.setdefault(row.label_without(key), []).append((x, row))
    places = [(x, _place(row)[1]) for line in lines.values() for x, row in line if math.isfinite(x)]
    if len(lines) > _FEW or len(places) <= len(lines):
        return None
    axes = new_axes(key, "Energy to the target", wide=True, height_in=3.4)
    for colour, (label, line) in zip(COLOURS, lines.items(), strict=False):
        line.sort(key=lambda point: point[0])
        xs, means = [x for x, _ in line], [row.outcome.energy_j for _, row in line]
        bars = [[_bar(mean)[side][0] for mean in means] for side in (0, 1)]
        energies_j = [mean.value or 0 for mean in means]
        axes.errorbar(xs, energies_j, bars, color=colour, elinewidth=1, label=f" {label[-42:] or 'Mean'}")
        faces = [colour if row.outcome.all_reached else "white" for _, row in line]
        axes.scatter(xs, energies_j, 30, faces, edgecolors=colour, zorder=3)
    _scale(axes, axes.xaxis, [x for x, _ in places], "")
    _scale(axes, axes.yaxis, [y for _, y in places], "J")
    _side_legend(axes)
    return chart(axes, f"Energy against {key}", "Bars are 95% intervals.", legend=False)


def _learning_curves(results: Results, metric: Metric) -> Chart | None:
    axes = new_axes("Energy", metric.label, wide=True, height_in=3.6)
    for colour, row in zip(COLOURS, results.rows, strict=False):
        for index, seed in enumerate(list(row.summaries)[:_CURVES_OF_EACH]):
            folder = results.folder / row.variant.folder / str(seed)
            scores = Digest(folder / ROUNDS, read_scenario(folder).devices).scores
            points = [score.energy_j for score in scores], [score.value * metric.scale for score in scores]
            label = None if index else f" {row.label[-42:]}"
            if len(scores) > 1:
                axes.plot(*points, color=colour, linewidth=1.2, alpha=0.8, label=label)
    if not axes.lines:
        return None
    if not {"targets.accuracy", "targets.msd_db"} & results.rows[0].variant.settings.keys():
        axes.axhline(metric.target * metric.scale, label="Target", **LIMIT)
    _scale(axes, axes.xaxis, [_place(row)[1] for row in results.rows if row.summaries], "J")
    _side_legend(axes)
    caption = f"One line for each seed, up to the first {_CURVES_OF_EACH}."
    return chart(axes, f"{metric.title} against energy", caption, legend=False)
