"""The plots of a comparison or a sweep. Each is drawn twice, for the report and for print."""

import math
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LinearSegmentedColormap, to_hex
from matplotlib.ticker import MaxNLocator, PercentFormatter

from joulefl.core.metric import Metric
from joulefl.lab.outcome import Mean, spent
from joulefl.lab.plot_style import GREY, INK, LIMIT, PART_COLOURS, metric_label, policy_colours, with_unit
from joulefl.lab.report.digest import Digest, Score
from joulefl.lab.sweep.results import Results, Row
from joulefl.server.callbacks.wording import final_score, three_digits
from joulefl.server.runs.folder import read_scenario
from joulefl.server.runs.record import PARTS

#: Up to this many rows or lines are named in a legend. A larger grid is drawn by its table's numbers.
_FEW = 12
_MAX_NUMBERED = 60
_CURVES_OF_EACH = 3
#: With the colour, these tell rows of one policy apart. Markers also serve a print in grey.
_MARKERS = "os^DvP<X>ph*"
_DASHES = ("-", "--", ":", "-.", (0, (8, 2)), (0, (4, 1, 1, 1, 1, 1)))


@dataclass(frozen=True)
class Plot:
    name: str
    """Of its PDF file."""
    title: str
    caption: str
    draw: Callable[[Axes], None]
    height_in: float = 2.3
    """In print, without the legend."""


def sweep_plots(results: Results) -> Iterator[Plot]:
    """Yield each plot for which there are finished runs."""
    rows, metric = [row for row in results.rows if row.summaries], results.metric
    if not rows:
        return
    few, by_score = len(results.rows) <= _FEW, metric if all(row.wants_best for row in rows) else None
    caption = "Bars are 95% intervals, and dots single seeds." if few else "Numbers are rows of the table."
    missed = any(row.outcome.missed for row in rows)
    hollow = " A hollow mark had runs that missed the target, and is a lower bound." if missed else ""
    caption += hollow
    if by_score:
        title = f"Final {by_score.name} against energy"
        yield Plot("score-against-energy", title, caption, partial(_scatter, results, by_score))
    else:
        yield Plot("energy-against-time", "Energy against time", caption, partial(_scatter, results, None))
    for key in results.keys:
        if lines := _lines_along(key, rows):
            name = f"{'score' if by_score else 'energy'}-against-{re.sub(r'[^a-z0-9_.]', '_', key)}"
            title = f"{f'Final {by_score.name}' if by_score else 'Energy'} against {key}"
            draw = partial(_trend, results, key, lines, by_score)
            yield Plot(name, title, f"Bars are 95% intervals.{hollow}", draw)
    if few and metric and (curves := _curves(results, rows)):
        caption = f"One line for each seed, up to the first {_CURVES_OF_EACH}."
        draw = partial(_learning, results, metric, curves)
        yield Plot("learning-against-energy", f"Test {metric.name} against energy", caption, draw)
    if few:
        caption = "Shares of the mean bill of whole runs, which stands at each bar's end."
        height_in = 0.9 + sum(0.1 + 0.13 * len(_wrapped(row.label, 20).split("\n")) for row in rows)
        yield Plot("parts-against-rows", "Where the energy went", caption, partial(_parts, rows), height_in)


def frontier(rows: Sequence[Row]) -> list[Row]:
    """Return, fastest first, the rows that always reached the target and that none beats on both counts."""
    front: list[tuple[float, Row]] = []
    sure = (row for row in rows if row.outcome.all_reached)
    for row in sorted(sure, key=lambda row: (row.outcome.time_s.value, row.outcome.energy_j.value)):
        energy_j = row.outcome.energy_j.value or 0
        if not front or energy_j < front[-1][0]:
            front.append((energy_j, row))
    return [row for _, row in front]


def row_colours(results: Results) -> dict[Row, str]:
    """Return each row's policy's colour. If they all share a policy, they take its shades."""
    rows = [row for row in results.rows if row.summaries]
    colours = policy_colours(row.policy for row in rows)
    if len(colours) == 1 < len(rows):
        shades = LinearSegmentedColormap.from_list("", ["white", *colours.values(), "black"])
        return dict(zip(rows, map(to_hex, shades(np.linspace(0.25, 0.85, len(rows)))), strict=True))
    return {row: colours[row.policy] for row in rows}


