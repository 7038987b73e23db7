"""A run is known by the user's settings and by the content of its files, wherever they lie."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from checkout import ROOT
from flwr.app import Context, RecordDict
from small_runs import LMS, Interrupt, files, results, run

import joulefl
from joulefl.core import loader
from joulefl.core.loader import load_scenario
from joulefl.core.plugins import load_object
from joulefl.lab.devices import simulated_devices
from joulefl.lab.report import write_report
from joulefl.lab.sweep import compare
from joulefl.server.callbacks.base import Callback
from joulefl.server.runs.folder import latest_folder, read_scenario
from joulefl.server.runs.restart import next_run
from joulefl.tasks import make_trainer

TASK = """
import numpy as np, torch, joulefl
from torch import nn
from torch.utils.data import TensorDataset

def read(folder):
    inputs = torch.from_numpy(np.load(folder / "x.npy"))
    return TensorDataset(inputs, (inputs.sum(1) > 0).long())

def task(**data):
    return joulefl.Task(
        model=lambda: nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)),
        loss=nn.functional.cross_entropy,
        metric=lambda output, target: (output.argmax(1) == target).float().mean(),
        cycles_per_sample=1e4,
        **data,
    )

def own():
    return task(device_data=read)

def shared(data_dir):
    return task(train=read(data_dir / "device-1"), test=read(data_dir / "device-2"))
"""
POLICY = """
from joulefl.allocator.rivals.fixed import Fixed

class Mine(Fixed):
    pass
