"""Write `rounds.jsonl`, and bring it back in line with a checkpoint."""

import logging
import os
import re
from pathlib import Path

from joulefl.core.files import naming_errors
from joulefl.core.records import State

log = logging.getLogger(__name__)

#: A checkpoint holds this much of the log's end, and so can mend a log that lost it.
_TAIL_BYTES = 16_384
_NUMBER = re.compile(rb'"round": *(\d+).*}\s*$')


class RoundLog:
    """The open log. A write that fails can be repeated."""

    def __init__(self, path: Path, state: State | None) -> None:
        """Open the log as it was when `state` was taken, as far as it still can be."""
        self._path = path
        path.touch()
        self._file = path.open("r+b", buffering=0)
        self.size, self._round = 0, state["round"] if state else 0
        try:
            if state and not self._mend(state["bytes"], state["tail"].encode("latin-1")):
                self.size = self._whole_lines()
            self._file.truncate(self.size)
        except BaseException:
            self.close()
            raise

    def _mend(self, size: int, tail: bytes) -> bool:
        """Return whether the log is as long as it was, once any missing part of its tail is put back."""
        start = size - len(tail)
        self._file.seek(start)
        found = self._file.read(len(tail)).rstrip(b"\0")  # A power cut can leave zeros.
        if self._path.stat().st_size < start or not tail.startswith(found):
            return False
        self.size = start + len(found)
        self.append(tail[len(found) :], self._round)
        return True

    def _whole_lines(self) -> int:
        """Return the size of a cut or edited log's whole lines, up to the checkpoint's round."""
        size = end = last = 0
        with self._path.open("rb") as file:
            for line in file:
                end += len(line)
                if line.endswith(b"\n") and (match := _NUMBER.search(line)):
                    if int(match[1]) > self._round:
                        break
                    size, last = end, int(match[1])
        if last < self._round:
            log.warning(
                "%s has lost rounds %d to %d. The summary still counts them",
                self._path,
                last + 1,
                self._round,
            )
        return size

    def append(self, line: bytes, round_number: int) -> None:
        with naming_errors(self._path):
            self._file.seek(self.size)
            written = 0
            while written < len(line):
                written += self._file.write(line[written:])
        self.size, self._round = self.size + len(line), round_number

    def state(self) -> State:
        self._file.seek(max(self.size - _TAIL_BYTES, 0))
        tail = self._file.read(min(self.size, _TAIL_BYTES))
        return {"bytes": self.size, "round": self._round, "tail": tail.decode("latin-1")}

    def sync(self) -> None:
        with naming_errors(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
