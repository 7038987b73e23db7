"""The devices of a simulation. One gradient is too small to share among cores, but a round is not."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue

from joulefl.client.app import make_client_app
from joulefl.client.hardware.instruments import Instruments
from joulefl.client.replica import Lookup
from joulefl.core.codecs import CODECS
from joulefl.core.messages import ModelRequest, Reply
from joulefl.core.scenario import Scenario
from joulefl.core.shaping import one_blas_thread
from joulefl.lab.cohort_worker import CohortWorker
from joulefl.lab.cohorts import Cohorts
from joulefl.lab.grid import InProcessGrid
from joulefl.server.transport.exchange import SimulatedGrid
from joulefl.tasks.base import Trainer

#: Past this, threads would only queue for the interpreter.
_MAX_THREADS = 4


class Devices(InProcessGrid, SimulatedGrid):
    """Hands each request to a worker that is free. There is one for each trainer, and they are alike."""

    def __init__(
        self,
        scenario: Scenario,
        trainers: Sequence[Trainer],
        lookup: Lookup | None,
        pool: ThreadPoolExecutor | None = None,
    ) -> None:
        super().__init__(make_client_app(trainer=trainers[0]), scenario.devices.count)
        self._map = pool.map if pool else map
        self._free: SimpleQueue[CohortWorker] = SimpleQueue()
        for trainer in trainers:
            self._free.put(worker := CohortWorker(scenario, trainer, Instruments(), lookup))
        self._cohorts = Cohorts(lambda request: not _has_state(scenario) and worker.suits_cohort(request))

    def answer(self, requests: Mapping[int, ModelRequest]) -> dict[int, Reply]:
        replies = dict[int, Reply]()
        for some in self._map(self._answer, self._cohorts.divide(requests)):
            replies |= some
        return {device: replies[device] for device in requests}

    def _answer(self, requests: Mapping[int, ModelRequest]) -> Mapping[int, Reply]:
        worker = self._free.get()
        try:
            return self._cohorts.answer(worker, requests)
        finally:
            self._free.put(worker)


@contextmanager
def simulated_devices(
    scenario: Scenario, trainer: Trainer, lookup: Lookup | None = None
) -> Iterator[Devices]:
    """Yield the grid of a simulation, with a thread and a model for each core that torch may use."""
    twins = [] if _has_state(scenario) else trainer.twins(min(scenario.devices.count, _MAX_THREADS) - 1)
    if not twins:
        yield Devices(scenario, [trainer], lookup)
        return
    import torch

    cores = torch.get_num_threads()
    try:
        # The limit is the whole process's, so threads that each set and undo it would undo each other's.
        with one_blas_thread(), ThreadPoolExecutor(len(twins) + 1, initializer=_use_one_core) as pool:
            yield Devices(scenario, [trainer, *twins], lookup, pool)
    finally:
        torch.set_num_threads(cores)


def _has_state(scenario: Scenario) -> bool:
    """A user's own codec may have state, and error feedback does. Then devices take turns, once each."""
    return scenario.codec.name not in CODECS or CODECS[scenario.codec.name].error_feedback


def _use_one_core() -> None:
    import torch

    torch.get_num_threads()  # Sets this thread up now. Done later, that would undo the next line.
    torch.set_num_threads(1)
