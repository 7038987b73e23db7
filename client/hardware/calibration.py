"""Measure a device: the cycles that a task and a codec take on it, and the power that it draws."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np
import tomli_w
from scipy.optimize import nnls

from joulefl.client.hardware import board
from joulefl.client.hardware.clock import find_policies
from joulefl.client.hardware.instruments import Instruments
from joulefl.core import cost
from joulefl.core.codecs import make_codec
from joulefl.core.errors import InputError, JouleflError
from joulefl.core.scenario import Scenario
from joulefl.core.settings.profile import Profile, starting_profile
from joulefl.tasks import make_trainer

log = logging.getLogger(__name__)

FITTED_BATCHES = (2, 4, 8, 16, 32, 64)
#: Timed beside the others and left out of the fit, to check it.
UNSEEN_BATCHES = (6, 24, 48)
_MIN_REPEATS = 3
_POWER_STEPS = 3
#: Stands in for a clock that cannot be read. Cycles are then nanoseconds, and predicted times still hold.
_NOMINAL_HZ = 1e9


@dataclass(frozen=True)
class Check:
    """A batch size that the fit has not seen."""

    batch: int
    predicted_s: float
    measured_s: float

    @property
    def error(self) -> float:
        return self.predicted_s / self.measured_s - 1


@dataclass(frozen=True)
class Calibration:
    profile: Profile
    checks: list[Check]
    notes: list[str]
    """What was measured on what, and what was not."""

    def to_toml(self) -> str:
        lines = [line for note in self.notes for line in note.splitlines()]
        return "".join(f"# {line}\n" for line in lines) + tomli_w.dumps(
            self.profile.model_dump(exclude_none=True)
        )


def calibrate(scenario: Scenario, instruments: Instruments, seconds: float) -> Calibration:
    """Time the scenario's task for about `seconds` and, with a meter, read the power for as long again."""
    trainer = make_trainer(scenario)
    if not trainer.samples(0):
        raise InputError("there is no training data to time: give this device's with --data-dir")
    codec, values, rounds = (
        make_codec(scenario.codec, trainer.layout.sizes),
        trainer.initial_values(),
        count(1),
    )
    steps_hz = _steps_hz(instruments)
    top_hz = steps_hz[-1]

    def train(batch: int) -> np.ndarray:
        return trainer.train(values, 0, next(rounds), batch, 0).gradient

    log.info("Timing gradients at %.2f GHz", top_hz / 1e9)
    instruments.set_clock(top_hz)
    encode = partial(codec.encode, train(FITTED_BATCHES[0]), codec.nearest_width(1.0), 0)
    batches = (*FITTED_BATCHES, *UNSEEN_BATCHES)
    encode_s, *train_s = time_jobs([encode, *(partial(train, batch) for batch in batches)], seconds)
    measured_s = dict(zip(batches, train_s, strict=True))
    fixed_s, sample_s = fit_line(FITTED_BATCHES, [measured_s[batch] for batch in FITTED_BATCHES])
    checks = [Check(batch, fixed_s + batch * sample_s, measured_s[batch]) for batch in UNSEEN_BATCHES]

    model, local_steps = board.model(instruments.root), scenario.task.local_steps
    found: dict[str, object] = {
        "board": model,
        "calibrated": True,
        "freq_steps_hz": steps_hz,
        "cycles_per_sample": max(round(sample_s * top_hz / local_steps), 1),
        "cycles_per_step": round(fixed_s * top_hz / local_steps),
        "encode_cycles_per_weight": round(encode_s * top_hz / codec.weights, 2),
    }
    task = scenario.task.factory or scenario.task.dataset
    notes = [f"Cycles are those of the task {task} and the codec {scenario.codec.name}."]
    power: dict[str, float] = {}
    if instruments.meter:
        log.info("Reading the power, idle and at work")
        power = fit_power(instruments, steps_hz, partial(train, 16), seconds)
    start = starting_profile(model).model_dump(exclude_none=True)
    for key in ("idle_power_w", "kappa"):
        if key not in power:
            cause = "the meter read no rise under load" if instruments.meter else "it needs --meter"
            stand_in = "This is the board's published figure" if key in start else "It is left out"
            notes.append(f"{key} is UNCALIBRATED: {cause}. {stand_in}.")
    if instruments.has_throttled:
        notes.append("The board was throttled meanwhile. Cool it or mend its supply, then calibrate again.")
    return Calibration(Profile.model_validate(start | found | power), checks, notes)


def time_jobs(jobs: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """Return each job's median time. They take turns, so that a busy spell of the machine hits all alike."""
    times_s: list[list[float]] = [[] for _ in jobs]
    end_s = time.perf_counter() + seconds
    while len(times_s[0]) <= _MIN_REPEATS or time.perf_counter() < end_s:
        for job, own_s in zip(jobs, times_s, strict=True):
            began_s = time.perf_counter()
            job()
            own_s.append(time.perf_counter() - began_s)
    return [statistics.median(own_s[1:]) for own_s in times_s]  # The first turn warms caches up.


def fit_line(batches: Sequence[int], times_s: Sequence[float]) -> tuple[float, float]:
    """Return the fixed time and the time of a sample, neither negative, with the least relative error."""
    design = np.column_stack([np.ones(len(batches)), batches]) / np.asarray(times_s)[:, None]
    fixed_s, sample_s = nnls(design, np.ones(len(batches)))[0]
    return float(fixed_s), float(sample_s)


def fit_power(
    instruments: Instruments, steps_hz: Sequence[float], work: Callable[[], object], seconds: float
) -> dict[str, float]:
    """Return `idle_power_w` at the lowest clock and, if work draws more, the `kappa` that fits it best."""
    meter = instruments.meter
    assert meter
    clocks_hz = np.unique(np.quantile(steps_hz, np.linspace(0, 1, _POWER_STEPS), method="nearest"))
    spell_s = seconds / (len(clocks_hz) + 1)

    def keep_at(job: Callable[[], object], duration_s: float) -> None:
        end_s = time.perf_counter() + duration_s
        while time.perf_counter() < end_s:
            job()

    def mean_power_w(freq_hz: float, job: Callable[[], object]) -> float:
        instruments.set_clock(freq_hz)
        keep_at(job, spell_s / 2)  # A smart plug takes a second or two to show a change.
        before = meter.read()
        keep_at(job, spell_s / 2)
        metered = meter.read() - before
        if not metered.time_s:
            raise JouleflError("the meter stopped giving readings")
        return metered.energy_j / metered.time_s

    idle_w = mean_power_w(clocks_hz[0], partial(time.sleep, spell_s / 10))
    above_w = np.array([mean_power_w(freq_hz, work) for freq_hz in clocks_hz.tolist()]) - idle_w
    shape = cost.cpu_power_w(1.0, clocks_hz)
    kappa = float(f"{shape @ above_w / (shape @ shape):.3e}")
    rises = kappa > 0 and not math.isclose(idle_w + above_w[-1], idle_w, rel_tol=0.01)
    return {"idle_power_w": round(idle_w, 3)} | ({"kappa": kappa} if rises else {})


def _steps_hz(instruments: Instruments) -> list[float]:
    """Return the board's steps if we may set them, else the one clock that it runs at under load."""
    if instruments.clock and instruments.clock.steps_hz:
        return instruments.clock.steps_hz
    if policies := find_policies(instruments.root):
        return [1e3 * policies[0].steps_khz[-1]]
    return [board.nominal_clock_hz(instruments.root) or _NOMINAL_HZ]
