"""Reproduce the papers' figures, and check what the papers claim of them."""

import io
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from joulefl.core.files import write_atomically
from joulefl.lab.figures import accuracy as reproduce_accuracy
from joulefl.lab.figures import lms as reproduce_lms
from joulefl.lab.figures import power as reproduce_power
from joulefl.lab.figures.figure import Claim, PaperFigure
from joulefl.lab.figures.runs import Runs, Settings
from joulefl.lab.plot_style import styled
from joulefl.lab.print_style import column_figure, latex_table
from joulefl.lab.workers import open_workers

log = logging.getLogger(__name__)

FIGURES = dict(sorted((reproduce_lms.FIGURES | reproduce_accuracy.FIGURES | reproduce_power.FIGURES).items()))
#: More than any figure runs at a time.
_MOST_WORKERS = 1000


def reproduce(
    names: Sequence[str],
    out: Path,
    *,
    quick: bool = False,
    overrides: Settings | None = None,
    count: int | None = None,
    jobs: int | None = None,
) -> Iterator[tuple[str, list[Claim]]]:
    """Write each figure in `out`, and yield its name and claims.

    Its files are NAME.csv, NAME.png, NAME.pdf, NAME-claims.md and NAME-claims.tex.
    The runs are kept in `out/runs`, so the same call resumes them, and figures share them.

    Args:
        overrides: Settings by dotted key, on top of the papers'. What a figure varies cannot be changed.
        count: Seeds for each curve or point, in the place of the papers' numbers.
    """
    with open_workers(_MOST_WORKERS, jobs) as workers:
        runs = Runs(out / "runs", workers, overrides or {}, quick, count)
        for name in names:  # A bad setting is refused before any work.
            runs.scenario(FIGURES[name].setup, {})
        for name in names:
            figure, csv = FIGURES[name], out / f"{name}.csv"
            log.info("%s: %s", name, figure.title)
            text = figure.table(runs, figure.setup).to_csv(index=False, float_format="%.6g")
            write_atomically(csv, text.encode())
            table = pd.read_csv(csv)
            draw(figure, table, out / f"{name}.png")
            draw_for_print(figure, table, out / f"{name}.pdf")
            claims = figure.claims(table)
            write_atomically(out / f"{name}-claims.md", claims_table(claims).encode())
            write_atomically(out / f"{name}-claims.tex", claims_latex(claims).encode())
            yield name, claims


def draw(figure: PaperFigure, table: pd.DataFrame, path: Path) -> None:
    """Draw a figure from its table."""
    with styled():
        canvas = Figure(figsize=(2.6 + 2.6 * figure.panels, 3.3), layout="constrained")
        figure.draw(table, canvas.subplots(1, figure.panels, squeeze=False)[0].tolist())
        canvas.suptitle(figure.title)
        image = io.BytesIO()
        canvas.savefig(image, format="png")
    write_atomically(path, image.getvalue())


def draw_for_print(figure: PaperFigure, table: pd.DataFrame, path: Path) -> None:
    """Draw it as wide as a paper's column, with the panels one above the other and no title."""
    with column_figure(path, height_in=0.6 + 1.7 * figure.panels) as canvas:
        figure.draw(table, canvas.subplots(figure.panels, 1, squeeze=False)[:, 0].tolist())


def claims_latex(claims: Sequence[Claim]) -> str:
    """Return the claims as a LaTeX table."""
    rows = [(claim.statement, "held" if claim.held else "failed", claim.evidence) for claim in claims]
    table = latex_table([("Claim", "Result", "Measured"), *rows], text_columns=3)
    return table.replace("{lll}", r"{p{0.36\linewidth}lp{0.36\linewidth}}")  # Its sentences must wrap.


def claims_table(claims: Sequence[Claim]) -> str:
    """Return the claims as a Markdown table."""
    rows = (f"| {c.statement} | {'held' if c.held else '**failed**'} | {c.evidence} |\n" for c in claims)
    return "| Claim | Result | Measured |\n| --- | --- | --- |\n" + "".join(rows)
