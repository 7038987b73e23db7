"""A shelf of devices on one machine: a server in this process, and a client process behind each link."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from msgspec import to_builtins
from throttle import Link

from joulefl.core.credentials import load_credentials
from joulefl.core.scenario import Scenario
from joulefl.lab.served import serve
from joulefl.server.callbacks.base import Callback, Status
from joulefl.server.runs.record import Round
from joulefl.server.security.provision import provision

#: Each link's rate, and its delay in each direction.
LINKS = ((20e6, 0.010), (5e6, 0.020), (1e6, 0.040))


@contextmanager
def shelf(command: Callable[[int, str], list[str]]) -> Iterator[tuple[str, list[Link]]]:
    """Start `command(device, address)` behind each link. Yield the server's address, and the links."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ExitStack() as stack:
        links = [stack.enter_context(closing(Link(port, *link))) for link in LINKS]
        for device, link in enumerate(links):
            arguments = [sys.executable, *command(device, f"127.0.0.1:{link.port}")]
            client = stack.enter_context(
                subprocess.Popen(arguments, env=os.environ | {"OMP_NUM_THREADS": "1"})
            )
            stack.callback(client.kill)
        yield f"127.0.0.1:{port}", links


class _Recorder(Callback):
    def __init__(self, links: list[Link], after_round: Callable[[dict, list[Link]], None] | None) -> None:
        self.lines: list[dict] = []
        self._links, self._after_round = links, after_round

    def after_round(self, status: Status, record: Round) -> None:
        line = to_builtins(record)
        self.lines.append(line | {"wire_bytes": sum(link.bytes for link in self._links)})
        if self._after_round:
            self._after_round(line, self._links)


def run_joulefl(
    scenario: Scenario,
    folder: Path,
    options: Callable[[int], Sequence[str]] = lambda device: (),
    after_round: Callable[[dict, list[Link]], None] | None = None,
) -> list[dict]:
    """Run a scenario with `joulefl client`s, and return its log. `wire_bytes` is all traffic so far."""
    names, keys = scenario.devices.all_names, folder / "credentials"
    provision(keys, names, [], enrol=False, add=(), revoke=())

    def client(device: int, address: str) -> list[str]:
        own = ["--credentials", str(keys / "devices" / names[device]), "--no-clock", *options(device)]
        return ["-m", "joulefl", "client", "--server", address, *own]

    with shelf(client) as (address, links):
        recorder = _Recorder(links, after_round)
        serve(scenario, address, load_credentials(keys / "server"), out=folder / "run", callbacks=[recorder])
    return recorder.lines
