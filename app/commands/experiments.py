"""The commands compare, sweep and report."""

import typer

app = typer.Typer()
