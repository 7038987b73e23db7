"""`joulefl export`."""

from pathlib import Path
from typing import Annotated

import typer

from joulefl.core.errors import InputError

app = typer.Typer()


@app.command()
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder. The run need not have finished.")],
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="The file to write.")],
    task: Annotated[
        str | None, typer.Option(metavar="FILE.py:NAME", help="Your copy of the run's task.factory.")
    ] = None,
    data_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The task's data, or one device's, if it has moved.")
    ] = None,
    accept_changes: Annotated[
        bool, typer.Option("--accept-changes", help="Go on although the task differs from the run's.")
    ] = False,
) -> None:
    """Write a run's model as ONNX, checked against torch."""
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"--out {out}: name a file in a folder that exists")
    from joulefl.lab.onnx_export import export_onnx
    from joulefl.lab.stored_model import open_model

    difference = export_onnx(open_model(run, task, accept_changes, data_dir), run, out)
    typer.echo(f"Wrote {out}. In onnxruntime its outputs are within {difference:.1g} of torch's.")
