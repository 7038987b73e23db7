"""What a reproduced figure consists of, and the drawing and checking that figures share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import pandas as pd
from matplotlib.axes import Axes

from joulefl.lab.figures.runs import Runs, Setup
from joulefl.lab.plot_style import LIMIT, with_unit

#: A mean latency this far above its limit still counts as keeping it.
LATENCY_TOLERANCE = 0.05
#: The last part of a run, which counts as its steady state.
STEADY_SHARE = 1 / 3


@dataclass(frozen=True)
class Claim:
    """Something that a paper says of a figure, and what the runs say."""

    statement: str
    held: bool
    evidence: str


@dataclass(frozen=True)
class PaperFigure:
    """A figure. `draw` and `claims` see nothing but the table that is saved as its CSV."""

    title: str
    setup: Setup
    table: Callable[[Runs, Setup], pd.DataFrame]
    panels: int
    draw: Callable[[pd.DataFrame, Sequence[Axes]], None]
    claims: Callable[[pd.DataFrame], list[Claim]]


def curves(table: pd.DataFrame) -> Iterable[tuple[str, pd.DataFrame]]:
    """Yield each label with its rows, in the table's order."""
    return ((str(label), rows) for label, rows in table.groupby("label", sort=False))


def plot(
    axes: Axes, table: pd.DataFrame, x: tuple[str, str, str], y: tuple[str, str, str], **style: object
) -> None:
    """Draw a line for each label, broken where values are missing.

    `x` and `y` are a column, the axis's title, and its unit.
    """
    for label, rows in curves(table):
        axes.plot(rows[x[0]], rows[y[0]], label=label, **style)  # type: ignore[arg-type]
    axes.set(xlabel=x[1], ylabel=y[1])
    with_unit(axes.xaxis, x[2])
    with_unit(axes.yaxis, y[2])


def plot_limits(axes: Axes, table: pd.DataFrame, column: str) -> None:
    """Draw each label's target or limit against the round."""
    for _, rows in curves(table):
        axes.plot(rows["round"], rows[column], **LIMIT)


def last_part(rows: pd.DataFrame, share: float) -> pd.DataFrame:
    """Return the rows in the last `share` of their rounds."""
    first, last = rows["round"].min(), rows["round"].max()
    return rows[rows["round"] >= last - share * (last - first)]


def listed(values: pd.Series, form: str) -> str:
    """Return ``label: value; label: value``, with each value in the format `form`."""
    return "; ".join(f"{label}: {form.format(value)}" for label, value in values.items())


def falls(values: Iterable[float]) -> bool:
    """Return whether each value is below the one before it. A missing value fails."""
    series = pd.Series(list(values), dtype=float)
    return bool(series.notna().all() and (series.diff().iloc[1:] < 0).all())


def latency_claim(table: pd.DataFrame) -> Claim:
    """Check each label's mean latency over its rounds, of which `busy` is the share that was not empty."""
    sums = table.assign(
        total_s=table["latency_s"] * table["busy"], allowed_s=table["latency_limit_s"] * table["busy"]
    )
    sums = sums.groupby("label", sort=False)[["total_s", "allowed_s", "busy"]].sum()
    held = bool((sums["total_s"] <= (1 + LATENCY_TOLERANCE) * sums["allowed_s"]).all())
    mean_ms = 1e3 * sums["total_s"] / sums["busy"]
    return Claim("The mean latency keeps its limit, within 5%", held, listed(mean_ms, "{:.1f} ms"))


def by_round(rounds: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """Return the mean over the seeds of each label's rounds, with what `latency_claim` needs."""
    rounds = rounds.assign(busy=rounds["devices"] > 0)
    groups = rounds.groupby(["label", "round"], sort=False)
    means = groups[["target", *columns, "latency_s", "latency_limit_s", "busy"]].mean()
    return means.assign(runs=groups.size()).reset_index()
