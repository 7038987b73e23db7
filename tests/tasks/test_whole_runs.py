"""Whole runs of users' tasks under the default policy, codec and optimizer, held against the true answer."""

import model_kinds
import pytest
import torch
from given_task import accuracy, scenario_of
from small_runs import Interrupt, results
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import AUROC, F1Score, R2Score

import joulefl
from joulefl.core.loader import load_scenario
from joulefl.tasks.factory import load_task

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def train(tmp_path):
    """Run a task for so many rounds, and return its result and its model."""

    def run(rounds, settings=None, resume=False, **fields):
        out = tmp_path / "run"
        settings = {"run.rounds": rounds, "run.stop_at_target": False} | (settings or {})
        result = joulefl.run(scenario_of(settings, **fields), out=out, resume=resume, report=False)
        return result, joulefl.load_model(out, "given_task:make_task").requires_grad_(False)

    return run


def seeded(number):
    return torch.Generator().manual_seed(number)


def split(inputs, targets):
    return TensorDataset(inputs[100:], targets[100:]), TensorDataset(inputs[:100], targets[:100])


def all_tests(read, devices):
    return tuple(map(torch.cat, zip(*(read(device)[1].tensors for device in range(devices)), strict=True)))


def named(result):
    return [name for name, device in result.summary["devices"].items() if device.get("suspect")]


def machines(device):
    """Only the first ever sees a fault. The best possible F1 is 0.93."""
    faults = (torch.rand(500, generator=seeded(device)) < 0.5 * (device == 0)).long()
    return split(torch.randn(500, 4, generator=seeded(9 + device)) + 2 * faults[:, None], faults)


def rooms(device):
    """Each has its own level, which explains 93% of the variance."""
    spread, noise = 0.3 * torch.randn(2, 500, 1, generator=seeded(device))
    return split(spread + device - 1.5, spread + device - 1.5 + noise)


@pytest.mark.parametrize(
    ("metric", "read", "least"),
    [
        (F1Score("binary"), machines, 0.8),
        pytest.param(AUROC("binary", thresholds=200), machines, 0.95, marks=pytest.mark.slow),
        pytest.param(R2Score(), rooms, 0.9, marks=pytest.mark.slow),
    ],
    ids=["F1", "AUC", "R2"],
)
def test_the_score_is_that_of_all_test_samples_together(train, metric, read, least):
    if read is rooms:
        fields = {"model": lambda: nn.Linear(1, 1), "loss": F.mse_loss}
    else:
        fields = {
            "model": lambda: model_kinds.Net(
                lambda net, x: net.body(x).softmax(1)[:, 1], body=nn.Linear(4, 2)
            ),
            "loss": lambda output, target: F.binary_cross_entropy(output, target.float()),
        }
    result, model = train(200, metric=metric, federated_data=read, cycles_per_sample=None, **fields)
    inputs, targets = all_tests(read, 4)
    assert result.summary["test_accuracy"] == pytest.approx(float(metric(model(inputs), targets)), abs=1e-4)
    assert result.summary["test_accuracy"] > least
    assert (result.summary["test_samples"], named(result)) == (400, [])


