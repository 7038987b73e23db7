"""What a scrape says equals what the log says, and the dashboard and alerts ask only for what exists."""

import json
import re
import shutil
from dataclasses import replace
from http.client import HTTPConnection

import blobs
import numpy as np
import pytest
import yaml
from checkout import ROOT, call
from dashboards import PANELS, QUERIES
from prometheus_client.parser import text_string_to_metric_families
from services import free_address, lms_settings

import joulefl
from joulefl.core.errors import InputError
from joulefl.server.callbacks.base import Callback
from joulefl.server.callbacks.metrics import Metrics
from joulefl.server.callbacks.series import MAX_DEVICES, OTHERS
from joulefl.server.runs.record import PARTS

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")


class Scrape:
    def __init__(self, address):
        connection = HTTPConnection(address, timeout=60)
        connection.request("GET", "/metrics")
        self.text = connection.getresponse().read().decode()
        self.samples = [
            each for family in text_string_to_metric_families(self.text) for each in family.samples
        ]

    def values(self, name, **labels):
        named = (each for each in self.samples if each.name == f"joulefl_{name}")
        return [each.value for each in named if labels.items() <= each.labels.items()]

    def __call__(self, name, **labels):
        assert self.values(name, **labels), f"no {name} {labels}"
        return sum(self.values(name, **labels))


class Rewrite(Callback):
    """Changes each line before the metrics see it."""

    def __init__(self, change):
        self.change = change

    def after_round(self, status, line):
        self.change(status, line)


def billed(lines):
    """Return the devices' work of every purpose."""
    return [work for line in lines for part in (line, *line["others"]) for work in part["devices"]]


def watched(*callbacks, devices=3, working=2, rounds=8, **options):
    """Return the lines of an LMS run with `working` devices in each round, and a scrape at its end."""
    settings = lms_settings(devices, rounds=rounds)
    settings["devices"]["idle_power_w"], settings["policy"]["plan"]["devices"] = 0.5, working
    address = free_address()
    with Metrics(address) as metrics:
        result = joulefl.run(overrides=settings, callbacks=[*callbacks, metrics], report=False, **options)
        return result.rounds, Scrape(address)


def test_joules_seconds_and_bytes_equal_the_log():
    lines, scrape = watched()
    last = lines[-1]
    assert scrape("rounds_total") == scrape("run_rounds") == 8
    assert scrape("run_finished") == 1
    assert scrape("modelled_seconds_total") == pytest.approx(last["time_s"])
    assert scrape("energy_joules_total") == pytest.approx(sum(line["energy_j"] for line in lines))
    for part in PARTS:
        spent_j = pytest.approx(sum(line["parts_j"][part] for line in lines))
        assert scrape("energy_joules_total", component=part) == spent_j
        assert scrape("run_component_energy_joules", component=part) == spent_j
    assert scrape("run_stopped", reason="rounds") == 1
    assert scrape("score", metric="msd_db", better="lower", data="test") == pytest.approx(last["msd_db"])
    assert scrape("power_watts") == pytest.approx(last["energy_j"] / last["latency_s"])
    assert scrape("power_watts", component="idle") == pytest.approx(3 * 0.5)
    assert scrape("latency_limit_seconds") == last["latency_limit_s"]
    assert scrape("msd_decibels", data="test") == pytest.approx(last["msd_db"])
    assert scrape("msd_target_decibels") == last["target"]
    for name in ("device-1", "device-2", "device-3"):
        work = [device for line in lines for device in line["devices"] if device["name"] == name]
        spent_j = sum(d["energy_j"] for d in billed(lines) if d["name"] == name)
        assert scrape("device_energy_joules_total", device=name) == pytest.approx(spent_j)
        assert scrape("device_gradients_total", device=name) == len(work)
    sent_bits = sum(device["payload_bits"] for device in billed(lines))
    assert scrape("device_transferred_bytes_total", direction="up") == sent_bits / 8
    assert sorted(scrape.values("device_clock_hertz")) == sorted(
        [0, *(d["freq_hz"] for d in last["devices"])]
    )


def test_measured_joules_stand_beside_modelled_ones_and_failures_are_counted():
    def change(status, line):
        line.devices[0].measured = {"energy_j": 0.25}
        line.devices[1].failure, line.devices[1].measured = "timeout", {"energy_j": float("nan")}

    lines, scrape = watched(Rewrite(change))
    modelled_j = sum(device["energy_j"] for device in billed(lines))
    assert scrape("device_energy_joules_total", source="measured") == 8 * 0.25
    assert scrape("device_energy_joules_total", source="modelled") == pytest.approx(modelled_j)
    assert scrape("failures_total") == scrape("failures_total", reason="timeout") == 8
    assert (scrape("device_rounds_total"), scrape("device_gradients_total")) == (16, 8)


def test_a_resume_restarts_the_counters_and_keeps_the_totals(tmp_path):
    watched(rounds=5, out=tmp_path)
    lines, scrape = watched(rounds=8, out=tmp_path, resume=True)
    assert (scrape("rounds_total"), scrape("run_rounds")) == (3, 8)
    assert scrape("run_energy_joules") == pytest.approx(sum(line["energy_j"] for line in lines))


def test_a_large_fleet_has_a_bounded_number_of_series_and_loses_no_joule():
    count = MAX_DEVICES + 30
    lines, scrape = watched(devices=count, rounds=1, working=count)
    assert (
        len({each.labels["device"] for each in scrape.samples if "device" in each.labels}) == MAX_DEVICES + 1
    )
    assert scrape("device_rounds_total", device=OTHERS) > 0
    assert scrape("device_energy_joules_total") == pytest.approx(sum(d["energy_j"] for d in billed(lines)))


