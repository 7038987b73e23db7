"""The centralised run, on a regression whose best score is known."""

import pytest
from typer.testing import CliRunner

from joulefl import InputError
from joulefl.cli import app
from joulefl.core.loader import load_scenario
from joulefl.lab.centralised import train_centrally

#: Each device sees one of three inputs vary, so only all together can learn the sum. The noise is 0.1.
TASK = """
import torch
from torch.utils.data import ConcatDataset, TensorDataset
import joulefl

def samples(inputs):
    return TensorDataset(inputs, inputs.sum(1, keepdim=True) / 4 + 0.1 * torch.randn(len(inputs), 1))

def own(device):
    return samples(torch.randn(200, 3) * torch.eye(3)[device]), samples(torch.randn(400, 3))

def fit(output, target):
    return -(output - target).square().mean()

def task(**data):
    return joulefl.Task(lambda: torch.nn.Linear(3, 1), torch.nn.MSELoss(), fit, **data)

def on_devices():
    return task(federated_data=own)

def on_server():
    train, test = map(ConcatDataset, zip(*map(own, range(3))))
    return task(train=train, test=test)
"""


@pytest.fixture
def task_file(tmp_path):
    (path := tmp_path / "sums.py").write_text(TASK)
    return path


@pytest.mark.parametrize("factory", ["on_devices", "on_server"])
def test_pooled_training_reaches_the_noise(task_file, factory):
    scenario = load_scenario("mnist", {"task.factory": f"{task_file}:{factory}", "devices.count": 3})
    result = train_centrally(scenario, steps=400)
    assert result.learning_rate == 0.01
    # A mean of 1,200 squares is within 4% at one standard deviation.
    assert (result.metric, result.score) == ("fit", pytest.approx(-0.01, rel=0.2))


def test_the_command_prints_the_score(task_file):
    settings = [f"--set=task.factory={task_file}:on_devices", "--set=devices.count=3"]
    assert "Test fit: -" in CliRunner().invoke(app, ["centralised", "mnist", "--steps=1", *settings]).output


@pytest.mark.parametrize("arguments", [("lms",), ("mnist", 0), ("mnist", 9, 9, float("nan"))])
def test_bad_input_is_refused(arguments):
    with pytest.raises(InputError):
        train_centrally(*arguments)
