"""The search, on LMS, where a run takes milliseconds."""

import json
from unittest.mock import Mock

import optuna
import pytest
from filelock import FileLock
from optuna.storages.journal import JournalFileBackend, JournalStorage
from typer.testing import CliRunner

import joulefl
from joulefl.cli import app
from joulefl.core.loader import load_scenario
from joulefl.lab import tune as tuning
from joulefl.lab.tune import tune
from joulefl.lab.tune.space import SPACES, in_effect, nearest, search_space

EASY = {"task.dataset": "lms", "devices.count": 3, "targets.msd_db": -8, "evaluation.every_rounds": 1}
#: All but the step size is held.
HELD = EASY | {
    "policy.plan.devices": 2,
    "policy.plan.batch": 8,
    "task.local_steps": 1,
    "task.local_momentum": 0,
    "optimizer.average": 0,
}
RATE = "task.local_learning_rate"


def search(out, trials, rates=(0.05,), **options):
    options = {"overrides": HELD, "seeds": [0, 1], "guesses": [{RATE: rate} for rate in rates]} | options
    return tune("shelf", "fedavg", trials, out, **options)


def trials_in(out):
    storage = JournalStorage(JournalFileBackend(str(out / tuning.JOURNAL)))
    return optuna.load_study(study_name="tune", storage=storage).trials


def energy_j(rate, seed):
    overrides = HELD | {"policy.name": "fedavg", RATE: rate}
    return joulefl.run("shelf", overrides=overrides, seed=seed).summary["energy_to_target_j"]


def test_the_winner_is_the_one_that_whole_runs_find_and_its_file_repeats_it(tmp_path):
    rates = (0.03, 0.1, 0.05, 0.2)
    whole_j = {rate: (energy_j(rate, 0) + energy_j(rate, 1)) / 2 for rate in rates}
    best = search(tmp_path, len(rates), rates)
    assert best.settings == {RATE: min(whole_j, key=whole_j.get)}
    again_j = [joulefl.run(tmp_path / "best.toml", seed=seed).summary["energy_j"] for seed in (0, 1)]
    assert best.energy_j == pytest.approx(min(whole_j.values())) == pytest.approx(sum(again_j) / 2)


def test_losers_are_stopped_at_the_best_cost_and_hopeless_ones_before(tmp_path):
    search(tmp_path, 4, (0.05, 0.03, 1e-4, 10))
    best, slower, hopeless, diverging = (trial.user_attrs["runs"] for trial in trials_in(tmp_path))
    assert len(slower) == len(hopeless) == len(diverging) == 1
    bar_j = max(best[0]["energy_j"], (best[0]["energy_j"] + best[1]["energy_j"]) / 2)
    assert 1.25 < slower[0]["energy_j"] / bar_j < 1.4
    assert max(hopeless[0]["energy_j"], diverging[0]["energy_j"]) < 0.5 * best[0]["energy_j"]


def test_an_interrupted_search_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    whole = search(tmp_path / "whole", 6)
    search(tmp_path / "broken", 4)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tuning, "run_trial", Mock(side_effect=KeyboardInterrupt))
        search(tmp_path / "broken", 6)
    assert search(tmp_path / "broken", 6) == whole
    tried = [[t.params for t in trials_in(tmp_path / name) if t.user_attrs] for name in ("whole", "broken")]
    assert tried[0] == tried[1]
    assert all(map(json.loads, (tmp_path / "broken" / tuning.JOURNAL).read_text().splitlines()))


def test_a_folder_of_another_search_or_in_use_is_refused(tmp_path):
    search(tmp_path, 1)
    with pytest.raises(joulefl.InputError, match=r"differs in targets\.msd_db"):
        search(tmp_path, 2, overrides=HELD | {"targets.msd_db": -9})
    with FileLock(tmp_path / ".lock"), pytest.raises(joulefl.InputError, match="in use"):
        search(tmp_path, 2)
    assert len(trials_in(tmp_path)) == 1


