"""Many runs in parallel. Finished ones are kept, and unfinished ones resumed."""

import logging
import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from joulefl.core.errors import JouleflError
from joulefl.core.files import write_atomically
from joulefl.core.scenario import Scenario
from joulefl.lab.workers import Workers, open_workers
from joulefl.server.runs import folder as run_folder
from joulefl.server.runs.checkpoints import CHECKPOINT, PREVIOUS
from joulefl.server.runs.record import Summary
from joulefl.server.runs.resume import OtherRunError, continued, require_same_content, run_identity
from joulefl.tasks import make_trainer
from joulefl.tasks.base import INPUTS_FILE

if TYPE_CHECKING:
    from joulefl.lab.simulation import Result

log = logging.getLogger(__name__)

#: A scenario, and the folder to run it in. With None, nothing is written.
Run = tuple[Scenario, Path | None]
Extract = Callable[["Result"], Any]
_Files = dict[str, bytes]


def run_many(
    runs: Sequence[Run], *, jobs: int | None = None, ray: str | None = None, extract: Extract | None = None
) -> list[Any]:
    """Return each run's summary, in the order given.

    Args:
        jobs: Worker processes. The default is one for each core; 1 stays in this process.
        ray: The address of a Ray cluster to use in their place.
        extract: Called in the worker on each `Result`. What it returns takes the summary's place.
    """
    with open_workers(len(runs), jobs, ray) as workers:
        return run_on(workers, runs, extract)


def as_stored(scenario: Scenario, folder: Path) -> Scenario:
    """Return the scenario under the settings of the run in `folder`. One of another scenario is refused."""
    run_folder.RunFolder(folder, scenario, resume=True)  # Refuses a folder that holds something else.
    if not (folder / run_folder.SCENARIO).exists():
        return scenario
    stored = run_folder.read_scenario(folder, scenario.origin)
    scenario = continued(stored, scenario, folder, same_targets=True)
    was, now = stored.run, scenario.run
    if _most_rounds(scenario) < _most_rounds(stored) or now.stop_at_target != was.stop_at_target:
        raise OtherRunError(
            f"{folder} holds a run of another scenario: its run.rounds is {was.rounds} "
            f"and its run.stop_at_target is {was.stop_at_target}"
        )
    return scenario


def _most_rounds(scenario: Scenario) -> float:
    return scenario.run.rounds or math.inf


def kept_summary(scenario: Scenario, folder: Path) -> Summary | None:
    """Return the summary in a folder if it needs no more work. More rounds extend a run that they ended."""
    most_rounds = _most_rounds(as_stored(scenario, folder))
    if not run_folder.is_finished(folder):
        return None
    summary = run_folder.read_summary(folder)
    assert summary is not None
    return None if summary["stopped"] == "rounds" and summary["rounds"] < most_rounds else summary


def require_same_tasks(workers: Workers, runs: Sequence[Run]) -> None:
    """Refuse the folders whose task, data, plug-ins or trace were not what the runs name now.

    Loading a task is slow, so runs that differ only in their seeds are checked against one load.
    """
    alike: dict[str, list[tuple[Scenario, Path]]] = {}
    for scenario, folder in runs:
        if folder and (folder / run_folder.SCENARIO).exists() and not scenario.task.accept_changes:
            stored = as_stored(scenario, folder)
            if run_folder.read_identity(folder):
                without_seed = stored.model_dump_json(exclude={"run": {"seed"}})
                alike.setdefault(without_seed, []).append((stored, folder))
            else:
                _require_same_data_dir(stored, folder)
    groups = list(alike.values())
    loaded = [scenario for (scenario, _), *_ in groups]
    for index, identity in workers.each(_identity, loaded):
        for scenario, folder in groups[index]:
            stored_identity = run_folder.read_identity(folder)
            if scenario.run.seed != loaded[index].run.seed:
                stored_identity.pop("weights", None)  # The initial weights depend on the seed.
            require_same_content(stored_identity, identity, folder, may_grow=False)