def test_of_too_many_batteries_the_emptiest_are_shown():
    def change(status, line):
        line.charge_j = {f"device-{number}": 200.0 - number for number in range(1, 201)}

    _, scrape = watched(Rewrite(change), rounds=1)
    assert sorted(scrape.values("device_charge_joules")) == list(range(MAX_DEVICES))


def test_a_device_stops_counting_when_it_leaves_and_all_do_when_the_run_ends():
    address, connected, seen = free_address(), np.ones(3, bool), []

    class Leaving(Metrics):
        def after_round(self, status, record):
            super().after_round(replace(status, connected=connected.copy), record)
            seen.append(Scrape(address)("devices_connected"))
            connected[1] = False  # No round has to end for this to show.
            seen.append(Scrape(address).values("device_connected"))

    with Leaving(address) as metrics:
        joulefl.run(overrides=lms_settings(rounds=1), callbacks=[metrics])
        assert seen == [3, [1, 0, 1]]
        assert Scrape(address)("devices_connected") == 0


def test_a_port_in_use_is_bad_input_and_closing_frees_it():
    address = free_address()
    with Metrics(address), pytest.raises(InputError, match=address):
        Metrics(address)
    with Metrics(address):
        assert Scrape(address).values("rounds_total") == []


@pytest.fixture(scope="module")
def full_run(tmp_path_factory):
    """A run with every kind of series: batteries, tests on the devices, and one of them faulty."""
    folder, address = tmp_path_factory.mktemp("data"), free_address()
    settings = blobs.settings(folder) | {"run.rounds": 12, "devices.battery_j": [1000, 4000]}
    settings |= {"policy.name": "fixed", "targets.accuracy": "best"}
    (folder / "device-2" / "glitch").write_text("65535")
    odd_queue = Rewrite(lambda status, line: line.queues.update({'say "\\hi"\n': 1.0}))
    with Metrics(address) as metrics:
        return joulefl.run("shelf", overrides=settings, callbacks=[odd_queue, metrics]), Scrape(address)


@pytest.fixture
def full_scrape(full_run):
    return full_run[1]


def test_scores_suspects_and_batteries_equal_the_summary(full_run):
    result, scrape = full_run
    summary, charge_j = result.summary, result.rounds[-1]["charge_j"]
    assert scrape("score", metric="accuracy", better="higher", data="test") == summary["test_accuracy"]
    assert scrape("accuracy_ratio", data="test") == summary["test_accuracy"]
    assert scrape("test_coverage_ratio") == summary["coverage"]
    assert scrape("device_suspect") == scrape("device_suspect", device="device-2") == 1
    for (name, device), capacity_j in zip(summary["devices"].items(), [1000, 4000] * 2, strict=True):
        assert scrape("device_score", device=name) == device["score"]
        assert scrape("run_device_energy_joules", device=name) == device["energy_j"]
        assert scrape("run_device_samples", device=name) == device["samples"]
        assert scrape("device_charge_joules", device=name) == charge_j[name]
        assert scrape("device_charge_ratio", device=name) == pytest.approx(
            1 - device["energy_j"] / capacity_j
        )


def test_a_queues_name_stays_text(full_scrape):
    assert full_scrape("queue_backlog", queue='say "\\hi"\n') == 1


def test_the_dashboard_the_alerts_and_the_manual_name_the_metrics_that_exist(full_scrape):
    exported = {each.name for each in full_scrape.samples if each.name.startswith("joulefl_")}
    exported |= {re.sub(r"accuracy(.*)_ratio", r"msd\1_decibels", name) for name in exported}
    asked = " ".join([*QUERIES, (ROOT / "deploy/prometheus/alerts.yml").read_text()])
    assert set(re.findall(r"joulefl_\w+", asked)) <= exported
    manual = (ROOT / "docs/deploy.md").read_text()
    assert [name for name in exported if f"`{name.removeprefix('joulefl_')}`" not in manual] == []


def test_every_panel_uses_the_provisioned_data_source():
    provisioned = yaml.safe_load(
        (ROOT / "deploy/grafana/provisioning/datasources/prometheus.yml").read_text()
    )
    assert {panel["datasource"]["uid"] for panel in PANELS} == {provisioned["datasources"][0]["uid"]}


@needs_promtool
@pytest.mark.parametrize("kind", ["plain", "full"])
def test_no_panel_is_empty_with_or_without_batteries_and_tests_on_the_devices(kind, full_scrape, tmp_path):
    scrape = full_scrape if kind == "full" else watched()[1]
    rows = (row.rpartition(" ") for row in scrape.text.splitlines() if row.startswith("joulefl_"))
    series = [{"series": name, "values": "1+1x20"} for name, _, _ in rows]
    checks = [{"expr": f"absent({query})", "eval_time": "20s", "exp_samples": []} for query in QUERIES]
    tests = {
        "evaluation_interval": "1s",
        "tests": [{"interval": "1s", "input_series": series, "promql_expr_test": checks}],
    }
    (tmp_path / "panels.json").write_text(json.dumps(tests))
    assert "SUCCESS" in call("promtool", "test", "rules", tmp_path / "panels.json")


@needs_promtool
def test_promtool_accepts_the_names(full_scrape):
    assert call("promtool", "check", "metrics", input=full_scrape.text) == ""


@needs_promtool
def test_promtool_passes_the_configuration_and_the_alert_tests():
    folder = ROOT / "deploy/prometheus"
    assert "6 rules found" in call("promtool", "check", "config", "prometheus.yml", cwd=folder)
    assert "SUCCESS" in call("promtool", "test", "rules", "alerts.test.yml", cwd=folder)
