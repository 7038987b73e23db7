"""Where parallel work runs: in this process, in worker processes, or on a Ray cluster."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from joulefl.core.errors import InputError, JouleflError

Item = TypeVar("Item")
Value = TypeVar("Value")

#: Each run gets one thread: runs in parallel use the cores better than threads inside a run do.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


@dataclass(frozen=True)
class Workers:
    """Processes that live as long as `open_workers` is open, and so import torch only once."""

    submit: Callable[..., Future[Any]] | None
    """None stands for this process."""
    remote: bool = False
    """Whether they may be on machines that do not see this one's files."""

    def each(self, function: Callable[[Item], Value], items: Sequence[Item]) -> Iterator[tuple[int, Value]]:
        """Yield the index of each item with its result, in the order in which they finish."""
        if self.submit is None:
            yield from enumerate(map(function, items))
            return
        indices = {self.submit(function, item): index for index, item in enumerate(items)}
        try:
            for future in as_completed(indices):
                yield indices.pop(future), future.result()
        except BrokenExecutor as error:
            raise JouleflError("a worker was killed, perhaps for want of memory: try fewer --jobs") from error


@contextmanager
def open_workers(most: int, jobs: int | None = None, ray: str | None = None) -> Iterator[Workers]:
    """Start `jobs` workers (default: one for each core, never above `most`), or join the cluster at `ray`.

    Leaving the context ends all work at once, so that Ctrl-C does.
    """
    if jobs is not None and jobs < 1:
        raise InputError(f"--jobs {jobs}: should be 1 or more")
    if jobs is not None and ray is not None:
        raise InputError("--jobs and --ray exclude each other: Ray runs one job on each core of its cluster")
    if ray is not None:
        with _ray_workers(ray) as workers:
            yield workers
        return

    import loky

    count = min(most, jobs or loky.cpu_count())
    if count <= 1:
        yield Workers(None)
        return
    pool = loky.ProcessPoolExecutor(
        count, initializer=_start_worker, initargs=(os.getpid(),), env=_ONE_THREAD
    )
    try:
        yield Workers(pool.submit)
    finally:
        pool.shutdown(kill_workers=True)


def _start_worker(parent: int) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it even if it is killed."""

    def follow() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":  # There, a virtual environment's launcher stands between the two.
        threading.Thread(target=follow, daemon=True).start()


@contextmanager
def _ray_workers(address: str) -> Iterator[Workers]:
    try:
        import ray
    except ImportError:
        raise InputError("--ray needs an extra: in the checkout, pip install '.[ray]'") from None
    if address in ("", "local"):
        raise InputError("--ray takes the address of a running cluster, or auto. On one machine, use --jobs")
    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"--ray {address}: {error}") from None

    @ray.remote(num_cpus=1)  # Ray sets OMP_NUM_THREADS to match.
    def call(function: Callable[[Any], Any], item: Any) -> Any:
        return function(item)

    try:
        yield Workers(lambda function, item: call.remote(function, item).future(), remote=True)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        raise cause if isinstance(cause, JouleflError) else JouleflError(f"Ray: {error}") from None
    finally:
        ray.shutdown()