def _identity(scenario: Scenario) -> dict[str, str]:
    return run_identity(scenario, make_trainer(scenario).identity)


def _require_same_data_dir(scenario: Scenario, folder: Path) -> None:
    """Format 1 kept no digest of its data. Another folder is taken for the same only if the first is gone."""
    was, now = run_folder.read_scenario(folder).task.data_dir, scenario.task.data_dir
    if was != now and (was is None or Path(was).exists()):
        raise OtherRunError(f"{folder} holds a run on other data: its task.data_dir is {was}, not {now}")


def run_on(
    workers: Workers, runs: Sequence[Run], extract: Extract | None = None, checked: bool = False
) -> list[Any]:
    """Do `run_many` on workers that are open. A run that fails in a folder does not stop the others.

    With `checked`, the caller has called `require_same_tasks`.
    """
    if not checked:
        require_same_tasks(workers, runs)
    results: list[Any] = [folder and kept_summary(scenario, folder) for scenario, folder in runs]
    left = [index for index, summary in enumerate(results) if extract or not summary]
    if len(left) < len(runs):
        log.info("Keeping %d finished runs of %d", len(runs) - len(left), len(runs))
    errors = []
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Runs", total=len(left))
        jobs = [_Job.of(*runs[index], workers.remote) for index in left]
        for position, (value, files) in workers.each(partial(_work, extract=extract), jobs):
            index, folder = left[position], jobs[position].folder
            if folder and files:
                _unpack(files, folder)
            if isinstance(value, _Failure):
                errors.append(f"{folder}: {value.reason}")
            results[index] = value
            progress.advance(bar)
    if errors:
        raise JouleflError(f"{len(errors)} of {len(runs)} runs failed. The first was {min(errors)}")
    return results


@dataclass(frozen=True)
class _Job:
    scenario: Scenario
    folder: Path | None
    files: _Files | None
    """The folder's content, for a worker that cannot see it."""

    @classmethod
    def of(cls, scenario: Scenario, folder: Path | None, remote: bool) -> "_Job":
        return cls(scenario, folder, _pack(folder) if folder and remote else None)


@dataclass(frozen=True)
class _Failure:
    reason: str


def _work(job: _Job, extract: Extract | None) -> tuple[Any, _Files | None]:
    if job.files is None:
        return _run(job.scenario, job.folder, extract), None
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "run"
        _unpack(job.files, folder)
        return _run(job.scenario, folder, extract), _pack(folder)


def _run(scenario: Scenario, folder: Path | None, extract: Extract | None) -> Any:
    from joulefl.lab.simulation import run

    try:
        result = run(scenario, out=folder, resume=folder is not None, report=False)
    except Exception as error:
        if folder is None or isinstance(error, OSError):  # A full disk would fail every run.
            raise
        return _Failure(str(error) if isinstance(error, JouleflError) else repr(error))
    return extract(result) if extract else result.summary


#: A run's files, in an order that leaves a folder fit to resume wherever writing them over it stops.
_NAMES = (
    run_folder.SCENARIO,
    run_folder.IDENTITY,
    INPUTS_FILE,
    run_folder.ROUNDS,
    PREVIOUS,
    CHECKPOINT,
    run_folder.MODEL,
    run_folder.SUMMARY,
)


def _pack(folder: Path) -> _Files:
    return {name: (folder / name).read_bytes() for name in _NAMES if (folder / name).exists()}


def _unpack(files: _Files, folder: Path) -> None:
    """Write files into a run's folder. A new folder appears whole or not at all."""
    target = folder if folder.exists() else folder.with_name(f".{folder.name}.part")
    target.mkdir(parents=True, exist_ok=True)
    for name in _NAMES:
        if name in files:
            write_atomically(target / name, files[name])
    if target != folder:
        target.rename(folder)
