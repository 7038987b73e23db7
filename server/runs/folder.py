"""The run folder on disk: one writer at a time, atomic files, and a log that a resume can cut back."""

import codecs
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any

import msgspec
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from pydantic_core import to_json
from safetensors import SafetensorError
from safetensors.numpy import save

from joulefl.core.errors import InputError
from joulefl.core.files import naming_errors, write_atomically
from joulefl.core.loader import flatten, load_scenario
from joulefl.core.records import State
from joulefl.core.scenario import Scenario
from joulefl.core.state import read_states, states_to_bytes
from joulefl.server.runs.record import Round, Summary

#: The format of the run folder and of its checkpoint.
FORMAT = 1
SCENARIO, ROUNDS, SUMMARY = "scenario.toml", "rounds.jsonl", "summary.json"
MODEL, CHECKPOINT, REPORT = "model.safetensors", "checkpoint.safetensors", "report.html"
_LOCK = ".lock"


class RunFolder:
    """A run's folder. Making one checks that the run may use it, and writes nothing."""

    def __init__(self, path: Path, scenario: Scenario, resume: bool) -> None:
        self.path, self._scenario, self._resume = path, scenario, resume
        self._lock = FileLock(path / _LOCK, blocking=False, thread_local=False)
        self._log: IO[bytes] | None = None
        self._check()

    def _check(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, not a folder")
        names = {entry.name for entry in self.path.glob("*")} - {_LOCK, f".{SCENARIO}.part"}
        if names and not (self._resume and SCENARIO in names):
            advice = "add --resume to continue that run, or " if SCENARIO in names else ""
            raise InputError(f"{self.path} is not empty: {advice}choose another folder")
        if names:
            self._require_same(read_scenario(self.path).identity())

    def _require_same(self, identity: dict[str, Any]) -> None:
        stored, asked = flatten(identity), flatten(self._scenario.identity())
        for key in sorted(stored.keys() & asked.keys()):
            if stored[key] != asked[key]:
                raise InputError(
                    f"{self.path} holds a run of another scenario: "
                    f"its {key} is {stored[key]}, not {asked[key]}"
                )

    def open(self) -> dict[str, State] | None:
        """Take the folder, and return its checkpoint if it has one. The log is cut back to that point."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(f"{self.path} is in use by another run: choose another folder") from None
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}") from None
        try:
            self._check()  # Another run may have come and gone since the first check.
            states = self._read_checkpoint() if (self.path / CHECKPOINT).exists() else None
            log = self.path / ROUNDS
            size, kept = (
                log.stat().st_size if log.exists() else 0,
                states["folder"]["log_bytes"] if states else 0,
            )
            if size and not states:
                raise InputError(f"{self.path} cannot be resumed: it has no {CHECKPOINT}")
            if size < kept:
                raise InputError(f"{log} is shorter than its checkpoint says: it was cut or edited")
            write_atomically(self.path / SCENARIO, self._scenario.to_toml().encode())
            self._log = log.open("ab")
            self._log.truncate(kept)
            self._log.seek(kept)
        except BaseException:
            self.close()
            raise
        return states

    def _read_checkpoint(self) -> dict[str, State]:
        path = self.path / CHECKPOINT
        try:
            states = read_states(path)
            _require_known_format(path, states["folder"]["format"])
            self._require_same(states["folder"]["scenario"])
        except (SafetensorError, KeyError, TypeError, json.JSONDecodeError):
            raise InputError(f"{path} is damaged, or is not a joulefl checkpoint") from None
        return states

    def append(self, record: Round) -> None:
        assert self._log is not None
        with naming_errors(self._log.name):
            self._log.write(msgspec.json.encode(record) + b"\n")
            self._log.flush()

    def checkpoint(self, states: dict[str, State]) -> None:
        """Store the state that belongs to the log as it now stands."""
        assert self._log is not None
        with naming_errors(self._log.name):
            os.fsync(self._log.fileno())
        own = {"format": FORMAT, "log_bytes": self._log.tell(), "scenario": self._scenario.identity()}
        write_atomically(self.path / CHECKPOINT, states_to_bytes(states | {"folder": own}))

    def mark_unfinished(self) -> None:
        (self.path / SUMMARY).unlink(missing_ok=True)

    def finish(self, summary: Summary, tensors: dict[str, NDArray[Any]]) -> None:
        """Write the model, then the summary, whose presence says that the run is whole."""
        write_atomically(self.path / MODEL, save(tensors))
        write_atomically(self.path / SUMMARY, to_json(summary, indent=2, inf_nan_mode="null") + b"\n")

    def close(self) -> None:
        if self._log is not None:
            with suppress(OSError):  # Every line was flushed, so this only repeats the error of a full disk.
                self._log.close()
        self._lock.release()


def new_folder(parent: Path, label: str) -> Path:
    """Return a path under `parent`, named by the label and the time. Runs that start together differ too."""
    return parent / f"{label}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def latest_folder(parent: Path, scenario: Scenario) -> Path:
    """Return the folder under `parent` in which this scenario was last run."""
    for file in sorted(parent.glob(f"*/{SCENARIO}"), key=lambda file: file.stat().st_mtime, reverse=True):
        with suppress(InputError):
            return RunFolder(file.parent, scenario, resume=True).path
    raise InputError(f"{parent} holds no run of this scenario to resume: name its folder with --out")


def _require_known_format(path: Path, number: int) -> None:
    if number > FORMAT:
        raise InputError(f"{path} has format {number}, from a newer joulefl: upgrade to open it")


def read_scenario(folder: Path) -> Scenario:
    if not (folder / SCENARIO).is_file():
        raise InputError(f"{folder} is not a run folder: it has no {SCENARIO}")
    return load_scenario(folder / SCENARIO)


def read_summary(folder: Path) -> Summary | None:
    """Return a run's summary, or None if the run has not finished."""
    path = folder / SUMMARY
    if not path.exists():
        return None
    try:
        summary: Summary = json.loads(path.read_bytes())
        _require_known_format(path, summary["format"])
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        raise InputError(f"{path} is damaged: `joulefl run --resume` writes it again") from None
    return summary


def read_rounds(folder: Path) -> Iterator[Round]:
    """Yield the rounds of a run's log, without a last line that a crash cut short."""
    path, decode = folder / ROUNDS, msgspec.json.Decoder(Round).decode
    if not path.is_file():
        raise InputError(f"{folder} is not a run folder: it has no {ROUNDS}")
    with path.open("rb", buffering=1 << 20) as file:
        for number, text in enumerate(file, 1):
            try:
                if not text.isspace():
                    yield decode(text.removeprefix(codecs.BOM_UTF8))
            except ValueError as error:
                if text.endswith(b"\n"):
                    raise InputError(f"{path}, line {number}: not a round of a run. {error}") from None


def read_lines(folder: Path) -> list[dict[str, Any]]:
    """Return the whole log as plain dictionaries."""
    return list(map(msgspec.to_builtins, read_rounds(folder)))
