"""The run folder on disk: one writer at a time, and nothing deleted before its replacement exists.

Nothing here imports or runs what a folder names.
"""

import codecs
import json
import logging
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from pydantic_core import to_json

from joulefl.core.errors import InputError
from joulefl.core.files import Pieces, is_full_disk, read_toml, write_atomically
from joulefl.core.loader import MAX_FILE_BYTES, validated
from joulefl.core.metric import Metric
from joulefl.core.records import State, Vector
from joulefl.core.scenario import FORMAT, Origin, Scenario
from joulefl.core.state import checksum_matches, states_file, with_checksum
from joulefl.core.stored_scenario import require_known_format, upgraded
from joulefl.core.tables import flatten
from joulefl.server.runs.checkpoints import CHECKPOINT, Checkpoints, DamagedRunError
from joulefl.server.runs.migration import upgrade_round, upgraded_states, upgraded_summary
from joulefl.server.runs.record import Round, Summary
from joulefl.server.runs.resume import continued, require_own_checkpoint, require_same_content
from joulefl.server.runs.round_log import RoundLog
from joulefl.tasks.base import INPUTS_FILE

log = logging.getLogger(__name__)

SCENARIO, IDENTITY, ROUNDS, SUMMARY = "scenario.toml", "identity.json", "rounds.jsonl", "summary.json"
MODEL, REPORT = "model.safetensors", "report.html"
_LOCK = ".lock"


class RunFolder:
    """A run's folder. Making one checks that the run may use it. Nothing in it changes before `begin`.

    A method that fails for want of room can be called again.
    """

    def __init__(self, path: Path, asked: Scenario, resume: bool) -> None:
        self.path, self._asked, self._resume = path, asked, resume
        self.scenario = self._check()
        """The one to run: for a resume, the stored one."""
        self._lock = ExitStack()
        self._checkpoints = Checkpoints(path)
        self._log: RoundLog | None = None
        self._log_state: State | None = None

    def _check(self) -> Scenario:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, not a folder")
        names = {entry.name for entry in self.path.glob("*")} - {_LOCK, f".{SCENARIO}.part"}
        if not names:
            return self._asked
        if not (self._resume and SCENARIO in names):
            advice = "add --resume to continue that run, or " if SCENARIO in names else ""
            raise InputError(f"{self.path} is not empty: {advice}choose another folder")
        return continued(read_scenario(self.path, self._asked.origin), self._asked, self.path)

    def open(self, identity: dict[str, str]) -> dict[str, State] | None:
        """Take the folder for the task of this `identity`, and return its checkpoint if it has one."""
        self._lock.enter_context(locked(self.path, "run"))
        try:
            self._check()  # Another run may have come and gone since the first check.
            states = self.stored_states(identity)
        except BaseException:
            self.close()
            raise
        self._log_state = states and states["log"]
        return states

    def stored_states(self, identity: dict[str, str], arrays: bool = True) -> dict[str, State] | None:
        """Return the checkpoint's states, having checked that they are of this scenario and task."""
        if not self.scenario.task.accept_changes:
            require_same_content(read_identity(self.path), identity, self.path)
        if states := self._checkpoints.read(arrays):
            states = upgraded_states(states, read_rounds(self.path))
            require_own_checkpoint(states["folder"]["scenario"], self.scenario, self.path)
        elif (self.path / ROUNDS).exists() and (self.path / ROUNDS).stat().st_size:
            raise DamagedRunError(f"{self.path} cannot be resumed: it has no {CHECKPOINT}")
        return states

    def begin(self, identity: dict[str, str], bounded_log: bool = False) -> None:
        """Store what is about to run, and cut the log back to the checkpoint."""
        write_atomically(self.path / SCENARIO, self.scenario.to_toml(self.path).encode())
        write_atomically(self.path / IDENTITY, to_json(identity, indent=2) + b"\n")
        self._log = RoundLog(self.path / ROUNDS, self._log_state, bounded_log)

    def append(self, record: Round, is_last: bool) -> None:
        assert self._log is not None
        self._log.append(record, is_last)

    def describe_inputs(self, inputs: str) -> None:
        write_atomically(self.path / INPUTS_FILE, inputs.encode())

    def snapshot(self, states: dict[str, State]) -> Pieces:
        """Return the checkpoint of the states that belong to the log as it now stands."""
        assert self._log is not None
        own = {"format": FORMAT, "scenario": self.scenario.identity()}
        return states_file(states | {"folder": own, "log": self._log.state()})

    def checkpoint(self, snapshot: Pieces) -> None:
        assert self._log is not None
        self._log.sync()
        self._checkpoints.write(snapshot)

    def finish(self, summary: Summary, tensors: dict[str, NDArray[Any]] | None) -> None:
        """Write the model, unless the stored one stays, and then the summary."""
        if tensors is not None:
            write_atomically(self.path / MODEL, with_checksum(tensors))
        write_atomically(self.path / SUMMARY, to_json(summary, indent=2, inf_nan_mode="null") + b"\n")

    def discard(self) -> None:
        """Take back what `begin` and the first checkpoint wrote, unless the folder holds any work."""
        if self._log is not None and not (self._resume or self._log.size):
            self._log.close()
            for name in (CHECKPOINT, ROUNDS, IDENTITY, SCENARIO):
                (self.path / name).unlink(missing_ok=True)

    def close(self) -> None:
        if self._log is not None:
            self._log.close()
        self._lock.close()


