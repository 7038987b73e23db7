"""The same rounds in one process, in one for each device, and in containers."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from speed_measure import ONE_GRADIENT, Rows, duration, round_ends, round_s, task_settings

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))


def runtimes(scratch: Path) -> Rows:
    """A round in which every device takes one gradient. Processes and containers go by the wall clock."""
    image = os.environ.get("JOULEFL_IMAGE")
    yield "Model", "Devices", "One process", "Processes, over TLS", "Containers"
    for label, name, devices, rounds in (("`air`", "air", 4, 200), ("ResNet-18", "resnet", 2, 3)):
        settings = task_settings(name, devices) | ONE_GRADIENT
        cells = [duration(round_s(round_ends(settings, rounds + 2)))]
        with _site(scratch / f"served-{name}", settings) as site:
            site.start("server", *_server_options(site))
            for device in site.names:
                site.start("client", *_client_options(site, device))
            cells.append(duration(_round_s(site, rounds)))
        if image:
            with _site(scratch / f"contained-{name}", settings) as site, ExitStack() as stack:
                server = _start(stack, image, site, "none", "server", *_server_options(site))
                for device in site.names:
                    _start(
                        stack, image, site, f"container:{server}", "client", *_client_options(site, device)
                    )
                cells.append(duration(_round_s(site, rounds)))
        yield label, devices, *cells, *([] if image else ["name an image in `JOULEFL_IMAGE`"])


def _server_options(site: Any) -> list[str]:
    return [
        site.file,
        f"--listen={site.address}",
        f"--credentials={site.keys / 'server'}",
        f"--out={site.out}",
    ]


def _client_options(site: Any, device: str) -> list[str]:
    task = site.scenario.task
    options = [f"--server={site.address}", f"--credentials={site.keys / 'devices' / device}"]
    return [*options, f"--task={task.factory}", *([f"--data-dir={task.data_dir}"] if task.data_dir else [])]


def _start(stack: ExitStack, image: str, site: Any, network: str, *arguments: object) -> str:
    """Start a container that ends with `stack`, and return its id."""
    folders = filter(None, (site.folder, Path(__file__).resolve().parent, site.scenario.task.data_dir))
    options = [f"--network={network}", f"--user={os.getuid()}", *(f"--volume={f}:{f}" for f in folders)]
    options += ["--env=OMP_NUM_THREADS=1", "--env=USER=joulefl", "--entrypoint=joulefl", "--pull=never"]
    command = ["docker", "run", "--detach", *options, image, *map(str, arguments)]
    container = subprocess.check_output(command, text=True).strip()
    stack.callback(subprocess.run, ["docker", "rm", "--force", container], capture_output=True)
    return container


def _site(folder: Path, settings: dict[str, Any]) -> Any:
    from services import Site

    folder.mkdir()
    return Site(folder, {"extends": "shelf", **settings, "run.rounds": 10**6})


def _round_s(site: Any, rounds: int) -> float:
    """Time rounds on the wall clock, by the growth of the server's log."""
    from services import wait_until

    def logged() -> int:
        log = site.out / "rounds.jsonl"
        return log.read_bytes().count(b"\n") if log.exists() else 0

    wait_until(lambda: logged() >= 2, "the first rounds")
    first, began = logged(), time.perf_counter()
    wait_until(lambda: logged() >= first + rounds, "the rounds")
    return (time.perf_counter() - began) / (logged() - first)
