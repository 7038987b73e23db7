"""Write `rounds.jsonl`, and bring it back in line with a checkpoint."""

import logging
import os
import re
from pathlib import Path

import msgspec

from joulefl.core.files import naming_errors
from joulefl.core.records import State
from joulefl.server.runs.record import Round, Unlogged

log = logging.getLogger(__name__)

#: A checkpoint holds this much of the log's end, and so can mend a log that lost it.
_TAIL_BYTES = 16_384
#: From this size on, a bounded log keeps every second round, and half as many after each further step.
_THIN_FROM_BYTES, _THIN_STEP_BYTES = 256_000_000, 16_000_000
_NUMBER = re.compile(rb'"round": *(\d+).*}\s*$')


class RoundLog:
    """The open log. A write that fails can be repeated.

    One that is `bounded` grows only with the logarithm of the rounds. A line then has, as `unlogged`, the
    sums of the rounds left out before it.
    """

    def __init__(self, path: Path, state: State | None, bounded: bool) -> None:
        """Open the log as it was when `state` was taken, as far as it still can be."""
        self._path, self._bounded = path, bounded
        self._unlogged = msgspec.convert((state or {}).get("unlogged"), Unlogged | None)
        self._scored_round = 0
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
        self._write(tail[len(found) :])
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
        if last < self._round - (self._unlogged.rounds if self._unlogged else 0):
            message = "%s has lost rounds %d to %d. The summary still counts them"
            log.warning(message, self._path, last + 1, self._round)
        return size

    def append(self, record: Round, is_last: bool) -> None:
        before = self._unlogged or Unlogged(0, 0.0, {})
        halvings = (self.size - _THIN_FROM_BYTES) // _THIN_STEP_BYTES + 1
        stride = 2**halvings if self._bounded and halvings > 0 else 1
        new_score = record.score is not None and record.round - self._scored_round >= stride
        if is_last or new_score or before.rounds + 1 >= stride:
            line = msgspec.structs.replace(record, unlogged=before) if before.rounds else record
            self._write(msgspec.json.encode(line) + b"\n")
            self._unlogged = None
            self._scored_round = self._scored_round if record.score is None else record.round
        else:
            parts_j = {part: before.parts_j.get(part, 0.0) + j for part, j in record.parts_j.items()}
            self._unlogged = Unlogged(before.rounds + 1, before.energy_j + record.energy_j, parts_j)
        self._round = record.round

    def _write(self, line: bytes) -> None:
        with naming_errors(self._path):
            self._file.seek(self.size)
            written = 0
            while written < len(line):
                written += self._file.write(line[written:])
        self.size += len(line)

    def state(self) -> State:
        self._file.seek(max(self.size - _TAIL_BYTES, 0))
        tail = self._file.read(min(self.size, _TAIL_BYTES))
        place = {"bytes": self.size, "round": self._round, "tail": tail.decode("latin-1")}
        return place | {"unlogged": msgspec.to_builtins(self._unlogged)}

    def sync(self) -> None:
        with naming_errors(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
