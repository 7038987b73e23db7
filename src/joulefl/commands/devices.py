"""The commands that run on a device: client, doctor and calibrate."""

import logging
import math
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from joulefl.commands.options import CredentialsOption, ScenarioArgument, SetOption, stop_on_sigterm
from joulefl.core.errors import InputError, JouleflError
from joulefl.core.files import write_atomically

app = typer.Typer()
log = logging.getLogger(__name__)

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
BatteryOption = Annotated[
    str | None,
    typer.Option(
        metavar="KIND",
        help="Report the charge: auto, none, a name in /sys/class/power_supply, or "
        "'command:PROGRAM ARGUMENTS' that prints 87% or 9.5 Wh. Default: a Raspberry Pi's, if it has one.",
    ),
]
SystemRootOption = Annotated[
    Path,
    typer.Option(metavar="DIR", exists=True, file_okay=False, help="Where to find sys/ and proc/."),
]


@app.command()
def client(
    credentials: CredentialsOption,
    server: Annotated[str, typer.Option(metavar="HOST:PORT", help="The server.")] = "127.0.0.1:8080",
    enrol: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The enrolment token's folder. --credentials is then filled on joining."
        ),
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:NAME", help="This device's copy of the server's task.factory."),
    ] = None,
    data_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="This device's data.")] = None,
    plugin: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE.py:NAME", help="This device's copy of the server's codec."),
    ] = None,
    save_model: Annotated[
        Path | None,
        typer.Option(metavar="FILE", dir_okay=False, help="Keep the run's final model here, as safetensors."),
    ] = None,
    wait: Annotated[
        float | None,
        typer.Option(
            min=0, metavar="SECONDS", help="Give up after this long without the server. Default: never."
        ),
    ] = None,
    clock: ClockOption = None,
    meter: MeterOption = None,
    battery: BatteryOption = None,
    system_root: SystemRootOption = Path("/"),
) -> None:
    """Be one device: work for a server until its run ends, and redial whenever the connection is lost."""
    from joulefl.core.connection import split_address
    from joulefl.core.plugins import PluginError, load_object

    stop_on_sigterm()
    split_address(server)
    if data_dir and not data_dir.is_dir():
        raise InputError(f"--data-dir {data_dir}: no such folder")
    if save_model:
        _require_writable(save_model)
    from joulefl.client.app import Local, make_client_app
    from joulefl.client.hardware.instruments import open_instruments
    from joulefl.client.logs import limit_log
    from joulefl.client.stream import Device

    limit_log()
    device = Device(server, credentials, enrol)
    for path in filter(None, [task, *(plugin or ())]):
        try:
            load_object(path)  # A mistake shows now, not when the server comes up.
        except PluginError as error:
            if isinstance(error.__cause__, SyntaxError | ImportError | NameError):
                raise
            log.warning("Will try again on joining: %s", error)  # It may read data that is half written.
    with suppress(KeyboardInterrupt), open_instruments(clock, meter, system_root, battery) as instruments:
        local = Local(
            task, str(data_dir.absolute()) if data_dir else None, tuple(plugin or ()), instruments, save_model
        )
        device.run(make_client_app(local), math.inf if wait is None else wait)


def _require_writable(file: Path) -> None:
    """Find out now, and not at the end of a week's run, whether the model can be kept."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=file.parent).close()
    except OSError as error:
        raise InputError(f"--save-model {file}: cannot write in its folder: {error.strerror}") from None


@app.command()
def doctor(
    server: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="The server to try.")] = None,
    credentials: Annotated[
        Path | None, typer.Option(metavar="DIR", help="This device's credentials.")
    ] = None,
    clock: ClockOption = None,
    meter: MeterOption = None,
    battery: BatteryOption = None,
    system_root: SystemRootOption = Path("/"),
) -> None:
    """Check that this device is fit to be a client. It changes nothing, and exits with 1 if a check fails."""
    from joulefl.client.hardware.doctor import examine

    failed = False
    for finding in examine(server, credentials, clock, meter, battery, system_root):
        failed |= finding.status == "FAIL"
        print(f"{finding.status:<5} {finding.subject:<12} {finding.detail}", flush=True)
        if finding.fix:
            print(f"{'':<18} Fix: {finding.fix}")
    raise typer.Exit(int(failed))


@app.command()
def calibrate(
    scenario: ScenarioArgument = "mnist",
    out: Annotated[Path, typer.Option(metavar="FILE", help="The profile to write.")] = Path("profile.toml"),
    force: Annotated[bool, typer.Option("--force", help="Replace that file if it exists.")] = False,
    task: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:NAME", help="Your own task, in the place of the scenario's."),
    ] = None,
    data_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="This device's data.")] = None,
    seconds: Annotated[
        float, typer.Option(min=0.1, max=3600, help="How long to time the task, and to read the meter.")
    ] = 15.0,
    max_batch: Annotated[
        int,
        typer.Option(min=2, max=65_536, help="The largest batch to time. The least is a sixteenth of it."),
    ] = 64,
    assignments: SetOption = None,
    clock: ClockOption = None,
    meter: MeterOption = None,
    system_root: SystemRootOption = Path("/"),
) -> None:
    """Measure this device on a scenario's task, and write a profile for devices.profile."""
    from joulefl.core.loader import load_scenario, parse_overrides

    own = {"task.factory": task, "task.data_dir": data_dir}
    given = parse_overrides(assignments or ()) | {key: value for key, value in own.items() if value}
    loaded = load_scenario(scenario, given)
    if (out.exists() and not out.is_file()) or not out.parent.is_dir():
        raise InputError(f"--out {out}: name a file in a folder that exists")
    if out.exists() and not force:
        raise InputError(f"{out} exists already: name another file with --out, or replace it with --force")
    from joulefl.client.hardware import calibration
    from joulefl.client.hardware.instruments import open_instruments

    with open_instruments(clock, meter, system_root) as instruments:
        result = calibration.calibrate(loaded, instruments, seconds, max_batch)
    print("| Steps | Batch | Bits | In the fit | Predicted ms | Measured ms | Error |\n" + "| --- " * 7 + "|")
    for timing in result.timings:
        plan, times = timing.plan, f"{1e3 * timing.predicted_s:.2f} | {1e3 * timing.measured_s:.2f}"
        fitted = "yes" if timing.is_fitted else "no"
        print(f"| {plan.steps} | {plan.batch} | {plan.bits:g} | {fitted} | {times} | {timing.error:+.0%} |")
    if misses := [abs(timing.error) for timing in result.timings if timing.misses]:
        raise JouleflError(
            f"the fit misses its own readings by up to {max(misses):.0%}, so no profile was written. Stop "
            "other programs, give it more --seconds, or keep to the batches that you use with --max-batch"
        )
    write_atomically(out.resolve(), result.to_toml().encode())
    print(f"\n{result.to_toml()}\nWrote {out}. Name it in a scenario as devices.profile.")
