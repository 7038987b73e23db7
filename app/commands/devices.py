"""The commands doctor and calibrate, and the hardware options that they share with client."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()

ClockOption = Annotated[
    bool | None,
    typer.Option("--clock/--no-clock", help="Set the processor's clock. Default: only on a Raspberry Pi."),
]
MeterOption = Annotated[
    str | None,
    typer.Option(
        metavar="KIND",
        help="Measure energy: pmic, ina219, ina226, ina260, rapl, or 'command:PROGRAM ARGUMENTS' that prints "
        "watts.",
    ),
]
SystemRootOption = Annotated[
    Path,
    typer.Option(metavar="DIR", exists=True, file_okay=False, help="Where to find sys/ and proc/."),
]
