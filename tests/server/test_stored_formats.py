"""Every release opens the run folders of every earlier one. tests/data holds some of each format.

`commands.json` has the commands that made them. The project was then at /srv/project, so it has moved since.
"""

import json
import os
import shutil
import tomllib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from small_runs import files

import joulefl
from joulefl.core.loader import load_scenario
from joulefl.core.scenario import FORMAT
from joulefl.core.tables import flatten
from joulefl.lab.report import write_report
from joulefl.lab.sweep import compare
from joulefl.server.loop import RunLoop
from joulefl.server.runs.folder import read_lines, read_scenario, read_scored_values, read_summary
from joulefl.server.runs.restart import next_run

DATA = Path(__file__).parents[1] / "data"
RUNS = sorted(f"{path.parent.name}/{path.name}" for path in DATA.glob("*/*finished"))


@dataclass
class Stored:
    folder: Path
    preset: str
    overrides: dict

    def resume(self, more=None):
        overrides = self.overrides | (more or {})
        return joulefl.run(self.preset, overrides=overrides, out=self.folder, resume=True, report=False)


def stored_run(name, project):
    source = DATA / name
    text = (source.parent / "commands.json").read_text().replace("/srv/project", project.as_posix())
    if source.name.startswith("own"):
        shutil.copy(source.parent / "task.py", project)
        for device in (1, 2, 3):
            (project / "data" / f"device-{device}").mkdir(parents=True)
    folder = shutil.copytree(source, project / "runs" / "run-0001")
    return Stored(folder, **json.loads(text)[source.name.partition("-")[0]])


def each(ending=""):
    return pytest.mark.parametrize("name", [name for name in RUNS if name.endswith(ending)])


def spent_j(line):
    """All that a line recorded. Format 1 kept validation apart."""
    return line["energy_j"] + (0 if "parts_j" in line else line["validation_energy_j"])


def raw_lines(folder):
    return [json.loads(line) for line in (folder / "rounds.jsonl").read_text().splitlines()]


@each("-finished")
def test_a_finished_run_loads_and_its_command_changes_nothing(name, tmp_path):
    run = stored_run(name, tmp_path)
    before, tensors = files(run.folder), load_file(run.folder / "model.safetensors")
    model = joulefl.load_model(run.folder, task=run.overrides.get("task.factory"))
    loaded = sorted(float(tensor.double().sum()) for tensor in model.state_dict().values())
    assert loaded == pytest.approx(sorted(float(tensor.sum(dtype=float)) for tensor in tensors.values()))
    summary, written = run.resume().summary, json.loads(before[run.folder / "summary.json"])
    for key in written.keys() & {"rounds", "reached", "test_accuracy", "msd_db", "time_s"}:
        assert summary[key] == written[key]
    assert summary["energy_j"] == pytest.approx(sum(map(spent_j, raw_lines(run.folder))))
    assert sum(summary["parts_j"].values()) == pytest.approx(summary["energy_j"])
    if summary["reached"]:
        until = [line for line in raw_lines(run.folder) if line["time_s"] <= summary["time_to_target_s"]]
        assert summary["energy_to_target_j"] == pytest.approx(sum(map(spent_j, until)))
    assert files(run.folder) == before


@pytest.mark.slow
@each()
def test_its_report_is_written(name, tmp_path):
    run = stored_run(name, tmp_path)
    assert read_scenario(run.folder).policy.name in write_report(run.folder).read_text(encoding="utf-8")


@each()
def test_it_goes_on_under_its_stored_settings_and_its_totals_add_up(name, tmp_path):
    run = stored_run(name, tmp_path)
    log, (values, steps) = (run.folder / "rounds.jsonl").read_bytes(), read_scored_values(run.folder)
    written = flatten(tomllib.loads((run.folder / "scenario.toml").read_text()))
    if unfinished := name.endswith("unfinished"):
        assert next_run(load_scenario(run.preset, run.overrides), run.folder.parent) == (run.folder, True)
    with RunLoop(load_scenario(run.preset, run.overrides), run.folder, resume=True) as job:
        model = job.strategy.model
        stored = load_file(run.folder / "checkpoint.safetensors")
        assert np.array_equal(model.weights, stored["model/weights"])
        assert np.array_equal(model.scored_values()[: model.weights.size], stored["model/average"])
        assert (len(values), steps) == (len(model.scored_values()), model.steps)
    result = run.resume(None if unfinished else {"run.rounds": 10})

    assert (run.folder / "rounds.jsonl").read_bytes().startswith(log)
    assert [line["round"] for line in result.rounds] == list(range(1, 9 if unfinished else 11))
    assert result.summary["format"] == FORMAT
    assert result.summary["energy_j"] == pytest.approx(sum(map(spent_j, raw_lines(run.folder))))
    for part, energy_j in result.summary["parts_j"].items():
        assert energy_j == pytest.approx(sum(line["parts_j"][part] for line in result.rounds))
    for name, device in result.summary["devices"].items():
        own = [work for line in result.rounds for work in line["devices"] if work["name"] == name]
        assert device["energy_j"] >= sum(work["energy_j"] for work in own) * (1 - 1e-9)
    now = read_scenario(run.folder).settings()
    kept = (written.keys() & now.keys()) - {"run.rounds", "task.factory", "task.data_dir"}
    assert {key: now[key] for key in kept} == {key: written[key] for key in kept}


