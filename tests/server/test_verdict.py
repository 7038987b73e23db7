"""When a run stops, which model it keeps, and whether its score is true."""

import blobs
import pytest
import torch
from bills import check_line
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import Strategy
from safetensors.torch import load_file
from small_runs import LMS

import joulefl
from joulefl.client.app import Local, make_client_app
from joulefl.core.loader import load_scenario
from joulefl.lab.grid import InProcessGrid
from joulefl.server.strategy import JouleStrategy


def play(overrides, present=None, preset="shelf", local=None):
    """Run on the first `present` devices alone."""
    strategy = JouleStrategy(load_scenario(preset, {"run.join_timeout_s": 0.01} | overrides))
    grid = InProcessGrid(make_client_app(local, strategy.trainer), present or strategy.scenario.devices.count)
    records = list(strategy.play(grid))
    return strategy, records


def true_scores(strategy):
    """The kept model's accuracy on each device's test samples."""
    trainer = strategy.trainer
    values = trainer.values_of(strategy.tensors())
    devices = range(strategy.scenario.devices.count)
    return [trainer.score(trainer.tally(values, device, 0, "test", None)).value for device in devices]


def test_the_score_is_that_of_the_saved_model_on_every_device(tmp_path):
    strategy, records = play(blobs.settings(tmp_path, "one_class_each") | {"targets.accuracy": 0.85})
    summary, scores = strategy.result(), true_scores(strategy)
    assert (summary["stopped"], summary["reached"], summary["coverage"]) == ("target", True, 1.0)
    assert [device["score"] for device in summary["devices"].values()] == pytest.approx(scores)
    assert summary["test_accuracy"] == pytest.approx(sum(scores) / 4) == records[-1].accuracy
    assert summary["energy_to_target_j"] == summary["energy_j"]


def test_a_target_is_not_reached_while_a_device_is_missing(tmp_path):
    overrides = blobs.settings(tmp_path, "one_class_each") | {
        "targets.accuracy": 0.85,
        "targets.within_s": 1.0,
    }
    strategy, _ = play(overrides, present=3)
    summary = strategy.result()
    assert summary["test_accuracy"] > 0.85 > sum(true_scores(strategy)) / 4
    assert (summary["reached"], summary["coverage"]) == (False, 0.75)
    assert "device-4" in summary["limit"]
    assert "score" not in summary["devices"]["device-4"]


def test_an_excused_device_is_not_waited_for(tmp_path):
    overrides = {"targets.accuracy": 0.85, "devices.excused": ["device-4"], "run.join_timeout_s": 1000}
    summary = play(blobs.settings(tmp_path, "one_class_each") | overrides, present=3)[0].result()
    assert (summary["reached"], summary["coverage"]) == (True, 1.0)


@pytest.mark.parametrize("goal", [0.85, "best"])
def test_devices_that_come_and_go_all_test_the_one_model(goal, tmp_path):
    away = {"channel.online_fraction": 0.5, "channel.online_spell_s": 0.2, "targets.accuracy": goal}
    strategy, _ = play(blobs.settings(tmp_path, "one_class_each") | away)
    summary = strategy.result()
    assert summary["coverage"] == 1
    assert summary["test_accuracy"] == pytest.approx(sum(true_scores(strategy)) / 4)
    assert summary["test_accuracy"] >= 0.85


def test_tests_are_few_unless_the_user_asks_for_more(tmp_path):
    overrides = blobs.settings(tmp_path) | {"targets.accuracy": 1.0, "run.rounds": 60, "task.local_steps": 1}
    rare, often = (play(overrides | every)[1] for every in ({}, {"evaluation.every_rounds": 2}))
    assert [record.round for record in often if record.accuracy] == list(range(2, 61, 2))
    assert 2 <= sum(record.accuracy is not None for record in rare) <= 12


@pytest.mark.parametrize("goal", [0.99, "best"])
def test_a_run_that_overfits_stops_by_itself_and_keeps_its_best_model(goal, tmp_path):
    strategy, records = play(blobs.settings(tmp_path, "overfits") | {"targets.accuracy": goal})
    summary, validations = strategy.result(), [r.validation for r in records if r.validation is not None]
    assert summary["stopped"] == "plateau"
    assert summary["validation"] == max(validations)
    assert summary["test_accuracy"] == pytest.approx(sum(true_scores(strategy)) / 4)
    assert summary["model_round"] == max(r.round for r in records if r.validation == max(validations))
    assert goal == "best" or f"{summary['test_accuracy']:.4g}" in summary["limit"]


def test_best_is_the_default_for_a_task_of_ones_own_and_has_no_deadline(tmp_path):
    summary = joulefl.run(overrides=blobs.settings(tmp_path)).summary
    assert (summary["target"], summary["stopped"], summary["limit"]) == ("best", "plateau", None)
    assert summary["test_accuracy"] > 0.88


@pytest.mark.parametrize(
    ("key", "total", "limit"), [("within_s", "time_s", 0.4), ("energy_j", "energy_j", 5.0)]
)
def test_best_uses_its_budget_and_no_more(key, total, limit, tmp_path):
    result = joulefl.run("shelf", overrides=blobs.settings(tmp_path) | {f"targets.{key}": limit})
    assert result.summary["stopped"] == total.partition("_")[0]
    assert 0.7 * limit < result.summary[total] <= limit
    assert result.summary["test_accuracy"] > 0.8
    for line in result.rounds:
        check_line(line)


def test_a_stricter_target_trains_on(tmp_path):
    overrides, out = blobs.settings(tmp_path / "data"), tmp_path / "run"
    first = joulefl.run(
        "shelf", overrides=overrides | {"targets.accuracy": 0.3}, out=out, report=False
    ).summary
    stricter = {"targets.accuracy": first["test_accuracy"] + 0.005}
    second = joulefl.run("shelf", overrides=overrides | stricter, out=out, resume=True, report=False).summary
    assert second["test_accuracy"] >= stricter["targets.accuracy"]
    assert second["energy_to_target_j"] > first["energy_to_target_j"]


def test_a_percentage_for_a_fraction_is_refused(tmp_path):
    with pytest.raises(joulefl.InputError, match=r"write 0\.95"):
        joulefl.run(overrides=blobs.settings(tmp_path) | {"targets.accuracy": 95})


def test_a_device_keeps_the_final_model(tmp_path):
    file = tmp_path / "kept" / "model.safetensors"
    strategy, records = play(
        blobs.settings(tmp_path) | {"targets.accuracy": 0.8}, local=Local(save_model=file)
    )
    saved = load_file(file)
    assert all(
        torch.equal(saved[name], torch.from_numpy(tensor)) for name, tensor in strategy.tensors().items()
    )
    assert records[-1].others[-1].purpose == "delivery"
    assert {device.downlink_width for device in records[-1].others[-1].devices} == {0}


@pytest.mark.parametrize("start", [Strategy.start, JouleStrategy.start])
def test_flowers_own_loop_trains_from_the_arrays_that_it_is_given(start):
    def deviation_db(first):
        strategy = JouleStrategy(load_scenario("mnist", LMS))
        optimum = torch.tensor(strategy.trainer.optimum(1), dtype=torch.float32)
        grid = InProcessGrid(make_client_app(trainer=strategy.trainer), 9)
        result = start(strategy, grid, ArrayRecord({"weights": first * optimum}), num_rounds=20)
        assert list(result.train_metrics_clientapp) == list(range(1, 21))
        return 10 * (result.arrays.to_torch_state_dict()["weights"] - optimum).square().sum().log10()

    assert deviation_db(1.0) < -25 < deviation_db(0.0) < -1
