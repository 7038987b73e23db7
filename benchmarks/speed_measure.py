"""The clocks, processes and tables of the speed benchmark."""

import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from joulefl.server.callbacks.base import Callback

T = TypeVar("T")
Rows = Iterable[Sequence[object]]

#: `speed.py --cpu-time` sets this for its children too.
CPU_TIME = "JOULEFL_BENCHMARK_CPU_TIME"


def clock() -> float:
    """Return the wall clock, or with --cpu-time the CPU seconds of this process and its finished children."""
    if not os.environ.get(CPU_TIME):
        return time.perf_counter()
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def seconds(function: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    began = clock()
    function(*arguments, **keywords)
    return clock() - began


def command_s(*arguments: object, status: int = 0) -> float:
    """Return the seconds of one `joulefl` command, start-up included."""
    began = clock()
    done = subprocess.run(
        [sys.executable, "-m", "joulefl", *map(str, arguments)], capture_output=True, text=True
    )
    if done.returncode != status:
        raise RuntimeError(f"joulefl {arguments} ended with status {done.returncode}: {done.stderr[-500:]}")
    return clock() - began


class _Stopwatch(Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def after_round(self, status: object, record: object) -> None:
        self.ends.append(clock())


def round_ends(source: str, settings: Mapping[str, Any], rounds: int, out: Path | None = None) -> list[float]:
    """Run exactly `rounds` rounds through the Python interface, and return when each ended."""
    from joulefl.lab.simulation import run

    watch, limits = _Stopwatch(), {"run.rounds": rounds, "run.stop_at_target": False}
    run(source, overrides={**settings, **limits}, out=out, callbacks=[watch], report=False)
    return watch.ends


def round_s(ends: Sequence[float]) -> float:
    """Return the mean time of a round, after a warm-up of a fifth of them."""
    return statistics.fmean(later - earlier for earlier, later in pairwise(ends[len(ends) // 5 :]))


def isolated(function: Callable[..., T], *arguments: Any, torch: bool = True) -> tuple[T, float]:
    """Return a function's result in a new process, and its peak MB. With `torch`, our imports are done."""
    context = multiprocessing.get_context("forkserver" if torch else "spawn")
    context.set_forkserver_preload(["joulefl.lab.simulation", "joulefl.tasks.torch_trainer"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_with_peak, function, *arguments).result()


def _with_peak(function: Callable[..., T], *arguments: Any) -> tuple[T, float]:
    result = function(*arguments)
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )


def duration(value_s: float) -> str:
    return f"{value_s:.3g} s" if value_s >= 0.9995 else f"{1e3 * value_s:.3g} ms"


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def print_table(rows: Rows) -> None:
    """Print Markdown as the rows arrive. The first holds the headings."""
    for index, row in enumerate(rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
        if not index:
            print("|", " | ".join("---" for _ in row), "|")
