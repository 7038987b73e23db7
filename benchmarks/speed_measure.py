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

import joulefl
from joulefl.server.callbacks.base import Callback

T = TypeVar("T")
Rows = Iterable[Sequence[object]]

#: The environment variables in which `speed.py` keeps its options, so that its children see them.
CPU_TIME, DATA = "JOULEFL_BENCHMARK_CPU_TIME", "JOULEFL_BENCHMARK_DATA"
#: Only the last round's model is tested, and hardly that.
UNTESTED = {"evaluation.every_rounds": 0, "evaluation.test_samples": 1, "run.stop_at_target": False}
#: The same work in every round, for as long as it takes: one gradient from each device.
ONE_GRADIENT = UNTESTED | {"policy.name": "fedavg", "task.local_steps": 1, "targets.within_s": 1e6}


def task_settings(name: str, devices: int | None = None) -> dict[str, Any]:
    """Return where a task's data is. Given `devices`, also select that task from speed_tasks.py."""
    folder = Path(os.environ.get(DATA, ""), name)
    settings = {"task.data_dir": str(folder.resolve())} if os.environ.get(DATA) and folder.is_dir() else {}
    factory = f"{Path(__file__).resolve().with_name('speed_tasks.py')}:{name}"
    return settings | ({"task.factory": factory, "devices.count": devices} if devices else {})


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


def command_s(*arguments: object) -> float:
    """Return the seconds of one `joulefl` command, start-up included."""
    began = clock()
    done = subprocess.run(
        [sys.executable, "-m", "joulefl", *map(str, arguments)], capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"joulefl {arguments} ended with status {done.returncode}: {done.stderr[-500:]}")
    return clock() - began


class _Stopwatch(Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def after_round(self, status: object, record: object) -> None:
        self.ends.append(clock())


def round_ends(settings: Mapping[str, Any], rounds: int, out: Path | None = None) -> list[float]:
    """Run at most `rounds` rounds on the shelf, through the Python interface. Return when each ended."""
    watch, limits = _Stopwatch(), {"run.rounds": rounds, "run.stop_at_target": False}
    joulefl.run("shelf", overrides={**settings, **limits}, out=out, callbacks=[watch], report=False)
    return watch.ends


def round_s(ends: Sequence[float]) -> float:
    """Return the median time of a round, without the first, which warms up, and the last, which tests."""
    return statistics.median(later - earlier for earlier, later in pairwise(ends[:-1]))


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    """Return a function's result in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_mb() -> float:
    """Return this process's peak memory, on Linux. `getrusage` would count that of its parent too."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1.024e-3


def duration(value_s: float) -> str:
    return f"{value_s:.3g} s" if value_s >= 0.9995 else f"{1e3 * value_s:.3g} ms"


def print_table(rows: Rows) -> None:
    """Print Markdown as the rows arrive. The first holds the headings."""
    for index, row in enumerate(rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
        if not index:
            print("|", " | ".join("---" for _ in row), "|")
