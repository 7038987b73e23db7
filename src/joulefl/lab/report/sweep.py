"""The report of a comparison or a sweep, with its tables and its figures for print."""

from pathlib import Path

from matplotlib.figure import Figure

from joulefl.lab.plot_style import styled
from joulefl.lab.print_style import column_figure
from joulefl.lab.report.page import Chart, chart, write_page
from joulefl.lab.report.sweep_plots import Plot, sweep_plots
from joulefl.lab.sweep import tables
from joulefl.lab.sweep.results import Results

FIGURES = "figures"


def write_sweep_report(results: Results) -> Path:
    """Write the tables, the PDF figures and the report, and return the report's path."""
    tables.write_tables(results)
    plots = list(sweep_plots(results))
    _write_figures(results.folder / FIGURES, plots)
    with styled():
        charts = [_for_screen(plot) for plot in plots]
    return write_page(
        results.folder,
        "sweep.html",
        results=results,
        verdicts=tables.verdicts(results),
        main_table=tables.main_table(results),
        notes=tables.notes(results),
        bill_table=tables.bill_table(results),
        charts=charts,
    )


def _for_screen(plot: Plot) -> Chart:
    figure = Figure(figsize=(11.2, plot.height_in + 1.2), layout="constrained")
    plot.draw(axes := figure.add_subplot())
    if labels := axes.get_legend_handles_labels()[1]:
        figure.legend(loc="outside right upper")
        legend_in = sum(0.22 + 0.16 * label.count("\n") for label in labels)
        figure.set_figheight(max(figure.get_figheight(), legend_in + 0.2))
    return chart(axes, plot.title, plot.caption, legend=False)


def _write_figures(folder: Path, plots: list[Plot]) -> None:
    """Figures of an earlier command go, since they show other rows or seeds."""
    folder.mkdir(exist_ok=True)
    for plot in plots:
        with column_figure(folder / f"{plot.name}.pdf", plot.height_in) as figure:
            plot.draw(axes := figure.add_subplot())
            if labels := axes.get_legend_handles_labels()[1]:
                longest = max(len(line) for label in labels for line in label.split("\n"))
                columns = min(max(56 // (longest + 7), 1), len(labels))
                legend = figure.legend(loc="outside upper center", ncols=columns, columnspacing=1.2)
                figure.set_figheight(plot.height_in + legend.get_window_extent().height / figure.dpi)
    for stale in {*folder.glob("*-against-*.pdf")} - {folder / f"{plot.name}.pdf" for plot in plots}:
        stale.unlink()
