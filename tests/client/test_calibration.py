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
from joulefl.client import worker
from joulefl.client.hardware import calibration, cycles, power_table
from joulefl.client.hardware.clock import Clock
from joulefl.client.hardware.instruments import Instruments
from joulefl.client.hardware.meters import PowerMeter
from joulefl.core.codecs.entropy import EntropyCodec
from joulefl.core.deltas import DeltaCodec
from joulefl.core.errors import InputError, JouleflError
from joulefl.core.loader import load_scenario
from joulefl.server.problem import make_problem
from joulefl.tasks import make_trainer

WEIGHTS = 200
SETTINGS = {"task.lms.weights": WEIGHTS, "codec.name": "entropy", "task.local_learning_rate": 1e-4}
CHARGED = {"codec.charge_cycles": True, "codec.charge_downlink": True}
TRUTH = {
    "cycles_per_sample": 2e6,
    "cycles_per_step": 9e6,
    "cycles_per_round": 3e7,
    "encode_cycles_per_weight": 4e4,
    "decode_cycles_per_weight": 1e4,
}
#: Above an idle 2.4 W. No cube law fits these.
WATTS = {6e8: 0.4, 7.5e8: 0.5, 1e9: 0.9, 1.5e9: 1.2}


class Board:
    """A Pi that does the real worker's work, and whose time passes only then. One piece in thirty stalls."""

    def __init__(self, root, monkeypatch, watts=WATTS, exponent=1):
        self.root, self.policy, self.watts = root, fake_board.raspberry_pi(root), watts
        self.now_s, self.power_w, self.random = 0.0, 0.0, np.random.default_rng(0)
        self.meter = PowerMeter(lambda: self.power_w, 0.02, lambda: self.now_s)
        clock = SimpleNamespace(perf_counter=lambda: self.now_s, sleep=lambda seconds: self.spend(seconds, 0))
        for module in (cycles, power_table):
            monkeypatch.setattr(module, "time", clock)

        def charge(owner, name, price):
            real = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *given: (self.work(price(*given)), real(*given))[1])

        def training(session, settings, batch, steps, *_):
            step = TRUTH["cycles_per_step"] + batch**exponent * TRUTH["cycles_per_sample"]
            return TRUTH["cycles_per_round"] + steps * step

        def encoding(codec, vector, bits, seed):
            return TRUTH["encode_cycles_per_weight"] * WEIGHTS * codec.encode_effort(bits)

        def decoding(deltas, base, delta, key):
            return deltas.decode_cycles(8 * len(delta) / WEIGHTS, TRUTH["decode_cycles_per_weight"])

        charge(worker, "local_sgd", training)
        charge(EntropyCodec, "encode", encoding)
        charge(DeltaCodec, "apply", decoding)

    def spend(self, seconds, above_idle_w):
        self.power_w = 2.4 + above_idle_w
        self.meter.poll()
        self.now_s += seconds

    def work(self, spent):
        speed = (self.policy / "scaling_setspeed").read_text().strip()
        freq_hz = 1e3 * int(speed) if speed.isdigit() else 1.5e9
        slowness = self.random.lognormal(0, 0.005) * (5 if self.random.random() < 1 / 30 else 1)
        self.spend(slowness * float(spent) / freq_hz, self.watts[freq_hz])

    def calibrated(self, metered, clocked=True):
        with closing(Clock(self.root)) as clock:
            instruments = Instruments(clock if clocked else None, self.meter if metered else None, self.root)
            return calibration.calibrate(load_scenario("lms", SETTINGS), instruments, 10, 64)


def test_it_finds_a_known_board_and_a_scenario_then_predicts_its_cycles(tmp_path, monkeypatch):
    result = Board(tmp_path, monkeypatch).calibrated(metered=True)
    profile = result.profile
    assert profile.model_dump(include=set(TRUTH)) == pytest.approx(TRUTH, rel=0.1)
    assert dict(zip(profile.freq_steps_hz, profile.power_steps_w, strict=True)) == pytest.approx(WATTS)
    assert profile.idle_power_w == 2.4
    assert "UNCALIBRATED" not in result.to_toml()
    assert not any(timing.misses for timing in result.timings)

    (tmp_path / "pi.toml").write_text(result.to_toml())
    scenario = load_scenario("lms", SETTINGS | CHARGED | {"devices.profile": str(tmp_path / "pi.toml")})
    predicted = make_problem(scenario, make_trainer(scenario)).cycles(0, 3, 1.0, steps=8, downlink_bits=1.0)
    assert predicted == pytest.approx(3e7 + 8 * (9e6 + 3 * 2e6) + WEIGHTS * (4e4 + 1e4), rel=0.03)


