"""Budgets, batteries and power limits, checked from the log alone."""

from dataclasses import replace

import blobs
import numpy as np
import pytest
import torchmetrics
from bills import check_line

import joulefl
from joulefl.channel_emulator.trace.harvest import read_harvest
from joulefl.core.loader import load_scenario
from joulefl.server.limits import EnergyLimits

NAMES = ("device-1", "device-2")


def random_limits(seed):
    """Return a preset, and overrides whose limits bind within a few dozen rounds."""
    random = np.random.default_rng(seed)
    preset = random.choice(["shelf", "mnist"])
    scale_j, idle_w = (
        (1.0, random.choice([0.0, 2.7])) if preset == "shelf" else (2e-3, random.choice([0.0, 1e-3]))
    )
    overrides = {
        "policy.name": random.choice(["joule", "joule", "fixed", "fedavg", "oort", "paper"]),
        "targets.accuracy": [0.999, "best"][random.integers(2)],
        "targets.within_s": 10 ** random.uniform(-1, 0.5),
        "devices.idle_power_w": idle_w,
        "run.rounds": 30,
        "run.seed": seed,
        "channel.online_fraction": random.choice([1.0, 0.7]),
    }
    limits = {
        "targets.energy_j": scale_j * 10 ** random.uniform(-1.5, 1),
        "devices.battery_j": (scale_j * 10 ** random.uniform(-1.5, 0.5, 4)).tolist(),
        "devices.harvest_w": (scale_j * random.uniform(0, 0.5, 4)).tolist(),
        "devices.power_limit_w": (idle_w + scale_j * 10 ** random.uniform(-1.5, 0, 4)).tolist(),
    }
    return str(preset), overrides | {key: value for key, value in limits.items() if random.random() < 0.6}


@pytest.mark.parametrize(
    "seed", [seed if seed < 12 else pytest.param(seed, marks=pytest.mark.slow) for seed in range(100)]
)
def test_no_run_exceeds_a_budget(seed, tmp_path):
    preset, overrides = random_limits(seed)
    result = joulefl.run(preset, overrides=blobs.settings(tmp_path) | overrides)
    summary, idle_w = result.summary, overrides["devices.idle_power_w"]
    assert summary["energy_j"] <= overrides.get("targets.energy_j", np.inf)
    if overrides["targets.accuracy"] == "best":
        assert summary["time_s"] <= overrides["targets.within_s"]
    battery_j, harvest_w, limit_w = (
        np.array(overrides.get(f"devices.{key}", default))
        for key, default in (("battery_j", np.inf), ("harvest_w", 0.0), ("power_limit_w", np.inf))
    )
    worked_j = np.zeros(4)
    for line in result.rounds:
        check_line(line)
        for device in (device for exchange in (line, *line["others"]) for device in exchange["devices"]):
            worked_j[int(device["name"][-1]) - 1] += device["energy_j"]
        assert (worked_j <= battery_j + harvest_w * line["time_s"]).all()
        if "devices.power_limit_w" in overrides and "devices.battery_j" not in overrides:
            assert (worked_j <= (limit_w - idle_w) * line["time_s"] + 1e-9).all()
    spent_j = np.array([device["energy_j"] for device in summary["devices"].values()])
    assert (spent_j <= battery_j + harvest_w * summary["time_s"] + 1e-9).all()
    assert not summary["time_s"] or (spent_j <= limit_w * summary["time_s"] + 1e-9).all()


@pytest.mark.parametrize("policy", ["joule", "fedavg"])
def test_flat_batteries_end_the_run_and_still_pay_for_its_test(policy, tmp_path):
    overrides = {"devices.idle_power_w": 0.0, "devices.battery_j": [0.3, 3.0], "targets.accuracy": 1.0}
    summary = joulefl.run(
        "shelf", overrides=blobs.settings(tmp_path) | overrides | {"policy.name": policy}
    ).summary
    assert summary["stopped"] in ("energy", "plateau")
    assert summary["coverage"] == 1
    assert summary["test_accuracy"] > 0.85
    assert all(device["samples"] for device in summary["devices"].values())


