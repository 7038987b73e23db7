"""The charts of one run."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike, NDArray

from joulefl.core.metric import Metric
from joulefl.core.scenario import Scenario
from joulefl.lab.plot_style import COLOURS, GREY, INK, LIMIT, PART_COLOURS, metric_label, with_unit
from joulefl.lab.report.digest import MAX_ROWS, Digest, Score
from joulefl.lab.report.page import Chart, chart, new_axes
from joulefl.server.runs.record import PARTS

_MAX_NAMED_ROWS = 30
_MAX_QUEUES, _QUEUES_IN_A_ROW = 8, 4
_NAMED_BATTERIES = 3
#: What each queue of the built-in policies keeps to.
_QUEUE_MEANINGS = {"Z": "latency", "Q": "accuracy", "Y": "pace", "F": "fair shares", "B": "batteries"}


def run_charts(digest: Digest, metric: Metric, scenario: Scenario) -> Iterator[Chart]:
    """Yield each chart for which the run has data."""
    worked = digest.total("worked_rounds")
    if digest.scores:
        yield _against_time(digest, metric, scenario.targets.within_s)
        yield _against_energy(digest, metric)
    if digest.spans:
        yield _power(digest)
        yield _taking_part(digest)
    if worked:
        yield _latency(digest)
    if any(span.charge_shares for span in digest.spans):
        yield _batteries(digest)
    if any(usage.metered for usage in digest.devices.values()):
        yield _measured(digest)
    if any(span.last.queues for span in digest.spans):
        yield _queues(digest, {} if ":" in scenario.policy.name else _QUEUE_MEANINGS)
    if worked:
        yield _chosen(digest)


def _ratio(top: ArrayLike, bottom: ArrayLike) -> NDArray[np.float64]:
    """Divide, leaving a gap in the curve where there is nothing to divide by."""
    return np.divide(top, np.where(np.greater(bottom, 0), bottom, np.nan))


def _edges(digest: Digest) -> list[float]:
    """Return where each span starts and ends on an axis of rounds."""
    return [0.5, *(span.last.round + 0.5 for span in digest.spans)]


def _corners(digest: Digest) -> NDArray[np.float64]:
    """Return each span's start and end in turn, for values that are drawn as steps."""
    return np.repeat(_edges(digest), 2)[1:-1]


def _round_axes(digest: Digest, y_label: str, *, wide: bool = False, height_in: float = 3.1) -> Axes:
    return _along_rounds(new_axes("Round", y_label, wide=wide, height_in=height_in), digest)


def _along_rounds(axes: Axes, digest: Digest) -> Axes:
    axes.set_xlim(0.5, _edges(digest)[-1])
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return axes


def _steps(axes: Axes, digest: Digest, values: ArrayLike, **style: object) -> None:
    """Draw one value for each span, as wide as the span."""
    axes.plot(_corners(digest), np.repeat(values, 2), **style)  # type: ignore[arg-type]


def _short(name: str, most: int = 15) -> str:
    return name if len(name) <= most else f"…{name[1 - most :]}"


def _score_axes(x_label: str, x: Sequence[float], scores: Sequence[Score], metric: Metric) -> Axes:
    axes = new_axes(x_label, _short(metric_label(metric), 36))
    values = [score.value for score in scores]
    axes.plot(x, values, marker="o" if len(x) < 60 else "", markersize=3, label="Test", zorder=3)
    return axes


def _against_time(digest: Digest, metric: Metric, within_s: float) -> Chart:
    axes = _score_axes("Time", [score.time_s for score in digest.scores], digest.scores, metric)
    estimates = [span.estimate for span in digest.spans if span.estimate]
    validations = [span.validation for span in digest.spans if span.validation]
    for label, scores, colour in ("Estimate", estimates, COLOURS[4]), ("Validation", validations, COLOURS[2]):
        if scores:
            points = [score.time_s for score in scores], [score.value for score in scores]
            axes.plot(
                *points, marker="." if len(scores) < 20 else "", color=colour, linewidth=0.8, label=label
            )
    targets = np.array([span.last.target for span in (digest.spans[0], *digest.spans)], float)
    if not np.isnan(targets).all():
        times_s = [0, *(span.last.time_s for span in digest.spans)]
        axes.plot(times_s, targets, drawstyle="steps-pre", label="Target", **LIMIT)
    if within_s <= 1.5 * digest.time_s:
        axes.axvline(within_s, label="Deadline", color=INK, linestyle=":", linewidth=1)
    axes.set_xlim(left=0)
    with_unit(axes.xaxis, "s")
    caption = "Policies see only the estimate, never the test data. " if estimates else ""
    if len({score.samples for score in digest.scores}) > 1:
        caption += "A model that plainly misses the target is scored on fewer test samples."
    return chart(axes, f"Test {metric.name} against time", caption)


