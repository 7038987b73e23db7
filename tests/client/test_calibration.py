"""`joulefl calibrate`: on a made-up board whose truth is known, and on this machine."""

import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import fake_board
import numpy as np
import pytest
from typer.testing import CliRunner

from joulefl.cli import app
from joulefl.client.hardware import calibration
from joulefl.client.hardware.clock import Clock
from joulefl.client.hardware.instruments import Instruments
from joulefl.client.hardware.meters import PowerMeter
from joulefl.core.errors import InputError
from joulefl.core.loader import load_scenario
from joulefl.server.problem import make_problem

TRUTH = {"cycles_per_sample": 2e7, "cycles_per_step": 9e6, "encode_cycles_per_weight": 4e4}


class Board:
    """A Pi whose time passes only as it works. One piece of work in twelve stalls."""

    server_has_data, curvature, ceiling, cycles_per_sample = True, None, 1.0, 1.0
    layout = SimpleNamespace(sizes=(100,), buffers=0)

    def __init__(self, root, monkeypatch, kappa):
        self.policy, self.kappa, self.now_s, self.power_w = fake_board.raspberry_pi(root), kappa, 0.0, 0.0
        self.meter = PowerMeter(lambda: self.power_w, 1.0, lambda: self.now_s)
        self.random = np.random.default_rng(0)
        codec = SimpleNamespace(weights=100, nearest_width=float, encode=self.encode)
        clock = SimpleNamespace(perf_counter=lambda: self.now_s, sleep=lambda seconds: self.spend(seconds, 0))
        monkeypatch.setattr(calibration, "time", clock)
        monkeypatch.setattr(calibration, "make_trainer", lambda scenario: self)
        monkeypatch.setattr(calibration, "make_codec", lambda settings, sizes: codec)

    def spend(self, seconds, above_idle_w):
        self.power_w = 2.4 + above_idle_w
        self.meter.poll()
        self.now_s += seconds

    def work(self, cycles):
        freq_hz = 1e3 * int((self.policy / "scaling_setspeed").read_text())
        slowness = self.random.lognormal(0, 0.01) * (5 if self.random.random() < 1 / 12 else 1)
        self.spend(slowness * cycles / freq_hz, self.kappa * freq_hz**3)

    def samples(self, device):
        return 100

    def initial_values(self):
        return None

    def train(self, values, device, round_number, batch, model_steps):
        self.work(3 * (TRUTH["cycles_per_step"] + batch * TRUTH["cycles_per_sample"]))
        return SimpleNamespace(gradient=None)

    def encode(self, vector, bits, seed):
        self.work(100 * TRUTH["encode_cycles_per_weight"])


def calibrated(root, board, metered):
    with closing(Clock(root)) as clock:
        instruments = Instruments(clock, board.meter if metered else None, root)
        return calibration.calibrate(load_scenario("mnist", {"task.local_steps": 3}), instruments, 200)


def test_it_finds_a_known_board_and_a_scenario_then_predicts_its_time(tmp_path, monkeypatch):
    board = Board(tmp_path, monkeypatch, kappa=7e-28)
    result = calibrated(tmp_path, board, metered=True)
    truth = TRUTH | {"kappa": 7e-28, "idle_power_w": 2.4}
    assert result.profile.model_dump(include=set(truth)) == pytest.approx(truth, rel=0.1, abs=0)
    assert result.profile.freq_steps_hz == (6e8, 7.5e8, 1e9, 1.5e9)
    assert "UNCALIBRATED" not in result.to_toml()

    (tmp_path / "pi.toml").write_text(result.to_toml())
    scenario = load_scenario("mnist", {"devices.profile": str(tmp_path / "pi.toml"), "task.local_steps": 2})
    cycles = make_problem(scenario, board).cycles(np.array([0]), 3)
    assert cycles == pytest.approx(2 * (9e6 + 3 * 2e7) + 4e6, rel=0.02)


@pytest.mark.parametrize(("metered", "idle_w", "cause"), [(False, 3.0, "--meter"), (True, 2.4, "no rise")])
def test_what_could_not_be_measured_is_the_published_figure_and_says_so(
    tmp_path, monkeypatch, metered, idle_w, cause
):
    result = calibrated(tmp_path, Board(tmp_path, monkeypatch, kappa=0), metered)
    assert (result.profile.kappa, result.profile.idle_power_w) == (8.89e-28, idle_w)
    assert any(note.startswith("kappa is UNCALIBRATED") and cause in note for note in result.notes)


def test_an_earlier_profile_is_not_written_over(tmp_path):
    (tmp_path / "pi.toml").write_text("kappa = 1e-27")
    result = CliRunner().invoke(app, ["calibrate", "--out", str(tmp_path / "pi.toml")])
    assert isinstance(result.exception, InputError)
    assert (tmp_path / "pi.toml").read_text() == "kappa = 1e-27"


@pytest.mark.slow
def test_the_command_writes_a_profile_of_this_machine_that_a_scenario_loads(tmp_path):
    fake_board.write(tmp_path / "proc", cpuinfo="processor\t: 0\ncpu MHz\t\t: 2445.406")
    command = [sys.executable, "-m", "joulefl", "calibrate", "--seconds", "0.1", "--system-root", "."]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    devices = load_scenario("mnist", {"devices.profile": str(tmp_path / "profile.toml")}).devices
    assert devices.freq_steps_hz == ((2.445e9,),)
    assert devices.cycles_per_sample[0] > 1e5  # The CNN takes over 10⁸ operations a sample.
    assert "Unseen batch" in done.stdout
