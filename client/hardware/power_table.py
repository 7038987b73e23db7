"""Measure what a board draws: idle, and at work at each of its clock steps."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.optimize import isotonic_regression

from joulefl.client.hardware.instruments import Instruments
from joulefl.client.hardware.meters import SHUNT_FIX, implausible
from joulefl.core.errors import JouleflError

#: How far the table may lie from a reading, as a share of the most that work adds to the idle power.
TOLERANCE = 0.2


@dataclass(frozen=True)
class PowerTable:
    idle_w: float
    above_idle_w: tuple[float, ...] | None
    """At each step. None if the meter saw no rise under load."""


def measure_power(
    instruments: Instruments, steps_hz: Sequence[float], work: Callable[[], object], seconds: float
) -> PowerTable:
    """Read the meter idle, at work up the steps and down again, and idle once more.

    The two directions cancel a meter's lag, and a steady drift such as the board's warming.
    """
    meter = instruments.meter
    assert meter
    spell_s = max(seconds / (4 * len(steps_hz) + 4), 2 * meter.lag_s)

    def keep_at(job: Callable[[], object]) -> None:
        end_s = time.perf_counter() + spell_s
        while time.perf_counter() < end_s:
            job()

    def power_w(freq_hz: float, job: Callable[[], object]) -> float:
        instruments.set_clock(freq_hz)
        keep_at(job)
        before = meter.read()
        keep_at(job)
        return (meter.read() - before).power_w

    idle: Callable[[], object] = partial(time.sleep, spell_s / 5)
    states = [(steps_hz[0], idle), *((step_hz, work) for step_hz in steps_hz)]
    up_w = [power_w(*state) for state in states]
    if doubt := implausible(up_w[0], instruments.root):
        raise JouleflError(f"{doubt}. {SHUNT_FIX}")
    down_w = [power_w(*state) for state in reversed(states)]
    return fit_table(steps_hz, up_w, down_w[::-1])


def fit_table(steps_hz: Sequence[float], *passes_w: Sequence[float]) -> PowerTable:
    """Return the nearest table in which no step draws less than a slower one, or fail if it misses a reading.

    Each pass holds the idle power, then the power at each step.

    >>> fit_table([1e9, 2e9], [3.0, 3.5, 4.1], [3.0, 3.5, 3.9])
    PowerTable(idle_w=3.0, above_idle_w=(0.5, 1.0))
    """
    readings_w = np.array(passes_w)
    fitted_w = isotonic_regression(readings_w.mean(axis=0)).x
    idle_w, misses_w = float(fitted_w[0]), np.abs(readings_w - fitted_w)
    noise_w = 0.01 * idle_w
    if misses_w.max() > max(TOLERANCE * (fitted_w[-1] - idle_w), noise_w):
        worst = np.unravel_index(misses_w.argmax(), misses_w.shape)
        place = f"at {steps_hz[worst[1] - 1] / 1e6:g} MHz" if worst[1] else "idle"
        raise JouleflError(
            f"the table of powers misses its own readings: {place} it says {fitted_w[worst[1]]:.2f} W, "
            f"and the meter read {readings_w[worst]:.2f} W. Stop other programs, or give it more --seconds"
        )
    if math.isclose(fitted_w[-1], idle_w, abs_tol=noise_w):
        return PowerTable(round(idle_w, 3), None)
    return PowerTable(round(idle_w, 3), tuple((fitted_w[1:] - idle_w).round(3).tolist()))
