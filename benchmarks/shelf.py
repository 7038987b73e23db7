"""A shelf of devices on one machine: a server in this process, and a process for each device behind one link.

A dozen devices cannot all compute on a few cores. So each stands for a board that is `slowdown` times slower:
it answers only once so many times its own processor time has passed.
"""

import gc
import json
import logging
import multiprocessing
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from throttle import Link

from joulefl.client.app import Local, make_client_app
from joulefl.client.stream import Device
from joulefl.core.credentials import load_credentials
from joulefl.core.messages import RECORD
from joulefl.core.scenario import Scenario
from joulefl.lab.served import serve
from joulefl.server.callbacks.base import Callback, Status
from joulefl.server.runs.record import Round, Summary
from joulefl.server.security.provision import provision

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["__main__", "joulefl.tasks.torch_trainer"])


@contextmanager
def slowed(slowdown: float) -> Iterator[None]:
    began_s, used_s = time.perf_counter(), time.thread_time()
    yield
    time.sleep(max(began_s + slowdown * (time.thread_time() - used_s) - time.perf_counter(), 0))


@contextmanager
def shelf(scenario: Scenario, device: Callable[..., None], *arguments: object) -> Iterator[tuple[str, Link]]:
    """Start `device(index, address, *arguments)` for each, behind the scenario's link.

    Yield the address at which to serve them, and the link.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    network = scenario.network
    gc.freeze()
    with ExitStack() as stack:
        link = stack.enter_context(closing(Link(port, network.goodput_bps, network.round_trip_s / 2)))
        for index in range(scenario.devices.count):
            process = _FORKS.Process(target=_forked, args=(device, index, link.address, *arguments))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield f"127.0.0.1:{port}", link


def _forked(device: Callable[..., None], *arguments: object) -> None:
    gc.freeze()  # A collection would copy every page that the fork shares with its parent.
    device(*arguments)


def _client(index: int, address: str, folders: list[Path], slowdown: float) -> None:
    logging.disable(logging.WARNING)
    app = make_client_app(Local())

    def slow_app(message, context):
        began_s = time.perf_counter()
        with slowed(slowdown if message.metadata.message_type != "query" else 1):
            reply = app(message, context)
        readings = json.loads(reply.content[RECORD].get("readings", "{}"))
        if "busy_s" in readings:
            stretch = (time.perf_counter() - began_s) / readings["busy_s"]
            readings |= {key: stretch * readings[key] for key in ("busy_s", "compute_s")}
            reply.content[RECORD]["readings"] = json.dumps(readings)
        return reply

    Device(address, folders[index]).run(slow_app)


@dataclass
class ShelfRun(Callback):
    """Each round's record, and the wall-clock time at which it was done."""

    rounds: list[Round]
    ended_s: list[float]
    link: Link
    summary: Summary | None = None

    def after_round(self, status: Status, record: Round) -> None:
        self.rounds.append(record)
        self.ended_s.append(time.perf_counter())


def run_joulefl(scenario: Scenario, folder: Path, slowdown: float) -> ShelfRun:
    names, keys = scenario.devices.all_names, folder / "credentials"
    provision(keys, names)
    with shelf(scenario, _client, [keys / "devices" / name for name in names], slowdown) as (address, link):
        run = ShelfRun([], [], link)
        run.summary = serve(
            scenario, address, load_credentials(keys / "server"), out=folder / "run", callbacks=[run]
        )
    return run
