"""The commands provision, emulator, server and client."""

import typer

app = typer.Typer()
