"""A score is the metric of all the test samples together, whoever holds them."""

import math

import numpy as np
import pytest
import torch
import torchmetrics
from given_task import accuracy, trainer_of
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from joulefl.core.errors import InputError, PayloadError
from joulefl.core.records import Tally

pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = (150, 40, 1, 7)


def machine(device):
    """Only the first device ever sees a fault."""
    faults = (
        torch.rand(SIZES[device], generator=torch.Generator().manual_seed(1)) < 0.5 * (device == 0)
    ).long()
    data = TensorDataset(
        torch.randn(len(faults), 4, generator=torch.Generator().manual_seed(device)) + faults[:, None], faults
    )
    return data, data


def room(device):
    """Each room has its own level."""
    inputs = torch.randn(SIZES[device], 4, generator=torch.Generator().manual_seed(device)) + device
    data = TensorDataset(inputs, inputs[:, :1] * 2)
    return data, data


CLASSIFY = {"federated_data": machine}
REGRESS = {"federated_data": room, "model": lambda: nn.Linear(4, 1), "loss": F.mse_loss}


def f1(output, target):
    guess = output.argmax(1)
    return 2 * (guess * target).sum() / (guess.sum() + target.sum()).clamp_min(1)


def auc(output, target):
    if len(target.unique()) < 2:
        raise ValueError("only one class")
    return (output[target == 1, 1][:, None] > output[target == 0, 1]).float().mean()


def r_squared(output, target):
    return 1 - (output - target).square().sum() / (target - target.mean()).square().sum()


def outputs_of(trainer, data):
    tensors = {
        name: torch.tensor(array) for name, array in trainer.export(trainer.initial_values(), 0).items()
    }
    return F.linear(data.tensors[0], **tensors), data.tensors[1]


def tallies(trainer):
    return [trainer.tally(trainer.initial_values(), device, 1, "test", None) for device in range(4)]


@pytest.mark.parametrize(
    ("metric", "fields"),
    [
        (accuracy, CLASSIFY),
        (lambda output, target: 1 - F.mse_loss(output, target) / 1.2877, REGRESS),
        (lambda output, target: ((output - target).abs() < 1e-9).float().mean().item(), REGRESS),
        (torchmetrics.F1Score("multiclass", num_classes=2, average="macro"), CLASSIFY),
        (torchmetrics.AUROC("multiclass", num_classes=2, thresholds=50), CLASSIFY),
        (torchmetrics.MatthewsCorrCoef("multiclass", num_classes=2), CLASSIFY),
        (torchmetrics.R2Score(), REGRESS),
        (torchmetrics.PearsonCorrCoef(), REGRESS),
        (torchmetrics.ExplainedVariance(), REGRESS),
        (torchmetrics.MeanSquaredError(squared=False), REGRESS),
        (1 - torchmetrics.MeanAbsoluteError(), REGRESS),
    ],
)
def test_the_devices_tallies_merge_into_the_metric_of_all_their_samples(metric, fields):
    trainer = trainer_of(metric=metric, **fields)
    parts = [outputs_of(trainer, fields["federated_data"](device)[1]) for device in range(4)]
    first, *rest = tallies(trainer)
    score = trainer.score(trainer.merge([first, Tally(), trainer.merge(rest)]))
    plain = float(metric(*map(torch.cat, zip(*parts, strict=True))))
    assert (score.value, score.samples) == (pytest.approx(plain, rel=1e-4), sum(SIZES))


@pytest.mark.parametrize(
    ("metric", "fields"),
    [
        (f1, CLASSIFY),
        (auc, CLASSIFY),
        (
            lambda output, target: (accuracy(output[target == 0], 0) + accuracy(output[target == 1], 1)) / 2,
            CLASSIFY,
        ),
        (lambda output, target: (output.argmax(1) == target).sum(), CLASSIFY),
        (r_squared, REGRESS),
        (lambda output, target: 1 - F.mse_loss(output, target).sqrt() / 100, REGRESS),
        (lambda output, target: -(output - target).abs().max(), REGRESS),
    ],
)
@pytest.mark.parametrize("device", [0, 1, 2])
def test_every_device_refuses_a_function_that_is_no_mean(metric, fields, device):
    with pytest.raises(InputError, match=r"not a mean over samples.*torchmetrics.*mean_over_devices"):
        trainer_of(metric=metric, **fields).samples(device)


def test_a_metric_that_keeps_the_samples_stays_on_the_server():
    metric, data = torchmetrics.AUROC("multiclass", num_classes=2), machine(0)[0]
    with pytest.raises(InputError, match=r"MulticlassAUROC\(thresholds=200\)"):
        trainer_of(metric=metric, **CLASSIFY)
    trainer = trainer_of(metric=metric, train=data, test=data)
    assert not trainer.mergeable
    assert trainer.test(trainer.initial_values(), 1, None).value == pytest.approx(
        metric(*outputs_of(trainer, data))
    )


