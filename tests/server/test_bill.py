"""The whole bill, against the log's formulas and the shelf's own figures."""

import blobs
import numpy as np
import pytest
from bills import check_line
from small_runs import CNN, run

import joulefl
from joulefl.allocator import POLICIES
from joulefl.core.cost import make_fleet
from joulefl.core.loader import load_scenario
from joulefl.server.runs.record import PARTS

NOISE_W_PER_HZ = 10**-20.4


def check_run(result):
    summary, lines = result.summary, result.rounds
    for line in lines:
        check_line(line)
    assert tuple(summary["parts_j"]) == PARTS
    assert summary["energy_j"] == pytest.approx(sum(summary["parts_j"].values()))
    for key in ("energy_j", "uplink_bytes", "downlink_bytes"):
        assert summary[key] == pytest.approx(sum(line[key] for line in lines))
    assert summary["time_s"] == pytest.approx(sum(line["latency_s"] + line["waited_s"] for line in lines))


@pytest.mark.parametrize("policy", POLICIES)
def test_every_joule_and_second_of_the_radio_follows_from_its_line(policy):
    unlike = {"devices.kappa": [1e-27, 2e-27], "devices.idle_power_w": 0.5, "devices.rx_power_w": 0.1}
    small = {"policy.name": policy, "run.rounds": 2, "task.local_steps": 1, "evaluation.source": "server"}
    result = run(CNN, unlike | small)
    check_run(result)
    assert min(result.summary["parts_j"][part] for part in PARTS if part not in ("test", "ris")) > 0
    for d in (d for line in result.rounds for d in line["devices"]):
        snr = 2 ** (d["rate_bps"] / d["bandwidth_hz"]) - 1
        assert d["tx_power_w"] == pytest.approx(snr * d["bandwidth_hz"] * NOISE_W_PER_HZ / d["gain"])


@pytest.mark.parametrize("policy", ["joule", "fixed", "fedavg", "scaffold", "paper"])
def test_a_round_on_the_shelf_takes_the_air_in_turn(policy, tmp_path):
    overrides = blobs.settings(tmp_path) | {"policy.name": policy, "run.rounds": 6, "targets.accuracy": 0.999}
    result = joulefl.run("shelf", overrides=overrides)
    check_run(result)
    assert result.summary["parts_j"]["idle"] == pytest.approx(4 * 2.7 * result.summary["time_s"])
    assert result.summary["parts_j"]["test"] > 0
    for line in result.rounds:
        for exchange in filter(lambda each: each["devices"], [line, *line["others"]]):
            devices, server_s = exchange["devices"], exchange["server"]["cycles"] / 3.3e9
            air_s = sum((d["payload_bits"] + d["downlink_bits"]) / 40e6 + 1e-3 for d in devices)
            work_s = [d["cycles"] / d["freq_hz"] for d in devices]
            others_s = sum(other["latency_s"] for other in exchange.get("others", ()))
            assert exchange["latency_s"] - others_s == pytest.approx(
                0.01 + air_s + max(work_s) + server_s, rel=1e-4
            )
            assert exchange["server"]["energy_j"] == pytest.approx(15 * server_s)
            assert sum(d["energy_j"] - d["compute_energy_j"] for d in devices) == pytest.approx(
                0.5 * air_s, rel=1e-3
            )
        assert all(d["cycles"] > 6e6 * d.get("steps", 1) for d in line["devices"])
    spent_j = sum(device["energy_j"] for device in result.summary["devices"].values())
    server_j = sum(each["server"]["energy_j"] for line in result.rounds for each in (line, *line["others"]))
    assert spent_j + server_j == pytest.approx(result.summary["energy_j"])


def test_a_cycle_of_the_shelf_costs_what_its_voltage_says():
    fleet = make_fleet(load_scenario("shelf").devices)
    cycle_j = fleet.cycle_j(np.zeros(4, int), np.array([0.6e9, 1.5e9, 1.6e9, 1.8e9]))
    assert cycle_j == pytest.approx(
        3 / 1.5e9 * (np.array([0.844, 0.844, 0.866, 0.910]) / 0.844) ** 2, rel=1e-3
    )


def test_the_band_down_is_split_among_the_chosen_alone():
    line = run(CNN, {"devices.count": 9, "policy.plan.devices": 2, "run.rounds": 2}).rounds[1]
    for d in line["devices"]:
        rate_bps = 50e6 * np.log2(1 + 0.5 * d["gain"] / (NOISE_W_PER_HZ * 50e6))
        assert d["downlink_s"] == pytest.approx(d["downlink_bits"] / rate_bps)


def test_the_servers_work_grows_with_the_model():
    def server_cycles(weights):
        overrides = {
            "task.dataset": "lms",
            "task.lms.weights": weights,
            "policy.name": "fedavg",
            "run.rounds": 1,
        }
        return joulefl.run(overrides=overrides | {"task.local_steps": 1, "policy.plan.batch": 1}).rounds[0][
            "server"
        ]["cycles"]

    assert server_cycles(500_000) > 5 * server_cycles(50_000)


def test_a_papers_preset_leaves_out_what_its_paper_does():
    parts_j = joulefl.run("lms", overrides={"run.rounds": 5}).summary["parts_j"]
    assert {part for part, energy_j in parts_j.items() if energy_j} == {"compute", "uplink", "server"}
