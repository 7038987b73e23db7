"""One look for every plot: reports, reproduced figures and results."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import cycle
from typing import Any

import matplotlib
from matplotlib.axis import Axis
from matplotlib.rcsetup import cycler
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullFormatter

from joulefl.core.metric import Metric

#: Okabe and Ito's palette, which colour-blind readers can tell apart, then two of Paul Tol's colours.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#882255")
INK, GREY = "#30363d", "#9aa3ad"
_POLICY_COLOURS = {
    "joule": COLOURS[0],
    "paper": COLOURS[1],
    "fedavg": COLOURS[2],
    "fixed": COLOURS[3],
    "oort": COLOURS[4],
    "fedadam": COLOURS[6],
    "fedprox": "#999933",
    "scaffold": COLOURS[7],
    "equal-rate": COLOURS[5],
    "fixed-sb": "#117733",
    "random-joint": "#aa4499",
}
_OTHER_POLICIES = ("#222222", "#cc3311", "#8c613c", "#44aa99", "#ee3377", "#777777")
#: For the parts of a bill.
PART_COLOURS = {
    "compute": "#4477aa",
    "codec": "#88ccee",
    "uplink": "#ee8866",
    "downlink": "#ddcc77",
    "server": "#44aa99",
    "validation": "#aa4499",
    "test": "#cc6677",
    "idle": "#c4cad1",
    "ris": "#999933",
}

#: How a target or a limit is drawn.
LIMIT: dict[str, Any] = {"color": INK, "linestyle": "--", "linewidth": 1.0}

_STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": GREY,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.labelcolor": INK,
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.family": "sans-serif",
    "font.size": 9.5,
    "grid.color": "#e8ebee",
    "legend.fontsize": 9,
    "legend.frameon": False,
    "lines.linewidth": 1.6,
    "savefig.dpi": 150,
    "svg.fonttype": "none",
    "svg.hashsalt": "joulefl",
    "svg.image_inline": True,
    "text.color": INK,
    "text.parse_math": False,  # Labels hold users' text.
    "text.usetex": False,
    "xtick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.color": GREY,
    "ytick.labelcolor": INK,
}


def styled() -> AbstractContextManager[None]:
    """Return the context in which to make and save a figure."""
    return matplotlib.rc_context(_STYLE)


def policy_colours(names: Iterable[str]) -> dict[str, str]:
    """Return each policy's colour. A built-in one has the same in every plot; users' own take others in turn.

    >>> policy_colours(["mine.py:A", "joule"])["joule"] == policy_colours(["joule"])["joule"]
    True
    """
    others = cycle(_OTHER_POLICIES)
    return {name: _POLICY_COLOURS.get(name) or next(others) for name in dict.fromkeys(names)}


def metric_label(metric: Metric) -> str:
    """Return a metric's name, with its direction if that is not the usual one."""
    return metric.name if metric.higher_is_better else f"{metric.name} (lower is better)"


def quantity(value: float, unit: str) -> str:
    """Return three significant digits and an SI prefix: ``quantity(0.05, "s")`` is ``50 ms``."""
    if unit == "s" and value >= 1000:  # Nobody counts in kiloseconds.
        return f"{value:,.0f} s"
    return EngFormatter(unit)(float(f"{value:.3g}"))


def with_unit(axis: Axis, unit: str = "") -> None:
    """Label an axis's ticks as quantities, or as plain numbers without a `unit`.

    Every logarithmic axis needs this, after its data is drawn: matplotlib's own labels are mathtext.
    """
    if axis.get_scale() == "log":
        low, high = sorted(axis.get_view_interval())
        if high < 300 * low:  # Otherwise decades are enough. Below one decade, the ticks turn linear.
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_minor_formatter(NullFormatter())
    axis.set_major_formatter(EngFormatter(unit) if unit else FuncFormatter(lambda value, _: f"{value:g}"))
