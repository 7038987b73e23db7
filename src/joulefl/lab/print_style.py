"""Figures and tables for a paper: PDFs as wide as a column, and LaTeX."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from joulefl.core.files import write_atomically
from joulefl.lab.plot_style import styled

#: A column of IEEE's two-column templates.
COLUMN_IN = 3.5

_PRINT: dict[Any, Any] = {
    "font.size": 8,
    "legend.fontsize": 7.5,
    "lines.linewidth": 1.1,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts, which are matplotlib's default.
    "savefig.dpi": 600,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
}
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[*`'"}  # These mean something after \\, or in pairs.
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "|": r"\textbar{}"}
    | {"<": "$<$", ">": "$>$", "≥": r"$\geq$", "≤": r"$\leq$", "×": r"$\times$", "−": "$-$", "–": "--"}
    | {"→": r"$\to$", "α": r"$\alpha$", "ᾱ": r"$\bar\alpha$", "Ḡ": r"$\bar G$", "µ": r"$\mu$"}
    | {"\n": " ", "\r": " ", "…": r"\ldots{}"}
)


@contextmanager
def column_figure(path: Path, height_in: float = 2.4, width_in: float = COLUMN_IN) -> Iterator[Figure]:
    """Yield a figure to draw on, and then write it as a PDF of exactly this size, the same on every run."""
    with styled(), matplotlib.rc_context(_PRINT):
        figure = Figure(figsize=(width_in, height_in), layout="constrained")
        yield figure
        pdf = io.BytesIO()
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    write_atomically(path, pdf.getvalue())


def latex_text(text: str) -> str:
    r"""Return LaTeX that prints this text.

    >>> print(latex_text("top_k & 5%: -40 dB"))
    top\_k \& 5\%: $-$40 dB
    """
    return re.sub(r"(?<![\w-])-(?=\d)", "−", text).translate(_LATEX)


def latex_table(table: Sequence[Sequence[str]], text_columns: int = 1, notes: Sequence[str] = ()) -> str:
    """Return a `tabular` for the package booktabs. The first row has the headings; notes become comments."""
    heading, *rows = (" & ".join(map(latex_text, row)) + r" \\" for row in table)
    columns = "l" * text_columns + "r" * (len(table[0]) - text_columns)
    comments = [f"% {' '.join(note.split())}" for note in (r"Needs \usepackage{booktabs}.", *notes)]
    body = [r"\toprule", heading, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*comments, rf"\begin{{tabular}}{{{columns}}}", *body, r"\end{tabular}", ""])
