"""A user's own model and data."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gradients import gradient_of

import joulefl
from joulefl.client.app import Local, make_client_app
from joulefl.core.errors import InputError
from joulefl.core.loader import load_scenario
from joulefl.core.plugins import PluginError, load_object
from joulefl.lab.grid import InProcessGrid
from joulefl.server.loop import RunLoop
from joulefl.tasks import make_trainer
from joulefl.tasks.factory import load_task
from joulefl.tasks.trial import FLOPS_PER_CYCLE

TASKS = Path(__file__).parents[1] / "support" / "own_tasks.py"
SMALL = {"devices.count": 3, "policy.name": "fixed", "run.stop_at_target": False, "run.rounds": 40}


def scenario(name, overrides=None):
    return load_scenario("mnist", SMALL | {"task.factory": f"{TASKS}:{name}"} | (overrides or {}))


@pytest.mark.parametrize(("task", "batch"), [("awkward", 32), ("awkward_one_by_one", 1)])
def test_an_awkward_model_trains_and_loads(tmp_path, task, batch):
    settings = scenario(task, {"policy.plan.batch": 1, "run.rounds": 100})
    result = joulefl.run(settings, out=tmp_path / "run", report=False)
    assert result.summary["test_accuracy"] >= 0.9
    assert {work["batch"] for line in result.rounds for work in line["devices"]} == {batch}

    model, trainer = joulefl.load_model(tmp_path / "run", f"{TASKS}:{task}"), make_trainer(settings)
    before, after = trainer.export(trainer.initial_values(), 0), model.state_dict()
    unchanged = {name for name in after if np.array_equal(before[name], after[name])}
    fixed = {"frozen.weight", "frozen.bias", "unused.weight", "unused.bias", "order", "key", "mask"}
    assert unchanged == fixed | ({"norm.running_mean", "norm.running_var"} if batch == 1 else set())
    assert model.first.weight is model.second.weight
    assert trainer.layout.weights == 32 + 256 + 51 + 6 + 1
    assert model.calls == model.norm.num_batches_tracked == 100
    inputs, targets = load_task(settings.task).test.tensors
    assert model.level == pytest.approx(inputs.mean(), abs=1)
    assert (model(inputs).argmax(1) == targets).float().mean() == pytest.approx(
        result.summary["test_accuracy"]
    )


@pytest.mark.parametrize("name", ["awkward", "regression"])
def test_chance_is_keyed_by_device_and_round_and_spares_the_callers_generator(name):
    one, other = make_trainer(scenario(name)), make_trainer(scenario(name))
    values, state = one.initial_values(), torch.get_rng_state()

    def trained(trainer):
        with trainer.training(values, 0, 1, 0) as session:
            return np.concatenate([session.gradient(8), session.buffers()])

    first = trained(one)
    assert not np.array_equal(gradient_of(one, values, 0, 1, 8), gradient_of(other, values, 1, 1, 8))
    assert other.validate(values, 4) == one.validate(values, 4)
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(1)
    assert np.array_equal(first, trained(other))


def test_a_regression_finds_its_coefficients_on_uneven_shards(tmp_path):
    overrides = {"task.partition": "dirichlet", "task.dirichlet_alpha": 5, "optimizer.name": "sgd"}
    overrides |= {"optimizer.learning_rate": 0.1, "policy.plan.batch": 8, "targets.accuracy": -0.05}
    assert joulefl.run(scenario("regression", overrides), out=tmp_path / "run", report=False).summary[
        "reached"
    ]
    assert joulefl.load_model(tmp_path / "run", f"{TASKS}:regression").weight[0].tolist() == pytest.approx(
        [1, -2, 0.5], abs=0.1
    )


def test_work_is_counted():
    # Two operations for each product, forward and twice backward; an input needs no gradient.
    first, rest = 784 * 25 * 32, 784 * (25 * 32 * 32 + 9 * 32 * 10 + 9 * 10 * 10) + 78_400
    assert make_trainer(scenario("cnn")).cycles_per_sample * FLOPS_PER_CYCLE == pytest.approx(
        4 * first + 6 * rest
    )
    flops = 50 * 4 * 32 * 32 * (4 + 6)
    assert make_trainer(scenario("recurrent")).cycles_per_sample * FLOPS_PER_CYCLE == pytest.approx(
        flops, rel=0.02
    )


def test_a_factory_gets_its_folder_and_may_give_curvature(tmp_path):
    with pytest.raises(InputError, match=r"set task\.data_dir"):
        make_trainer(scenario("quadratic"))
    settings = scenario("quadratic", {"task.data_dir": tmp_path})
    (tmp_path / "size").write_text("27")
    assert make_trainer(settings).curvature.hessians.shape == (3, 27, 27)
    (tmp_path / "size").write_text("26")
    with pytest.raises(InputError, match=r"shape \(3, 27, 27\)"):
        make_trainer(settings)


@pytest.fixture
def folders(tmp_path):
    names = scenario("on_devices").devices.all_names
    for name, text in zip(names, ["0 100", "1000 50", "2000 0"], strict=True):
        (tmp_path / name).mkdir()
        (tmp_path / name / "data").write_text(text)
    return [tmp_path / name for name in names]


def test_a_device_validates_and_tests_on_samples_that_it_never_trains_on(folders):
    settings = {"task.data_dir": folders[0].parent, "evaluation.source": "training"}
    trainer = make_trainer(scenario("on_devices", settings))
    values, scored = trainer.initial_values(), load_object(f"{TASKS}:SCORED")
    with trainer.training(values, 1, 1, 0) as session:
        session.gradient(1000)
        assert session.tally.samples == 1000
    for part in ("validation", "test"):
        trainer.tally(values, 1, 1, part, 1000)
    assert sum(map(len, scored[-3:])) == 50 and len(scored[-3]) == trainer.samples(1)
    assert set.union(*scored[-3:]) == set(range(1000, 1050))


class SeparateDevices(InProcessGrid):
    def __init__(self, apps):
        super().__init__(
            lambda message, context: apps[context.node_config["partition-id"]](message, context), len(apps)
        )


def test_devices_with_their_own_folders_repeat_the_simulation_for_a_server_without_data(folders):
    overrides = {"run.rounds": 8, "targets.accuracy": 1e9}
    simulated = joulefl.run(scenario("on_devices", overrides | {"task.data_dir": folders[0].parent}))
    apps = [make_client_app(Local(f"{TASKS}:on_devices", str(folder))) for folder in folders]
    with RunLoop(scenario("on_devices", overrides), None) as job:
        assert job.run(SeparateDevices(apps)) == simulated.summary
    assert {device["name"] for line in simulated.rounds for device in line["devices"]} == {
        f.name for f in folders[:2]
    }


def test_devices_never_share_a_folder_by_mistake(folders):
    with pytest.raises(InputError, match=f"has no folder {folders[1].name}"):
        joulefl.run(scenario("on_devices", {"task.data_dir": folders[0]}))
    with pytest.raises(InputError, match="--data-dir"):
        joulefl.run(scenario("on_devices"))


def test_what_a_device_may_tell_of_an_error_does_not_quote_its_data(folders):
    (folders[0] / "data").write_text("private 3")
    with pytest.raises(PluginError, match="private") as caught:
        joulefl.run(scenario("on_devices", {"task.data_dir": folders[0].parent}))
    assert "own_tasks.py" in caught.value.public and "private" not in caught.value.public


SOURCE = """\
import torch, joulefl
from torch import nn
class Net(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs)
def loss(output, target):
    return nn.functional.mse_loss(output, target)
