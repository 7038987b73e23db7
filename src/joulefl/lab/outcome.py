"""What a group of runs, one for each seed, came to."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scipy.special import stdtrit


@dataclass(frozen=True)
class Mean:
    """A mean of `count` values, and the half-width of its 95% interval by Student's t.

    The mean of no values is None, and so is the margin of fewer than two.
    """

    value: float | None
    margin: float | None
    count: int

    def text(self, scale: float = 1) -> str:
        """Return the mean and its margin, both times `scale`, to the mean's third digit."""
        if self.value is None:
            return "–"
        exponent = int(f"{self.value * scale:.2e}".partition("e")[2])
        numbers = (self.value,) if self.margin is None else (self.value, self.margin)
        spelling = f",.{max(0, 2 - exponent)}f" if exponent > -5 else ".2e"
        return " ± ".join(format(number * scale, spelling) for number in numbers)

    def __str__(self) -> str:
        return self.text()


def mean_of(values: Iterable[float | None]) -> Mean:
    """Return the mean of the values that are not None."""
    known = [float(value) for value in values if value is not None]
    count = len(known)
    if count < 2:
        return Mean(known[0] if known else None, None, count)
    margin = float(stdtrit(count - 1, 0.975)) * statistics.stdev(known) / count**0.5
    return Mean(statistics.fmean(known), margin, count)


@dataclass(frozen=True)
class Outcome:
    """The means over seeds.

    `time_s` and `energy_j` run up to the target. A run that missed it counts with all that it spent, so
    unless `all_reached` they are lower bounds. Leaving such runs out would reward a policy for failing.
    """

    runs: int
    reached: int
    in_time: int
    time_s: Mean
    energy_j: Mean
    validation_energy_j: Mean
    mean_latency_s: Mean
    p95_latency_s: Mean
    final: Mean
    """The final model's test metric."""

    @property
    def all_reached(self) -> bool:
        return 0 < self.reached == self.runs


def spent(summary: Mapping[str, Any]) -> tuple[float, float]:
    """Return a run's seconds and joules up to its target, or up to its end if it missed."""
    if summary["reached"]:
        return summary["time_to_target_s"], summary["energy_to_target_j"]
    return summary["time_s"], summary["energy_j"]


def summarise(summaries: Sequence[Mapping[str, Any]]) -> Outcome:
    """Return the outcome of runs that differ only in their seeds."""
    return Outcome(
        runs=len(summaries),
        reached=sum(bool(summary["reached"]) for summary in summaries),
        in_time=sum(bool(summary["in_time"]) for summary in summaries),
        time_s=mean_of(spent(summary)[0] for summary in summaries),
        energy_j=mean_of(spent(summary)[1] for summary in summaries),
        validation_energy_j=mean_of(summary["validation_energy_j"] for summary in summaries),
        mean_latency_s=mean_of(summary["mean_latency_s"] for summary in summaries),
        p95_latency_s=mean_of(summary["p95_latency_s"] for summary in summaries),
        final=mean_of(summary.get("test_accuracy", summary.get("msd_db")) for summary in summaries),
    )
