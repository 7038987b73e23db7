"""What both kinds of report are made of: charts as inline SVG, in a template that escapes all other text."""

import io
import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from joulefl.core.files import write_atomically
from joulefl.lab.plot_style import metric_label, quantity
from joulefl.server.callbacks import wording
from joulefl.server.runs.folder import REPORT


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    svg: Markup
    wide: bool


def new_axes(x_label: str, y_label: str, *, wide: bool = False, height_in: float = 3.1) -> Axes:
    """Return the axes of a new chart. Margins are fixed, as fitting them would double a report's time."""
    width_in = 11.2 if wide else 5.4
    figure = Figure(figsize=(width_in, height_in))
    left, bottom, top = 0.85 / width_in, 0.5 / height_in, 0.5 / height_in
    axes = figure.add_axes((left, bottom, 1 - left - 0.25 / width_in, 1 - bottom - top))
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_locator(MaxNLocator(10 if wide else 6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    return axes


def chart(axes: Axes, title: str, caption: str, *, legend: bool = True) -> Chart:
    """Finish a chart, with its legend in one or two rows above it."""
    if legend and (count := len(axes.get_legend_handles_labels()[0])):
        spacing: dict[str, Any] = {"borderaxespad": 0, "columnspacing": 1.1, "handletextpad": 0.5}
        columns = count if count <= 4 else math.ceil(count / 2)
        axes.legend(
            loc="lower left", bbox_to_anchor=(-0.02, 1.01), ncols=columns, handlelength=1.4, **spacing
        )
    figure = axes.get_figure(root=True)
    assert figure is not None
    text = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text, in its own fonts.
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    return Chart(title, caption, Markup(svg[svg.index("<svg") :]), wide=figure.get_figwidth() > 6)


def write_page(folder: Path, template: str, **values: Any) -> Path:
    """Fill a template, write it as the folder's report, and return the path."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["si"] = lambda value, unit: "–" if value is None else quantity(value, unit)
    environment.filters["count"] = "{:,}".format
    environment.filters |= {"score": wording.score_text, "metric_label": metric_label}
    page = environment.get_template(template).render(wording=wording, **values)
    write_atomically(folder / REPORT, page.encode(errors="replace"))
    return folder / REPORT
