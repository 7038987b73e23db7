"""The commands compare, sweep and report."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def report(folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to report on.")]) -> None:
    """Rewrite report.html for a run, a comparison or a sweep, finished or not."""
    from joulefl.lab.report import write_report

    print(write_report(folder))
