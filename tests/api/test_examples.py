"""Each example runs as its own text says."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import joulefl
from joulefl.core.plugins import load_object

EXAMPLES = Path(__file__).parents[2] / "examples"


def python(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_sensors_learn_from_their_own_files(tmp_path):
    shutil.copytree(EXAMPLES / "sensors", tmp_path / "sensors")
    python("sensors/make_data.py", cwd=tmp_path)
    result = joulefl.run(tmp_path / "sensors" / "scenario.toml")
    assert result.summary["reached"] and result.summary["test_accuracy"] >= 0.95

    path = tmp_path / "sensors" / "data" / "porch" / "readings.csv"
    path.write_text(path.read_text() + "12,60,broken,800\n")
    with pytest.raises(joulefl.InputError, match=r"readings\.csv: line 1502"):
        joulefl.run(tmp_path / "sensors" / "scenario.toml")


@pytest.mark.slow
def test_a_run_that_goes_on_past_its_target_holds_it(tmp_path):
    shutil.copytree(EXAMPLES / "sensors", tmp_path, dirs_exist_ok=True)
    python("make_data.py", cwd=tmp_path)
    overrides = {"run.rounds": 200, "run.stop_at_target": False}
    assert joulefl.run(tmp_path / "scenario.toml", overrides=overrides).summary["test_accuracy"] > 0.94


@pytest.mark.slow
@pytest.mark.parametrize("every", [1, 100])
def test_a_sensor_that_reads_65535_is_named_and_leaves_the_model_good(tmp_path, every):
    shutil.copytree(EXAMPLES / "sensors", tmp_path, dirs_exist_ok=True)
    python("make_data.py", cwd=tmp_path)
    factory, path = f"{tmp_path}/task.py:make_task", tmp_path / "data" / "porch" / "readings.csv"
    inputs, targets = load_object(f"{tmp_path}/task.py:read_device")(path.parent).tensors
    lines = path.read_text().splitlines()
    lines[1::every] = [f"{line.rpartition(',')[0]},65535" for line in lines[1::every]]
    path.write_text("\n".join(lines))
    overrides = {"run.rounds": 100}
    result = joulefl.run(tmp_path / "scenario.toml", overrides=overrides, out=tmp_path / "run", report=False)
    assert [name for name, device in result.summary["devices"].items() if "suspect" in device] == ["porch"]
    errors = joulefl.load_model(result.folder, factory)(inputs) - targets
    assert 1 - errors.square().mean() / targets.var() > 0.95


def test_a_codec_and_a_channel_of_your_own_carry_a_run():
    plugins = {"codec.name": "random_k.py:RandomK", "channel.model": "two_rays.py:TwoRays"}
    overrides = {key: f"{EXAMPLES}/plugins/{path}" for key, path in plugins.items()}
    overrides |= {"policy.name": "fixed", "codec.charge_headers": False}
    lines = joulefl.run(overrides=overrides | {"run.rounds": 2, "evaluation.test_samples": 8}).rounds
    devices = [device for line in lines for device in line["devices"]]
    assert devices and not any(device.get("failure") for device in devices)
    assert all(0 <= d["payload_bits"] - 108_842 * d["bits"] < 32 * 169 for d in devices)


@pytest.mark.slow
def test_a_policy_of_your_own_is_compared(tmp_path):
    policies = f"fixed,{EXAMPLES}/plugins/round_robin.py:RoundRobin"
    options = ["--set=run.rounds=3", "--set=evaluation.test_samples=16", "--seeds=1", "--jobs=1", "--out=out"]
    assert "RoundRobin" in python(
        "-m", "joulefl", "compare", "mnist", "--policies", policies, *options, cwd=tmp_path
    )
    (log,) = (path for path in tmp_path.glob("out/*/0/rounds.jsonl") if path.parts[-3] != "fixed")
    turns = [
        device["name"] for line in log.read_text().splitlines() for device in json.loads(line)["devices"]
    ]
    assert len(turns) == 18 and len(set(turns[:12])) == 9


@pytest.mark.slow
@pytest.mark.parametrize("name", ["compressed", "allocated"])
def test_the_converted_flower_apps_learn(tmp_path, name):
    printed = python(EXAMPLES / "flower_app" / "run.py", name, cwd=tmp_path)
    assert float(re.search(r"Test accuracy (\S+)", printed)[1]) >= 0.95
