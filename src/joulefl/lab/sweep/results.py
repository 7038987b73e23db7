"""The results in a comparison's or a sweep's folder, and which rows may be held against each other."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from joulefl.core.metric import Metric
from joulefl.core.scenario import IMPORT_KEYS
from joulefl.lab.outcome import Mean, Outcome, metric_of, paired_ratio, spent, summarise
from joulefl.lab.sweep.plan import POLICY, Manifest, Variant, changes_the_problem
from joulefl.server.runs.folder import is_finished, read_summary
from joulefl.server.runs.record import Summary


@dataclass(frozen=True, eq=False)
class Row:
    """One variant."""

    variant: Variant
    summaries: dict[int, Summary]
    """Of its finished runs, by seed."""
    outcome: Outcome
    shown: dict[str, str]
    """How the value of each varied key is written."""

    @property
    def label(self) -> str:
        return self.label_of(list(self.shown))

    def label_of(self, keys: list[str]) -> str:
        """Name the row by some of its settings. A key is cut to its last part, where that is enough."""
        ends = Counter(key.rpartition(".")[2] for key in self.shown)
        names = {
            key: end if ends[end := key.rpartition(".")[2]] == 1 and end != "name" else key for key in keys
        }
        return ", ".join(self.shown[k] if k == POLICY else f"{names[k]} {self.shown[k]}" for k in keys)

    @property
    def policy(self) -> str:
        """The name of the policy that its runs had, if any has finished."""
        return next((summary["policy"] for summary in self.summaries.values()), "")

    @property
    def problem(self) -> tuple[str, ...]:
        return tuple(value for key, value in self.variant.settings.items() if changes_the_problem(key))

    @property
    def metric(self) -> Metric | None:
        return next(map(metric_of, self.summaries.values()), None)

    @property
    def wants_best(self) -> bool:
        """Whether its runs ask for the best model, and so have no target."""
        return any(summary["target"] == "best" for summary in self.summaries.values())

    @property
    def energies_j(self) -> dict[int, float]:
        return {seed: spent(summary)[1] for seed, summary in self.summaries.items()}


@dataclass(frozen=True)
class Results:
    folder: Path
    manifest: Manifest
    rows: list[Row]

    @property
    def unfinished(self) -> int:
        return sum(len(self.manifest.seeds) - row.outcome.runs for row in self.rows)

    @property
    def keys(self) -> list[str]:
        return list(self.rows[0].variant.settings)

    @property
    def metric(self) -> Metric | None:
        """The one that all finished runs share, if there is one."""
        metrics = {row.metric for row in self.rows if row.summaries}
        return metrics.pop() if len(metrics) == 1 else None

    @cached_property
    def problems(self) -> dict[tuple[str, ...], list[Row]]:
        """The rows of each problem."""
        found: dict[tuple[str, ...], list[Row]] = {}
        for row in self.rows:
            found.setdefault(row.problem, []).append(row)
        return found

    @cached_property
    def leaders(self) -> dict[tuple[str, ...], Row]:
        """For each problem that several rows share, its cheapest row that reached the target on every seed.

        Where the best model is asked for, it is the row with the best mean score.
        """
        found, seeds = {}, len(self.manifest.seeds)
        for problem, rows in self.problems.items():
            ranks = {row: row.outcome.energy_j.value or 0 for row in rows if row.outcome.reached == seeds}
            for row in rows:
                if row.wants_best and row.metric and row.outcome.final.count == seeds:
                    ranks[row] = -row.metric.sign * (row.outcome.final.value or 0)
            if ranks and len(rows) > 1:
                found[problem] = min(ranks, key=ranks.__getitem__)
        return found

    def ratio(self, row: Row) -> Mean:
        """Return a row's energy over that of its problem's leader, paired by seed."""
        leader = self.leaders.get(row.problem)
        if row is leader:
            return Mean(1.0, row.outcome.runs)
        return paired_ratio(row.energies_j, leader.energies_j if leader else {})


def read_results(folder: Path) -> Results:
    """Return the results so far, of the runs that the folder's manifest names."""
    manifest, rows = Manifest.read(folder), []
    names = {key: _names(manifest, key) for key in manifest.variants[0].settings}
    for variant in manifest.variants:
        runs = {seed: folder / variant.folder / str(seed) for seed in manifest.seeds}
        summaries = {seed: s for seed, run in runs.items() if (s := read_summary(run)) and is_finished(run)}
        shown = {key: names[key][value] for key, value in variant.settings.items()}
        rows.append(Row(variant, summaries, summarise(list(summaries.values())), shown))
    return Results(folder, manifest, rows)


def _names(manifest: Manifest, key: str) -> dict[str, str]:
    """Return how each value of a varied key is written: by its label, a plug-in's class, or its end."""
    values = {variant.settings[key] for variant in manifest.variants}
    plain = {value: value.rpartition(":")[2] if key in IMPORT_KEYS else value for value in values}
    uses = Counter(manifest.labels.get(value, name) for value, name in plain.items())
    unique = {value: name if uses[name] == 1 else value for value, name in plain.items()}
    return {
        value: manifest.labels.get(value) or (name if len(name) <= 32 else f"…{name[-31:]}")
        for value, name in unique.items()
    }
