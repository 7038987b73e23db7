"""joulefl reproduce: its files, its resuming, and claims that hold or fail as the numbers say."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

from joulefl.cli import app
from joulefl.commands.figures import NAMES
from joulefl.core.errors import InputError
from joulefl.lab.figures import FIGURES, reproduce
from joulefl.lab.figures.runs import Runs
from joulefl.lab.figures.task import make_task

TINY = {"run.rounds": 4, "evaluation.validation_samples": 8}


def command(*arguments):
    return CliRunner().invoke(app, ["reproduce", *map(str, arguments)], catch_exceptions=False)


def verdicts(name, table):
    return [claim.held for claim in FIGURES[name].claims(table)]


def curve(label, target, rounds=1500, latency_s=0.02, **columns):
    fixed = {"label": label, "target": target, "latency_s": latency_s, "latency_limit_s": 0.02, "busy": 1.0}
    return pd.DataFrame(fixed | {"round": np.arange(1, rounds + 1)} | columns)


def test_the_command_knows_every_figure():
    assert tuple(FIGURES) == NAMES


@pytest.mark.parametrize(
    ("floor_db", "rate", "latency_s", "expected"),
    [
        (-30.5, 0.99, 0.0205, [True, True, True]),
        (-31.5, 0.99, 0.02, [False, True, True]),
        (-30.0, 0.985, 0.02, [True, False, True]),
        (-30.0, 0.99, 0.022, [True, True, False]),
    ],
)
def test_the_lms_claims_read_the_floor_the_rate_and_the_latency(floor_db, rate, latency_s, expected):
    msd = 10 ** (floor_db / 10) + rate ** np.arange(1500)
    assert verdicts("journal-2", curve("a", -30, latency_s=latency_s, msd=msd, rate_target=0.99)) == expected


@pytest.mark.parametrize(
    ("slopes", "level", "expected"),
    [
        ((0.005, 0.02), 0.81, [True, True]),
        ((0.02, 0.005), 0.81, [False, True]),
        ((0.005, 0.02), 0.7, [False, False]),
    ],
)
def test_the_speed_claim_needs_the_right_order_and_a_target_that_is_reached(slopes, level, expected):
    ramps = [curve(str(s), 0.8, 300, estimate=np.minimum(s * np.arange(300), level)) for s in slopes]
    assert verdicts("journal-5", pd.concat(ramps, ignore_index=True))[:2] == expected


def test_the_drift_claims_judge_each_stage_on_its_own():
    table = curve("a", np.repeat([0.8, 0.8, 0.9], 100), 300, classes=np.repeat(["0 1", "2 3", "2 3"], 100))
    assert verdicts("journal-8", table.assign(estimate=np.repeat([0.8, 0.5, 0.9], 100))) == [
        True,
        False,
        True,
        True,
    ]
    assert verdicts("journal-8", table.assign(estimate=0.8)) == [True, True, False, True]


@pytest.mark.parametrize(
    ("joint_w", "joint_accuracy", "baseline_accuracy", "held"),
    [
        ([2, 1], 0.78, 0.9, True),
        ([2, 2.5], 0.8, 0.8, False),
        ([2, 1], 0.75, 0.8, False),
        ([2, 1], 0.75, 0.7, True),
    ],
)
def test_less_power_counts_only_at_every_latency_and_at_equal_accuracy(
    joint_w, joint_accuracy, baseline_accuracy, held
):
    table = pd.DataFrame(
        {
            "label": ["Algorithm 2"] * 2 + ["fixed-sb"] * 2,
            "latency_limit_s": [0.03, 0.05] * 2,
            "power_w": [*joint_w, 3, 2],
            "estimate": [joint_accuracy] * 2 + [baseline_accuracy] * 2,
        }
    )
    assert verdicts("journal-7", table.assign(seed=0, target=0.8)) == [held]


@pytest.mark.parametrize(
    ("powers_w", "held"),
    [([9, 3, 1, 1.01], True), ([9, 3, 1, 1.1], False), ([9, 1, 1.015, 1.03], False), ([1, 1, 1, 1], False)],
)
def test_power_must_fall_with_v_and_may_then_stay_level(powers_w, held):
    parts = dict.fromkeys(("power_w", "uplink_power_w", "local_power_w", "server_power_w"), powers_w)
    assert verdicts("journal-4", curve("a", -40, 4, v=[1, 2, 3, 4], **parts))[:4] == [held] * 4


def test_figures_share_and_keep_their_runs_and_a_setting_changes_them(tmp_path):
    arguments = "--runs", 1, "--jobs", 1, "--out", tmp_path, "--set", "run.rounds=10"
    assert "FAILED The deviation settles" in command("Journal-2", *arguments).stdout
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*/rounds.jsonl")}
    assert len(written) == 3
    assert (tmp_path / "journal-2.png").read_bytes().startswith(b"\x89PNG")
    assert b"/MediaBox [ 0 0 252 " in (tmp_path / "journal-2.pdf").read_bytes()  # 3.5 inches
    latex = (tmp_path / "journal-2-claims.tex").read_text(encoding="utf-8")
    assert latex.isascii() and "& failed &" in latex
    assert "**failed**" in (tmp_path / "journal-2-claims.md").read_text(encoding="utf-8")

    command("journal-3", *arguments)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*/rounds.jsonl")} == written
    command("journal-3", *arguments, "--set", "policy.paper.bits=[3, 5]")
    shares = pd.read_csv(tmp_path / "journal-3.csv")
    assert set(shares["bits"]) <= {3, 5}
    assert shares.groupby("label")["share"].sum().tolist() == pytest.approx([1, 1, 1], abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["journal-9"], "no such figure"), (["--set", "devices.cont=3"], r"devices\.count")],
)
def test_bad_input_is_refused_before_any_work(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        command(*arguments, "--out", tmp_path / "figures")
    assert not (tmp_path / "figures").exists()


def test_the_targets_are_compared_in_the_steady_state_and_over_the_whole_run():
    labels = ["RIS, Ḡ = 0.8", "No RIS, Ḡ = 0.8", "RIS, Ḡ = 0.9", "No RIS, Ḡ = 0.9", "equal-rate"]
    powers_w = {"uplink_power_w": [2, 3, 1, 3, 9], "whole_run_uplink_power_w": [4, 4, 8, 8, 9]}
    table = pd.DataFrame({"label": labels, **powers_w})
    table = table.assign(latency_limit_s=0.05, seed=0, target=0.8, estimate=0.8)
    assert verdicts("ris-2", table) == [True, True, False, True, True]


def test_the_figures_cnn_takes_the_papers_count_of_operations_and_sums_over_its_batch():
    task = make_task()
    model, (images, labels) = task.model(), task.train[np.arange(4)]
    with FlopCounterMode(display=False) as counter:
        task.loss(outputs := model(images), labels).backward()
    assert counter.get_total_flops() / 4 == pytest.approx(1e7, rel=0.2)
    each = -outputs.log_softmax(1)[torch.arange(4), labels]
    assert task.loss(outputs, labels).item() == pytest.approx(each.sum().item())


@pytest.mark.parametrize(("overrides", "has_factory"), [({}, True), ({"task.dataset": "mnist"}, False)])
def test_a_users_data_set_takes_the_place_of_the_figures_task(tmp_path, overrides, has_factory):
    scenario = Runs(tmp_path, None, overrides, quick=True).scenario(FIGURES["journal-6"].setup, {})
    assert bool(scenario.task.factory) == has_factory


@pytest.mark.slow
def test_every_figure_is_drawn(tmp_path):
    for name, claims in reproduce(NAMES, tmp_path, quick=True, overrides=TINY, count=1, jobs=1):
        assert claims and len(pd.read_csv(tmp_path / f"{name}.csv")) > 1
        assert (tmp_path / f"{name}.png").stat().st_size > 10_000
        assert (tmp_path / f"{name}-claims.tex").read_text(encoding="utf-8").isascii()