@pytest.mark.parametrize("reduction", [None, "mean"])
def test_a_state_that_does_not_merge_is_refused(reduction):
    class Hits(torchmetrics.Metric):
        def __init__(self):
            super().__init__()
            self.add_state("total", torch.tensor(0.0), reduction)

        def update(self, output, target):
            self.total += output.abs().sum()

        def compute(self):
            return self.total

    with pytest.raises(InputError, match="dist_reduce_fx"):
        trainer_of(metric=Hits(), **CLASSIFY).samples(0)


def test_the_mean_over_devices_is_called_that():
    trainer = trainer_of(metric=f1, mean_over_devices=True, **CLASSIFY)
    each = [float(f1(*outputs_of(trainer, machine(device)[1]))) for device in range(4)]
    assert (trainer.metric.name, trainer.mergeable) == ("mean f1 over devices", False)
    assert trainer.score(trainer.merge(tallies(trainer))).value == pytest.approx(
        np.average(each, weights=SIZES)
    )


@pytest.mark.parametrize(
    "metric", [lambda output, target: -F.mse_loss(output, target), torchmetrics.R2Score()]
)
def test_a_device_that_scores_nan_does_not_vanish(metric):
    def read(device):
        train, test = room(device)
        return train, TensorDataset(test.tensors[0] * (math.nan if device == 1 else 1), test.tensors[1])

    trainer = trainer_of(**REGRESS | {"metric": metric, "federated_data": read})
    score = trainer.score(trainer.merge(tallies(trainer)))
    assert math.isnan(score.value) and score.samples == sum(SIZES)


def test_a_metric_gives_its_name_and_direction():
    error = trainer_of(metric=torchmetrics.MeanSquaredError(), **REGRESS).metric
    assert (error.name, error.higher_is_better, error.ceiling) == ("MeanSquaredError", False, 0)
    assert trainer_of(**CLASSIFY).metric.name == "accuracy"


def test_the_free_estimate_of_f1_is_right_or_absent():
    data, metric = machine(0)[0], torchmetrics.F1Score("multiclass", num_classes=2, average="macro")

    def estimate(trainer, rounds):
        for round_number in range(rounds):
            with trainer.training(trainer.initial_values(), round_number % 4, round_number, 0) as session:
                session.gradient(1)
            yield session.tally

    trainer = trainer_of(metric=metric, train=data, test=data)
    truth = float(metric(*outputs_of(trainer, data)))
    assert trainer.score(trainer.merge(estimate(trainer, 400))).value == pytest.approx(truth, abs=0.08)
    trainer = trainer_of(metric=f1, train=data, test=data)
    assert not trainer.mergeable and list(estimate(trainer, 1)) == [Tally()]


def test_a_metric_is_not_judged_on_a_handful_of_samples():
    labels = (torch.arange(300) % 100 == 0).long()
    data = TensorDataset(torch.randn(300, 4), labels)
    trainer = trainer_of(metric=auc, train=data, test=data)
    assert trainer.test(trainer.initial_values(), 1, 0.99).value == pytest.approx(
        auc(*outputs_of(trainer, data))
    )
    assert math.isnan(trainer.validate(trainer.initial_values(), 1, most=1).value)


def test_the_final_score_uses_every_test_sample():
    data = TensorDataset(torch.randn(2500, 4), torch.arange(2500) % 2)
    trainer = trainer_of(train=data, test=data)
    score = trainer.test(trainer.initial_values(), 1, None)
    assert (score.value, score.samples) == (pytest.approx(accuracy(*outputs_of(trainer, data))), 2500)
    assert trainer.test(trainer.initial_values(), 1, 0.95).samples == 128  # A plain miss shows early.


@pytest.mark.parametrize("metric", [accuracy, torchmetrics.Accuracy("multiclass", num_classes=2)])
def test_a_damaged_tally_is_refused(metric):
    trainer = trainer_of(metric=metric, **CLASSIFY)
    good, other = tallies(trainer)[0], tallies(trainer_of(metric=torchmetrics.R2Score(), **REGRESS))[0]

    @given(st.binary(max_size=40).filter(lambda state: len(state) != 8))
    def check(noise):
        for bad in (Tally(3, noise), Tally(3, good.state[:-9]), Tally(-1, good.state), other):
            with pytest.raises(PayloadError):
                trainer.merge([good, bad])

    check()


def test_a_metric_that_skips_missing_labels_is_refused_if_any_device_has_some():
    def read(device):
        inputs, labels = machine(0)[0].tensors
        data = TensorDataset(inputs, labels.masked_fill((inputs[:, 0] > 0) & (device == 3), -100))
        return data, data

    trainer = trainer_of(federated_data=read, metric=lambda output, target: -F.cross_entropy(output, target))
    assert trainer.samples(0)
    with pytest.raises(InputError, match="not a mean over samples"):
        trainer.samples(3)
