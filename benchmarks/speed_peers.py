"""The same FedAvg in joulefl and in pfl-research, beside its gradients alone.

Every device takes steps of SGD with momentum in each round, and nobody tests. Each runtime returns the times
at which its rounds ended.
"""

from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

from speed_measure import ONE_GRADIENT, Rows, clock, duration, round_ends, task_settings

from joulefl.core.loader import load_scenario

DEVICES, BATCH, RATE, MOMENTUM = 100, 32, 0.02, 0.9
#: The runtimes take turns so many times, so that a change in the machine's speed hits all alike.
TURNS = 2


def peers(scratch: Path) -> Rows:
    """The fastest round of FedAvg on 100 devices, at a batch of 32."""
    coded = partial(ours, codec={"codec.name": "entropy", "codec.downlink_bits": 2})
    runtimes = {"joulefl": ours, "With the codec": coded, "The gradients alone": bare}
    runtimes |= {"pfl-research": pfl} if find_spec("pfl") else {}
    yield "Task", "Local steps", *runtimes
    for name, steps, rounds in (("air", 1, 20), ("air", 10, 6), ("activity", 1, 6), ("linear", 1, 20)):
        turns = [[_fastest_s(each(name, steps, rounds)) for each in runtimes.values()] for _ in range(TURNS)]
        yield f"`{name}`", steps, *(duration(min(times)) for times in zip(*turns, strict=True))


def _fastest_s(ends: list[float]) -> float:
    return min(later - earlier for earlier, later in pairwise(ends))


def ours(name: str, steps: int, rounds: int, codec: dict[str, Any] | None = None) -> list[float]:
    policy = {"policy.plan.batch": BATCH}
    local = {"task.local_steps": steps, "task.local_learning_rate": RATE, "task.local_momentum": MOMENTUM}
    return round_ends(task_settings(name, DEVICES) | ONE_GRADIENT | policy | local | (codec or {}), rounds)


def _task(name: str) -> tuple[Any, Any]:
    """Return the task, and a function that draws so many samples of a device."""
    import torch

    from joulefl.tasks.factory import load_task

    task = load_task(load_scenario("shelf", task_settings(name, DEVICES)).task)
    sets = (task.federated_data(device) for device in range(DEVICES))
    tensors = [(own[0] if isinstance(own, tuple) else own).tensors for own in sets]

    def draw(device: int, count: int) -> tuple[Any, ...]:
        rows = torch.randint(len(tensors[device][0]), (count,))
        return tuple(tensor.index_select(0, rows) for tensor in tensors[device])

    return task, draw


def bare(name: str, steps: int, rounds: int) -> list[float]:
    """No weight moves, and nothing is sent or summed."""
    (task, draw), ends = _task(name), []
    model = task.model()
    for _ in range(rounds):
        for device in steps * [*range(DEVICES)]:
            inputs, targets = draw(device, BATCH)
            model.zero_grad()
            task.loss(model(inputs), targets).backward()
        ends.append(clock())
    return ends


def pfl(name: str, steps: int, rounds: int) -> list[float]:
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.data.sampling import get_user_sampler
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel
    from torch.optim import SGD

    (task, draw), ends = _task(name), []

    class Stopwatch(TrainingProcessCallback):
        def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
            ends.append(clock())
            return False, Metrics()

    module, target_type = task.model(), draw(0, 1)[1].dtype  # pfl turns every tensor into floats.
    module.loss = lambda inputs, targets: task.loss(module(inputs), targets.to(target_type))
    module.metrics = lambda inputs, targets: {}
    users = FederatedDataset(
        lambda user: Dataset(draw(user, BATCH * steps), user_id=user),
        get_user_sampler("minimize_reuse", list(range(DEVICES))),
    )
    FederatedAveraging().run(
        NNAlgorithmParams(rounds, evaluation_frequency=10**9, train_cohort_size=DEVICES, val_cohort_size=0),
        SimulatedBackend(users, None),
        PyTorchModel(module, partial(SGD, momentum=MOMENTUM), SGD(module.parameters(), 1.0)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=RATE, local_batch_size=BATCH),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[Stopwatch()],
        send_metrics_to_platform=False,
    )
    return ends
