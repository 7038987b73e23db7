"""What `targets.accuracy = "best"` gets from a budget, from no limit and from batteries: docs/results.md.

Finished runs are kept in --out, so the command can be stopped and started again.
"""

import argparse
import json
from itertools import accumulate
from statistics import mean, stdev
from typing import Any

import numpy as np
from common import TUNED, Settings, print_table, reported_seeds
from suite import digest, parse_options, settings_of
from suite_report import STOCK

from joulefl.core.loader import load_scenario
from joulefl.core.settings.run import NO_DEADLINE_S
from joulefl.lab.batch import run_many
from joulefl.lab.simulation import Result

BEST = {"targets.accuracy": "best"}
NO_DEADLINE = {"targets.within_s": NO_DEADLINE_S}
#: The weakest battery of a task's fleet. The strongest holds ten times as much.
WEAKEST_J = {"activity": 0.3, "fashion": 1.0}
#: A rival tries each of these on a tuning seed, under the same batteries, and keeps the best.
_PLANS = [
    {"policy.plan.devices": devices, "policy.plan.batch": batch, "policy.plan.bits": 3.0}
    for devices in (3, 6)
    for batch in (32, 64)
]
_LOCAL_PLANS = [{}] + [
    {"policy.plan.devices": devices, "policy.plan.batch": 32, "task.local_steps": steps}
    for devices, steps in ((3, 2), (3, 8), (6, 4))
]


def outcome(result: Result) -> dict[str, Any]:
    """Return a run's summary, with the joules by which a whole test first showed its final score."""
    score, lines = result.summary["test_accuracy"], result.rounds
    so_far_j = accumulate(line["energy_j"] for line in lines)
    first_j = (
        energy_j
        for line, energy_j in zip(lines, so_far_j, strict=True)
        if line["test_coverage"] == 1 and line["accuracy"] >= score
    )
    return result.summary | {"first_j": next(first_j, result.summary["energy_j"])}


def play(case: str, settings: Settings, seed: int, options: argparse.Namespace) -> dict[str, Any]:
    scenario = load_scenario(case, settings_of(case, "joule", options) | settings, seed)
    folder = options.out / "budgets" / f"{case}-{digest(scenario)}"
    return run_many([(scenario, folder)], jobs=1, extract=outcome)[0]


def spread(values: list[float], digits: int) -> str:
    return f"{mean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if len(values) > 1 else "")


def best_row(case: str, seeds: range, options: argparse.Namespace) -> list[str]:
    """Give "best" the joules that the task's target took, and then no limit at all."""
    budgets_j = [play(case, {}, seed, options)["energy_j"] for seed in seeds]
    limited = [
        play(case, BEST | {"targets.energy_j": budget_j}, seed, options)
        for seed, budget_j in zip(seeds, budgets_j, strict=True)
    ]
    free = [play(case, BEST | NO_DEADLINE, seed, options) for seed in seeds]
    cells = (
        f"{load_scenario(case).targets.accuracy:.2f}",
        spread([run["test_accuracy"] for run in limited], 3),
        spread([run["test_accuracy"] for run in free], 3),
        spread([run["energy_j"] for run in free], 0),
        spread([run["energy_j"] / run["first_j"] for run in free], 1),
    )
    return [f"`{case}`", *cells]


def battery_row(case: str, seeds: range, options: argparse.Namespace) -> list[str]:
    """Every policy runs until its batteries are flat. The rivals are tuned under the same batteries."""
    batteries_j = WEAKEST_J[case] * np.geomspace(1, 10, load_scenario(case).devices.count)
    held = BEST | {"devices.idle_power_w": 0.0, "devices.battery_j": batteries_j.tolist()}
    stock = json.loads(TUNED.read_text())[case][STOCK].get("fedavg", {}).get("settings") or {}
    rivals = {
        "joule": [{}],
        "fedavg": [stock | plan for plan in _LOCAL_PLANS],
        "fixed": _PLANS,
        "oort": _PLANS,
    }
    cells = []
    for policy, plans in rivals.items():
        tried = [held | plan | {"policy.name": policy} for plan in plans]
        if len(tried) > 1:
            tried.sort(key=lambda settings: -play(case, settings, 0, options)["test_accuracy"])
        cells.append(
            spread([100 - 100 * play(case, tried[0], s, options)["test_accuracy"] for s in seeds], 1)
        )
    return [f"`{case}`", *cells]


def main() -> None:
    options = parse_options(description=__doc__)
    cases = [case for case in options.cases if not case.endswith("-slow")]
    seeds = reported_seeds(options.seeds)
    header = "Task", "Target", "With its joules", "With no limit", "Joules", "Over the first to that score"
    print_table(header, (best_row(case, seeds, options) for case in cases))
    header = "Error, %", "joule", "fedavg", "fixed", "oort"
    print_table(header, (battery_row(case, seeds, options) for case in sorted(WEAKEST_J.keys() & cases)))


if __name__ == "__main__":
    main()