def _against_energy(digest: Digest, metric: Metric) -> Chart:
    axes = _score_axes("Energy", [score.energy_j for score in digest.scores], digest.scores, metric)
    if (target := digest.spans[-1].last.target) is not None:
        axes.axhline(target, label="Target", **LIMIT)
    axes.set_xlim(left=0)
    with_unit(axes.xaxis, "J")
    return chart(axes, f"Test {metric.name} against energy", "The whole bill so far.")


def _latency(digest: Digest) -> Chart:
    axes, spans = _round_axes(digest, "Latency"), digest.spans
    sums_s, worked = np.array([(span.sums.latency_s, span.sums.worked_rounds) for span in spans]).T
    style = {"color": COLOURS[5], "linewidth": 1}
    if digest.rounds_per_span == 1:
        _steps(axes, digest, _ratio(sums_s, worked), label="Each round", **style)
    else:
        low_s, high_s = np.repeat([(s.latency_min_s, s.latency_max_s) for s in spans], 2, axis=0).T
        rounds = _corners(digest)
        axes.fill_between(rounds, low_s, high_s, color=COLOURS[5], alpha=0.45, linewidth=0, label="Range")
    axes.plot(_edges(digest)[1:], _ratio(sums_s.cumsum(), worked.cumsum()), label="Mean so far")
    _steps(axes, digest, [span.last.latency_limit_s for span in spans], label="Limit on the mean", **LIMIT)
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    with_unit(axes.yaxis, "s")
    empty = digest.total("lines") - digest.total("worked_rounds")
    return chart(
        axes, "Latency against its limit", f"Empty rounds ({empty:,}) are left out." if empty else ""
    )


def _power(digest: Digest) -> Chart:
    axes = _round_axes(digest, "Power")
    energies_j = np.array([[span.parts_j[part] for span in digest.spans] for part in PARTS])
    powers_w = np.nan_to_num(_ratio(energies_j, [span.sums.duration_s for span in digest.spans]))
    if used := [index for index, row in enumerate(powers_w) if row.any()]:
        axes.stackplot(
            _corners(digest),
            np.repeat(powers_w[used], 2, axis=1),
            labels=[PARTS[index] for index in used],
            colors=[PART_COLOURS[PARTS[index]] for index in used],
            linewidth=0,
        )
    axes.set_ylim(bottom=0)
    with_unit(axes.yaxis, "W")
    return chart(
        axes, "Power by part", "Stacked: each part's energy over the round's time, waiting included."
    )


def _taking_part(digest: Digest) -> Chart:
    axes = _round_axes(digest, "Devices")
    counts = [(s.sums.online, sum(s.uploads), sum(s.failures)) for s in digest.spans]
    online, chosen, failed = _ratio(np.transpose(counts), [span.sums.lines for span in digest.spans])
    _steps(axes, digest, online, label="Online", color=GREY)
    _steps(axes, digest, chosen, label="Chosen", color=COLOURS[0], linewidth=1.2)
    if failed.any():
        _steps(axes, digest, failed, label="Failed", color=COLOURS[1], linewidth=1.2)
    axes.set_ylim(0, 1.08 * len(digest.devices))
    axes.locator_params("y", integer=True)
    return chart(axes, "Devices in each round", "")


def _queues(digest: Digest, meanings: dict[str, str]) -> Chart:
    """Queues have units of their own, so each gets its own axes."""
    names = list(dict.fromkeys(name for span in digest.spans for name in span.last.queues))
    shown = names[:_MAX_QUEUES]
    rows = math.ceil(len(shown) / _QUEUES_IN_A_ROW)
    columns, figure = math.ceil(len(shown) / rows), Figure(figsize=(11.2, 2.2 * rows))
    for index, name in enumerate(shown):
        row, column = divmod(index, columns)
        left, width = column / columns + 0.068, 1 / columns - 0.085
        axes = figure.add_axes((left, (rows - row - 0.78) / rows, width, 0.64 / rows), xlabel="Round")
        _along_rounds(axes, digest).locator_params(nbins=3, steps=[1, 2, 5, 10])
        title = f"{name}: {meanings[name]}" if name in meanings else _short(name, 24)
        axes.set_title(title, loc="left", size="medium", y=1.0)
        values = np.array([span.last.queues.get(name) for span in digest.spans], dtype=float)
        _steps(axes, digest, values, linewidth=1.2)
        axes.yaxis.set_major_formatter("{x:.4g}")
    rest = f" The log has {len(names) - _MAX_QUEUES} more." if len(names) > _MAX_QUEUES else ""
    return chart(axes, "Virtual queues", f"A queue grows while its constraint is broken.{rest}")