"""
SCENARIO = """
run = {rounds = 4, stop_at_target = false, checkpoint_every_s = 0}
targets.accuracy = 0.99
task = {factory = "task.py:own", data_dir = "data"}
policy = {name = "policy.py:Mine", options = {a = 1}}
devices.count = 2
channel.trace = "trace.csv"
"""
SHARED = {"task.factory": "task.py:shared"}


def write_data(folder, rows=60, seed=0):
    for device in (1, 2):
        (folder / f"device-{device}").mkdir(parents=True, exist_ok=True)
        inputs = np.random.default_rng([seed, device]).normal(size=(rows, 3))
        np.save(folder / f"device-{device}" / "x.npy", inputs.astype(np.float32))


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    write_data(folder / "data")
    trace = "time_s,rssi_dbm\n0,-50\n1,-55\n2,-52\n"
    for name, text in {"task.py": TASK, "policy.py": POLICY, "s.toml": SCENARIO, "trace.csv": trace}.items():
        (folder / name).write_text(text)
    monkeypatch.chdir(folder)
    return folder


def go(overrides=None, source="s.toml", out="runs/run-0001", **options):
    return joulefl.run(source, overrides=overrides, out=out, report=False, **options)


def interrupted(overrides=None):
    with pytest.raises(KeyboardInterrupt):
        go(overrides, callbacks=[Interrupt(2)])


def replace(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


def move(project, monkeypatch):
    monkeypatch.chdir(project.parent)
    monkeypatch.chdir(project.rename(project.with_name("moved")))


def compared(overrides=None, seeds=(0, 1)):
    return compare("s.toml", ["policy.py:Mine"], out="table", seeds=seeds, overrides=overrides, jobs=1)


@pytest.mark.parametrize("source", ["s.toml", "runs/run-0001/scenario.toml"])
def test_a_moved_project_resumes_to_the_same_result(project, monkeypatch, source):
    go(out="whole")
    interrupted()
    move(project, monkeypatch)
    replace("task.py", "def own", "# A comment changes nothing.\ndef own")
    assert next_run(load_scenario(source), Path("runs")) == (Path("runs/run-0001"), True)
    go(source=source, resume=True)
    for name in ("rounds.jsonl", "model.safetensors"):
        assert Path("runs/run-0001", name).read_bytes() == Path("whole", name).read_bytes()


CHANGES = [
    (None, lambda: replace("task.py", "Tanh", "ReLU"), "code"),
    (None, lambda: replace("policy.py", "pass", "queues = ()"), "policy's code"),
    (None, lambda: replace("trace.csv", "-55", "-75"), "channel.trace"),
    (SHARED, lambda: write_data(Path("data"), seed=1), "shared data"),
    (None, lambda: (write_data(Path("other"), seed=1), replace("s.toml", '"data"', '"other"')), "own data"),
]


@pytest.mark.parametrize(("overrides", "change", "named"), CHANGES)
def test_other_content_is_refused_by_name_until_it_is_accepted(project, overrides, change, named):
    interrupted(overrides)
    change()
    before = files(Path("runs"))
    with pytest.raises(joulefl.InputError, match=f"{named}.*task.accept_changes"):
        go(overrides, resume=True)
    assert next_run(load_scenario("s.toml", overrides), Path("runs")) == (Path("runs/run-0002"), False)
    assert files(Path("runs")) == before
    assert go((overrides or {}) | {"task.accept_changes": True}, resume=True).summary["rounds"] == 4


def test_a_model_of_another_size_is_refused_even_with_the_flag(project):
    interrupted()
    replace("task.py", "8", "16")
    with pytest.raises(joulefl.InputError, match="another size"):
        go({"task.accept_changes": True}, resume=True)


def test_a_devices_data_may_grow_in_a_project_that_moved(project, monkeypatch):
    interrupted()
    move(project, monkeypatch)
    write_data(Path("data"), rows=90)
    assert go(resume=True).summary["rounds"] == 4


@pytest.mark.parametrize(
    ("overrides", "change", "named"),
    [
        *CHANGES[::3],
        CHANGES[-1],
        (None, lambda: write_data(Path("data"), rows=90), "own data"),
        (None, lambda: replace("s.toml", "a = 1", "a = 1, b = 2"), "policy.options.b is unset, not 2"),
        (None, lambda: replace("s.toml", "devices.count = 2", ""), "devices.count is 2, not 9"),
        (None, lambda: replace("s.toml", "0.99", "0.5"), "targets.accuracy is 0.99, not 0.5"),
    ],
)
def test_a_comparison_never_gives_results_of_other_input(project, overrides, change, named):
    compared(overrides, seeds=[0])
    change()
    before = files(Path("table"))
    for seeds in ([0], [1]):
        with pytest.raises(joulefl.InputError, match=named):
            compared(overrides, seeds)
    assert files(Path("table")) == before


def test_a_comparison_in_a_project_that_moved_keeps_its_runs(project, monkeypatch):
    compared()
    move(project, monkeypatch)
    (variant,) = Path("table").glob("*/0/..")
    before = files(variant)
    compared()
    assert files(variant) == before


def test_code_that_only_the_folder_names_is_never_run(project):
    go()
    folder = Path("runs/run-0001")
    (folder / "notes.py").write_text('open("ran", "w")')
    for name in ("task.py", "policy.py"):
        replace(folder / "scenario.toml", str(project / name), str(project / folder / "notes.py"))
    write_report(folder)
    assert go({"run.rounds": 5}, resume=True).summary["rounds"] == 5
    replace(folder / "scenario.toml", str(project / "task.py"), str(project / folder / "notes.py"))
    with pytest.raises(joulefl.InputError, match="another scenario"):
        joulefl.run("mnist", out=folder, resume=True)
    assert not Path("ran").exists()


def test_a_half_saved_plugin_does_not_end_a_run_and_the_next_run_sees_the_edit(project):
    class Editor(Callback):
        def after_round(self, status, record):
            Path("policy.py").write_text("class Mi")
            assert load_object(status.scenario.policy.name).__name__ == "Mine"

    settings = LMS | {"policy.name": "policy.py:Mine", "run.rounds": 2}
    assert run(settings, callbacks=[Editor()]).summary["rounds"] == 2
    with pytest.raises(joulefl.InputError, match="SyntaxError"):
        run(settings)


def test_an_edit_of_a_file_that_a_plugin_imports_is_seen_too(project):
    Path("main.py").write_text("from edited_helper import WIDTH")
    for width in (1, 20, 300):
        Path("edited_helper.py").write_text(f"WIDTH = {width}")
        assert load_object("main.py:WIDTH") == width


def test_a_presets_new_value_is_no_conflict_and_new_seeds_join_the_old(tmp_path, monkeypatch):
    preset, few = tmp_path / "lms.toml", {"run.rounds": 4}
    monkeypatch.setitem(loader.PRESETS, "lms", shutil.copy(loader.PRESETS["lms"], preset))
    joulefl.run("lms", overrides={"run.rounds": 6}, out=tmp_path / "whole", report=False)
    joulefl.run("lms", overrides=few, out=tmp_path / "short", report=False)
    compare("lms", ["paper"], out=tmp_path / "table", seeds=[1], overrides=few, jobs=1)
    replace(preset, "bandwidth_hz = 100e3", "bandwidth_hz = 900e3")
    replace(preset, "latency_s = 0.02", "latency_s = 0.5")

    compare("lms", ["paper"], out=tmp_path / "table", seeds=[0, 1], overrides=few, jobs=1)
    assert results(tmp_path / "table" / "paper" / "0") == results(tmp_path / "short")
    joulefl.run("lms", overrides={"run.rounds": 6}, out=tmp_path / "short", resume=True, report=False)
    assert read_scenario(tmp_path / "short") == read_scenario(tmp_path / "whole")
    with pytest.raises(joulefl.InputError, match=r"channel\.bandwidth_hz"):
        joulefl.run("lms", overrides={"channel.bandwidth_hz": 900e3}, out=tmp_path / "short", resume=True)
    with pytest.raises(joulefl.InputError, match="another scenario"):
        joulefl.run("mnist", out=tmp_path / "short", resume=True)


def test_a_resume_with_no_folder_prefers_the_run_with_its_targets(tmp_path):
    for target in (-10, -20):
        run(LMS, {"run.rounds": 1, "targets.msd_db": target}, out=tmp_path / str(target))
    for target in (-10, -20):
        asked = load_scenario("mnist", LMS | {"targets.msd_db": target})
        assert latest_folder(tmp_path, asked) == tmp_path / str(target)


def test_the_flower_app_resumes_the_latest_run_when_it_is_given_no_folder(project):
    interrupted()
    app = runpy.run_path(ROOT / "deploy/flower/joulefl_app.py")["server"]
    config = {"scenario": "s.toml", "set": "", "out": "", "resume": True}
    scenario = load_scenario("s.toml")
    with simulated_devices(scenario, make_trainer(scenario)) as grid:
        app(grid, Context(1, 0, {}, RecordDict(), config))
    assert [path.parent.name for path in Path("runs").glob("*/summary.json")] == ["run-0001"]


def test_a_live_edit_to_an_impossible_target_is_reported_and_ignored(project, caplog):
    class Typo(Callback):
        def after_round(self, status, record):
            return status.targets.model_copy(update={"accuracy": 95.0})

    replace("task.py", "cycles_per_sample=", "ceiling=1.0, cycles_per_sample=")
    assert [line["target"] for line in go(callbacks=[Typo()]).rounds] == [0.99] * 4
    assert "write 0.95" in caplog.text


def test_asking_a_run_for_its_best_lifts_a_deadline_that_was_only_a_default(project):
    interrupted()
    go({"targets.accuracy": "best"}, resume=True)
    meant = load_scenario("s.toml", {"targets.accuracy": "best"}).targets
    assert read_scenario(Path("runs/run-0001")).targets == meant