def locked(folder: Path, holder: str) -> AbstractContextManager[object]:
    """Make a folder and lock it, until the context ends. `holder` names what else might be using it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(folder / _LOCK, blocking=False, thread_local=False).acquire()
    except Timeout:
        raise InputError(f"{folder} is in use by another {holder}: choose another folder") from None
    except OSError as error:
        if is_full_disk(error):
            raise
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None


def default_folder(source: str, scenario: Scenario, resume: bool) -> Path:
    """Return the folder under runs/ for a command that names none: a new one, or the one to resume."""
    return latest_folder(Path("runs"), scenario) if resume else new_folder(Path("runs"), Path(source).stem)


def new_folder(parent: Path, label: str) -> Path:
    """Return a path under `parent`, named by the label and the time. Runs that start together differ too."""
    return parent / f"{label}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def latest_folder(parent: Path, scenario: Scenario) -> Path:
    """Return the folder under `parent` in which this scenario was last run, if possible to these targets."""
    files = sorted(parent.glob(f"*/{SCENARIO}"), key=lambda file: file.stat().st_mtime, reverse=True)
    for same_targets in (True, False):
        for folder in (file.parent for file in files):
            with suppress(InputError):
                continued(read_scenario(folder, scenario.origin), scenario, folder, same_targets)
                return folder
    raise InputError(f"{parent} holds no run of this scenario to resume: name its folder with --out")


def read_scenario(folder: Path, like: Origin | None = None) -> Scenario:
    """Return a run's settings. No other file is opened. Format 1 is taken to have started `like` this."""
    path = folder / SCENARIO
    if not path.is_file():
        raise InputError(f"{folder} is not a run folder: it has no {SCENARIO}")
    try:
        stored = flatten(read_toml(path, "scenario file", MAX_FILE_BYTES))
    except ValueError as error:
        raise DamagedRunError(f"{path} is damaged: {error}") from None
    stored.pop("devices.profile", None)
    settings, origin = upgraded(stored, path, like)
    return validated(settings, path).with_origin(origin)


def read_identity(folder: Path) -> dict[str, str]:
    """Return the digests of a run's task and files. Format 1 kept none."""
    path = folder / IDENTITY
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, str]) if path.exists() else {}
    except ValueError:
        raise DamagedRunError(f"{path} is damaged: delete it, and the task is taken on trust") from None


