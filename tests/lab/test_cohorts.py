"""Devices that train in one pass, against the same devices in turn and against plain torch."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import joulefl
from joulefl.client.hardware.instruments import Instruments
from joulefl.core.loader import load_scenario
from joulefl.core.messages import TrainRequest, to_bytes
from joulefl.lab import cohorts
from joulefl.lab.cohort_worker import CohortWorker
from joulefl.lab.cohorts import Cohorts

DEVICES = 10


def task_of(model):
    def own_data(device):
        inputs = torch.randn(80, 24)
        return TensorDataset(inputs, (inputs[:, 0] > 0).long())

    def accuracy(output, target):
        return (output.argmax(1) == target).float().mean()

    return joulefl.Task(model, nn.CrossEntropyLoss(), accuracy, federated_data=own_data)


def plain():
    return task_of(lambda: nn.Sequential(nn.Linear(24, 40), nn.ReLU(inplace=True), nn.Linear(40, 2)))


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.last = nn.Linear(24, 24), nn.Linear(24, 2)

    def forward(self, inputs):
        return self.last(self.inner(self.inner(inputs).tanh()))


class Branching(Twice):
    def forward(self, inputs):
        return self.last(self.inner(inputs if inputs.sum() > 0 else -inputs))


class Noisy(Twice):
    """Its noise is so rare that a trial of both ways would hardly meet it."""

    def forward(self, inputs):
        return self.last(self.inner(inputs + (random.random() < 0.001)))


class Bounded(Twice):
    """Its weights take part outside their layer, but only once they have grown."""

    def forward(self, inputs):
        return self.last(self.inner(inputs)) / self.last.weight.norm().clamp(min=100)


def bounded():
    return task_of(Bounded)


def noisy():
    return task_of(Noisy)


def twice():
    return task_of(Twice)


def branching():
    return task_of(Branching)


def normed():
    return task_of(lambda: nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 2)))


def settings(name, **more):
    own = {"task.factory": f"{__file__}:{name}", "devices.count": DEVICES, "policy.name": "fedavg"}
    return own | {"policy.plan.batch": 32, "task.local_momentum": 0.5, "run.rounds": 4} | more


def worker_and_requests(name, steps):
    worker = CohortWorker(load_scenario("shelf", settings(name)), None, Instruments())
    for device in worker.names:
        worker.hello(device)
    weights = to_bytes(worker.trainer.initial_values())
    request = TrainRequest(round=1, freq_hz=1e9, batch=32, steps=steps, bits=32, weights=weights)
    return worker, dict.fromkeys(range(DEVICES), request)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_cohort_takes_the_steps_that_each_device_takes_alone(steps):
    worker, requests = worker_and_requests("plain", steps)
    for device, together in worker.train_together(requests).items():
        alone = worker.train(device, requests[device])
        gradients = (np.frombuffer(reply.gradient, "<f4") for reply in (together, alone))
        np.testing.assert_allclose(*gradients, rtol=1e-4, atol=1e-6)
        assert together.loss_rms == pytest.approx(alone.loss_rms)
        assert (together.tally, together.tally_samples) == (alone.tally, 32)


@pytest.mark.parametrize("name", ["plain", "twice", "branching", "normed"])
@pytest.mark.parametrize(("steps", "codec"), [(1, "entropy"), (3, "none")])
def test_cohorts_change_no_bit_of_a_run(name, steps, codec, monkeypatch):
    overrides = settings(
        name, **{"task.local_steps": steps, "codec.name": codec, "run.stop_at_target": False}
    )
    rounds = joulefl.run("shelf", overrides=overrides).rounds
    monkeypatch.setattr(cohorts, "_LEAST_DEVICES", DEVICES + 1)
    assert joulefl.run("shelf", overrides=overrides).rounds == rounds


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("noisy", "draws random numbers"),
        ("twice", "used twice"),
        ("bounded", "(?i)meta"),
        ("branching", "control flow"),
    ],
)
def test_a_task_that_one_pass_could_get_wrong_is_refused(name, reason):
    worker, requests = worker_and_requests(name, steps=1)
    with pytest.raises((RuntimeError, TypeError), match=reason):
        worker.train_together(requests)
    assert worker.train(0, requests[0]).status == "ok"


def test_the_trial_sees_a_difference_in_the_last_bit(monkeypatch):
    worker, requests = worker_and_requests("plain", steps=1)
    alone = [worker._trained(worker._weights(requests), *each) for each in requests.items()]
    monkeypatch.setattr(worker, "_together", lambda requests: alone)
    assert worker.is_same_together(requests)
    alone[-1].gradient[0] = np.nextafter(alone[-1].gradient[0], np.float32(9))
    assert not worker.is_same_together(requests)


class Counting:
    """A worker that notes what it is asked to do."""

    def __init__(self, is_same):
        self.is_same, self.calls = is_same, []

    def train(self, device, request):
        self.calls.append("alone")

    def train_together(self, requests):
        self.calls.append("together")
        return dict.fromkeys(requests)

    def is_same_together(self, requests):
        self.calls.append("trial")
        if self.is_same is None:
            raise RuntimeError("cannot be mapped")
        return self.is_same


@pytest.mark.parametrize("is_same", [True, False, None])
def test_a_shape_is_tried_once_and_trains_as_a_cohort_only_if_it_passed(is_same):
    worker, chooser, in_turn = Counting(is_same), Cohorts(lambda request: True), ["alone"] * DEVICES
    requests = dict.fromkeys(range(DEVICES), TrainRequest(round=1, freq_hz=1.0, batch=4, bits=1))
    for _ in range(3):
        assert chooser.answer(worker, requests).keys() == requests.keys()
    assert worker.calls == [*in_turn, "trial", *(["together"] if is_same else in_turn) * 2]


def test_only_devices_with_the_same_weights_and_work_share_a_cohort():
    usual = TrainRequest(round=1, freq_hz=1.0, batch=4, bits=1)
    odd = [usual.model_copy(update={key: 2}) for key in ("checksum", "batch", "steps")]
    parts = list(Cohorts(lambda request: True).divide(dict(enumerate([*odd, *[usual] * 70]))))
    assert sorted(map(len, parts)) == [1, 1, 1, 23, 23, 24]
    assert sorted(device for part in parts for device in part) == list(range(73))
    assert all(len(set(map(id, part.values()))) == 1 for part in parts)
