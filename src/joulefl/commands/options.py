"""Arguments and options that several commands share."""

import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from joulefl.core.scenario import Scenario

ScenarioArgument = Annotated[str, typer.Argument(metavar="SCENARIO", help="A TOML file or a preset.")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change one setting. May be repeated.")
]
SeedOption = Annotated[int | None, typer.Option(help="The seed, in the place of run.seed.")]
OutOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The run folder. Default: a new one in runs/.")
]
ResumeOption = Annotated[bool, typer.Option("--resume", help="Continue from the run folder's checkpoint.")]
TensorBoardOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Also write TensorBoard's event files here.")
]
CredentialsOption = Annotated[
    Path, typer.Option(metavar="DIR", help="This service's or device's own folder from `joulefl provision`.")
]


def scenario_from(source: str, assignments: list[str] | None = None, seed: int | None = None) -> "Scenario":
    """Return the scenario that a command line describes."""
    from joulefl.core.loader import load_scenario, parse_overrides

    return load_scenario(source, parse_overrides(assignments or ()), seed)


def stop_on_sigterm() -> None:
    """Let `docker stop` and systemd act like Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
