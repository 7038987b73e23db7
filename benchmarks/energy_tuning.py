"""Tune each rival on seeds of its own, by a grid search.

A plan's joules and samples a second need no training, so the ledger prices the whole grid of plans.
Training runs then show which pace arrives in time, and which learning rate is best.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

from energy_cases import Case, Settings

from joulefl.core.loader import load_scenario
from joulefl.core.settings.run import Targets
from joulefl.lab.outcome import spent
from joulefl.lab.rehearsal import cnn_problem, power_law, rehearse

FIRST_SEED = 100
_LEARNING_RATES = (0.001, 0.0022)
_DEVICES, _BATCHES = (2, 3, 4, 5, 6, 7, 8, 9, 12, 16), (1, 2, 3, 4, 6, 8)
_BITS, _DEADLINE_SHARES = (0.25, 0.5, 1.0), (1.0, 0.85, 0.72, 0.6, 0.45)
_NINE_IN_TEN = statistics.NormalDist().inv_cdf(0.9)

Summaries = list[dict[str, Any]]
#: Yields the settings that it wants run, is sent each one's summaries, and returns its choice.
Search = Generator[list[Settings], list[Summaries], Settings]


@dataclass(frozen=True)
class PricedPlan:
    settings: Settings
    samples_per_s: float
    joules_per_sample: float


def plan_grid(case: Case, policy: str) -> list[Settings]:
    count = load_scenario(case.preset, case.settings).devices.count
    keys = ("devices", "batch", "bits", "deadline_share")
    return [
        {"policy.name": policy} | {f"policy.plan.{key}": value for key, value in zip(keys, plan, strict=True)}
        for plan in itertools.product(_DEVICES, _BATCHES, _BITS, _DEADLINE_SHARES)
        if plan[0] <= count and (plan[1] == 1 or 7 <= plan[0] <= 9)  # Few devices on large batches never win.
    ]


def price(case: Case, settings: Settings) -> PricedPlan:
    samples = time_s = energy_j = 0.0
    for seed in range(FIRST_SEED, FIRST_SEED + 5):
        scenario = load_scenario(case.preset, case.settings | settings | {"run.rounds": 10}, seed)
        steps = list(rehearse(cnn_problem(scenario), power_law(500)))
        samples, time_s = samples + steps[-1].samples, time_s + steps[-1].time_s
        energy_j += sum(step.bill.energy_j for step in steps)
    return PricedPlan(settings, samples / time_s, energy_j / samples)


def search(case: Case, policy: str, plans: list[PricedPlan], thorough: bool) -> Search:
    """Return the cheapest settings that are in time, or else the least late.

    Other learning rates are tried for `paper`, for `fixed` on headline, and in a `thorough` search for all.
    """
    targets = load_scenario(case.preset, case.settings).targets
    rates = [{"optimizer.learning_rate": rate} for rate in _LEARNING_RATES]
    rates = [{}, *rates] if thorough or policy == "paper" or (case.variants and policy == "fixed") else [{}]
    if plans:
        return (yield from _search_plans(case, plans, rates, targets, passes=3 if thorough else 1))
    if policy == "paper":
        paces = (3.0,) if case.preset == "pi-fleet" else (0.8, 0.95)
        grid = [rate | {"policy.paper.pace": pace} for pace in paces for rate in rates]
    else:
        steps = ((1, 0.01), (2, 0.01), (2, 0.003))
        grid = [
            {"policy.plan.batch": 1, "task.local_steps": n, "task.local_learning_rate": r} for n, r in steps
        ]
    grid = [{"policy.name": policy} | settings for settings in grid]
    results = yield grid
    # These two need only be in time on average, which is the cheaper bar.
    ranks = [(max(_mean(runs, 0) / targets.within_s, 1), _mean(runs, 1)) for runs in results]
    return grid[ranks.index(min(ranks))]


def _search_plans(
    case: Case, plans: list[PricedPlan], rates: list[Settings], targets: Targets, passes: int
) -> Search:
    """Run a plan, then take the cheapest whose pace would have been in time nine times in ten."""
    branches = [(_picker(plans, least), rate) for least in case.least_devices for rate in rates]
    chosen = [pick(case.samples_guess / targets.within_s) for pick, _ in branches]
    for _ in range(passes):
        results = yield [plan.settings | rate for plan, (_, rate) in zip(chosen, branches, strict=True)]
        outlooks = []
        for tried, (pick, rate), runs in zip(chosen, branches, results, strict=True):
            pace = tried.samples_per_s * _nine_in_ten_s(runs) / targets.within_s
            plan = pick(pace)
            energy_j = _mean(runs, 1) * plan.joules_per_sample / tried.joules_per_sample
            outlooks.append((max(pace / plan.samples_per_s, 1), energy_j, plan, rate))
        chosen = [outlook[2] for outlook in outlooks]
    _, _, plan, rate = min(outlooks, key=lambda outlook: outlook[:2])
    return plan.settings | rate


def _mean(runs: Summaries, column: int) -> float:
    """Return the mean seconds (column 0) or joules (1) to the target."""
    return statistics.fmean(spent(run)[column] for run in runs)


def _nine_in_ten_s(runs: Summaries) -> float:
    """Return the time that nine runs in ten keep, under a log-normal fit."""
    logs = [math.log(spent(run)[0]) for run in runs]
    return math.exp(statistics.fmean(logs) + _NINE_IN_TEN * statistics.stdev(logs))


def _picker(plans: list[PricedPlan], least_devices: int) -> Callable[[float], PricedPlan]:
    """Return what gives the cheapest plan that keeps a pace, or else the fastest."""
    broad = [plan for plan in plans if plan.settings["policy.plan.devices"] >= least_devices]
    fastest = max(broad, key=lambda plan: plan.samples_per_s)
    return lambda pace: min(
        (plan for plan in broad if plan.samples_per_s >= pace),
        key=lambda plan: plan.joules_per_sample,
        default=fastest,
    )
