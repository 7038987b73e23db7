"""A run's model loads, exports and starts another run, and only code that the caller names is run."""

import json
import shutil
from pathlib import Path

import model_kinds
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from typer.testing import CliRunner

import joulefl
from joulefl.cli import app
from joulefl.core.loader import load_scenario
from joulefl.server.runs.stored_weights import starting_values
from joulefl.tasks import make_trainer
from joulefl.tasks.base import INPUTS_FILE
from joulefl.tasks.factory import load_task
from joulefl.tasks.template import write_project

pytestmark = pytest.mark.filterwarnings("ignore")

FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1"
OWN = f"{FORMAT_1 / 'task.py'}:make_task"
SHORT = {"devices.count": 2, "policy.name": "fixed", "run.rounds": 3, "run.stop_at_target": False}


def run_kind(name, folder, overrides=None):
    factory = f"{model_kinds.__file__}:{name}"
    result = joulefl.run(
        overrides=SHORT | {"task.factory": factory} | (overrides or {}), out=folder, report=False
    )
    return factory, result


def cut_short(folder):
    for name in ("summary.json", "model.safetensors"):
        (folder / name).unlink()


@pytest.mark.parametrize("name", ["frozen_bfloat16", "complex_weights", "quantization_aware", "batch_norm"])
@pytest.mark.parametrize("finished", [True, False])
def test_the_loaded_model_has_the_score_of_the_run(tmp_path, name, finished):
    factory, result = run_kind(name, tmp_path)
    if not finished:
        cut_short(tmp_path)
    inputs, targets = load_task(load_scenario("mnist", {"task.factory": factory}).task).test.tensors
    outputs = joulefl.load_model(tmp_path, factory)(inputs)
    assert model_kinds.accuracy(outputs, targets) == pytest.approx(result.summary["test_accuracy"])


def test_code_that_the_folder_names_is_never_run_and_a_changed_task_is_refused(tmp_path):
    factory, _ = run_kind("dropout", tmp_path / "run")
    stranger, settings = tmp_path / "stranger.py", tmp_path / "run" / "scenario.toml"
    stranger.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings.write_text(settings.read_text().replace(model_kinds.__file__, str(stranger)))
    with pytest.raises(joulefl.InputError, match="Name your copy"):
        joulefl.load_model(tmp_path / "run")
    joulefl.load_model(tmp_path / "run", factory)
    assert not (tmp_path / "ran").exists()

    edited = tmp_path / "edited.py"
    edited.write_text(Path(model_kinds.__file__).read_text().replace("nn.Tanh", "nn.ReLU"))
    with pytest.raises(joulefl.InputError, match="its code and its model's layers"):
        joulefl.load_model(tmp_path / "run", f"{edited}:dropout")
    assert isinstance(joulefl.load_model(tmp_path / "run", f"{edited}:dropout", True)[2], torch.nn.ReLU)
    with pytest.raises(joulefl.InputError, match="holds another model"):
        joulefl.load_model(tmp_path / "run", f"{edited}:attention", accept_changes=True)


@pytest.mark.parametrize("name", ["cnn", "lms", "own"])
def test_runs_of_format_1_load(name):
    task = OWN if name == "own" else None
    loaded = joulefl.load_model(FORMAT_1 / f"{name}-finished", task).state_dict()
    for key, array in load_file(FORMAT_1 / f"{name}-finished" / "model.safetensors").items():
        assert np.array_equal(loaded["weight" if name == "lms" else key].ravel(), array.ravel())
    unfinished = joulefl.load_model(FORMAT_1 / f"{name}-unfinished", task)
    checkpoint = load_file(FORMAT_1 / f"{name}-unfinished" / "checkpoint.safetensors")
    assert np.array_equal(
        torch.nn.utils.parameters_to_vector(unfinished.parameters()).detach(), checkpoint["model/average"]
    )


def test_a_built_in_model_loads_without_its_data(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "cnn-finished", tmp_path / "run")
    text = (folder / "scenario.toml").read_text()
    (folder / "scenario.toml").write_text(
        text.replace('"mnist-sample"', f'"mnist"\ndata_dir = {json.dumps(str(tmp_path))}')
    )
    assert joulefl.load_model(folder)(torch.zeros(1, 1, 28, 28)).shape == (1, 2)


