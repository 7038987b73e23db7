"""Simulate several devices at once. One gradient is too small to share among cores, but a round is not."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue

from flwr.app import Message
from flwr.clientapp import ClientApp

from joulefl.client.app import make_client_app
from joulefl.client.replica import Lookup
from joulefl.core.codecs import CODECS
from joulefl.core.scenario import Scenario
from joulefl.core.shaping import one_blas_thread
from joulefl.lab.grid import InProcessGrid
from joulefl.tasks.base import Trainer

#: Past this, threads would only queue for the interpreter.
_MAX_THREADS = 4


class ThreadedGrid(InProcessGrid):
    """Hands each message to whichever of `apps` is free. They are alike, so that changes no result."""

    def __init__(self, apps: Sequence[ClientApp], count: int, pool: ThreadPoolExecutor) -> None:
        super().__init__(apps[0], count)
        self._pool = pool
        self._free: SimpleQueue[ClientApp] = SimpleQueue()
        for app in apps:
            self._free.put(app)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        return list(self._pool.map(self._deliver, messages))

    def _deliver(self, message: Message) -> Message:
        app = self._free.get()
        try:
            return app(message, self._contexts[message.metadata.dst_node_id])
        finally:
            self._free.put(app)


@contextmanager
def simulated_devices(
    scenario: Scenario, trainer: Trainer, lookup: Lookup | None = None
) -> Iterator[InProcessGrid]:
    """Yield the grid of a simulation, with a thread and a model for each core that torch may use."""
    count, app = scenario.devices.count, make_client_app(trainer=trainer, lookup=lookup)
    # A user's own codec may share state, and error feedback does, so they get one thread.
    has_state = scenario.codec.name not in CODECS or CODECS[scenario.codec.name].error_feedback
    twins = [] if has_state else trainer.twins(min(count, _MAX_THREADS) - 1)
    if not twins:
        yield InProcessGrid(app, count)
        return
    import torch

    cores = torch.get_num_threads()
    apps = [app, *(make_client_app(trainer=twin, lookup=lookup) for twin in twins)]
    try:
        # The limit is the whole process's, so threads that each set and undo it would undo each other's.
        with one_blas_thread(), ThreadPoolExecutor(len(apps), initializer=_use_one_core) as pool:
            yield ThreadedGrid(apps, count, pool)
    finally:
        torch.set_num_threads(cores)


def _use_one_core() -> None:
    import torch

    torch.get_num_threads()  # Sets this thread up now. Done later, that would undo the next line.
    torch.set_num_threads(1)