def _batteries(digest: Digest) -> Chart:
    axes, spans = _round_axes(digest, "Charge"), digest.spans
    names = dict.fromkeys(name for span in spans for name in span.charge_shares)
    shares = {name: np.array([span.charge_shares.get(name) for span in spans], float) for name in names}
    lowest_first = sorted(shares, key=lambda name: np.nanmin(shares[name]))
    for rank, name in enumerate(lowest_first[:MAX_ROWS]):
        style: dict[str, Any] = {"color": GREY, "linewidth": 0.7}
        if rank < _NAMED_BATTERIES:
            style = {"color": COLOURS[rank], "label": _short(name), "zorder": 3}
        axes.plot(_edges(digest)[1:], shares[name], **style)
    axes.set_ylim(0, 1.04)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return chart(axes, "Batteries", "Each charge over its capacity. Those that fell lowest are named.")


def _measured(digest: Digest) -> Chart:
    axes = _round_axes(digest, "Energy so far")
    sums_j = np.cumsum([(0, 0), *((s.sums.measured_j, s.sums.modelled_j) for s in digest.spans)], axis=0)
    axes.plot(_edges(digest), sums_j, label=["Measured", "Modelled"])
    axes.set_ylim(bottom=0)
    with_unit(axes.yaxis, "J")
    caption = "The devices' work and idling, for as long as their meters ran."
    return chart(axes, "Measured beside modelled energy", caption)


def _chosen(digest: Digest) -> Chart:
    sums = np.array([(span.uploads, span.bits, span.failures) for span in digest.spans])
    uploads, bits, failures = sums.transpose(1, 2, 0)  # Each is [row of devices, span].
    names, rows, edges = list(digest.devices), len(uploads), np.array(_edges(digest))
    height_in = 1.1 + 0.16 * min(max(rows, 6), _MAX_NAMED_ROWS)
    axes = _round_axes(digest, "", wide=True, height_in=height_in)
    bits, share = _ratio(bits, uploads), uploads / [span.sums.lines for span in digest.spans]
    # A log may lack rounds, so spans can differ in width: each column shows the span that it is in.
    at = np.searchsorted(edges[1:], np.arange(1, digest.rounds + 1, digest.rounds_per_span))
    # The top keeps clear of the palest yellow, which would read as "not chosen".
    colours = ScalarMappable(Normalize(0, 1.15 * np.nanmax(bits)), "viridis")
    cells = colours.to_rgba(bits)
    cells[..., 3] = np.where(share > 0, 0.15 + 0.85 * share / share.max(), 0)
    axes.imshow(
        cells[:, at],
        aspect="auto",
        interpolation="none",
        extent=(0.5, 0.5 + len(at) * digest.rounds_per_span, rows - 0.5, -0.5),
    )
    row, span = failures.nonzero()
    if len(row):
        middles = (edges[span] + edges[span + 1]) / 2
        size = 5 if len(row) < 300 else 2
        style = {"color": COLOURS[1], "markersize": size, "rasterized": len(row) > 2000}
        axes.plot(middles, row, "x", label="Gradient dropped", **style)  # type: ignore[arg-type]
    ticks = range(0, rows, 1 if rows <= _MAX_NAMED_ROWS else rows // 10)
    labels = [names[tick * digest.devices_per_row] for tick in ticks]
    axes.set_yticks(ticks, [_short(label) for label in labels], fontsize=8.5)
    axes.grid(False)
    box = axes.get_position()
    axes.set_position((0.1, box.y0, 0.81, box.height))
    bar = axes.figure.colorbar(colours, axes.inset_axes((1.015, 0, 0.015, 1)), ticks=MaxNLocator(5))
    bar.set_label("Bits a weight", color=INK)
    caption = "White: not chosen."
    if digest.devices_per_row > 1:
        caption += f" Each row holds {digest.devices_per_row} devices."
    if digest.devices_per_row * digest.rounds_per_span > 1:
        caption += " The paler a cell, the less often its devices were chosen."
    return chart(axes, "Who was chosen, with how many bits", caption)
