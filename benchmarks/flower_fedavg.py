"""Flower's own FedAvg on its quickest runtime, the gRPC stream without TLS. Run as a script, it is a client.

It shares only the model, the split of the data and the test with joulefl.
"""

import logging
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from shelf import shelf

from joulefl.core.scenario import Scenario
from joulefl.tasks import make_trainer
from joulefl.tasks.factory import load_task
from joulefl.tasks.partition import split

# isort: split
# Only now: importing joulefl has switched Flower's telemetry off.
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig, SimpleClientManager, start_server
from flwr.server.strategy import FedAvg

BATCH, LEARNING_RATE, MOMENTUM = 16, 0.01, 0.9


@dataclass(frozen=True)
class Outcome:
    reached: bool
    rounds: int
    time_s: float
    wire_bytes: int


class Client(NumPyClient):
    def __init__(self, scenario: Scenario, device: int) -> None:
        self._task, self._steps = load_task(scenario.task), scenario.task.local_steps
        data: Any = self._task.train
        self._shard = split(scenario, len(data), lambda: data.targets).shards[device]
        self._model = self._task.model().to(memory_format=torch.channels_last)  # A fifth faster.
        self._random = np.random.default_rng([scenario.run.seed, device])
        self._step(torch.optim.SGD(self._model.parameters()))  # torch warms up before the clock starts.

    def fit(
        self, parameters: Sequence[np.ndarray], config: Any
    ) -> tuple[list[np.ndarray], int, dict[str, Any]]:
        self._model.load_state_dict(
            dict(zip(self._model.state_dict(), map(torch.tensor, parameters), strict=True))
        )
        optimizer = torch.optim.SGD(self._model.parameters(), LEARNING_RATE, MOMENTUM)
        for _ in range(self._steps):
            self._step(optimizer)
        return [tensor.numpy() for tensor in self._model.state_dict().values()], len(self._shard), {}

    def _step(self, optimizer: torch.optim.Optimizer) -> None:
        inputs, targets = self._task.train[torch.from_numpy(self._random.choice(self._shard, BATCH))]
        optimizer.zero_grad()
        self._task.loss(self._model(inputs), targets).backward()
        optimizer.step()


def run_fedavg(scenario: Scenario, most_s: float) -> Outcome:
    """Train until the target is met, or cannot be within `most_s`. Time starts once all have joined."""
    trainer, count, target = make_trainer(scenario), scenario.devices.count, scenario.targets.accuracy
    initial = trainer.export(trainer.initial_values(), 0)
    names = list(load_task(scenario.task).model().state_dict())
    clients, began_s, outcome = SimpleClientManager(), 0.0, None

    def evaluate(round_number: int, arrays: list[np.ndarray], config: Any) -> None:
        nonlocal began_s, outcome
        if outcome:
            return
        if not round_number:
            if not clients.wait_for(count, timeout=300):
                raise TimeoutError("the clients did not join")
            began_s = time.perf_counter()
            return
        tensors, layout = dict(zip(names, arrays, strict=True)), trainer.layout
        values = np.concatenate([tensors[name].ravel() for name in (*layout.shapes, *layout.buffer_shapes)])
        score = trainer.test(values.astype(np.float32), round_number, target)
        reached, time_s = bool(score and score.value >= target), time.perf_counter() - began_s
        if reached or time_s * (1 + 0.9 / round_number) > most_s:  # Another round would end too late.
            outcome = Outcome(reached, round_number, time_s, sum(link.bytes for link in links))
            strategy.fraction_fit = strategy.min_fit_clients = (
                0  # Flower's loop cannot stop, but it can idle.
            )

    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=count,
        min_available_clients=count,
        evaluate_fn=evaluate,
        initial_parameters=ndarrays_to_parameters([initial[name] for name in names]),
    )
    logging.getLogger("flwr").setLevel(logging.ERROR)
    handlers = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)
    }
    with shelf(lambda device, address: [__file__, scenario.model_dump_json(), str(device), address]) as made:
        address, links = made
        try:
            start_server(
                server_address=address, config=ServerConfig(1000), strategy=strategy, client_manager=clients
            )
        finally:
            for number, handler in handlers.items():  # Flower installs its own.
                signal.signal(number, handler)
    assert outcome
    return outcome


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.ERROR)
    own = Client(Scenario.model_validate_json(sys.argv[1]), int(sys.argv[2]))
    start_client(server_address=sys.argv[3], client=own.to_client(), insecure=True)
