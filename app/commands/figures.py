"""The commands reproduce."""

import typer

app = typer.Typer()
