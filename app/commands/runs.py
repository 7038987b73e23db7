"""The commands run and init."""

import typer

app = typer.Typer()
