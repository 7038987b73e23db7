"""The same jobs through each interface: the command line, Python, processes and containers."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from speed_features import EVERY_DEVICE, LIGHT, UNSCORED, round_cost
from speed_measure import Rows, command_s, duration, isolated, seconds

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))

#: What the runtimes are timed on: a label, the settings and how many rounds.
JOBS = (("LMS", LIGHT, 300), ("the CNN", UNSCORED | EVERY_DEVICE, 40))


def interfaces(scratch: Path) -> Rows:
    """Whole commands, and a round of nine devices in one process and in eleven."""
    grid = "--vary=devices.count=3,9", "--vary=targets.latency_s=0.02,0.04", "--set=run.rounds=100"
    commands = {
        "`joulefl run`: the CNN to 90%, with start-up and the report": ("run",),
        "`joulefl run lms`: 1,500 rounds": ("run", "lms"),
        "`joulefl sweep lms`: 4 settings, 5 seeds, 100 rounds": ("sweep", "lms", *grid, "--seeds=5"),
    }
    yield "Interface", "RunLoop", "Time"
    for index, (label, command) in enumerate(commands.items()):
        yield "CLI", label, duration(command_s(*command, "--out", scratch / str(index)))
    yield "Python", "`joulefl.run()`: the CNN to 90%, after the imports", duration(isolated(_python_run_s)[0])
    for label, settings, rounds in JOBS:
        yield "Python", f"A round of {label}", duration(round_cost("mnist", settings, rounds)[0])
        with _site(scratch / f"served-{rounds}", settings) as site:
            site.emulator()
            site.server(remote=True)
            site.clients()
            yield "Processes", f"A round of {label}, over TLS on loopback", duration(_round_s(site, rounds))


def containers(scratch: Path) -> Rows:
    """A round with a container for the server and for each of nine devices. They share a loopback network."""
    image = os.environ.get("JOULEFL_IMAGE", "joulefl")
    yield "RunLoop", "Time"
    if (
        not shutil.which("docker")
        or subprocess.run(["docker", "image", "inspect", image], capture_output=True).returncode
    ):
        yield "Not run: needs `docker build -t joulefl .`, or an image named in `JOULEFL_IMAGE`", ""
        return
    for label, settings, rounds in JOBS:
        with _site(scratch / f"contained-{rounds}", settings) as site, ExitStack() as stack:
            options = f"--listen={site.address}", f"--credentials={site.keys / 'server'}", f"--out={site.out}"
            server = _start(stack, image, site.folder, "none", "server", site.file, *options)
            for name in site.names:
                options = f"--server={site.address}", f"--credentials={site.keys / 'devices' / name}"
                _start(stack, image, site.folder, f"container:{server}", "client", *options)
            yield f"A round of {label}", duration(_round_s(site, rounds))


def _start(stack: ExitStack, image: str, folder: Path, network: str, *arguments: object) -> str:
    """Start a container that ends with `stack`, and return its id."""
    options = [f"--network={network}", f"--volume={folder}:{folder}", f"--user={os.getuid()}"]
    options += ["--env=OMP_NUM_THREADS=1", "--env=USER=joulefl", "--entrypoint=joulefl", "--pull=never"]
    command = ["docker", "run", "--detach", *options, image, *map(str, arguments)]
    container = subprocess.check_output(command, text=True).strip()
    stack.callback(subprocess.run, ["docker", "rm", "--force", container], capture_output=True)
    return container


def _python_run_s() -> float:
    import joulefl

    return seconds(joulefl.run)


def _site(folder: Path, settings: Mapping[str, Any]) -> Any:
    from services import Site

    folder.mkdir()
    return Site(folder, {**settings, "run.rounds": 10**6, "run.stop_at_target": False})


def _round_s(site: Any, rounds: int) -> float:
    """Time rounds on the wall clock, by the growth of the server's log."""
    from services import wait_until

    def logged() -> int:
        log = site.out / "rounds.jsonl"
        return log.read_bytes().count(b"\n") if log.exists() else 0

    wait_until(lambda: logged() >= 5, "the first rounds")
    first, began = logged(), time.perf_counter()
    wait_until(lambda: logged() >= first + rounds, "the rounds")
    return (time.perf_counter() - began) / (logged() - first)