@each("lms-unfinished")
@pytest.mark.parametrize(
    ("preset", "change", "named"),
    [
        ("lms", {"devices.count": None}, "devices.count is 3, not 9"),
        ("lms", {"codec.charge_downlink": True}, "codec.charge_downlink"),
        ("lms", {"policy.options.k": 1}, "policy.options.k"),
        ("mnist", {}, "another scenario"),
    ],
)
def test_another_command_is_refused(name, tmp_path, preset, change, named):
    run = stored_run(name, tmp_path)
    overrides = {key: value for key, value in (run.overrides | change).items() if value is not None}
    with pytest.raises(joulefl.InputError, match=named):
        joulefl.run(preset, overrides=overrides, out=run.folder, resume=True)


def test_a_profile_that_had_no_effect_in_format_1_has_none_on_a_resume(tmp_path):
    run = stored_run("format-1/lms-unfinished", tmp_path)
    board = {"profile": "pi-4b", "freq_max_hz": 2.5e9, "kappa": 1e-27, "idle_power_w": 0.0}
    assert run.resume({"devices": board}).summary["rounds"] == 8
    assert read_scenario(run.folder).devices.freq_steps_hz == ()


@each("lms-finished")
def test_a_run_that_lost_its_summary_or_the_end_of_its_log_is_scored_again(name, tmp_path):
    run = stored_run(name, tmp_path)
    before = read_summary(run.folder)
    (run.folder / "summary.json").unlink()
    os.truncate(run.folder / "rounds.jsonl", (run.folder / "rounds.jsonl").stat().st_size - 1)
    result = run.resume()
    assert result.summary["msd_db"] == pytest.approx(before["msd_db"], abs=0.2)
    assert result.summary["energy_j"] == pytest.approx(sum(line["energy_j"] for line in result.rounds))


@each("lms-finished")
def test_its_scenario_file_repeats_its_settings(name, tmp_path):
    run = stored_run(name, tmp_path)
    assert load_scenario(run.folder / "scenario.toml") == read_scenario(run.folder)
    again = joulefl.run(run.folder / "scenario.toml", report=False)
    first, repeated = read_lines(run.folder)[0]["devices"], again.rounds[0]["devices"]
    assert [work["gain"] for work in repeated] == pytest.approx([work["gain"] for work in first])
    assert again.summary["msd_db"] == pytest.approx(read_summary(run.folder)["msd_db"], abs=0.5)
    rival = load_scenario(run.folder / "scenario.toml", {"policy.name": "fedavg"})
    assert rival.codec.name == "none"


def test_a_comparison_of_format_1_keeps_its_runs_and_gains_a_seed_under_their_settings(tmp_path):
    out = shutil.copytree(DATA / "format-1" / "comparison", tmp_path / "comparison")
    before = files(out / "paper") | files(out / "fedavg")
    write_report(out)
    overrides = {"run.rounds": 2, "devices.count": 2, "devices.profile": "pi-4b"}
    compare("lms", ["paper", "fedavg"], out=out, seeds=[0, 1], overrides=overrides, jobs=1)
    assert files(out).items() >= before.items()
    new = read_scenario(out / "fedavg" / "1")
    assert new == load_scenario(read_scenario(out / "fedavg" / "0"), seed=1)
    assert (new.task.local_steps, new.task.local_momentum, new.policy.plan.devices) == (5, 0, None)
    assert new.devices.kappa == (8.89e-28,)
    with pytest.raises(joulefl.InputError, match="another scenario"):
        compare(
            "lms", ["paper"], out=out, seeds=[0], overrides=overrides | {"devices.profile": "pi-5"}, jobs=1
        )


def test_a_newer_format_is_refused_by_name(tmp_path):
    folder = stored_run("format-1/lms-finished", tmp_path).folder
    (folder / "summary.json").write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(joulefl.InputError, match="from a newer joulefl"):
        joulefl.load_model(folder)
    (folder / "scenario.toml").write_text(f"origin.format = {FORMAT + 1}")
    with pytest.raises(joulefl.InputError, match="from a newer joulefl"):
        write_report(folder)
