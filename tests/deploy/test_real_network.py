"""Three client processes with their own data, behind the benchmark's throttled links."""

import socket
import sys
import time
from contextlib import closing
from pathlib import Path

import fake_board
import numpy as np
import pytest

from joulefl.core.loader import load_scenario
from joulefl.server.runs.folder import read_summary


@pytest.fixture(autouse=True)
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")


def test_the_proxy_is_never_faster_than_its_link_and_loses_nothing():
    from throttle import Link

    sent = np.random.default_rng(0).bytes(25_000)
    with (
        socket.create_server(("127.0.0.1", 0)) as far,
        closing(Link(far.getsockname()[1], 2e6, 0.05)) as link,
    ):
        began_s = time.monotonic()
        with socket.create_connection(("127.0.0.1", link.port)) as near:
            near.sendall(sent)
            near.shutdown(socket.SHUT_WR)
            with far.accept()[0] as accepted, accepted.makefile("rb") as stream:
                assert stream.read() == sent
        assert time.monotonic() - began_s >= 0.1 + 0.05
        assert link.bytes == len(sent)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="cpufreq is Linux's")
def test_a_users_model_trains_on_made_up_pis_and_a_slowed_link_is_noticed(tmp_path, monkeypatch):
    """A busy machine only adds to every time, so this asserts no upper bound on one."""
    import vibration_task
    from shelf import run_joulefl

    factory = f"{vibration_task.__file__}:make_task"
    fake_board.vcgencmd(monkeypatch, tmp_path)
    policies = [fake_board.raspberry_pi(tmp_path / f"pi-{device}") for device in range(3)]
    for device in range(3):
        vibration_task.write_device(tmp_path / f"pi-{device}/data", device)

    def options(device):
        root = tmp_path / f"pi-{device}"
        hardware = ["--clock", "--system-root", str(root), "--meter", "command:echo 4"]
        return ["--task", factory, "--data-dir", str(root / "data"), *hardware]

    def slow_down(line, links):
        if line["round"] == 12:
            links[2].rate_bps /= 10

    settings = {"network.real": True, "devices.count": 3, "task.factory": factory, "run.rounds": 24}
    settings |= {"targets": {"accuracy": 1.01, "latency_s": 0.6}, "evaluation.every_rounds": 0}
    lines = run_joulefl(load_scenario("mnist", settings), tmp_path, options, slow_down)

    worked = [device | {"round": line["round"]} for line in lines for device in line["devices"]]
    assert {device["name"] for device in worked} == {"device-1", "device-2", "device-3"}
    for device in worked:
        measured = device["measured"]
        assert measured["freq_hz"] / 1e3 in fake_board.PI4_STEPS_KHZ
        assert measured["energy_j"] == pytest.approx(4 * measured["metered_s"])
        assert measured["signal_dbm"] == -57
    # One step's download alone now takes longer than the limit.
    assert not [device for device in worked if device["name"] == "device-3" and device["round"] > 16]
    summary = read_summary(tmp_path / "run")
    assert summary["test_accuracy"] > 0.6
    assert summary["measured_energy_j"] == pytest.approx(
        sum(device["measured"]["energy_j"] for device in worked)
    )
    assert {(policy / "scaling_governor").read_text() for policy in policies} == {"ondemand\n"}