def test_the_kept_model_still_suits_a_device_whose_battery_ran_out_early(tmp_path):
    overrides = {"devices.idle_power_w": 0.0, "devices.battery_j": [0.4, 5, 5, 5], "policy.name": "fixed"}
    settings = blobs.settings(tmp_path, "one_class_each") | overrides | {"policy.plan.batch": 16}
    result = joulefl.run("shelf", overrides=settings)
    covered = [line["validation"] for line in result.rounds if line["test_coverage"] == 1]
    assert any(0 < (line["test_coverage"] or 1) < 1 for line in result.rounds)
    assert result.summary["validation"] == max(covered)
    assert result.summary["devices"]["device-1"]["score"] > 0.7


def test_a_file_of_income_repeats_and_fills_a_battery_no_further_than_its_capacity(tmp_path):
    (tmp_path / "sun.csv").write_text("time_s,device-1,device-2\n0,0,1\n10,2,1\n")
    settings = {"count": 2, "battery_j": [1000, 30], "harvest_w": str(tmp_path / "sun.csv")}
    limits = EnergyLimits(load_scenario("mnist", {"devices": settings}).devices)
    limits.spend(np.array([0, 1]), np.array([1000.0, 30.0]), 0.0, 0.0)
    limits.spend(np.zeros(0, int), np.zeros(0), 5.0, 50.0)
    assert limits.charge_j == pytest.approx([2 * (10 + 10 + 5), 30])


def test_a_boards_own_gauge_overrules_the_model_only_when_it_moves():
    limits = EnergyLimits(load_scenario("mnist", {"devices.count": 1, "devices.battery_j": 100}).devices)
    for share, left_j in ((0.5, 49), (0.5, 48), (0.4, 39)):
        limits.hear(0, {"charge_share": share, "temperature_c": 200 * share})
        limits.spend(np.array([0]), np.array([1.0]), 0.0, 0.0)
        assert limits.charge_j == pytest.approx([left_j])
    assert limits.hot.all()


@pytest.mark.parametrize(
    "text",
    [
        "time_s,watts\n0,0.5\n3600,1.5\n",
        "\ufeffSolar panel\n\nTime (h);Power (mW)\r\n1;1500\r\n\r\n0;500\r\n",
        "date,time,Device-2 (W),DEVICE 1 (W)\n2026-06-01,10:00:00,0.5,0.5\n2026-06-01,11:00:00,1.5,1.5\n",
    ],
)
def test_income_reads_as_people_save_it(text, tmp_path):
    (tmp_path / "sun.csv").write_text(text, encoding="utf-8", newline="")
    times_s, watts = read_harvest(str(tmp_path / "sun.csv"), NAMES)
    assert (times_s.tolist(), watts.tolist()) == ([0, 3600], [[0.5, 0.5], [1.5, 1.5]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("time,watts\n0,1\n5,-1\n", "line 3.*0 or more"),
        ("time,device-1,porch\n0,1,1\n5,1,1\n", "None is named 'device-2'"),
        ("time,watts\n0,1\n0,2\n", "twice"),
    ],
)
def test_a_file_of_income_that_is_unclear_is_refused(text, cause, tmp_path):
    (tmp_path / "sun.csv").write_text(text)
    with pytest.raises(joulefl.InputError, match=cause):
        read_harvest(str(tmp_path / "sun.csv"), NAMES)


def test_a_large_fleet_logs_its_emptiest_batteries(tmp_path):
    batteries_j = [*[1000.0] * 109, 2.0]
    overrides = {"devices.battery_j": batteries_j, "run.rounds": 1, "evaluation.every_rounds": 0}
    (line,) = joulefl.run("shelf", overrides=blobs.settings(tmp_path, devices=110) | overrides).rounds
    assert len(line["charge_j"]) == 100
    assert line["charge_j"]["device-110"] <= 2.0


def long_state():
    """Its metric's state takes 256 kB, far more than the model."""
    return replace(blobs.even(), metric=torchmetrics.AUROC("multiclass", num_classes=4, thresholds=2000))


@pytest.mark.parametrize("energy_j", [10.0, 20.0, 40.0])
def test_a_budget_leaves_room_for_a_metric_with_a_long_state(energy_j, tmp_path):
    overrides = {
        "task.factory": f"{__file__}:long_state",
        "targets.accuracy": "best",
        "targets.energy_j": energy_j,
    }
    summary = joulefl.run("shelf-slow", overrides=blobs.settings(tmp_path) | overrides).summary
    assert summary["energy_j"] <= energy_j
    assert summary["coverage"] == 1 or energy_j < 20
