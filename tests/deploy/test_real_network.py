"""`network.real` with a process for the server and for each device."""

import shutil
import signal
import socket
import sys
import time
from contextlib import closing
from pathlib import Path

import fake_board
import numpy as np
import pytest
import stations
import torch
from bills import check_line
from safetensors.torch import load_file
from services import Site, outcomes, wait_until

import joulefl
from joulefl.core.connection import split_address
from joulefl.server.runs.folder import MODEL, SUMMARY, read_lines, read_summary

TASK, WEEK_S = "stations.py:task", 604_800
ENDLESS = {"rounds": 1_000_000, "stop_at_target": False}


@pytest.fixture
def link_to(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from throttle import Link

    return lambda port, *arguments: closing(Link(port, *arguments))


class Stations(Site):
    """Two devices with unlike data."""

    def __init__(self, folder, **settings):
        shutil.copy(stations.__file__, folder)
        own = {"network": {"real": True}, "task": {"factory": TASK}, "devices": {"names": ["a", "b"]}}
        super().__init__(
            folder, own | {"targets": {"accuracy": 0.9, "within_s": WEEK_S, "latency_s": 0.1}} | settings
        )
        for device, name in enumerate(self.names):
            stations.log_readings(folder / name, device, 1500)

    def station(self, name, *options, task=TASK, **more):
        return self.client(name, "--task", task, "--data-dir", name, *options, **more)

    def until(self, outcome):
        return self.next_round(lambda line: outcomes(line).get("b") == outcome)

    def accuracy(self, model, name):
        data = stations.Readings(self.folder / name)
        return float(stations.accuracy(model(data.inputs), data.labels))


def test_the_proxy_shares_its_rate_and_loses_nothing(link_to):
    sent = np.random.default_rng(0).bytes(12_500)
    with socket.create_server(("127.0.0.1", 0)) as far, link_to(far.getsockname()[1], 2e6, 0.05) as link:
        began_s = time.monotonic()
        for _ in range(2):
            with socket.create_connection(("127.0.0.1", link.port)) as near:
                near.sendall(sent)
        for _ in range(2):
            with far.accept()[0] as accepted, accepted.makefile("rb") as stream:
                assert stream.read() == sent
        assert time.monotonic() - began_s >= 0.1 + 0.05
        assert link.bytes == {"up": 2 * len(sent)}


@pytest.mark.slow
@pytest.mark.parametrize("real", [True, False])
def test_the_log_has_the_bytes_that_crossed_the_wire(tmp_path, link_to, real):
    """With 3,850 weights, headers and joining are a good part of them."""
    network = {"real": True} if real else {"goodput_bps": 40e6}
    with Stations(tmp_path, network=network, run=ENDLESS | {"rounds": 40}) as site:
        task = tmp_path / "stations.py"
        task.write_text(task.read_text().replace("16", "256"))
        server = site.server()
        server.says("Listening")
        with link_to(split_address(site.address)[1]) as link:
            clients = [site.station(n, "--save-model", f"{n}.model", address=link.address) for n in "ab"]
            for process in (server, *clients):
                process.ends(0)
    summary, lines = read_summary(site.out), site.rounds()
    for way in ("down", "up"):
        assert summary[f"{way}link_bytes"] == pytest.approx(link.bytes_in_tls[way], rel=0.05)
    purposes = {other["purpose"] for line in lines for other in line["others"]}
    assert purposes == {"join", "test", "delivery"} | ({"probe"} if real else set())
    for line in lines:
        check_line(line)


@pytest.mark.slow
@pytest.mark.parametrize("comes_at_first", [False, True])
def test_a_target_is_reached_only_with_every_device_and_each_keeps_the_model(tmp_path, comes_at_first):
    with Stations(tmp_path, run={"rounds": 60, "join_timeout_s": 60.0 if comes_at_first else 6.0}) as site:
        first = site.station("a")
        first.says("Will keep trying")
        if comes_at_first:
            second, server = site.station("b"), site.server("--set", "targets.accuracy=1")
            site.next_round()
            second.kill()
        else:
            server = site.server()
        server.ends(0)
        summary = read_summary(site.out)
        assert not summary["reached"]
        assert comes_at_first or (summary["coverage"], summary["devices"]["b"].get("score")) == (0.5, None)

        again = ("--resume", "--set", "run.rounds=5000", "--set", "run.join_timeout_s=240")
        clients = [site.station(name, "--save-model", f"{name}.model") for name in site.names]
        for process in (site.server(*again), *clients):
            process.ends(0)
        summary, model = read_summary(site.out), joulefl.load_model(site.out, f"{tmp_path}/{TASK}")
        assert summary["reached"]
        assert summary["coverage"] == 1
        assert min(site.accuracy(model, name) for name in site.names) > 0.8
        for name in site.names:
            torch.testing.assert_close(
                load_file(tmp_path / f"{name}.model"), model.state_dict(), rtol=0, atol=0
            )

        finished = [(site.out / name).read_bytes() for name in (SUMMARY, MODEL)]
        site.server(*again).ends(0)
        assert [(site.out / name).read_bytes() for name in (SUMMARY, MODEL)] == finished


@pytest.mark.slow
def test_a_deadline_that_an_outage_overran_still_ends_with_a_tested_model_on_each_device(tmp_path):
    with Stations(tmp_path, targets={"within_s": 5.0}, run={"stop_at_target": False}) as site:
        server, clients = site.server(), [site.station(n, "--save-model", f"{n}.model") for n in site.names]
        site.next_round(after=0)
        server.send_signal(signal.SIGSTOP)
        time.sleep(5)
        server.send_signal(signal.SIGCONT)
        for process in (server, *clients):
            process.ends(0)
    summary = read_summary(site.out)
    assert (summary["stopped"], summary["coverage"]) == ("time", 1)
    for name in site.names:
        assert (tmp_path / f"{name}.model").exists()


@pytest.mark.slow
def test_a_faulty_device_is_named_once_and_one_with_another_task_is_refused(tmp_path):
    with Stations(tmp_path, run=ENDLESS, targets={"accuracy": 1.0, "within_s": WEEK_S}) as site:
        server, _, faulty = site.server(), site.station("a"), site.station("b")
        site.until("ok")
        for times, (factor, outcome) in enumerate([("nan", "non-finite"), ("unplugged", "error")], 1):
            (tmp_path / "b.glitch").write_text(factor)
            for _ in range(10):
                site.until(outcome)
            site.next_round(lambda line: line.get("suspects") == ["b"])
            (tmp_path / "b.glitch").unlink()
            site.next_round(lambda line: "suspects" not in line and outcomes(line).get("b") == "ok")
            assert (
                len([line for line in server.output.splitlines() if line.startswith("b ")]) == 1 + 2 * times
            )
        faulty.kill()
        server.says("b disconnected")

        for old, new, message in [("16", "17", "model"), ("-1].long()", "-1].long().flip(0)", "code")]:
            (tmp_path / "other.py").write_text((tmp_path / "stations.py").read_text().replace(old, new))
            site.station("b", task="other.py:task").ends(2, message)

        readings = tmp_path / "b/readings.npy"
        whole = readings.read_bytes()
        readings.write_bytes(whole[:20_000])
        site.station("b").says("Will keep trying: cannot load the task")
        readings.write_bytes(whole)
        site.until("ok")
        assert "Traceback" not in server.output


@pytest.mark.slow
def test_a_device_whose_copy_of_shared_data_differs_is_refused(tmp_path):
    with Stations(tmp_path, task={"factory": "stations.py:shared", "data_dir": str(tmp_path)}) as site:
        shutil.copy(tmp_path / "a/readings.npy", tmp_path)
        site.server()
        site.station("b", task="stations.py:shared").ends(2, "shared data")


@pytest.mark.slow
def test_with_defaults_a_weeks_run_outlasts_a_crash_an_outage_and_a_mistyped_target(tmp_path):
    targets = {"msd_db": -100, "within_s": WEEK_S}
    settings = {"network": {"real": True}, "task": {"dataset": "lms"}, "optimizer": {"name": "sgd"}}
    settings |= {"devices": {"count": 2}, "targets": targets, "run": {"stop_at_target": False}}
    with Site(tmp_path, settings) as site:
        site.out, options = tmp_path / "runs/run-0001", ("--runs", "runs")
        server, clients = site.server(*options, "--set", "run.checkpoint_every_s=0.2"), site.clients()
        site.next_round(after=100)
        server.kill()
        server.wait()
        server = site.server(*options)
        site.next_round(after=len(site.rounds()) + 20)
        for client in clients:
            client.kill()
        server.says("disconnected", times=2)
        site.clients()
        wait_until(lambda: (site.out / "rounds.jsonl").read_bytes().count(b"\n") > 1010)

        site.file.write_text(site.file.read_text().replace("-100", "100"))
        server.says("targets.msd_db is 100")
        server.terminate()
        server.ends(1, "stopped")
        site.file.write_text(site.file.read_text().replace("100", "-100"))
        site.server(*options, "--set", f"run.rounds={len(site.rounds()) + 5}").ends(0)
    lines, summary = read_lines(site.out), read_summary(site.out)
    assert not summary["reached"]
    assert [line["round"] for line in lines] == list(range(1, summary["rounds"] + 1))
    assert np.all(np.diff([line["time_s"] for line in lines]) > 0)
    assert sum(line["energy_j"] for line in lines) == pytest.approx(summary["energy_j"])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="cpufreq is Linux's")