@pytest.mark.parametrize("finished", [True, False])
def test_a_run_starts_from_an_earlier_model_with_the_same_frozen_weights(tmp_path, finished):
    factory, result = run_kind("frozen_bfloat16", tmp_path)
    if not finished:
        cut_short(tmp_path)

    def start(overrides):
        scenario = load_scenario("mnist", {"task.factory": factory, "task.start_from": tmp_path} | overrides)
        trainer = make_trainer(scenario)
        return trainer.test(starting_values(scenario, trainer), 1, None).value

    assert start({}) == pytest.approx(result.summary["test_accuracy"])
    with pytest.raises(joulefl.InputError, match="frozen"):
        start({"run.seed": 99})
    with pytest.raises(joulefl.InputError, match="model's layers"):
        start({"task.factory": factory.replace("frozen_bfloat16", "dropout")})


def test_the_template_reaches_its_target_and_overwrites_nothing(tmp_path):
    files = tmp_path / "src" / "my task.py", tmp_path / "scenario.toml"
    write_project(*files)
    assert joulefl.run(files[1], report=False).summary["test_accuracy"] >= 0.9
    with pytest.raises(joulefl.InputError, match="exists already"):
        write_project(*files)


def exported(folder, *options):
    """Return a function that runs the exported model."""
    import onnxruntime

    out = folder / "model.onnx"
    CliRunner().invoke(app, ["export", str(folder), "--out", str(out), *options], catch_exceptions=False)
    session = onnxruntime.InferenceSession(out)
    return lambda **inputs: session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("cnn-finished", torch.rand(7, 1, 28, 28)),
        ("cnn-unfinished", torch.rand(1, 1, 28, 28)),
        ("lms-finished", torch.randn(7, 20)),
    ],
)
def test_a_built_in_model_exports_for_any_batch(tmp_path, name, inputs):
    folder = shutil.copytree(FORMAT_1 / name, tmp_path / "run")
    expected = joulefl.load_model(folder)(inputs).detach()
    np.testing.assert_allclose(exported(folder)(input=inputs), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("padded_tagger", torch.randint(12, (9, 4))),
        ("rows_with_two_targets", {"x": torch.randn(7, 4)}),
        ("attention", torch.randn(7, 5, 4)),
        ("hugging_face_with_lora", torch.randint(12, (7, 4))),
    ],
)
def test_a_users_model_exports_with_its_own_inputs_and_lengths(tmp_path, name, inputs):
    factory, _ = run_kind(name, tmp_path)
    expected = joulefl.load_model(tmp_path, factory)(inputs)
    result = exported(tmp_path, "--task", factory)(
        **inputs if isinstance(inputs, dict) else {"input": inputs}
    )
    np.testing.assert_allclose(result, getattr(expected, "logits", expected).detach(), atol=1e-4)


@pytest.mark.slow
def test_a_server_without_data_exports_from_the_shapes_that_the_run_recorded(tmp_path):
    for name in ("device-1", "device-2"):
        (tmp_path / "data" / name).mkdir(parents=True)
    folder, inputs = tmp_path / "run", torch.randn(7, 4)
    joulefl.run(
        overrides=SHORT | {"task.factory": OWN, "task.data_dir": tmp_path / "data"}, out=folder, report=False
    )
    shutil.rmtree(tmp_path / "data")
    expected = joulefl.load_model(folder, OWN)(inputs).detach()
    np.testing.assert_allclose(exported(folder, "--task", OWN)(input=inputs), expected, atol=1e-5)

    (folder / INPUTS_FILE).unlink()
    with pytest.raises(joulefl.InputError, match="--data-dir"):
        exported(folder, "--task", OWN)
    np.testing.assert_allclose(
        exported(folder, "--task", OWN, "--data-dir", str(tmp_path))(input=inputs), expected, atol=1e-5
    )


@pytest.mark.slow
def test_a_model_that_onnx_would_get_wrong_is_not_written(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "import zlib\nfrom model_kinds import *\n"
        "def run(net, x): return net.body(x) + zlib.crc32(x.numpy().tobytes()) % 100\n"
        "def make(): return task(lambda: Net(run, body=mlp()), points(4))"
    )
    joulefl.run(overrides=SHORT | {"task.factory": f"{file}:make"}, out=tmp_path / "run", report=False)
    with pytest.raises(joulefl.InputError, match="could not export"):
        exported(tmp_path / "run", "--task", f"{file}:make")
    assert not (tmp_path / "run" / "model.onnx").exists()
