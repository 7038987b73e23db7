"""Clock control, on made-up cpufreq trees."""

import os
import signal
import subprocess
import sys
from contextlib import closing

import fake_board
import pytest
from services import wait_until

from joulefl.client.hardware import board
from joulefl.client.hardware.clock import Clock
from joulefl.client.hardware.instruments import open_instruments

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="cpufreq is Linux's")


def read(policy, name):
    return (policy / name).read_text().strip()


@pytest.mark.parametrize(
    ("wanted_hz", "khz"),
    [(1e8, "600000"), (6e8, "600000"), (6.01e8, "750000"), (1e9 + 1e-3, "1000000"), (9e9, "1500000")],
)
def test_the_clock_goes_to_the_boards_next_step_and_back_to_its_governor(tmp_path, wanted_hz, khz):
    policy = fake_board.cpufreq(tmp_path)
    with closing(Clock(tmp_path)) as clock:
        assert clock.steps_hz == [6e8, 7.5e8, 1e9, 1.5e9]
        assert read(policy, "scaling_governor") == "ondemand"
        clock.set(wanted_hz)
        assert (read(policy, "scaling_governor"), read(policy, "scaling_setspeed")) == ("userspace", khz)
    assert read(policy, "scaling_governor") == "ondemand"


def test_without_a_userspace_governor_or_a_list_of_steps_every_core_is_capped(tmp_path):
    policies = [
        fake_board.cpufreq(tmp_path, i, (800_000, 1_050_000), "performance powersave") for i in (0, 1)
    ]
    for policy in policies:
        (policy / "scaling_available_frequencies").unlink()
    with closing(Clock(tmp_path)) as clock:
        assert clock.steps_hz == [8e8, 9e8, 1e9, 1.05e9]
        clock.set(8.5e8)
        assert {(read(p, "scaling_governor"), read(p, "scaling_max_freq")) for p in policies} == {
            ("performance", "900000")
        }
    assert {(read(p, "scaling_governor"), read(p, "scaling_max_freq")) for p in policies} == {
        ("powersave", "1050000")
    }


def test_a_cap_and_a_speed_that_the_owner_set_are_kept(tmp_path):
    policy = fake_board.cpufreq(tmp_path)
    fake_board.write(
        policy, scaling_max_freq=1_000_000, scaling_governor="userspace", scaling_setspeed=750_000
    )
    with closing(Clock(tmp_path)) as clock:
        clock.set(1.5e9)
        assert read(policy, "scaling_setspeed") == "1000000"
    assert read(policy, "scaling_setspeed") == "750000"


@pytest.mark.parametrize("death", ["SIGKILL", "SIGTERM", "SIGHUP"])
def test_the_governor_comes_back_when_the_whole_process_group_is_killed(tmp_path, death):
    policy = fake_board.cpufreq(tmp_path)
    script = (
        # A signal that the test's own process ignores, as under nohup, is ignored by its children too.
        "import signal; [signal.signal(each, signal.SIG_DFL) for each in (signal.SIGHUP, signal.SIGTERM)];"
        "import pathlib, sys; from joulefl.client.hardware.clock import Clock;"
        "clock = Clock(pathlib.Path(sys.argv[1])); clock.set(1e9); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], start_new_session=True, **pipes
    ) as client:
        client.stdout.readline()
        assert read(policy, "scaling_governor") == "userspace"
        os.killpg(client.pid, getattr(signal, death))
        client.wait(30)
        client.stdout.read()  # The guardian shares this pipe, so it ends when both have.
    assert read(policy, "scaling_governor") == "ondemand"


@pytest.mark.parametrize("place", ["ondemand", "policy0/ondemand"])
def test_the_governors_tunables_come_back_with_it(tmp_path, place):
    tunables = fake_board.write(fake_board.cpufreq(tmp_path).parent / place, up_threshold=50, io_is_busy=1)
    with closing(Clock(tmp_path)) as clock:
        clock.set(1e9)
        fake_board.write(tunables, up_threshold=80, io_is_busy=0)  # The kernel's defaults.
    assert (read(tunables, "up_threshold"), read(tunables, "io_is_busy")) == ("50", "1")


def test_a_second_client_on_the_board_leaves_the_clock_alone(tmp_path):
    policy = fake_board.cpufreq(tmp_path)
    with closing(Clock(tmp_path)) as first:
        first.set(1e9)
        with closing(Clock(tmp_path)) as second:
            second.set(6e8)
            assert "another" in str(second.problem)
        assert (read(policy, "scaling_governor"), read(policy, "scaling_setspeed")) == (
            "userspace",
            "1000000",
        )
    assert read(policy, "scaling_governor") == "ondemand"


@pytest.mark.parametrize("lost", ["at the start", "later"])
def test_without_access_it_says_so_once_and_offers_one_clock(tmp_path, caplog, lost):
    policy = fake_board.cpufreq(tmp_path)

    def forbid():  # Permissions would not stop root.
        (policy / "scaling_setspeed").unlink()
        (policy / "scaling_setspeed").mkdir()

    if lost == "at the start":
        forbid()
    with open_instruments(clock=True, root=tmp_path) as instruments:
        if lost == "later":
            forbid()
        for freq_hz in (6e8, 1e9, 1.5e9):
            with instruments.working(freq_hz):
                assert read(policy, "scaling_governor") == "ondemand"
        assert instruments.describe() == {"freq_steps_hz": [1.5e9]}
    assert caplog.text.count("counts as fixed") == 1


def test_an_ordinary_machine_is_neither_touched_nor_measured(tmp_path):
    policy = fake_board.cpufreq(tmp_path)
    with open_instruments(root=tmp_path) as instruments, instruments.working(1e9) as readings:
        assert read(policy, "scaling_governor") == "ondemand"
    assert readings == instruments.describe() == {}


@pytest.mark.parametrize(
    ("mask", "throttled", "got_hz"), [("0x0", 0, 1.5e9), ("0x50000", 0, 1.5e9), ("0x50005", 5, 600_117_184)]
)
def test_a_pi_reports_the_clock_it_got_and_its_throttling(
    tmp_path, monkeypatch, caplog, mask, throttled, got_hz
):
    fake_board.raspberry_pi(tmp_path)
    fake_board.vcgencmd(monkeypatch, tmp_path, mask, clock_hz=600_117_184)
    with open_instruments(root=tmp_path) as instruments:
        wait_until(lambda: instruments.status)
        instruments.poll_status()
        with instruments.working(1.2e9) as readings:
            pass
    assert readings == {"freq_hz": got_hz, "throttled": throttled, "temperature_c": 61.337}
    assert caplog.text.count("under-voltage, throttled") == bool(throttled)


@pytest.mark.parametrize(
    ("lines", "level"),
    [
        (" wlan0: 0000   53.  -57.  -256        0      0      0      0      0        0", -57),
        ("wlp3s0: 0000   70   -31   -256        0      0      0      0      0        0", -31),
        (" wlan0: 0000    0     0     0   0 0 0 0 0 0\n wlan1: 0000   30.  -80.  -256  0 0 0 0 0 0", -80),
        (" wlan0: 0000    0  -256  -256        0      0      0      0      0        0", None),
        ("", None),
    ],
)
def test_wifi_signal(tmp_path, lines, level):
    assert board.signal_dbm(tmp_path) is None
    fake_board.write(tmp_path / "proc/net", wireless=fake_board.WIRELESS + lines)
    assert board.signal_dbm(tmp_path) == level
