"""Tune each rival on seeds of its own, by a grid search.

A plan's joules and samples a second need no training, so the ledger prices the whole grid of plans.
Training runs then show which pace arrives in time, and which learning rate is best.
"""

import itertools
import math
import statistics
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from energy_cases import Case, Settings

from joulefl.core.loader import load_scenario
from joulefl.lab.outcome import spent
from joulefl.lab.rehearsal import cnn_problem, power_law, rehearse

FIRST_SEED = 100
_RATES = [{"optimizer.learning_rate": rate} for rate in (0.001, 0.0015, 0.0022)]
_DEVICES, _BATCHES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12), (1, 2, 3, 4, 6, 8)
_BITS, _DEADLINE_SHARES = (0.25, 0.5, 1.0), (1.0, 0.85, 0.72, 0.6, 0.45)
_NINE_IN_TEN = statistics.NormalDist().inv_cdf(0.9)

Summaries = list[dict[str, Any]]
#: Yields the settings that it wants run, is sent each one's summaries, and returns its choices.
Search = Generator[list[Settings], list[Summaries], dict[str, Settings]]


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
        energy_j += sum(step.record.energy_j for step in steps)
    return PricedPlan(settings, samples / time_s, energy_j / samples)


def search(case: Case, policy: str, plans: list[PricedPlan]) -> Search:
    """Return, by label, the cheapest settings that are in time, or else the least late."""
    within_s = load_scenario(case.preset, case.settings).targets.within_s
    if plans:
        return (yield from _search_plans(policy, plans, case.samples_guess / within_s, within_s))
    if policy == "paper":
        return (yield from _search_paces(case, within_s))
    grid = [
        {"policy.name": policy, "policy.plan.batch": 1, "task.local_steps": n, "task.local_learning_rate": r}
        for n, r in ((1, 0.01), (2, 0.01), (2, 0.003))
    ]
    return {policy: grid[_cheapest((yield grid), time_power=0)]}


def _search_plans(policy: str, plans: list[PricedPlan], first_pace: float, within_s: float) -> Search:
    """Run a plan, then take the cheapest whose pace would have been in time nine times in ten."""
    tried = _cheapest_plan(plans, first_pace)
    results = yield [tried.settings | rate for rate in _RATES]
    best = _cheapest(results, time_power=0)
    plan = _cheapest_plan(plans, tried.samples_per_s * _nine_in_ten_s(results, best) / within_s)
    return {policy: plan.settings | _RATES[best]}


def _search_paces(case: Case, within_s: float) -> Search:
    """Time goes inversely with the pace. Where idling costs most, the quickest pace is also the cheapest."""
    races = case.preset == "pi-fleet"
    grid = [
        {"policy.name": "paper", "policy.paper.pace": pace} | rate
        for pace in ((2.0, 5.0) if races else (1.0,))
        for rate in _RATES
    ]
    results = yield grid
    best = _cheapest(results, time_power=0 if races else 2)
    if races:
        return {"paper": grid[best]}
    times_s = {"paper": _nine_in_ten_s(results, best), "paper, in time on average": _mean(results[best], 0)}
    return {
        label: grid[best] | {"policy.paper.pace": round(time_s / within_s, 2)}
        for label, time_s in times_s.items()
    }


def _cheapest(results: list[Summaries], time_power: float) -> int:
    """Return which runs cost least at equal times, if joules go inversely with this power of the time."""
    costs = [_mean(runs, 1) * _mean(runs, 0) ** time_power for runs in results]
    return costs.index(min(costs))


def _mean(runs: Summaries, column: int) -> float:
    """Return the mean seconds (column 0) or joules (1) to the target."""
    return statistics.fmean(spent(run)[column] for run in runs)


def _nine_in_ten_s(results: list[Summaries], index: int) -> float:
    """Return the time that nine runs in ten keep, under log-normal fits that share one spread."""
    logs = [[math.log(spent(run)[0]) for run in runs] for runs in results]
    spread = math.sqrt(statistics.fmean(map(statistics.variance, logs)))
    return math.exp(statistics.fmean(logs[index]) + _NINE_IN_TEN * spread)


def _cheapest_plan(plans: list[PricedPlan], pace: float) -> PricedPlan:
    """Return the cheapest plan that keeps a pace, or else the fastest."""
    return min(
        (plan for plan in plans if plan.samples_per_s >= pace),
        key=lambda plan: plan.joules_per_sample,
        default=max(plans, key=lambda plan: plan.samples_per_s),
    )
