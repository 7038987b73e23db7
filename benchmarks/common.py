"""What the benchmarks share: the seeds that they report on, and Markdown tables."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import joulefl

Settings = dict[str, Any]
#: The rivals' best settings on each task of the suite.
TUNED = Path(__file__).with_name("suite_tuned.json")
#: Tuning takes seeds from 0.
FIRST_REPORTED_SEED = 100


def reported_seeds(count: int) -> range:
    return range(FIRST_REPORTED_SEED, FIRST_REPORTED_SEED + count)


def summaries(preset: str, settings: Settings, seeds: Iterable[int]) -> list[dict[str, Any]]:
    return [joulefl.run(preset, overrides=settings, seed=seed).summary for seed in seeds]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print each row as soon as it is known."""
    print(f"| {' | '.join(header)} |\n|{' --- |' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
