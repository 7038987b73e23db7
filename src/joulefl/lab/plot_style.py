"""One look for every plot: reports, reproduced figures and results."""

from contextlib import AbstractContextManager
from typing import Any

import matplotlib
from matplotlib.axis import Axis
from matplotlib.rcsetup import cycler
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullFormatter

#: Okabe and Ito's palette, which colour-blind readers can tell apart, then two of Paul Tol's colours.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#882255")
INK, GREY = "#30363d", "#9aa3ad"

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
