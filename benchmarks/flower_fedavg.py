"""Flower's own FedAvg on its quickest runtime, the gRPC stream without TLS, on a task of the suite.

It shares only the model and the data with joulefl. After every round its model is tested off the clock, and
so is the running average that it was tuned with. Either may meet the target.
"""

import logging
import random
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from shelf import shelf, slowed

from joulefl.core.scenario import Scenario
from joulefl.tasks.factory import load_task

# isort: split
# Only now: importing joulefl has switched Flower's telemetry off.
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig, SimpleClientManager, start_server
from flwr.server.strategy import FedAvg

_MOST_ROUNDS = 2000


@dataclass(frozen=True)
class Outcome:
    reached: bool
    rounds: int
    time_s: float
    wire_bytes: int


def _load(model: torch.nn.Module, arrays: Sequence[np.ndarray]) -> None:
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, arrays), strict=True)))


def _arrays(model: torch.nn.Module) -> list[np.ndarray]:
    return [tensor.numpy() for tensor in model.state_dict().values()]


class Client(NumPyClient):
    def __init__(self, scenario: Scenario, device: int, slowdown: float) -> None:
        self._task, self._scenario, self._slowdown = load_task(scenario.task), scenario, slowdown
        self._data = self._task.federated_data(device)[0]
        self._model = self._task.model().to(memory_format=torch.channels_last)  # As joulefl does.
        torch.manual_seed(1000 * scenario.run.seed + device)
        self._train(steps=2)  # torch warms up before the clock starts.

    def fit(self, parameters: Sequence[np.ndarray], config: Any) -> tuple[list[np.ndarray], int, dict]:
        with slowed(self._slowdown):
            _load(self._model, parameters)
            self._train(self._scenario.task.local_steps)
            return _arrays(self._model), len(self._data), {}

    def _train(self, steps: int) -> None:
        own = self._scenario.task
        optimizer = torch.optim.SGD(self._model.parameters(), own.local_learning_rate, own.local_momentum)
        for _ in range(steps):
            inputs, targets = self._data[torch.randint(len(self._data), (self._scenario.policy.plan.batch,))]
            optimizer.zero_grad()
            self._task.loss(self._model(inputs), targets).backward()
            optimizer.step()


def _client(device: int, address: str, scenario_json: str, slowdown: float) -> None:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    own = Client(Scenario.model_validate_json(scenario_json), device, slowdown)
    start_client(server_address=address, client=own.to_client(), insecure=True)


def run_fedavg(scenario: Scenario, slowdown: float, most_s: float) -> Outcome:
    """Train until the target is met, or for `most_s`. Time starts once all have joined."""
    task, count = load_task(scenario.task), scenario.devices.count
    random.seed(scenario.run.seed)  # Flower draws its clients from this.
    torch.manual_seed(scenario.run.seed)
    model, clients, time_s, resumed_s, outcome = task.model().eval(), SimpleClientManager(), 0.0, 0.0, None
    tests = [task.federated_data(device)[1].tensors for device in range(count)]
    inputs, targets = map(torch.cat, zip(*tests, strict=True))

    average: list[np.ndarray] = []

    def meets_target(arrays: list[np.ndarray]) -> bool:
        _load(model, arrays)
        with torch.no_grad():
            return bool(task.metric(model(inputs), targets) >= scenario.targets.accuracy)

    def evaluate(round_number: int, arrays: list[np.ndarray], config: Any) -> None:
        nonlocal time_s, resumed_s, outcome, average
        if outcome:
            return
        if not round_number and not clients.wait_for(count, timeout=300):
            raise TimeoutError("the clients did not join")
        if round_number:
            time_s += time.perf_counter() - resumed_s
        share = min(max(1 - scenario.optimizer.average, 4 / (round_number + 3)), 1)  # As in joulefl.
        average = [old + share * (new - old) for old, new in zip(average or arrays, arrays, strict=True)]
        reached = meets_target(arrays) or meets_target(average)
        if reached or time_s > most_s or round_number == _MOST_ROUNDS:
            outcome = Outcome(reached, round_number, time_s, link.bytes.total())
            strategy.min_fit_clients = 0  # Flower's loop cannot stop, but it can idle.
        resumed_s = time.perf_counter()

    strategy = FedAvg(
        fraction_fit=0,
        fraction_evaluate=0,
        min_fit_clients=scenario.policy.plan.devices or count,
        min_available_clients=count,
        evaluate_fn=evaluate,
        initial_parameters=ndarrays_to_parameters(_arrays(model)),
    )
    logging.getLogger("flwr").setLevel(logging.ERROR)
    handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)}
    with shelf(scenario, _client, scenario.model_dump_json(), slowdown) as (address, link):
        try:
            config = ServerConfig(_MOST_ROUNDS)
            start_server(server_address=address, config=config, strategy=strategy, client_manager=clients)
        finally:
            for number, handler in handlers.items():  # Flower installs its own.
                signal.signal(number, handler)
    assert outcome
    return outcome