def _dashes(results: Results, row: Row) -> object:
    kin = [other for other in results.rows if other.policy == row.policy]
    return _DASHES[kin.index(row) % len(_DASHES)]


def _wrapped(label: str, width: int = 44) -> str:
    return textwrap.fill(label, width, max_lines=4, placeholder="…")


def _score_label(metric: Metric) -> str:
    return _wrapped(f"Test {metric_label(metric)}", 32)


def _entry(label: str) -> str:
    return f" {_wrapped(label)}"  # A legend hides what begins with an underscore.


def _scale(axes: Axes, axis: Axis, values: Sequence[float], unit: str) -> None:
    """Choose a logarithmic scale for values that span a decade, and otherwise a linear one."""
    letter = "x" if axis is axes.xaxis else "y"
    if min(values) > 0 and max(values) >= 10 * min(values):
        axes.set(**{f"{letter}scale": "log"})
    else:
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        if unit:
            axes.set(**{f"{letter}lim": (0, 1.05 * axis.get_view_interval()[1])})
    with_unit(axis, unit)


def _values(means: Sequence[Mean]) -> list[float]:
    return [math.nan if mean.value is None else mean.value for mean in means]


def _bars(means: Sequence[Mean]) -> Any:
    values = np.array(_values(means))
    ends = np.array([(mean.low, mean.high) for mean in means], float).T
    return np.nan_to_num(np.abs(ends - values))


def _reach(means: Sequence[Mean]) -> list[float]:
    """Return what an axis has to show of some means."""
    return [end for mean in means for end in (mean.value, mean.high) if end is not None]


def _scatter(results: Results, by_score: Metric | None, axes: Axes) -> None:
    """Draw energy against time or, for runs that ask for the best model, the score against energy."""

    def place(row: Row) -> tuple[Mean, Mean]:
        outcome = row.outcome
        return (outcome.energy_j, outcome.final) if by_score else (outcome.time_s, outcome.energy_j)

    fronts = [front for rows in results.problems.values() if len(front := frontier(rows)) > 1]
    for index, front in enumerate(fronts):
        xs, ys = (_values(means) for means in zip(*map(place, front), strict=True))
        axes.plot(xs, ys, color=GREY, label=None if index else "Frontier", zorder=1)
    colours, few, on_front = row_colours(results), len(results.rows) <= _FEW, set().union(*fronts)
    for index, row in enumerate(results.rows):
        x, y = place(row)
        if x.value is None or y.value is None:
            continue
        colour = colours[row]
        style: dict[str, Any] = {"color": colour, "linestyle": "", "zorder": 3, "marker": "o"}
        if few:
            runs = list(row.summaries.values())[:200]
            seeds = [(run["energy_j"], final_score(run)) if by_score else spent(run) for run in runs]
            axes.plot(*np.array(seeds, float).T, ".", color=colour, alpha=0.35, markeredgewidth=0)
            axes.errorbar(x.value, y.value, _bars([y]), _bars([x]), color=colour, linewidth=0.9)
            style |= {"label": _entry(row.label), "marker": _MARKERS[index]}
        elif len(results.rows) <= _MAX_NUMBERED or row in on_front:
            text: dict[str, Any] = {"textcoords": "offset points", "size": "small", "color": INK}
            axes.annotate(str(index + 1), (x.value, y.value), (4, 4), **text)
        axes.plot(x.value, y.value, markerfacecolor="white" if row.outcome.missed else colour, **style)
    xs, ys = (_reach(means) for means in zip(*map(place, results.rows), strict=True))
    within_s = results.manifest.scenario.targets.within_s
    if by_score:
        axes.set(xlabel="Energy", ylabel=_score_label(by_score))
    else:
        axes.set(xlabel="Time to the target", ylabel="Energy to the target")
        if "targets.within_s" not in results.keys and within_s < 3 * max(xs):
            axes.axvline(within_s, label="Deadline", **LIMIT)
        _scale(axes, axes.yaxis, ys, "J")
    _scale(axes, axes.xaxis, xs, "J" if by_score else "s")


#: For each combination of the other keys, by its label: the rows, each with its value of one varied number.
_Lines = dict[str, list[tuple[float, Row]]]