def metric(output, target):
    return -(output - target).abs().mean()
def make():
    data = torch.utils.data.TensorDataset(torch.ones(40, 2), torch.ones(40, 1))
    return joulefl.Task(lambda: Net(2, 1), loss, metric, train=data, test=data, cycles_per_sample=1e6)
"""


@pytest.mark.parametrize(
    ("right", "wrong", "line", "words"),
    [
        ("import nn", "import nm", 2, "ImportError"),
        ("def make():", "def make()", 10, "SyntaxError"),
        ("from torch import nn", "raise SystemExit(3)", 2, "SystemExit"),
        ("ones(40, 1)", "ones(41, 1)", 11, "Size mismatch"),
        ("    return joulefl", "    joulefl", 10, "should return a joulefl.Task"),
        ("lambda: Net", "Net", 12, "function that makes the module"),
        ("Net(2, 1)", "Net(2)", 12, "out_features"),
        ("Net(2, 1)", "Net(3, 1)", 5, "cannot be multiplied"),
        ("Net(2, 1)", "nn.Linear(3, 1)", 12, "the model raised"),
        ("Net(2, 1)", "nn.LazyLinear(1)", 12, "lazy layers"),
        ("Net(2, 1)", "nn.ReLU()", 12, "no trainable weights"),
        ("ones(40, 1)", "ones(40)", 7, "target size"),
        ("mse_loss(output, target)", "mse_loss(output, target).item()", 6, "tensor with a gradient"),
        ("abs().mean()", "abs()", 8, "one number"),
        ("abs().mean()", "absolutely()", 9, "AttributeError"),
        (", torch.ones(40, 1)", "", 12, "should be a pair"),
        ("train=data", "train=torch.utils.data.DataLoader(data)", 12, "not DataLoader"),
        (", test=data", "", 12, "give train and test"),
        ("forward(inputs)", "forward(inputs) * (len(inputs) != 5 or 1 // 0)", 5, "batch of 5"),
    ],
)
def test_a_mistake_is_reported_at_its_line(tmp_path, right, wrong, line, words):
    path = tmp_path / "mine.py"
    path.write_text(SOURCE.replace(right, wrong))
    with pytest.raises(InputError) as caught:
        joulefl.run(overrides=SMALL | {"task.factory": f"{path}:make", "policy.plan.batch": 5})
    assert str(caught.value).startswith(f"{path}:{line}: ") and words in str(caught.value)


@pytest.mark.slow
def test_resnet_18_trains():
    overrides = {"devices.count": 2, "run.rounds": 12, "evaluation.every_rounds": 0, "policy.plan.batch": 4}
    result = joulefl.run(scenario("resnet", overrides | {"targets.latency_s": 5}))
    assert result.summary["test_accuracy"] >= 0.9
