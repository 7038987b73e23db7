"""The charts of one run."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike, NDArray

from joulefl.lab.plot_style import COLOURS, GREY, INK, LIMIT, with_unit
from joulefl.lab.report.digest import COMPONENTS, Digest, Score
from joulefl.lab.report.metric import Metric
from joulefl.lab.report.page import Chart, chart, new_axes

_MAX_NAMED_ROWS = 30
_MAX_QUEUES = 6


def run_charts(digest: Digest, metric: Metric, within_s: float) -> Iterator[Chart]:
    """Yield each chart for which the run has data."""
    if digest.scores:
        yield _against_time(digest, metric, within_s)
        yield _against_energy(digest, metric)
    if digest.worked_rounds:
        yield _latency(digest)
    if digest.spans:
        yield _power(digest)
        yield _taking_part(digest)
    if any(span.last.queues for span in digest.spans):
        yield _queues(digest)
    if any(usage.metered_uploads for usage in digest.devices.values()):
        yield _measured(digest)
    if digest.worked_rounds:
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
    axes = new_axes("Round", y_label, wide=wide, height_in=height_in)
    axes.set_xlim(0.5, _edges(digest)[-1])
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    return axes


def _steps(axes: Axes, digest: Digest, values: ArrayLike, **style: object) -> None:
    """Draw one value for each span, as wide as the span."""
    axes.plot(_corners(digest), np.repeat(values, 2), **style)  # type: ignore[arg-type]


def _curve(axes: Axes, x: Sequence[float], scores: Sequence[Score], metric: Metric) -> None:
    values = [score.value * metric.scale for score in scores]
    axes.plot(x, values, marker="o" if len(x) < 60 else "", markersize=3, label=metric.title, zorder=3)


def _against_time(digest: Digest, metric: Metric, within_s: float) -> Chart:
    axes = new_axes("Time", metric.label)
    _curve(axes, [score.time_s for score in digest.scores], digest.scores, metric)
    if estimates := [span.estimate for span in digest.spans if span.estimate]:
        values = [estimate.value * metric.scale for estimate in estimates]
        axes.plot([e.time_s for e in estimates], values, color=COLOURS[4], linewidth=1, label="Estimate")
    targets = [span.last.target * metric.scale for span in (digest.spans[0], *digest.spans)]
    times_s = [0, *(span.last.time_s for span in digest.spans)]
    axes.plot(times_s, targets, drawstyle="steps-pre", label="Target", **LIMIT)
    if within_s <= 1.5 * digest.time_s:
        axes.axvline(within_s, label="Deadline", color=INK, linestyle=":", linewidth=1)
    axes.set_xlim(left=0)
    with_unit(axes.xaxis, "s")
    caption = "Policies see only the estimate, never the test data. " if estimates else ""
    if len({score.samples for score in digest.scores}) > 1:
        caption += "A model that plainly misses the target is scored on fewer test samples."
    return chart(axes, f"{metric.title} against time", caption)


def _against_energy(digest: Digest, metric: Metric) -> Chart:
    axes = new_axes("Energy", metric.label)
    _curve(axes, [score.energy_j for score in digest.scores], digest.scores, metric)
    axes.axhline(digest.spans[-1].last.target * metric.scale, label="Target", **LIMIT)
    axes.set_xlim(left=0)
    with_unit(axes.xaxis, "J")
    return chart(axes, f"{metric.title} against energy", "The whole system's energy, without validation.")


def _latency(digest: Digest) -> Chart:
    axes, spans = _round_axes(digest, "Latency"), digest.spans
    sums_s, worked = np.array([(span.latency_sum_s, span.worked_rounds) for span in spans]).T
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
    empty = digest.rounds - digest.worked_rounds
    return chart(
        axes, "Latency against its limit", f"Empty rounds ({empty:,}) are left out." if empty else ""
    )


def _power(digest: Digest) -> Chart:
    axes = _round_axes(digest, "Power")
    energies_j = np.array([span.components_j for span in digest.spans]).T
    powers_w = np.nan_to_num(_ratio(energies_j, [span.duration_s for span in digest.spans]))
    if used := [index for index, row in enumerate(powers_w) if row.any()]:
        axes.stackplot(
            _corners(digest),
            np.repeat(powers_w[used], 2, axis=1),
            labels=[COMPONENTS[index] for index in used],
            colors=[COLOURS[index] for index in used],
            linewidth=0,
        )
    axes.set_ylim(bottom=0)
    with_unit(axes.yaxis, "W")
    return chart(axes, "Power by component", "Stacked: each component's energy over the round's length.")


def _taking_part(digest: Digest) -> Chart:
    axes = _round_axes(digest, "Devices")
    counts = [(s.online, s.usage.uploads, s.usage.failures) for s in digest.spans]
    online, chosen, failed = _ratio(np.transpose(counts), [span.rounds for span in digest.spans])
    _steps(axes, digest, online, label="Online", color=GREY)
    _steps(axes, digest, chosen, label="Chosen", color=COLOURS[0], linewidth=1.2)
    if failed.any():
        _steps(axes, digest, failed, label="Failed", color=COLOURS[1], linewidth=1.2)
    axes.set_ylim(0, 1.08 * len(digest.devices))
    axes.locator_params("y", integer=True)
    return chart(axes, "Devices in each round", "")


def _queues(digest: Digest) -> Chart:
    """Queues have units of their own, so each is drawn as a share of its peak."""
    axes = _round_axes(digest, "Share of its peak")
    names = list(dict.fromkeys(name for span in digest.spans for name in span.last.queues))
    peaks = []
    for name in names[:_MAX_QUEUES]:
        values = np.array([span.last.queues.get(name) for span in digest.spans], dtype=float)
        peak = np.abs(np.nan_to_num(values)).max()
        _steps(axes, digest, values / (peak or 1), label=f" {name}", linewidth=1.2)  # "_x" would be hidden.
        peaks.append(f"{name} {peak:.3g}")
    rest = f" The log has {len(names) - _MAX_QUEUES} more." if len(names) > _MAX_QUEUES else ""
    caption = (
        "A queue grows while its constraint is broken; docs/policies.md and docs/papers.md name each. "
        f"Peaks: {', '.join(peaks)}.{rest}"
    )
    return chart(axes, "Virtual queues", caption)


def _measured(digest: Digest) -> Chart:
    axes = _round_axes(digest, "Energy so far")
    sums_j = np.cumsum([(0, 0), *((s.usage.measured_j, s.usage.modelled_j) for s in digest.spans)], axis=0)
    axes.plot(_edges(digest), sums_j, label=["Measured", "Modelled"])
    axes.set_ylim(bottom=0)
    with_unit(axes.yaxis, "J")
    caption = "The devices' work and idling, for as long as their meters ran."
    return chart(axes, "Measured beside modelled energy", caption)


def _chosen(digest: Digest) -> Chart:
    names, rows = list(digest.devices), len(digest.cell_uploads)
    height_in = 1.1 + 0.16 * min(max(rows, 6), _MAX_NAMED_ROWS)
    axes = _round_axes(digest, "", wide=True, height_in=height_in)
    bits = _ratio(digest.cell_bits, digest.cell_uploads)
    share = _ratio(digest.cell_uploads, digest.devices_per_row * np.array([s.rounds for s in digest.spans]))
    image = axes.imshow(
        bits,
        alpha=np.where(share > 0, 0.25 + 0.75 * share / share.max(), 0),
        cmap="viridis",
        vmin=0,
        vmax=1.15 * np.nanmax(bits),  # Keeps clear of the palest yellow, which would read as "not chosen".
        aspect="auto",
        interpolation="none",
        extent=(0.5, 0.5 + len(digest.spans) * digest.rounds_per_span, rows - 0.5, -0.5),
    )
    row, span = digest.cell_failures.nonzero()
    if len(row):
        middles = np.array(_edges(digest))[span] + digest.rounds_per_span / 2
        size = 5 if len(row) < 300 else 2
        style = {"color": COLOURS[1], "markersize": size, "rasterized": len(row) > 2000}
        axes.plot(middles, row, "x", label="Gradient dropped", **style)  # type: ignore[arg-type]
    ticks = range(0, rows, 1 if rows <= _MAX_NAMED_ROWS else rows // 10)
    labels = [names[tick * digest.devices_per_row] for tick in ticks]
    axes.set_yticks(
        ticks, [label if len(label) < 16 else f"…{label[-14:]}" for label in labels], fontsize=8.5
    )
    axes.grid(False)
    box = axes.get_position()
    axes.set_position((0.1, box.y0, 0.81, box.height))
    bar = axes.figure.colorbar(image, axes.inset_axes((1.015, 0, 0.015, 1)), ticks=MaxNLocator(5))
    bar.set_label("Bits a weight", color=INK)
    caption = "White: not chosen."
    if digest.devices_per_row > 1:
        caption += f" Each row holds {digest.devices_per_row} devices."
    if digest.devices_per_row * digest.rounds_per_span > 1:
        caption += " The paler a cell, the less often its devices were chosen."
    return chart(axes, "Who was chosen, with how many bits", caption)
