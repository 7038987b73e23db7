"""compare and sweep, in this process."""

import csv
import json
from functools import partial

import blobs
import pytest
from filelock import FileLock
from typer.testing import CliRunner

import joulefl
from joulefl.cli import app
from joulefl.core.errors import InputError, JouleflError
from joulefl.core.loader import load_scenario
from joulefl.lab.batch import run_many
from joulefl.lab.report import write_report
from joulefl.lab.sweep import compare, sweep
from joulefl.lab.sweep.plan import make_plan, parse_grid
from joulefl.server.runs.folder import read_lines, read_scenario, read_summary
from joulefl.server.runs.record import PARTS
from joulefl.tasks.template import write_project

LIGHT = {"task.dataset": "lms", "optimizer.name": "sgd", "optimizer.learning_rate": 0.1, "run.rounds": 12}

PLUGIN = """
from joulefl.allocator.rivals.fixed import Fixed

class Mine(Fixed):
    pass

class Faulty(Fixed):
    def decide(self, observation, state):
        if observation.round == 3 and self.problem.scenario.run.seed == 0:
            raise ZeroDivisionError("my mistake")
        return super().decide(observation, state)
"""


def light(policies, out, seeds=(0, 1), **changes):
    overrides = LIGHT | {key.replace("__", "."): value for key, value in changes.items()}
    return compare("mnist", policies, out=out, seeds=seeds, overrides=overrides, jobs=1)


def records(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "my policy.py").write_text(PLUGIN)
    return tmp_path / "my policy.py"


def test_compare_pairs_the_seeds_and_hides_no_miss(tmp_path):
    options = [f"--set={key}={value}" for key, value in LIGHT.items()]
    options += ["--seeds=2", "--first-seed=5", "--jobs=1", f"--out={tmp_path}"]
    done = CliRunner().invoke(app, ["compare", "mnist", "--policies", "Fixed, fedavg,", *options])
    assert done.exit_code == 0, done.exception
    assert "0/2" in done.output
    assert "lower bound" in done.output

    def gains(folder):
        return {(line["round"], d["name"]): d["gain"] for line in read_lines(folder) for d in line["devices"]}

    assert gains(tmp_path / "fixed/5").items() <= gains(tmp_path / "fedavg/5").items()
    assert gains(tmp_path / "fedavg/5") != gains(tmp_path / "fedavg/6")
    assert [read_scenario(tmp_path / name / "5").codec.name for name in ("fixed", "fedavg")] == [
        "entropy",
        "none",
    ]

    alone = [joulefl.run(overrides=LIGHT | {"policy.name": "fixed"}, seed=seed).summary for seed in (5, 6)]
    assert read_summary(tmp_path / "fixed/6") == alone[1]
    row = records(tmp_path / "results.csv")[0]
    assert float(row["energy_j"]) == pytest.approx((alone[0]["energy_j"] + alone[1]["energy_j"]) / 2)
    assert sum(float(row[f"parts_j.{part}"]) for part in PARTS) == pytest.approx(float(row["energy_j"]))
    assert [run["reached"] for run in records(tmp_path / "runs.csv")] == ["False"] * 4
    assert "Energy against time" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_sweep_runs_the_whole_grid(tmp_path):
    grid = {"devices.count": [2, 3, 4], "targets.msd_db": [-0.1, -0.2, -90]}
    results = sweep(
        "mnist", grid, out=tmp_path, seeds=[0], overrides=LIGHT | {"policy.name": "fedavg"}, jobs=1
    )
    assert [row.outcome.reached for row in results.rows] == [1, 1, 0] * 3
    assert read_scenario(tmp_path / "devices.count=3,targets.msd_db=-90/0").devices.count == 3
    assert records(tmp_path / "results.csv")[2]["targets.msd_db"] == "-90"
    assert "Energy against devices.count" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.filterwarnings("error::UserWarning")
