"""Run one trial against the best so far, and stop it as soon as it has lost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from joulefl.core.scenario import Scenario
from joulefl.core.settings.run import Targets
from joulefl.lab import simulation
from joulefl.server.callbacks.base import Callback, Status
from joulefl.server.runs.record import Round

#: A trial goes on to its next seed if it has cost at most this many times the best trial so far.
_SEED_SLACK = 1.25
#: A run is hopeless once it has cost `_EARLIEST` of the best run, and its curve lags `_LAG` times behind.
_EARLIEST, _LAG = 0.3, 4.0
_CURVE_POINTS = 24


def cost_j(energy_j: float, time_s: float, rounds: int, targets: Targets) -> float:
    """Return the whole bill, times the cube of any overrun of the time limit or of the mean round's limit.

    Under κf³ the bill falls with the square of the time taken, so a lighter penalty would reward lateness.

    >>> cost_j(10.0, time_s=6.0, rounds=200, targets=Targets(within_s=3.0, latency_s=0.05))
    80.0
    """
    return energy_j * max(1.0, time_s / targets.within_s, time_s / rounds / targets.latency_s) ** 3


@dataclass
class SeedRun:
    """A trial's run on one seed."""

    reached: bool = False
    cost_j: float = 0.0
    energy_j: float = 0.0
    time_s: float = 0.0
    curve: list[tuple[float, float]] = field(default_factory=list)
    """Pairs of the joules so far and the smoothed estimate, signed so that higher is better."""

    def lag(self, best: "SeedRun") -> float:
        """Return how many times the joules of `best` this run has taken to get as far as it has."""
        if not (self.curve and best.curve):
            return 1.0
        spent_j, scores = np.array(best.curve).T
        return self.energy_j / float(np.interp(self.curve[-1][1], np.maximum.accumulate(scores), spent_j))


def run_trial(scenarios: Sequence[Scenario], best: Sequence[SeedRun], patience: float) -> list[SeedRun]:
    """Run a trial's scenarios, one for each seed, until one of them misses the target or is stopped.

    `best` is empty while no trial has finished. A run then gets `patience` times `targets.within_s`.
    """
    runs: list[SeedRun] = []
    for index, scenario in enumerate(scenarios):
        allowed_j = allowance_j([run.cost_j for run in best], index + 1)
        longest_s = math.inf if best else patience * scenario.targets.within_s
        pruner = _Pruner(best[index] if best else None, allowed_j - total_j(runs), longest_s)
        runs.append(pruner.play(scenario))
        if not runs[-1].reached:
            break
    return runs


def allowance_j(best_j: Sequence[float], seeds: int) -> float:
    """Return what a trial may cost on its first `seeds`, given the best trial's cost on each seed.

    A seed on which the best trial was lucky does not lower the bar below its mean.

    >>> [allowance_j([20.0, 60.0, 40.0], seeds) for seeds in (1, 2, 3)]
    [50.0, 100.0, 120.0]
    """
    if not best_j:
        return math.inf
    return min(_SEED_SLACK * max(sum(best_j[:seeds]), seeds * sum(best_j) / len(best_j)), sum(best_j))


def total_j(runs: Sequence[SeedRun]) -> float:
    return sum(run.cost_j for run in runs)


def projected_j(runs: Sequence[SeedRun], best: Sequence[SeedRun]) -> float:
    """Return a guess at the mean cost of a trial that was stopped, had it been left to finish."""
    last, rival = runs[-1], best[len(runs) - 1]
    spent_j = total_j(runs[:-1]) + max(last.cost_j, rival.cost_j * last.lag(rival))
    return spent_j / total_j(best[: len(runs)]) * total_j(best) / len(best)


class _Pruned(Exception):
    """Ends a run from inside."""


class _Pruner(Callback):
    def __init__(self, best: SeedRun | None, allowed_j: float, longest_s: float) -> None:
        self._best, self._allowed_j, self._longest_s = best, allowed_j, longest_s
        self._run = SeedRun()
        self._sums = [0.0]
        """The running sums of the estimates."""

    def play(self, scenario: Scenario) -> SeedRun:
        run = self._run
        try:
            summary = simulation.run(scenario, callbacks=[self]).summary
        except _Pruned:
            pass
        else:
            run.reached = summary["reached"]
            self._spent(summary["energy_j"], summary["time_s"], summary["rounds"], scenario.targets)
        # The journal stores each curve, so only a few points are kept: more early ones than late ones.
        kept = np.geomspace(1, max(len(run.curve), 1), _CURVE_POINTS).round().astype(int) - 1
        run.curve = [run.curve[index] for index in np.unique(kept)] if run.curve else []
        return run

    def after_round(self, status: Status, record: Round) -> None:
        run, best, totals = self._run, self._best, status.totals
        self._spent(totals.energy_j, totals.time_s, totals.rounds, status.targets)
        if (score := record.score if record.estimate is None else record.estimate) is not None:
            # The mean of the latest third: a run of small, noisy rounds is smoothed over more of them.
            self._sums.append(self._sums[-1] + status.metric.sign * score)
            window = max(len(self._sums) // 3, 1)
            run.curve.append((run.energy_j, (self._sums[-1] - self._sums[-1 - window]) / window))
        if totals.reached:
            return
        hopeless = best and run.cost_j > _EARLIEST * best.cost_j and run.lag(best) > _LAG
        if hopeless or run.cost_j > self._allowed_j or run.time_s > self._longest_s:
            raise _Pruned

    def _spent(self, energy_j: float, time_s: float, rounds: int, targets: Targets) -> None:
        self._run.energy_j, self._run.time_s = energy_j, time_s
        self._run.cost_j = cost_j(energy_j, time_s, rounds, targets)
