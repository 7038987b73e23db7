"""What each runtime takes for a round of four devices that do no training: docs/speed.md.

The stream has mutual TLS, and the stock SuperLink has no TLS. `--no-superlink` leaves the slow row out.
"""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import tomli_w

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] = "1"

from joulefl.client.stream import Device
from joulefl.core.credentials import load_credentials
from joulefl.lab.grid import InProcessGrid
from joulefl.server.flower_compat import claim_identity
from joulefl.server.security.provision import provision
from joulefl.server.transport.stream import StreamGrid

# isort: split
# These import Flower, so they come after joulefl, which switches its telemetry off.
import transport_app as app
from services import free_address

ROUNDS, SUPERLINK_ROUNDS = 300, 3


def in_process(folder: Path) -> list[float]:
    claim_identity()
    return app.round_times_s(InProcessGrid(app.client, app.DEVICES), ROUNDS, app.SMALL)


def device(address: str, credentials: Path) -> None:
    Device(address, credentials).run(app.client, wait_s=30)


def stream(folder: Path, sizes: tuple[int, int] = app.SMALL) -> list[float]:
    names, address = [f"device-{i}" for i in range(app.DEVICES)], free_address()
    provision(folder, names)
    with StreamGrid(address, load_credentials(folder / "server"), names, max(sizes) // 4, 30) as grid:
        spawn = multiprocessing.get_context("spawn")
        for name in names:
            spawn.Process(target=device, args=(address, folder / "devices" / name), daemon=True).start()
        times_s = app.round_times_s(grid, ROUNDS, sizes)
        grid.finish()
    return times_s


def superlink(folder: Path) -> list[float]:
    from test_stock_flower import Flower

    (bundle := folder / "transport").mkdir()
    shutil.copy(app.__file__, bundle)
    components = {"serverapp": "transport_app:server", "clientapp": "transport_app:client"}
    config = {"rounds": SUPERLINK_ROUNDS, "out": str(folder / "times.json")}
    project = {
        "project": {"name": "transport", "version": "1.0.0", "dependencies": []},
        "tool": {"flwr": {"app": {"publisher": "joulefl", "components": components, "config": config}}},
    }
    (bundle / "pyproject.toml").write_text(tomli_w.dumps(project))
    with closing(Flower(folder)) as flower:
        flower.start("flower-superlink", flower.address)
        for _ in range(app.DEVICES):
            flower.start("flower-supernode", free_address(), "--superlink", flower.address)
        command = [Path(sysconfig.get_path("scripts"), "flwr"), "run", bundle, "--stream"]
        subprocess.run(command, env=os.environ | {"FLWR_HOME": str(folder)}, check=True)
    return json.loads((folder / "times.json").read_text())


def main() -> None:
    runtimes = {"In one process": in_process, "The stream, mutual TLS": stream}
    runtimes["The same with 435 kB down and 55 kB up"] = partial(stream, sizes=app.LARGE)
    if "--no-superlink" not in sys.argv:
        runtimes["Stock SuperLink, no TLS"] = superlink
    table = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Flower's processes log to the standard output.
    print("| Runtime | Rounds | Median round | 95th percentile |\n| --- | ---: | ---: | ---: |", file=table)
    for name, runtime in runtimes.items():
        with tempfile.TemporaryDirectory() as folder:
            times_s = runtime(Path(folder))
        median_ms, p95_ms = 1e3 * np.percentile(times_s, [50, 95])
        print(f"| {name} | {len(times_s)} | {median_ms:,.1f} ms | {p95_ms:,.1f} ms |", file=table)
    print(f"\nThe machine's load over the last minute was {os.getloadavg()[0]:.1f}.", file=table)


if __name__ == "__main__":
    main()
