"""Make a device's profile: the cycles that a task and a codec take on it, and the power that it draws."""

import logging
from dataclasses import dataclass
from typing import Any

import tomli_w

from joulefl.client.hardware import board
from joulefl.client.hardware.clock import find_policies
from joulefl.client.hardware.cycles import Bench, Plan, Timing, measure_cycles
from joulefl.client.hardware.instruments import Instruments
from joulefl.client.hardware.power_table import measure_power
from joulefl.core.scenario import Scenario
from joulefl.core.settings.profile import Profile, starting_profile

log = logging.getLogger(__name__)

#: Stands in for a clock that cannot be read. Cycles are then nanoseconds, and predicted times still hold.
_NOMINAL_HZ = 1e9


@dataclass(frozen=True)
class Calibration:
    profile: Profile
    timings: list[Timing]
    notes: list[str]
    """What was measured on what, and what was not."""

    def to_toml(self) -> str:
        lines = [line for note in self.notes for line in note.splitlines()]
        return "".join(f"# {line}\n" for line in lines) + tomli_w.dumps(
            self.profile.model_dump(exclude_none=True)
        )


def calibrate(scenario: Scenario, instruments: Instruments, seconds: float, max_batch: int) -> Calibration:
    """Time the scenario's rounds for about `seconds` and, with a meter, read the power for as long again."""
    bench, model = Bench(scenario), board.model(instruments.root)
    instruments.set_clock(_steps_hz(instruments)[-1])
    steps_hz = _steps_hz(instruments)  # Setting the clock may have shown that it is fixed.
    log.info("Timing rounds at %.2f GHz", steps_hz[-1] / 1e9)
    cycles, timings = measure_cycles(bench, steps_hz[-1], max_batch, seconds)
    task = scenario.task.factory or scenario.task.dataset
    notes = [f"Cycles are those of the task {task} and the codec {scenario.codec.name}."]

    power: dict[str, Any] = {"idle_power_w": None, "power_steps_w": None}
    if instruments.meter:
        log.info("Reading the power, idle and at each of %d clocks", len(steps_hz))
        work = bench.round(Plan(1, min(max(bench.min_batch, 16), max_batch), 2.0))
        table = measure_power(instruments, steps_hz, work, seconds)
        power = {"idle_power_w": table.idle_w, "power_steps_w": table.above_idle_w}
    published = starting_profile(model)
    for key in [key for key, value in power.items() if value is None]:
        cause = "the meter read no rise under load" if instruments.meter else "it needs --meter"
        stand_in = "It comes from the board's published figures" if published else "It is left out"
        notes.append(f"{key} is UNCALIBRATED: {cause}. {stand_in}.")
        if published:
            power[key] = published.idle_power_w if key == "idle_power_w" else published.power_at(steps_hz)
    if instruments.throttling_seen:
        notes.append("The board was throttled meanwhile. Cool it or mend its supply, then calibrate again.")
    found = {"board": model, "calibrated": True, "freq_steps_hz": steps_hz}
    return Calibration(Profile.model_validate(found | power | cycles), timings, notes)


def _steps_hz(instruments: Instruments) -> list[float]:
    """Return the board's steps if we may set them, else the one clock that it runs at under load."""
    if instruments.clock and instruments.clock.steps_hz:
        return instruments.clock.steps_hz
    if policies := find_policies(instruments.root):
        return [1e3 * policies[0].steps_khz[-1]]
    return [board.nominal_clock_hz(instruments.root) or _NOMINAL_HZ]
