"""The same CNN training in joulefl, a bare torch loop, pfl-research and Flower's Ray simulation.

Every device computes one gradient of `BATCH` samples in each round, and Adam steps along their mean. Nobody
evaluates or compresses. Each function returns the times at which its rounds ended.

    python benchmarks/speed_peers.py ours|bare|pfl|flower DEVICESxROUNDS...

runs one in a process of its own, and prints its rounds a second as the last line.
"""

import json
import os
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from speed_measure import CPU_TIME, clock, round_ends, round_s

from joulefl.tasks.cnn import make_cnn
from joulefl.tasks.images import image_task

BATCH = 2
LEARNING_RATE = 1e-3
_CORES = torch.get_num_threads()


@cache
def _data() -> tuple[torch.Tensor, ...]:
    return image_task().train[:]


def _batch() -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = _data()
    drawn = torch.randint(len(labels), (BATCH,))
    return images[drawn], labels[drawn]


def ours(devices: int, rounds: int) -> list[float]:
    settings = {
        "devices.count": devices,
        "policy.name": "fedavg",  # The policy that takes every device.
        "policy.plan.batch": BATCH,
        "codec.name": "none",
        "task.local_steps": 1,
        "task.blend_norms": False,
        "optimizer": {"name": "adam", "centre_filters": False, "smoothing": 0, "whiten": False},
        "evaluation.every_rounds": 0,
        "evaluation.test_samples": 1,
        "channel.fading": "none",
    }
    return round_ends("mnist", settings, rounds)


def bare(devices: int, rounds: int) -> list[float]:
    model, ends = make_cnn(), []
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    for _ in range(rounds):
        optimizer.zero_grad()
        for _ in range(devices):
            images, labels = _batch()
            (torch.nn.functional.cross_entropy(model(images), labels) / devices).backward()
        optimizer.step()
        ends.append(clock())
    return ends


def pfl(devices: int, rounds: int) -> list[float]:
    """One local SGD step of size 1 makes a device's update its gradient."""
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.data.sampling import get_user_sampler
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    ends = []

    class Stopwatch(TrainingProcessCallback):
        def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
            ends.append(clock())
            return False, Metrics()

    module: Any = make_cnn()
    module.loss = lambda images, labels: torch.nn.functional.cross_entropy(module(images), labels.long())
    module.metrics = lambda images, labels: {}
    users = FederatedDataset(
        lambda user: Dataset(_batch(), user_id=user), get_user_sampler("minimize_reuse", list(range(devices)))
    )
    FederatedAveraging().run(
        NNAlgorithmParams(rounds, evaluation_frequency=10**9, train_cohort_size=devices, val_cohort_size=0),
        SimulatedBackend(users, None),
        PyTorchModel(module, torch.optim.SGD, torch.optim.Adam(module.parameters(), LEARNING_RATE)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=1.0, local_batch_size=None),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[Stopwatch()],
        send_metrics_to_platform=False,
    )
    return ends


def flower(devices: int, rounds: int) -> list[float]:
    """Flower's own FedAdam, with an actor on each core that keeps its model and data between messages."""
    from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import Grid, ServerApp
    from flwr.serverapp.strategy import FedAdam
    from flwr.simulation import run_simulation

    client, server, ends = ClientApp(), ServerApp(), []

    @client.train()
    def train(message: Message, context: Context) -> Message:
        import speed_peers  # By its name, so that the actor's caches last.

        arrays = speed_peers.local_step(message.content["arrays"].to_torch_state_dict())
        content = RecordDict(
            {"arrays": ArrayRecord(arrays), "metrics": MetricRecord({"num-examples": BATCH})}
        )
        return Message(content, reply_to=message)

    class Timed(FedAdam):
        def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
            replies = list(replies)
            assert sum(not reply.has_error() for reply in replies) == devices
            result = super().aggregate_train(server_round, replies)
            ends.append(clock())
            return result

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        strategy = Timed(fraction_evaluate=0, min_available_nodes=devices, min_train_nodes=devices, eta=1e-3)
        strategy.start(grid, ArrayRecord(dict(make_cnn().named_parameters())), num_rounds=rounds)

    backend = {"client_resources": {"num_cpus": 1, "num_gpus": 0}, "init_args": {"address": "local"}}
    run_simulation(server, client, devices, backend_config=backend)
    return ends


@cache
def _actor_model() -> tuple[torch.nn.Module, torch.optim.SGD]:
    model = make_cnn()
    return model, torch.optim.SGD(model.parameters(), 0.01)


def local_step(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    model, optimizer = _actor_model()
    model.load_state_dict(weights, strict=False)
    images, labels = _batch()
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
    return dict(model.named_parameters())


def _rounds_a_second(name: str, devices: int, rounds: int) -> float:
    peer, rates = {"ours": ours, "bare": bare, "pfl": pfl, "flower": flower}[name], []
    one_only = name == "flower" or os.environ.get(CPU_TIME)
    for threads in {1} if one_only else {_CORES} if name == "ours" else {1, _CORES}:
        torch.set_num_threads(threads)
        rates.append(1 / round_s(peer(devices, rounds)))
    return max(rates)


if __name__ == "__main__":
    if sys.argv[1] == "flower" and os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0":
        sys.exit("Start Flower's simulation through speed.py, which keeps Ray to this machine.")
    print(json.dumps([_rounds_a_second(sys.argv[1], *map(int, job.split("x"))) for job in sys.argv[2:]]))
