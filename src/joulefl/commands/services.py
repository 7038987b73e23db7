"""The commands provision, emulator, server and health."""

import logging
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

from joulefl.commands.options import (
    CredentialsOption,
    OutOption,
    ResumeOption,
    ScenarioArgument,
    SeedOption,
    SetOption,
    TensorBoardOption,
    scenario_from,
    stop_on_sigterm,
)
from joulefl.core.errors import InputError, JouleflError

app = typer.Typer()
log = logging.getLogger(__name__)

ListenOption = Annotated[
    str,
    typer.Option(metavar="HOST:PORT", help="Where to listen. 0.0.0.0 as the host opens it to the network."),
]


@app.command(context_settings={"allow_extra_args": True})
def provision(
    context: typer.Context,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the credentials are kept.")],
    scenario: ScenarioArgument = "mnist",
    host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME...",
            help="Every name or address at which the server or the emulator is dialled. Default: loopback.",
        ),
    ] = None,
    enrol: Annotated[
        bool, typer.Option("--enrol", help="Write a token with which devices enrol, not a folder for each.")
    ] = False,
    add: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Make new credentials for this device. Its earlier ones end."),
    ] = None,
    revoke: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Shut this device out, also of a running server.")
    ] = None,
    assignments: SetOption = None,
) -> None:
    """Make the credentials of the server, the emulator and each device. What exists is kept."""
    if context.args and not host:
        raise InputError(f"unexpected {context.args[0]}: give one scenario, and hosts after --host")
    names = scenario_from(scenario, assignments).devices.all_names
    from joulefl.server.security import provision as provisioning

    hosts = [name for typed in [*(host or ()), *context.args] for name in typed.replace(",", " ").split()]
    provisioning.provision(out, names, hosts, enrol=enrol, add=add or (), revoke=revoke or ())


@app.command()
def emulator(
    credentials: CredentialsOption,
    scenario: ScenarioArgument = "mnist",
    listen: ListenOption = "127.0.0.1:8081",
    assignments: SetOption = None,
    seed: SeedOption = None,
) -> None:
    """Serve channels and bills to a server, until stopped. It opens only the files that SCENARIO names."""
    loaded = scenario_from(scenario, assignments, seed)
    from joulefl.core.connection import split_address
    from joulefl.core.credentials import EMULATOR, load_credentials

    own = load_credentials(credentials, EMULATOR)
    split_address(listen)
    from joulefl.channel_emulator.rpc.service import start_emulator

    stop_on_sigterm()
    service = start_emulator(loaded, listen, own)
    with suppress(KeyboardInterrupt):
        log.info("Listening on %s", listen)
        service.wait_for_termination()
    service.stop(grace=1).wait()


@app.command()
def server(
    credentials: CredentialsOption,
    scenario: ScenarioArgument = "mnist",
    listen: ListenOption = "127.0.0.1:8080",
    emulator: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The emulator. Default: one in this process.")
    ] = None,
    metrics: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics here.")
    ] = None,
    out: OutOption = None,
    resume: ResumeOption = False,
    runs: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Resume the newest run in DIR if it is unfinished, else start one there."
        ),
    ] = None,
    tensorboard: TensorBoardOption = None,
    linger: Annotated[
        float,
        typer.Option(min=0, max=1e9, metavar="SECONDS", help="Keep the metrics up this long after the run."),
    ] = 0,
    assignments: SetOption = None,
    seed: SeedOption = None,
) -> None:
    """Run a scenario on the devices that connect."""
    if runs and (out or resume):
        raise InputError("--runs picks the folder and resumes by itself: leave out --out and --resume")
    loaded = scenario_from(scenario, assignments, seed)
    from joulefl.core.connection import split_address
    from joulefl.core.credentials import SERVER, load_credentials

    own = load_credentials(credentials, SERVER)
    split_address(listen)
    from joulefl.core.loader import parse_overrides
    from joulefl.lab.served import serve
    from joulefl.server.callbacks.base import Callback
    from joulefl.server.callbacks.console import ProgressBar, describe
    from joulefl.server.callbacks.reload import TargetReload
    from joulefl.server.callbacks.tensorboard import TensorBoard
    from joulefl.server.runs.folder import default_folder
    from joulefl.server.runs.restart import next_run

    if runs:
        out, resume = next_run(loaded, runs)
    out = out or default_folder(scenario, loaded, resume)
    callbacks: list[Callback] = [TargetReload(scenario, parse_overrides(assignments or ()))]
    stop_on_sigterm()
    with ExitStack() as stack:
        if metrics:
            from joulefl.server.callbacks.metrics import Metrics

            callbacks.append(stack.enter_context(Metrics(metrics)))
        if tensorboard:
            callbacks.append(stack.enter_context(TensorBoard(tensorboard)))
        try:
            with ProgressBar() as bar:
                summary = serve(
                    loaded,
                    listen,
                    own,
                    out=out,
                    resume=resume,
                    emulator=emulator,
                    callbacks=[*callbacks, bar],
                )
        except KeyboardInterrupt:
            options = "" if runs else f" with --resume --out {out}"
            raise JouleflError(f"stopped. To continue, repeat the command{options}") from None
        except OSError as error:
            if not runs:
                error.add_note(f"with --resume --out {out}")
            raise
        typer.echo(describe(summary, out))
        with suppress(KeyboardInterrupt):
            time.sleep(linger)


@app.command()
def health(
    address: Annotated[str, typer.Argument(metavar="HOST:PORT", help="A server or an emulator.")],
    credentials: CredentialsOption,
) -> None:
    """Exit with status 0 if a service answers gRPC's standard health check, and with 1 if not."""
    from joulefl.core.connection import check_health
    from joulefl.core.credentials import load_credentials

    own = load_credentials(credentials)
    try:
        check_health(address, own)
    except InputError as error:  # Docker reserves a health check's status 2.
        raise JouleflError(str(error)) from None
    print("serving")