def test_runs_that_never_evaluate_get_no_learning_curves(tmp_path):
    light(["fixed", "fedavg"], tmp_path, seeds=[0], evaluation__every_rounds=0)
    assert "msd_db against energy" not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_finished_runs_are_kept_and_others_go_on(tmp_path):
    light(["fixed"], tmp_path)
    whole, stamp = (
        contents(tmp_path / "fixed"),
        (tmp_path / "fixed/0/checkpoint.safetensors").stat().st_mtime_ns,
    )
    (tmp_path / "fixed/1/summary.json").unlink()
    assert "have not finished (1)" in write_report(tmp_path).read_text(encoding="utf-8")
    assert light(["fixed"], tmp_path, seeds=range(3)).rows[0].outcome.runs == 3
    assert (tmp_path / "fixed/0/checkpoint.safetensors").stat().st_mtime_ns == stamp
    assert (tmp_path / "fixed/1/summary.json").read_bytes() == whole[tmp_path / "fixed/1/summary.json"]
    assert light(["fixed"], tmp_path, run__rounds=15).rows[0].summaries[0]["rounds"] == 15


def test_a_changed_scenario_is_refused_and_nothing_is_touched(tmp_path):
    light(["fixed"], tmp_path)
    before = contents(tmp_path)
    for seeds, change, key in (
        ((0, 1), {"devices__count": 5}, "devices.count"),
        ((7, 8), {"devices__count": 5}, "devices.count"),
        ((0, 1), {"policy__options__new": 1}, "policy.options.new"),
        ((0, 1), {"targets__msd_db": -1}, "targets.msd_db"),
        ((0, 1), {"run__rounds": 5}, "run.rounds"),
        ((0, 1), {"run__stop_at_target": False}, "run.stop_at_target"),
    ):
        with pytest.raises(InputError, match=f"another scenario.*{key}"):
            light(["oort", "fixed"], tmp_path, seeds, **change)
    with FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="in use"):
        light(["oort"], tmp_path)
    with pytest.raises(InputError, match="not empty"):
        light(["fixed"], tmp_path / "fixed/0")
    assert contents(tmp_path) == before


def test_an_edited_plug_in_never_gets_the_old_results(tmp_path, plugin):
    light([f"{plugin}:Mine"], tmp_path / "out", seeds=[0])
    plugin.write_text(PLUGIN.replace("pass", "queues = ()"))
    for seeds in ([0], [1]):
        with pytest.raises(InputError, match="policy's code"):
            light([f"{plugin}:Mine"], tmp_path / "out", seeds)


def test_a_task_that_draws_its_data_is_kept_until_it_is_edited(tmp_path):
    task, scenario = tmp_path / "task.py", tmp_path / "scenario.toml"
    write_project(task, scenario)
    again = partial(
        compare, scenario, ["fixed"], out=tmp_path / "out", seeds=[0, 1], overrides={"run.rounds": 1}, jobs=1
    )
    assert again().rows[0].summaries == again().rows[0].summaries
    task.write_text(task.read_text(encoding="utf-8").replace("> 1.8", "> 1.5"), encoding="utf-8")
    with pytest.raises(InputError, match="differs from the run's"):
        again()


def test_other_data_never_gets_the_old_results(tmp_path):
    def on(folder, seeds=(0,)):
        settings = blobs.settings(tmp_path / folder, devices=2) | {"run.rounds": 2}
        (tmp_path / folder / "device-1" / "readings").touch()
        return compare("shelf", ["fixed"], out=tmp_path / "out", seeds=seeds, overrides=settings, jobs=1)

    first = on("a").rows[0].summaries
    blobs.settings(tmp_path / "b")
    (tmp_path / "b/device-1/readings").write_text("other")
    with pytest.raises(InputError, match="devices' own data"):
        on("b")
    assert on("moved").rows[0].summaries == first
    (tmp_path / "a/device-1/readings").write_text("grown")
    for seeds in ([0], [1]):
        with pytest.raises(InputError, match="devices' own data"):
            on("a", seeds)


def test_a_users_policy_and_one_that_fails(tmp_path, plugin):
    out = tmp_path / "out"
    with pytest.raises(JouleflError, match=r"1 of 6 runs failed.*ZeroDivisionError: my mistake"):
        light(["fixed", f"{plugin}:Mine", f"{plugin}:Faulty"], out)
    runs = records(out / "runs.csv")
    assert [run["finished"] for run in runs] == ["True"] * 4 + ["False", "True"]
    assert runs[2]["energy_j"] == runs[0]["energy_j"]
    assert (out / runs[2]["folder"]).parent.parent == out


