"""The commands run and init."""

from pathlib import Path
from typing import Annotated

import typer

from joulefl.commands.options import (
    OutOption,
    ResumeOption,
    ScenarioArgument,
    SeedOption,
    SetOption,
    TensorBoardOption,
    scenario_from,
)
from joulefl.core.errors import InputError
from joulefl.core.files import write_atomically

app = typer.Typer()


@app.command()
def run(
    source: ScenarioArgument = "mnist",
    assignments: SetOption = None,
    seed: SeedOption = None,
    out: OutOption = None,
    resume: ResumeOption = False,
    tensorboard: TensorBoardOption = None,
) -> None:
    """Train in one process, and write a run folder."""
    scenario = scenario_from(source, assignments, seed)
    from joulefl.server.runs.folder import RunFolder, default_folder

    out = out or default_folder(source, scenario, resume)
    RunFolder(out, scenario, resume)  # Refuse a folder before torch's slow import.
    from joulefl.lab import simulation
    from joulefl.server.callbacks.console import ProgressBar, describe

    try:
        with ProgressBar() as bar:
            result = simulation.run(
                scenario, out=out, resume=resume, callbacks=[bar], tensorboard=tensorboard
            )
    except KeyboardInterrupt:
        typer.echo(f"Interrupted. To continue, repeat the command with --resume --out {out}", err=True)
        raise typer.Exit(130) from None
    except OSError as error:
        error.add_note(f"with --resume --out {out}")
        raise
    typer.echo(describe(result.summary, out))


@app.command()
def init(
    preset: Annotated[str | None, typer.Argument(help="The preset to start from. Default: mnist.")] = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")] = Path("scenario.toml"),
    task: Annotated[
        Path | None,
        typer.Option(metavar="FILE.py", help="Also write a task of your own, for the scenario to run."),
    ] = None,
) -> None:
    """Write a commented scenario file to start from."""
    from joulefl.core.describe import commented_scenario
    from joulefl.tasks.template import write_project

    if task:
        if preset:
            raise InputError(
                f"--task writes a scenario of its own: leave out {preset}, and put it in `extends`"
            )
        write_project(task, out)
        typer.echo(f"Wrote {task} and {out}. Edit them, then: joulefl run {out}")
        return
    text = commented_scenario(preset or "mnist")
    if out.exists():
        raise InputError(f"{out} exists already: name another file with --out")
    try:
        write_atomically(out, text.encode())
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
    typer.echo(f"Wrote {out}. Edit it, then: joulefl run {out}")