def read_summary(folder: Path) -> Summary | None:
    """Return the summary of a run's last finish, or None. It stays while the run is being extended."""
    summary = _stored_summary(folder)
    if summary is None or summary["format"] > 1 or "parts_j" in summary:
        return summary
    try:
        return upgraded_summary(summary, read_scenario(folder), read_rounds(folder))
    except (KeyError, TypeError):
        raise _damaged(folder / SUMMARY) from None


def _damaged(path: Path) -> InputError:
    return DamagedRunError(f"{path} is missing or damaged: --resume writes it again")


def _stored_summary(folder: Path) -> Summary | None:
    path = folder / SUMMARY
    if not path.exists():
        return None
    try:
        summary: Summary = json.loads(path.read_bytes())
        require_known_format(path, summary["format"])
        int(summary["rounds"])
    except InputError:
        raise
    except (ValueError, KeyError, TypeError):
        raise _damaged(path) from None
    return summary


def is_finished(folder: Path) -> bool:
    """Return whether a run has a sound summary, and has played no round since."""
    summary = None
    with suppress(DamagedRunError):
        summary = _stored_summary(folder)
        if summary and (states := Checkpoints(folder).read(arrays=False)):
            return bool(states["totals"]["rounds"] <= summary["rounds"])
    return summary is not None


def model_path(folder: Path) -> Path | None:
    """Return the file of the model that was scored, once it is checked, or None if the run never finished."""
    path = folder / MODEL
    if not (summary := _stored_summary(folder)):
        return None
    matches = path.is_file() and checksum_matches(path)
    if matches is False or (matches is None and summary["format"] > 1):
        raise _damaged(path)
    return path


def read_metric(folder: Path) -> Metric | None:
    """Return what a run is scored by, without running its task. Format 1 did not store it."""
    with suppress(DamagedRunError):
        if (states := Checkpoints(folder).read(arrays=False)) and "metric" in states:
            return Metric(**states["metric"])
    return None


def read_scored_values(folder: Path) -> tuple[Vector, int]:
    """Return a checkpoint's model and its steps: the latest, unless an earlier one scored better."""
    states = Checkpoints(folder).read()
    if states is None:
        raise InputError(f"{folder} holds no model yet: it has no {CHECKPOINT}")
    model, evaluator, kept = states["model"], states.get("evaluator"), states.get("kept")
    if (
        evaluator
        and kept
        and (evaluator["stopped"] or kept["steps"] < evaluator["schedule"]["scored_rounds"])
    ):
        return np.concatenate([kept["weights"], kept["buffers"]]), kept["steps"]
    return np.concatenate([model["average"], model["buffers"]]), model["steps"]


def read_rounds(folder: Path) -> Iterator[Round]:
    """Yield the rounds of a run's log, except lines that a crash cut short or left zeros in."""
    path, decode = folder / ROUNDS, msgspec.json.Decoder(Round).decode
    if not path.is_file():
        raise InputError(f"{folder} is not a run folder: it has no {ROUNDS}")
    local_steps = 0
    with path.open("rb", buffering=1 << 20) as file:
        for number, text in enumerate(file, 1):
            try:
                record = decode(text.removeprefix(codecs.BOM_UTF8))
            except ValueError as error:
                if b"\0" in text:
                    log.warning("%s: line %d is damaged, and its rounds are left out", path, number)
                elif text.endswith(b"\n") and not text.isspace():
                    raise InputError(f"{path}, line {number}: not a round of a run. {error}") from None
                continue
            if not record.parts_j:
                local_steps = local_steps or read_scenario(folder).task.local_steps or 1
                upgrade_round(record, local_steps)
            yield record


def read_lines(folder: Path) -> list[dict[str, Any]]:
    """Return the whole log as plain dictionaries."""
    return list(map(msgspec.to_builtins, read_rounds(folder)))