def test_a_file_in_the_place_of_the_folder_is_bad_input(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(joulefl.InputError, match="cannot write to"):
        tune("lms", "fixed", 1, tmp_path / "file")


def test_a_search_with_no_winner_says_so_and_writes_no_scenario(tmp_path):
    with pytest.raises(joulefl.JouleflError, match="none of 1 trials reached the target"):
        search(tmp_path, 1, (1e-4,), patience=0.005)
    assert not (tmp_path / "best.toml").exists()


@pytest.mark.parametrize("policy", SPACES)
def test_both_ends_of_every_range_are_valid_settings(policy):
    base = load_scenario("shelf", {"policy.name": policy})
    space = search_space(base, codec=True)
    for end, index in (("low", 0), ("high", -1)):
        ends = {k: getattr(v, end) if hasattr(v, end) else v.choices[index] for k, v in space.items()}
        assert tuning._scenario(base, ends).codec.name == ends["codec.name"]


def test_the_command_holds_what_is_set_and_refuses_a_policy_with_nothing_to_tune(tmp_path):
    held = [f"--set={key}={value}" for key, value in HELD.items()]
    command = ["tune", "shelf", "--trials=2", "--seeds=1", f"--out={tmp_path}", *held]
    assert "Best of 2 trials" in CliRunner().invoke(app, [*command, "--policy=FedProx"]).output
    best = load_scenario(tmp_path / "best.toml")
    assert (best.policy.name, best.policy.plan.batch, best.codec.name) == ("fedprox", 8, "none")
    assert "Tune one of fedavg" in str(CliRunner().invoke(app, [*command, "--policy=joule"]).exception)


def test_a_step_size_that_the_optimizer_ignores_is_not_searched():
    for optimizer, searched in (("muon", False), ("adam", True)):
        base = load_scenario("shelf", {"policy.name": "fixed", "optimizer.name": optimizer})
        assert (RATE in search_space(base, codec=False)) == searched


def test_until_a_trial_reaches_the_target_the_search_stays_near_the_furthest(tmp_path):
    with pytest.raises(tuning.NoTrialReached):
        search(tmp_path, 3, (1e-4, 0.01), patience=0.005)
    assert 0.01 / 2.5 <= trials_in(tmp_path)[2].params[RATE] <= 0.01 * 2.5


def test_a_journal_cut_short_goes_on_and_one_damaged_within_is_named(tmp_path):
    search(tmp_path, 1)
    journal = tmp_path / tuning.JOURNAL
    journal.write_text(journal.read_text() + '{"op_code":5,"wor')
    assert search(tmp_path, 2).trials == 2
    journal.write_text("?" + journal.read_text())
    with pytest.raises(joulefl.InputError, match=r"trials\.jsonl is damaged"):
        search(tmp_path, 3)


def test_a_search_that_failed_before_its_first_trial_does_not_claim_the_folder(tmp_path):
    with pytest.raises(joulefl.InputError, match=r"has no prsa\.zip"):
        tune("air", "fedavg", 1, tmp_path, overrides={"task.data_dir": tmp_path})
    assert search(tmp_path, 1).trials == 1


def test_a_scenario_without_a_target_is_refused(tmp_path):
    with pytest.raises(joulefl.InputError, match="least energy to a target"):
        tune("air", "fedavg", 1, tmp_path, overrides={"targets.accuracy": "best"})


@pytest.mark.parametrize("policy", [name for name in SPACES if name != "paper"])
def test_the_first_trial_is_the_policy_as_it_runs_untuned(policy):
    base = load_scenario("shelf", EASY | {"policy.name": policy, "devices.count": 12, "run.rounds": 3})
    first = tuning._scenario(base, nearest(search_space(base, codec=False), in_effect(base)))
    tried, untuned = joulefl.run(first).summary, joulefl.run(base).summary
    assert (tried["energy_j"], tried["msd_db"]) == (untuned["energy_j"], untuned["msd_db"])