def test_text_is_no_formula_and_no_path(tmp_path):
    values = ["=1+1", "../../<b>x"]
    sweep("mnist", {"policy.options.note": values}, out=tmp_path / "out", seeds=[0], overrides=LIGHT, jobs=1)
    assert [row["policy.options.note"] for row in records(tmp_path / "out/results.csv")] == [
        "'=1+1",
        values[1],
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert "<b>x" not in (tmp_path / "out/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("compare --policies joule,papre", "did you mean paper"),
        ("compare --policies joule,Joule", "same scenario"),
        ("compare --policies ,", "one or more values"),
        ("compare --policies joule,nowhere.py:Mine", "nowhere.py"),
        ("compare --policies joule,nowhere.toml", "nowhere.toml"),
        ("compare --policies joule --set policy.name=paper", "both varied and set"),
        ("compare --policies joule --set run.seed=4", "--first-seed"),
        ("compare --policies joule --seeds 0", "one or more seeds"),
        ("compare --policies joule --seeds 100000000000000000000", "the limit is"),
        ("compare --policies joule --first-seed -1", "run.seed"),
        ("compare --policies joule --jobs 0", "--jobs"),
        ("compare --policies joule --label paper=Theirs", "for one of joule"),
        ("compare --policies joule --label joule", "NAME=TEXT"),
        ("compare --policies joule,paper --label joule=paper", "the same name"),
        ("sweep --vary devices.count", "key=a,b,c"),
        ("sweep --vary devices.cuont=1,2", "Did you mean devices.count"),
        ("sweep --vary devices.count=3,0", "devices.count = 0"),
        ("sweep --vary devices.count=3 --vary Devices.Count=4", "twice"),
        ("sweep --vary channel.trace=nowhere.csv", "nowhere.csv"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, options, message):
    command, *rest = options.split()
    error = (
        CliRunner().invoke(app, [command, "lms", "--jobs=1", *rest, f"--out={tmp_path / 'out'}"]).exception
    )
    assert isinstance(error, InputError)
    assert message in str(error)
    assert not (tmp_path / "out").exists()


def test_values_are_toml_or_bare_words():
    grid = parse_grid(["a, b", "c"], ["Devices.Kappa=[1e-27,2e-27],[3e-27]", "x=1, 2.5,TRUE,word"])
    assert grid == {
        "policy.name": ["a", "b", "c"],
        "devices.kappa": [[1e-27, 2e-27], [3e-27]],
        "x": [1, 2.5, True, "word"],
    }


def test_a_codec_that_is_set_holds_for_every_policy():
    plan = make_plan("mnist", {"policy.name": ["joule", "paper"]}, {"codec.name": "none"}, [0])
    assert [scenario.codec.name for scenario in plan.scenarios] == ["none", "none"]


def test_a_tuned_file_brings_its_method_and_not_its_problem(tmp_path):
    tuned = {"policy.name": "fedadam", "policy.plan.batch": 7, "optimizer.tau": 0.5, "devices.count": 2}
    file = tmp_path / "best.toml"
    file.write_text(load_scenario("headline", tuned).to_toml())
    plan = make_plan("mnist", {"policy.name": ["joule", file]}, {"optimizer.tau": 0.25}, [0])
    ours, theirs = plan.scenarios
    assert ours == load_scenario("mnist", {"optimizer.tau": 0.25})
    assert (theirs.policy.name, theirs.policy.plan.batch, theirs.optimizer.tau) == ("fedadam", 7, 0.25)
    assert (theirs.codec.name, theirs.codec.charge_downlink) == ("none", True)
    assert (theirs.devices, theirs.targets, theirs.channel) == (ours.devices, ours.targets, ours.channel)


def test_a_manifest_cannot_point_outside_its_folder(tmp_path):
    manifest = make_plan("lms", {"policy.name": ["paper"]}, {}, [0]).manifest.model_dump(mode="json")
    manifest["variants"][0]["folder"] = "../elsewhere"
    (tmp_path / "experiment.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"experiment\.json is damaged"):
        write_report(tmp_path)


def test_run_many_keeps_the_order_and_extracts():
    runs = [(load_scenario("lms", {"run.rounds": rounds}), None) for rounds in (3, 1, 2)]
    assert run_many(runs, jobs=1, extract=lambda result: len(result.rounds)) == [3, 1, 2]