def test_made_up_pis_take_their_clocks_and_report_their_meters_and_batteries(tmp_path, monkeypatch):
    fake_board.vcgencmd(monkeypatch, tmp_path)
    with Stations(tmp_path, run=ENDLESS | {"rounds": 12}, targets={"latency_s": 0.2}) as site:
        policies, clients = [], []
        for name, charge in (("a", "80%"), ("b", "1%")):
            policies.append(fake_board.raspberry_pi(tmp_path / f"pi-{name}"))
            hardware = ["--clock", "--system-root", f"pi-{name}", "--meter", "command:echo 4"]
            clients.append(site.station(name, *hardware, "--battery", f"command:echo {charge}"))
        for process in (site.server(), *clients):
            process.ends(0)

    lines = site.rounds()
    assert {name for line in lines for name in outcomes(line)} == {"a"}, "b's battery is flat"
    exchanges = [each for line in lines for each in (line, *line["others"])]
    readings = [
        device["measured"] for each in exchanges for device in each["devices"] if "measured" in device
    ]
    for measured in readings:
        assert measured["freq_hz"] / 1e3 in fake_board.PI4_STEPS_KHZ
        assert measured.get("energy_j", 0) == pytest.approx(4 * measured.get("metered_s", 0))
        assert measured["signal_dbm"] == -57
    assert {measured["charge_share"] for measured in readings} == {0.8, 0.01}
    metered_j = sum(measured.get("energy_j", 0) for measured in readings)
    assert read_summary(site.out)["measured_energy_j"] == pytest.approx(metered_j)
    assert {(policy / "scaling_governor").read_text() for policy in policies} == {"ondemand\n"}