@pytest.mark.parametrize(("metered", "idle_w", "cause"), [(False, 3.0, "--meter"), (True, 2.4, "no rise")])
def test_what_could_not_be_measured_is_the_published_figure_and_says_so(
    tmp_path, monkeypatch, metered, idle_w, cause
):
    result = Board(tmp_path, monkeypatch, dict.fromkeys(WATTS, 0)).calibrated(metered)
    assert result.profile.idle_power_w == idle_w
    assert result.profile.power_steps_w == pytest.approx([0.75 * step / 1.5e9 for step in WATTS])
    assert any(note.startswith("power_steps_w is UNCALIBRATED") and cause in note for note in result.notes)


def test_a_clock_that_is_left_alone_gives_one_step_and_the_same_cycles(tmp_path, monkeypatch):
    profile = Board(tmp_path, monkeypatch).calibrated(metered=True, clocked=False).profile
    assert (profile.freq_steps_hz, profile.power_steps_w) == ((1.5e9,), (1.2,))
    assert profile.cycles_per_sample == pytest.approx(2e6, rel=0.05)


@pytest.mark.parametrize(
    ("watts", "said"),
    [(WATTS | {7.5e8: 2.0}, "misses its own readings: at 750 MHz"), (dict.fromkeys(WATTS, -1), "misses")],
)
def test_powers_that_fall_as_the_clock_rises_fail(tmp_path, monkeypatch, watts, said):
    with pytest.raises(JouleflError, match=said):
        Board(tmp_path, monkeypatch, watts).calibrated(metered=True)


def test_readings_that_do_not_repeat_fail_and_a_steady_drift_cancels():
    steps_hz, truth_w = [1e9, 2e9], np.array([3.0, 4.0, 5.0])
    with pytest.raises(JouleflError, match="2000 MHz"):
        power_table.fit_table(steps_hz, truth_w, truth_w + np.array([0, 0, 2]))
    drift_w = 0.02 * np.arange(6)
    table = power_table.fit_table(steps_hz, truth_w + drift_w[:3], truth_w + drift_w[:2:-1])
    assert table.above_idle_w == (1, 2)


def test_times_that_no_line_fits_fail_and_write_nothing(tmp_path, monkeypatch):
    Board(tmp_path, monkeypatch, exponent=2)
    options = ["--out", tmp_path / "pi.toml", "--system-root", tmp_path, "--no-clock", "--seconds", 1]
    result = CliRunner().invoke(app, ["calibrate", "lms", "--set=task.lms.weights=200", *map(str, options)])
    assert "misses its own readings" in str(result.exception)
    assert result.exception.exit_status == 1
    assert not (tmp_path / "pi.toml").exists()


def test_an_earlier_profile_is_not_written_over(tmp_path):
    (tmp_path / "pi.toml").write_text("kappa = 1e-27")
    result = CliRunner().invoke(app, ["calibrate", "--out", str(tmp_path / "pi.toml")])
    assert isinstance(result.exception, InputError)
    assert (tmp_path / "pi.toml").read_text() == "kappa = 1e-27"


@pytest.mark.slow
def test_the_command_writes_a_profile_of_this_machine_that_a_scenario_loads(tmp_path):
    """A busy machine may miss any fit, so this one is given no tolerance to keep."""
    fake_board.write(tmp_path / "proc", cpuinfo="processor\t: 0\ncpu MHz\t\t: 2445.406")
    script = "import joulefl.cli as cli, joulefl.client.hardware.cycles as c; c.TOLERANCE = 1e9; cli.main()"
    options = ["--seconds", "0.1", "--max-batch", "16", "--system-root", "."]
    done = subprocess.run(
        [sys.executable, "-c", script, "calibrate", *options], cwd=tmp_path, capture_output=True, text=True
    )
    assert "Predicted ms" in done.stdout, done.stderr
    devices = load_scenario("shelf", {"devices.profile": str(tmp_path / "profile.toml")}).devices
    assert devices.freq_steps_hz == ((2.445e9,),)
    assert devices.cycles_per_sample[0] > 1e5  # The CNN takes over 10⁸ operations a sample.
