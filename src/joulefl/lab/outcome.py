"""What a group of runs, one for each seed, came to."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from scipy.special import expit, logit, stdtrit

from joulefl.core.metric import MSD, Metric
from joulefl.server.callbacks.wording import final_score, three_digits
from joulefl.server.runs.record import PARTS


@dataclass(frozen=True)
class Mean:
    """A mean of `count` values, and its 95% interval from `low` to `high`.

    The mean of no values is None, and so is the interval of fewer than two.
    """

    value: float | None
    count: int
    low: float | None = None
    high: float | None = None

    @property
    def margin(self) -> float | None:
        """Half the interval's width."""
        return None if self.low is None or self.high is None else (self.high - self.low) / 2

    def __str__(self) -> str:
        if self.value is None:
            return "–"
        if self.low is None or self.high is None:
            return three_digits(self.value)
        return f"{three_digits(self.value)} [{three_digits(self.low)}, {three_digits(self.high)}]"


def _margin(values: Sequence[float]) -> float:
    """Return half the width of the mean's 95% interval, by Student's t."""
    return float(stdtrit(len(values) - 1, 0.975)) * statistics.stdev(values) / len(values) ** 0.5


def mean_of(values: Iterable[float | None]) -> Mean:
    """Return the mean m of the values that are not None.

    With d the half-width by Student's t, the interval is m ± d. If no value is negative it is m·exp(±d/m),
    which is the same interval for log m by the delta method: close to m ± d for small d, and never below 0.

    >>> print(mean_of([2.4, 2.6, 2.8]), "and", mean_of([1.9, 3.4]))
    2.60 [2.15, 3.15] and 2.65 [0.0727, 96.6]
    """
    known = [float(value) for value in values if value is not None]
    if len(known) < 2:
        return Mean(known[0] if known else None, len(known))
    mean, margin = statistics.fmean(known), _margin(known)
    if min(known) < 0 or not mean:
        return Mean(mean, len(known), mean - margin, mean + margin)
    return Mean(mean, len(known), mean * math.exp(-margin / mean), mean * math.exp(margin / mean))


def mean_score(summaries: Sequence[Mapping[str, Any]]) -> Mean:
    """Return the mean final score. The interval of fractions, such as accuracies, stays between 0 and 1.

    It is then `mean_of`'s delta method on log(m / (1 - m)) in the place of log m.
    """
    scores = [score for score in map(final_score, summaries) if score is not None]
    mean = mean_of(scores)
    is_fraction = all(each["higher_is_better"] for each in summaries) and all(0 <= s <= 1 for s in scores)
    if not (is_fraction and mean.margin and mean.value and mean.value < 1):
        return mean
    centre, margin = logit(mean.value), _margin(scores) / (mean.value * (1 - mean.value))
    return replace(mean, low=float(expit(centre - margin)), high=float(expit(centre + margin)))


def paired_ratio(tops: Mapping[int, float], bottoms: Mapping[int, float]) -> Mean:
    """Return the geometric mean of the ratios on each seed that both have, with Student's t on their logs.

    What makes a seed dear for both cancels, so this is often far surer than the ratio of two means.

    >>> print(paired_ratio({0: 2.0, 1: 20.0, 2: 7.0}, {0: 1.0, 1: 10.0}))
    2.00 [2.00, 2.00]
    """
    logs = [math.log(top / bottoms[seed]) for seed, top in tops.items() if top and bottoms.get(seed)]
    if len(logs) < 2:
        return Mean(math.exp(logs[0]) if logs else None, len(logs))
    mean, margin = statistics.fmean(logs), _margin(logs)
    return Mean(math.exp(mean), len(logs), math.exp(mean - margin), math.exp(mean + margin))


def differs_from_zero(values: Sequence[float]) -> bool:
    """Return whether the mean's 95% interval, by Student's t, leaves out 0."""
    return len(values) > 1 and abs(statistics.fmean(values)) > _margin(values)


@dataclass(frozen=True)
class Outcome:
    """The means over seeds.

    `time_s` and `energy_j` are the whole bill up to the target. A run that missed it counts with all that it
    spent, which makes them lower bounds: leaving such runs out would reward a policy for failing.
    The other means are of whole runs.
    """

    runs: int
    reached: int
    in_time: int
    missed: int
    """Runs that had a target and did not reach it. One that asks for the best model has none."""
    time_s: Mean
    energy_j: Mean
    parts_j: dict[str, Mean]
    validation_energy_j: Mean
    uplink_bytes: Mean
    downlink_bytes: Mean
    mean_latency_s: Mean
    p95_latency_s: Mean
    final: Mean
    """The test metric of the model that the run kept."""

    @property
    def all_reached(self) -> bool:
        return 0 < self.reached == self.runs


def spent(summary: Mapping[str, Any]) -> tuple[float, float]:
    """Return a run's seconds and joules up to its target, or else up to its end."""
    if summary["reached"]:
        return summary["time_to_target_s"], summary["energy_to_target_j"]
    return summary["time_s"], summary["energy_j"]


def metric_of(summary: Mapping[str, Any]) -> Metric:
    """Return what a run was scored by."""
    return MSD if MSD.key in summary else Metric(summary["metric"], summary["higher_is_better"])


def summarise(summaries: Sequence[Mapping[str, Any]]) -> Outcome:
    """Return the outcome of runs that differ only in their seeds."""

    def mean(key: str) -> Mean:
        return mean_of(summary[key] for summary in summaries)

    return Outcome(
        runs=len(summaries),
        reached=sum(bool(summary["reached"]) for summary in summaries),
        in_time=sum(bool(summary["in_time"]) for summary in summaries),
        missed=sum(summary["target"] != "best" and not summary["reached"] for summary in summaries),
        time_s=mean_of(spent(summary)[0] for summary in summaries),
        energy_j=mean_of(spent(summary)[1] for summary in summaries),
        parts_j={part: mean_of(each["parts_j"].get(part, 0.0) for each in summaries) for part in PARTS},
        validation_energy_j=mean("validation_energy_j"),
        uplink_bytes=mean("uplink_bytes"),
        downlink_bytes=mean("downlink_bytes"),
        mean_latency_s=mean("mean_latency_s"),
        p95_latency_s=mean("p95_latency_s"),
        final=mean_score(summaries),
    )
