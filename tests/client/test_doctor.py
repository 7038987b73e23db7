"""`joulefl doctor`, on made-up boards and a server on loopback."""

import socket

import fake_board
import pytest
from typer.testing import CliRunner

from joulefl.cli import app
from joulefl.client.hardware import doctor
from joulefl.client.hardware.clock import Clock
from joulefl.core.credentials import load_credentials
from joulefl.server.security.provision import provision


@pytest.fixture
def pi(tmp_path, monkeypatch):
    """A healthy board. Its torch is a stand-in that imports at once."""
    fake_board.vcgencmd(monkeypatch, tmp_path)
    fake_board.command(monkeypatch, tmp_path, "timedatectl", "echo yes")
    fake_board.wifi(monkeypatch, tmp_path, power_save="off")
    fake_board.supply(tmp_path, capacity=87)
    torch = "import numpy\n__version__ = '2.11.0'\ndef ones(*shape): return numpy.ones(shape)"
    monkeypatch.setenv("PYTHONPATH", str(fake_board.write(tmp_path / "site", **{"torch.py": torch})))
    return fake_board.raspberry_pi(tmp_path)


def test_a_healthy_pi_passes_every_check_and_is_left_as_it_was(tmp_path, pi):
    from joulefl.server.transport.stream import StreamGrid

    provision(tmp_path / "keys", ["pi-1"], [], enrol=False, add=(), revoke=())
    fake_board.write(tmp_path / "sys/class/hwmon/hwmon1", name="ina226", power1_input=3_100_000)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    folder = tmp_path / "keys/devices/pi-1"
    options = ["--server", address, "--credentials", folder, "--meter", "ina226", "--system-root", tmp_path]
    with StreamGrid(address, load_credentials(tmp_path / "keys/server"), ["pi-1"], 10, 5.0) as grid:
        result = CliRunner().invoke(app, ["doctor", *map(str, options)])
        assert not grid.get_node_ids()
    subjects = [
        "system",
        "torch",
        "grpc",
        "memory",
        "clock",
        "throttling",
        "meter",
        "battery",
        "wifi",
        "time",
        "credentials",
        "route",
        "server",
    ]
    assert [line.split()[:2] for line in result.stdout.splitlines()] == [["ok", name] for name in subjects]
    assert result.exit_code == 0
    for detail in ("4 steps from 600 to 1500 MHz", "3.10 W", "87% left", "as pi-1"):
        assert detail in result.stdout
    assert (pi / "scaling_governor").read_text() == "ondemand\n"

    with StreamGrid(address, load_credentials(tmp_path / "keys/server"), ["pi-2"], 10, 5.0):
        assert [finding.status for finding in doctor.check_connection(address, folder)] == [
            "ok",
            "ok",
            "FAIL",
        ]
    findings = list(doctor.check_connection(address, tmp_path / "keys/server"))
    assert [(finding.status, finding.subject) for finding in findings] == [
        ("FAIL", "credentials"),
        ("FAIL", "route"),
    ]


def test_a_sick_pi_gets_a_fix_for_each_fault_and_status_1(tmp_path, pi, monkeypatch):
    (tmp_path / "site/torch.py").write_text(
        "import os, resource, signal\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "os.kill(os.getpid(), signal.SIGILL)"
    )
    (tmp_path / "site/grpc.py").write_text("raise ImportError('libstdc++ is too old')")
    fake_board.write(tmp_path / "proc", meminfo="MemTotal: 430000 kB\nMemAvailable:     190000 kB")
    (pi / "scaling_setspeed").unlink()
    fake_board.vcgencmd(monkeypatch, tmp_path, throttled="0x10000")
    fake_board.command(monkeypatch, tmp_path, "timedatectl", "echo no")
    fake_board.wifi(monkeypatch, tmp_path, power_save="on")
    options = ["--meter", "pmic", "--battery", "ups", "--system-root", str(tmp_path)]
    result = CliRunner().invoke(app, ["doctor", *options])
    lines = result.stdout.splitlines()
    for start, detail, fix in [
        ("FAIL  torch", "illegal instruction", "2.11.0"),
        ("FAIL  grpc", "libstdc++ is too old", "make client"),
        ("FAIL  memory", "195 MB", "swap"),
        ("warn  clock", "fixed", "joulefl.tmpfiles.conf"),
        ("warn  throttling", "under-voltage (since boot)", "power supply"),
        ("FAIL  meter", "Raspberry Pi 5", "--meter"),
        ("FAIL  battery", "BAT0", "--battery"),
        ("warn  wifi", "power saving is on", "wifi.powersave"),
        ("warn  time", "not synchronized", "set-ntp"),
    ]:
        (at,) = [number for number, line in enumerate(lines) if line.startswith(start)]
        assert detail in lines[at]
        assert "Fix:" in lines[at + 1]
        assert fix in lines[at + 1]
    assert result.exit_code == 1


def test_a_32_bit_system_fails_though_its_kernel_is_64_bit():
    finding = doctor.check_system("aarch64", is_64_bit=False)
    assert finding.status == "FAIL"
    assert "64-bit" in finding.fix


def test_a_running_client_is_told_from_one_that_left_the_clock_pinned(tmp_path, pi):
    client = Clock(tmp_path)
    client.set(6e8)
    assert doctor.check_clock(None, tmp_path).status == "ok"
    assert (pi / "scaling_governor").read_text() == "userspace\n"
    client.close()
    fake_board.write(pi, scaling_governor="userspace")
    assert "echo ondemand" in doctor.check_clock(None, tmp_path).fix


def test_meters_that_were_not_asked_for_are_offered(tmp_path, pi):
    fake_board.write(tmp_path / "sys/class/hwmon/hwmon1", name="ina260", power1_input=1)
    assert doctor.check_meter(None, tmp_path).detail.endswith("offers --meter ina260")


@pytest.mark.parametrize(
    ("model", "idle_w"), [("3 Model B Plus", 2.5), ("4 Model B", 1.6), ("5 Model B", 2.8)]
)
@pytest.mark.parametrize(("factor", "status"), [(1, "ok"), (4, "ok"), (10, "FAIL"), (0.1, "FAIL")])
def test_a_meter_with_the_wrong_shunt_is_caught_at_the_lowest_published_idle_power(
    tmp_path, model, idle_w, factor, status
):
    fake_board.raspberry_pi(tmp_path, f"Raspberry Pi {model} Rev 1.0")
    fake_board.write(
        tmp_path / "sys/class/hwmon/hwmon1", name="ina219", power1_input=round(1e6 * factor * idle_w)
    )
    finding = doctor.check_meter("ina219", tmp_path)
    assert finding.status == status
    assert ("shunt" in finding.fix) == (status == "FAIL")