def test_a_function_that_is_no_mean_is_refused_and_the_folder_is_free_for_the_next_try(train):
    def recall(output, target):
        return (output.argmax(1) * target).sum() / target.sum().clamp_min(1)

    with pytest.raises(joulefl.InputError, match="Pass a torchmetrics Metric"):
        train(2, metric=recall, federated_data=machines)
    assert train(2, metric=accuracy, federated_data=machines)[0].summary["rounds"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_rare_class_keeps_its_weight(train, reduction):
    """The classes lie 1.5 deviations apart, so the best recall of both is Φ(0.75) = 0.77."""

    def samples(count, seed):
        rare = (torch.rand(count, generator=seeded(seed)) < 0.05).long()
        return TensorDataset(torch.randn(count, 4, generator=seeded(seed + 9)) + 0.75 * rare[:, None], rare)

    def loss(output, target):
        return F.cross_entropy(output, target, torch.tensor([1.0, 19.0]), reduction=reduction).mean()

    result, model = train(200, {"devices.count": 9}, loss=loss, train=samples(6000, 0), test=samples(500, 1))
    inputs, targets = samples(40_000, 2).tensors
    recalls = [float(accuracy(model(inputs[targets == label]), label)) for label in (0, 1)]
    assert recalls == pytest.approx([0.77, 0.77], abs=0.12)
    assert not named(result)


@pytest.mark.slow
def test_devices_with_one_class_each_all_count(train):
    def read(device):
        labels = torch.full((500,), device)
        return split(torch.randn(500, 9, generator=seeded(device)) + 4 * F.one_hot(labels, 9), labels)

    def model():
        return nn.Sequential(nn.Linear(9, 32), nn.ReLU(), nn.Linear(32, 9))

    result, _ = train(100, {"devices.count": 9}, model=model, federated_data=read, cycles_per_sample=None)
    assert min(device["score"] for device in result.summary["devices"].values()) > 0.9
    assert not named(result)


@pytest.mark.parametrize("policy", ["joule", pytest.param("fedavg", marks=pytest.mark.slow)])
def test_each_sample_counts_alike_on_devices_of_unequal_size(train, policy):
    def read(device):
        count, value = (30, 1.0) if device else (900, 0.0)
        return (TensorDataset(torch.ones(count, 1), torch.full((count, 1), value)),) * 2

    fields = {"loss": F.mse_loss, "metric": lambda *batch: -F.mse_loss(*batch), "cycles_per_sample": None}
    result, model = train(
        200, {"policy.name": policy}, model=lambda: nn.Linear(1, 1), federated_data=read, **fields
    )
    mean = float(model(torch.ones(1)))
    assert mean == pytest.approx(90 / 990, abs=0.02)
    assert result.summary["test_accuracy"] == pytest.approx(
        -(900 * mean**2 + 90 * (1 - mean) ** 2) / 990, 1e-4
    )
    assert not named(result)


def test_the_estimate_of_f1_is_near_the_test_and_costs_little(train):
    def f1(output, target):
        guess = output.argmax(1)
        return 2 * (guess * target).sum() / (guess.sum() + target.sum()).clamp_min(1)

    labels = (torch.rand(2000, generator=seeded(0)) < 0.2).long()
    training, test = split(torch.randn(2000, 4, generator=seeded(1)) + 3 * labels[:, None] - 1, labels)
    result, _ = train(100, {"devices.count": 9}, metric=f1, train=training, test=test)
    estimates = [line["estimate"] for line in result.rounds if line["estimate"] is not None]
    assert estimates[-1] == pytest.approx(result.summary["test_accuracy"], abs=0.1)
    assert result.summary["energy_j"] < 5  # Validating every fourth round at full clock takes 48 J.


def test_a_fleet_with_no_samples_is_told_so(train):
    result, _ = train(2, federated_data=lambda device: [])
    assert "no device has any samples" in result.summary["limit"]


@pytest.mark.parametrize("policy", ["joule", pytest.param("fixed", marks=pytest.mark.slow)])
def test_a_fleet_too_large_to_share_the_band_at_once_still_trains(policy):
    result = joulefl.run("lms", overrides={"devices.count": 5000, "policy.name": policy, "run.rounds": 2})
    assert all(line["devices"] for line in result.rounds)


def test_a_padding_row_and_a_frozen_layers_statistics_stay_exact(train):
    def model():
        frozen = nn.BatchNorm1d(4).requires_grad_(False).eval()
        frozen.running_var.fill_(4.0)
        return nn.Sequential(nn.Embedding(12, 8, padding_idx=0), nn.Flatten(), nn.Linear(40, 4), frozen)

    tokens = torch.randint(12, (300, 5), generator=seeded(0))
    training, test = split(tokens, tokens[:, 0] % 4)
    result, trained = train(30, model=model, train=training, test=test, cycles_per_sample=None)
    assert result.summary["test_accuracy"] > 0.8
    assert not trained[0].weight[0].any()
    assert (trained[3].running_var == 4).all()


def test_buffers_that_start_to_move_on_all_devices_name_nobody():
    settings = {"task.factory": f"{model_kinds.__file__}:spectral_norm", "devices.count": 3, "run.rounds": 6}
    lines = joulefl.run("shelf", overrides=settings).rounds
    assert {work["scale"] for line in lines for work in line["devices"]} == {1}


@pytest.mark.slow
def test_one_more_row_on_each_device_leaks_no_training_sample_into_the_test(train, tmp_path):
    """The labels are coin flips, which the model learns by heart."""
    rows, tables = 300, [torch.randn(301, 100, generator=seeded(device)) for device in range(4)]
    labels = torch.randint(4, (4, 301), generator=seeded(9))
    fields = {
        "model": lambda: nn.Sequential(nn.Linear(100, 128), nn.ReLU(), nn.Linear(128, 4)),
        "cycles_per_sample": None,
        "device_data": lambda folder: TensorDataset(
            tables[int(folder.name[-1]) - 1][:rows], labels[int(folder.name[-1]) - 1][:rows]
        ),
    }
    for number in range(1, 5):
        (tmp_path / f"device-{number}").mkdir()
    train(60, {"task.data_dir": tmp_path}, **fields)
    rows += 1
    result, model = train(61, {"task.data_dir": tmp_path}, resume=True, **fields)
    assert accuracy(model(torch.cat(tables)), labels.flatten()) > 0.7
    assert result.summary["test_accuracy"] == pytest.approx(0.25, abs=0.12)


@pytest.mark.slow
@pytest.mark.parametrize("name", model_kinds.KINDS)
def test_each_kind_of_model_resumes_exactly_and_loads_with_its_score(name, tmp_path):
    factory = f"{model_kinds.__file__}:{name}"
    settings = {"task.factory": factory, "task.partition": "dirichlet", "devices.count": 3}
    scenario = load_scenario("shelf", settings | {"run.rounds": 4, "run.checkpoint_every_s": 0})
    whole = joulefl.run(scenario, out=tmp_path / "whole", report=False)
    with pytest.raises(KeyboardInterrupt):
        joulefl.run(scenario, out=tmp_path / "broken", callbacks=[Interrupt(2)])
    joulefl.run(scenario, out=tmp_path / "broken", resume=True, report=False)
    assert results(tmp_path / "broken") == results(whole.folder)

    task, model = load_task(scenario.task), joulefl.load_model(whole.folder, factory)
    ((inputs, targets),) = DataLoader(task.test, len(task.test), collate_fn=task.collate)
    with torch.no_grad():
        score = float(task.metric(model(inputs), targets))
    assert whole.summary["test_accuracy"] == pytest.approx(score, rel=1e-3)
    assert not whole.summary["failures"]
