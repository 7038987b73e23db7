"""Keep a run's folder up to date as it goes: what is written when, and what a full disk does."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from numpy.typing import NDArray

from joulefl.core.errors import InputError
from joulefl.core.files import Pieces, is_full_disk
from joulefl.core.records import State
from joulefl.server.runs.checkpoints import interval_s
from joulefl.server.runs.folder import RunFolder, model_path, read_summary
from joulefl.server.runs.record import Round, Summary

log = logging.getLogger(__name__)

Value = TypeVar("Value")
_RETRY_S = 1.0
#: Between checkpoints, one is held in memory this often if it is this small. A stop by signal writes it.
_SNAPSHOT_EVERY_S, _MOST_SNAPSHOT_BYTES = 2.0, 32_000_000


def until_there_is_room(write: Callable[..., Value], *arguments: Any) -> Value:
    """Call `write`, and again every second for as long as the disk is full."""
    waited = False
    while True:
        try:
            value = write(*arguments)
        except OSError as error:
            if not is_full_disk(error):
                raise
            if not waited:
                log.warning("%s: %s. The run waits until there is room", error.filename, error.strerror)
            waited = True
            time.sleep(_RETRY_S)
        else:
            if waited:
                log.warning("There is room again: the run goes on")
            return value


class Recorder:
    """Writes one run to its folder. For a `deployed` server it waits out a full disk, and bounds the log."""

    def __init__(
        self,
        folder: RunFolder,
        identity: dict[str, str],
        state: Callable[[], dict[str, State]],
        deployed: bool,
    ) -> None:
        self._folder, self._identity, self._state, self._deployed = folder, identity, state, deployed
        self._began_s = self._checkpoint_due_s = self._snapshot_due_s = time.monotonic()
        self._unwritten: Pieces | None = None
        self._inputs = ""

    def _write(self, write: Callable[..., Value], *arguments: Any) -> Value:
        return until_there_is_room(write, *arguments) if self._deployed else write(*arguments)

    def open(self) -> dict[str, State] | None:
        """Take the folder, and return its checkpoint."""
        return self._write(self._folder.open, self._identity)

    def stored_result(self, rounds: int) -> Summary | None:
        """Return the folder's summary, if it and the model are sound and from after this many rounds."""
        with suppress(InputError):
            summary = read_summary(self._folder.path)
            if summary and summary["rounds"] == rounds and model_path(self._folder.path):
                return summary
        return None

    def begin(self) -> None:
        self._write(self._folder.begin, self._identity, self._deployed)
        self.checkpoint()

    def add(self, record: Round, is_last: bool, inputs: str) -> None:
        """Log a round. `inputs` describes the model's inputs, once they are known."""
        self._write(self._folder.append, record, is_last)
        if inputs and inputs != self._inputs:
            self._write(self._folder.describe_inputs, inputs)
            self._inputs = inputs
        if (now := time.monotonic()) >= self._checkpoint_due_s:
            self.checkpoint()
        elif now >= self._snapshot_due_s:
            self._unwritten = [b"".join(self._folder.snapshot(self._state()))]  # A copy: the run goes on.
            self._snapshot_due_s = now + _SNAPSHOT_EVERY_S

    def checkpoint(self) -> None:
        began, snapshot = time.monotonic(), self._folder.snapshot(self._state())
        self._unwritten, packing_s = snapshot, time.monotonic() - began

        def write() -> float:
            start = time.monotonic()
            self._folder.checkpoint(snapshot)
            return time.monotonic() - start

        writing_s = packing_s + self._write(write)
        self._unwritten, now = None, time.monotonic()
        every_s, size_bytes = self._folder.scenario.run.checkpoint_every_s, sum(map(len, snapshot))
        if every_s is None:
            every_s = interval_s(now - self._began_s, size_bytes, writing_s)
        self._checkpoint_due_s = now + every_s
        self._snapshot_due_s = now + (_SNAPSHOT_EVERY_S if size_bytes <= _MOST_SNAPSHOT_BYTES else every_s)

    def finish(self, summary: Summary, tensors: dict[str, NDArray[Any]] | None) -> None:
        """Write the result. Both checkpoints hold the run's end, so that damage to one rewinds nothing."""
        self.checkpoint()
        self.checkpoint()
        self._write(self._folder.finish, summary, tensors)

    def close(self, refused: bool) -> None:
        """Give the folder up, keeping what a run that was interrupted had done since its last checkpoint.

        A new run whose input is `refused` before its first round ends leaves it free for the next try.
        """
        try:
            if refused:
                self._folder.discard()
            if self._unwritten is not None:
                with suppress(OSError):
                    self._folder.checkpoint(self._unwritten)
        finally:
            self._folder.close()
