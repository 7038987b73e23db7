"""What each of joule's decisions is worth, and what the robust step costs: docs/results.md.

Each row holds one decision at an ordinary value, and leaves the others to the controller.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from common import Settings, reported_seeds, summaries

from joulefl.allocator.base import Problem
from joulefl.allocator.joule.policy import Joule
from joulefl.core.records import State
from joulefl.lab.outcome import mean_of, summarise

#: A run is given up at this many times the controller's mean joules.
GIVE_UP = 6
LADDERS = ("devices", "batch", "steps", "bits")


class Held(Joule):
    """Takes the ladders that `policy.options` names down to one rung."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        for name, value in problem.scenario.policy.options.items():
            self._ladders.rungs[LADDERS.index(name)] = np.array([value])


class Blind(Joule):
    """Never surveys, so it takes every task for a usual one."""

    def _survey_devices(self, state: State) -> int:
        return 0


def held(**values: float) -> dict[str, Any]:
    return {"policy.name": f"{__file__}:Held", "policy.options": values}


ROWS = {
    "Nothing": {},
    "Devices: 10": held(devices=10),
    "Batch: 32": held(batch=32),
    "Local steps: 1": held(steps=1),
    "Bits up: 1": held(bits=1.0),
    "Bits down: float32": {"codec.downlink_bits": 32},
    "Clock: 1.5 GHz": {"devices.freq_steps_hz": [[1.5e9]], "devices.power_steps_w": [[3.0]]},
    "Surveys: none": {"policy.name": f"{__file__}:Blind"},
}


def measure(task: str, settings: Settings, options: argparse.Namespace) -> list[Any]:
    data = {"task.data_dir": options.data / task} if options.data else {}
    return summaries(task, settings | data, reported_seeds(options.seeds))


def ablate(task: str, options: argparse.Namespace) -> None:
    print(f"\n| Held on `{task}` | Energy (J) | Over `joule` | Reached |\n| --- | --- | --- | --- |")
    own_j = None
    for name, settings in ROWS.items():
        limit = {"targets.energy_j": GIVE_UP * own_j} if own_j else {}
        outcome = summarise(measure(task, settings | limit, options))
        own_j = own_j or outcome.energy_j.value
        ratio = (outcome.energy_j.value or 0) / (own_j or 1)
        print(
            f"| {name} | {outcome.energy_j} | {ratio:.2f} | {outcome.reached} of {outcome.runs} |", flush=True
        )


def robust_cost(task: str, options: argparse.Namespace) -> None:
    print(f"\n| `optimizer.robust` on `{task}` | Rounds | Energy (J) |\n| --- | --- | --- |")
    for robust in (True, False):
        runs = measure(task, {"optimizer.robust": robust}, options)
        rounds = mean_of(each["rounds"] for each in runs)
        print(f"| {str(robust).lower()} | {rounds} | {summarise(runs).energy_j} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["air", "text"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--data", type=Path, help="a folder with a local copy of each task's data")
    parser.add_argument("--robust", action="store_true", help="switch the robust step, and nothing else")
    options = parser.parse_args()
    for task in options.tasks:
        (robust_cost if options.robust else ablate)(task, options)


if __name__ == "__main__":
    main()