def _lines_along(key: str, rows: Sequence[Row]) -> _Lines:
    """Return nothing if the key is no number, or the lines would be too many or too short."""
    lines: _Lines = {}
    for row in rows:
        try:
            x = float(row.variant.settings[key])
        except ValueError:
            return {}
        if math.isfinite(x):
            lines.setdefault(row.label_of([k for k in row.shown if k != key]), []).append((x, row))
    is_useful = len(lines) <= _FEW and any(len(line) > 1 for line in lines.values())
    return {label: sorted(line, key=lambda point: point[0]) for label, line in lines.items() if is_useful}


def _trend(results: Results, key: str, lines: _Lines, by_score: Metric | None, axes: Axes) -> None:
    colours, drawn = policy_colours(row.policy for row in results.rows if row.summaries), list[str]()
    for marker, (label, line) in zip(_MARKERS, lines.items(), strict=False):
        xs, rows = zip(*line, strict=True)
        means = [row.outcome.final if by_score else row.outcome.energy_j for row in rows]
        colour = colours[rows[0].policy]
        style: dict[str, Any] = {"color": colour, "marker": marker}
        dashes = _DASHES[drawn.count(colour) % len(_DASHES)]
        drawn.append(colour)
        axes.errorbar(xs, _values(means), _bars(means), fmt="none", color=colour, elinewidth=0.9)
        axes.plot(xs, _values(means), linestyle=dashes, label=_entry(label) if label else None, **style)
        missed = [(x, row.outcome.energy_j.value) for x, row in line if row.outcome.missed]
        axes.plot(*zip(*missed, strict=True), linestyle="", markerfacecolor="white", zorder=3, **style)
    points = [point for line in lines.values() for point in line]
    axes.set(xlabel=key, ylabel=_score_label(by_score) if by_score else "Energy to the target")
    _scale(axes, axes.xaxis, [x for x, _ in points], "")
    if not by_score:
        _scale(axes, axes.yaxis, _reach([row.outcome.energy_j for _, row in points]), "J")


def _curves(results: Results, rows: Sequence[Row]) -> dict[Row, list[list[Score]]]:
    curves: dict[Row, list[list[Score]]] = {}
    for row in rows:
        for seed in list(row.summaries)[:_CURVES_OF_EACH]:
            folder = results.folder / row.variant.folder / str(seed)
            if scores := Digest(folder, read_scenario(folder).devices).scores:
                curves.setdefault(row, []).append(scores)
    return curves if any(len(scores) > 1 for runs in curves.values() for scores in runs) else {}


def _learning(results: Results, metric: Metric, curves: dict[Row, list[list[Score]]], axes: Axes) -> None:
    colours = row_colours(results)
    for row, runs in curves.items():
        for index, scores in enumerate(runs):
            points = [score.energy_j for score in scores], [score.value for score in scores]
            style: dict[str, Any] = {"color": colours[row], "linestyle": _dashes(results, row), "alpha": 0.8}
            style["marker"] = "." if len(scores) < 20 else ""
            axes.plot(*points, label=None if index else _entry(row.label), **style)
    targets = {summary["target"] for row in curves for summary in row.summaries.values()}
    if len(targets) == 1 and isinstance(target := targets.pop(), int | float):
        axes.axhline(target, label="Target", **LIMIT)
    axes.set(xlabel="Energy", ylabel=_score_label(metric))
    _scale(axes, axes.xaxis, [run[-1].energy_j for runs in curves.values() for run in runs], "J")


def _parts(rows: Sequence[Row], axes: Axes) -> None:
    parts_j = np.array([_values([row.outcome.parts_j[part] for row in rows]) for part in PARTS])
    totals_j = parts_j.sum(axis=0)
    shares, places = parts_j / np.where(totals_j > 0, totals_j, 1), range(len(rows))
    for part, share, end in zip(PARTS, shares, shares.cumsum(axis=0), strict=True):
        if share.any():
            axes.barh(places, share, 0.7, end - share, color=PART_COLOURS[part], label=part)
    for place, total_j in enumerate(totals_j):
        axes.text(1.02, place, f"{three_digits(total_j)} J", verticalalignment="center")
    axes.set_yticks(places, [_wrapped(row.label, 20) for row in rows])
    axes.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5), xlabel="Share of the whole bill")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(False)
