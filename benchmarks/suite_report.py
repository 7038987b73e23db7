"""The tables and the picture of the suite."""

import math
import statistics
from pathlib import Path
from typing import Any

from common import print_table
from matplotlib.figure import Figure

from joulefl.core.loader import load_scenario
from joulefl.lab.outcome import paired_ratio, spent
from joulefl.lab.plot_style import COLOURS, GREY, styled, with_unit

STOCK, CODEC, FIXED, JOULE, CEILING = "stock", "codec", "fixed", "joule", "centralised"
LABELS = {STOCK: "Tuned Flower", CODEC: "With a codec", FIXED: "Tuned `fixed`", JOULE: "`joule`"}
_DOT: dict[str, Any] = {"marker": "o", "linestyle": "", "markeredgecolor": "white", "markersize": 7}

Summaries = list[dict[str, Any]]
#: By case, then by row.
Results = dict[str, dict[str, Summaries]]


def print_tables(results: Results) -> None:
    print_table(
        ["Task", *LABELS.values(), "Centralised score"],
        [
            [
                f"`{case}`",
                *(_spread(rows.get(row)) for row in LABELS),
                f"{rows[CEILING][0]['score']:.3f}" if CEILING in rows else "",
            ]
            for case, rows in results.items()
        ],
    )
    rivals = (STOCK, CODEC, FIXED)
    ratios = {
        case: {row: paired_ratio(_by_seed(rows[row]), _by_seed(rows[JOULE])) for row in rivals if row in rows}
        for case, rows in results.items()
    }
    lines = [
        [f"`{case}`", *(f"{_bound(results[case][r])}{found[r]}" if r in found else "" for r in rivals)]
        for case, found in ratios.items()
    ]
    if on_shelf := [found for found in ratios.values() if STOCK in found]:
        columns = ([found[row].value for found in on_shelf if row in found] for row in rivals)
        means = (f"{statistics.geometric_mean(c):.2f}" if len(c) == len(on_shelf) else "" for c in columns)
        lines.append(["Geometric mean on `shelf`", *means])
    print_table(["Times the energy of `joule`", *(LABELS[row] for row in rivals)], lines)
    print_table(
        ["At the target", *LABELS.values()],
        [
            [f"`{case}`", *(_arrivals(case, rows.get(row)) for row in LABELS)]
            for case, rows in results.items()
        ],
    )


def print_searches(tuned: dict[str, dict[str, dict[str, Any]]]) -> None:
    """Print each row's trials in all, and the policy that won. `tuned` is by case, row and policy."""

    def cell(searches: dict[str, Any]) -> str:
        winner = min(searches, key=lambda policy: searches[policy].get("energy_j", math.inf))
        trials = sum(search["trials"] for search in searches.values())
        return f"{trials}" if winner == FIXED else f"{trials}, `{winner}`"

    rivals = (STOCK, CODEC, FIXED)
    print_table(
        ["Trials, and the winner", *(LABELS[row] for row in rivals)],
        [
            [f"`{case}`", *(cell(rows[r]) if r in rows else "" for r in rivals)]
            for case, rows in tuned.items()
        ],
    )


def _joules(runs: Summaries) -> list[float]:
    return [spent(run)[1] for run in runs]


def _by_seed(runs: Summaries) -> dict[int, float]:
    """Every row starts at the same seed, though one may stop sooner."""
    return dict(enumerate(_joules(runs)))


def _mean_j(runs: Summaries) -> float:
    return statistics.fmean(_joules(runs))


def _bound(runs: Summaries) -> str:
    """A run that missed counts with all that it spent, so the mean is then a lower bound."""
    return "" if all(run["reached"] for run in runs) else "≥ "


def _spread(runs: Summaries | None) -> str:
    if not runs:
        return ""
    mean, low, high = (
        f"{float(f'{j:.3g}'):,.0f}" for j in (_mean_j(runs), min(_joules(runs)), max(_joules(runs)))
    )
    return f"{_bound(runs)}{mean} J ({low}–{high})"


def _arrivals(case: str, runs: Summaries | None) -> str:
    if not runs:
        return ""
    times_s = [spent(run)[0] for run in runs if run["reached"]]
    late = sum(time_s > load_scenario(case).targets.within_s for time_s in times_s)
    mean = f", {statistics.fmean(times_s):.3g} s" if times_s else ""
    return f"{len(times_s)} of {len(runs)}{mean}" + (f" ({late} late)" if late else "")


def plot(results: Results, path: Path) -> None:
    """Draw each seed, and each mean, in one band for each task."""
    colours = dict(zip(LABELS, (COLOURS[1], COLOURS[4], GREY, COLOURS[0]), strict=True))
    with styled():
        figure = Figure(figsize=(7.2, 1 + 0.62 * len(results)), layout="constrained")
        axes = figure.subplots()
        for place, (row, label) in enumerate(LABELS.items()):
            for band, rows in enumerate(results.values()):
                if runs := rows.get(row):
                    height, colour = band + 0.2 * (place - 1.5), colours[row]
                    axes.plot(_joules(runs), [height] * len(runs), "|", color=colour, markersize=5, alpha=0.7)
                    axes.plot(_mean_j(runs), height, color=colour, **_DOT)
            axes.plot([], [], color=colours[row], label=label.replace("`", ""), **_DOT)
        axes.set(
            xscale="log", xlabel="Modelled energy to the target, all counted (dots: means; ticks: seeds)"
        )
        axes.set_yticks(range(len(results)), list(results))
        axes.set_yticks([band + 0.5 for band in range(len(results) - 1)], minor=True)
        axes.set_ylim(len(results) - 0.5, -0.5)
        axes.tick_params(axis="y", which="both", length=0)
        axes.grid(False, axis="y")
        axes.grid(True, axis="y", which="minor")
        with_unit(axes.xaxis, "J")
        figure.legend(loc="outside upper center", ncols=len(LABELS))
        figure.savefig(path)
