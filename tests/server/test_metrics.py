"""What a scrape says equals what the log says, and the dashboard and alerts ask only for what exists."""

import re
import shutil
from http.client import HTTPConnection

import pytest
import yaml
from checkout import ROOT, call
from dashboards import PANELS, QUERIES
from prometheus_client.parser import text_string_to_metric_families
from services import free_address, lms_settings

import joulefl
from joulefl.core.errors import InputError
from joulefl.server.callbacks.base import Callback
from joulefl.server.callbacks.metrics import MAX_DEVICES, OTHERS, Metrics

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
    assert scrape("power_watts") == pytest.approx(last["energy_j"] / last["latency_s"])
    assert scrape("power_watts", component="idle") == pytest.approx(3 * 0.5)
    assert scrape("latency_limit_seconds") == last["latency_limit_s"]
    assert scrape("msd_decibels", data="test") == pytest.approx(last["msd_db"])
    assert scrape("msd_target_decibels") == last["target"]
    assert scrape.values("device_connected") == [1, 1, 1]
    for name in ("device-1", "device-2", "device-3"):
        work = [device for line in lines for device in line["devices"] if device["name"] == name]
        assert scrape("device_energy_joules_total", device=name) == pytest.approx(
            sum(d["energy_j"] for d in work)
        )
        assert scrape("device_gradients_total", device=name) == len(work)
    sent_bits = sum(device["payload_bits"] for line in lines for device in line["devices"])
    assert scrape("device_transferred_bytes_total", direction="up") == sent_bits / 8
    assert sorted(scrape.values("device_clock_hertz")) == sorted(
        [0, *(d["freq_hz"] for d in last["devices"])]
    )


def test_measured_joules_stand_beside_modelled_ones_and_failures_are_counted():
    def change(status, line):
        line.devices[0].measured = {"energy_j": 0.25}
        line.devices[1].failure, line.devices[1].measured = "timeout", {"energy_j": float("nan")}

    lines, scrape = watched(Rewrite(change))
    modelled_j = sum(device["energy_j"] for line in lines for device in line["devices"])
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
    assert scrape("device_energy_joules_total") == pytest.approx(
        sum(d["energy_j"] for d in lines[0]["devices"])
    )


def test_a_port_in_use_is_bad_input_and_closing_frees_it():
    address = free_address()
    with Metrics(address), pytest.raises(InputError, match=address):
        Metrics(address)
    with Metrics(address):
        assert Scrape(address).values("rounds_total") == []


@pytest.fixture(scope="module")
def full_scrape():
    return watched(Rewrite(lambda status, line: line.queues.update({'say "\\hi"\n': 1.0})))[1]


def test_a_queues_name_stays_text(full_scrape):
    assert full_scrape("queue_backlog", queue='say "\\hi"\n') == 1


def test_the_dashboard_the_alerts_and_the_manual_name_the_metrics_that_exist(full_scrape):
    exported = {each.name for each in full_scrape.samples if each.name.startswith("joulefl_")}
    exported |= {name.replace("msd", "accuracy").replace("decibels", "ratio") for name in exported}
    asked = " ".join([*QUERIES, (ROOT / "deploy/prometheus/alerts.yml").read_text()])
    assert set(re.findall(r"joulefl_\w+", asked)) <= exported
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert [name for name in exported if f"`{name.removeprefix('joulefl_')}`" not in manual] == []


def test_every_panel_uses_the_provisioned_data_source():
    provisioned = yaml.safe_load(
        (ROOT / "deploy/grafana/provisioning/datasources/prometheus.yml").read_text()
    )
    assert {panel["datasource"]["uid"] for panel in PANELS} == {provisioned["datasources"][0]["uid"]}


@needs_promtool
def test_promtool_accepts_the_names(full_scrape):
    assert call("promtool", "check", "metrics", input=full_scrape.text) == ""


@needs_promtool
def test_promtool_passes_the_configuration_and_the_alert_tests():
    folder = ROOT / "deploy/prometheus"
    assert "3 rules found" in call("promtool", "check", "config", "prometheus.yml", cwd=folder)
    assert "SUCCESS" in call("promtool", "test", "rules", "alerts.test.yml", cwd=folder)
