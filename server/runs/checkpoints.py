"""A run's two newest checkpoints: when to write the next, and which to trust."""

import logging
from pathlib import Path

from safetensors import SafetensorError

from joulefl.core.errors import InputError
from joulefl.core.files import Pieces, write_atomically
from joulefl.core.records import State
from joulefl.core.state import checksum_matches, read_states
from joulefl.core.stored_scenario import require_known_format

log = logging.getLogger(__name__)

CHECKPOINT, PREVIOUS = "checkpoint.safetensors", "checkpoint-previous.safetensors"
_LEAST_INTERVAL_S, _SHARE_AT_RISK = 5.0, 0.1
_BYTES_PER_S = 1e9 / 86_400  # 1 GB a day
_MOST_SHARE_OF_TIME = 0.05


class DamagedRunError(InputError):
    """A file that a run needs is damaged, or gone."""


def interval_s(age_s: float, size_bytes: int, writing_s: float) -> float:
    """Return the time until the next checkpoint, so that its cost is in proportion to the work at risk.

    It is a tenth of the run's age, until the run writes only 1 GB a day. It is at least 5 s, and long enough
    that writing takes a twentieth of the time.

    >>> [round(interval_s(age_s, 2_200_000, 0.01)) for age_s in (0, 600, 86_400)]
    [5, 60, 190]
    """
    by_size_s = min(_SHARE_AT_RISK * age_s, size_bytes / _BYTES_PER_S)
    return max(_LEAST_INTERVAL_S, by_size_s, writing_s / _MOST_SHARE_OF_TIME)


class Checkpoints:
    """The checkpoints in one folder."""

    def __init__(self, folder: Path) -> None:
        self._newest, self._previous = folder / CHECKPOINT, folder / PREVIOUS
        self._newest_is_damaged = False

    def read(self, arrays: bool = True) -> dict[str, State] | None:
        """Return the newest sound states as they were stored, or None if there never were any."""
        paths = [path for path in (self._newest, self._previous) if path.exists()]
        for path in paths:
            if states := _sound_states(path, arrays):
                self._newest_is_damaged = path != paths[0]
                if self._newest_is_damaged and arrays:
                    log.warning("%s is damaged: using the checkpoint before it", self._newest)
                return states
        if paths:
            raise DamagedRunError(f"{paths[0]} is damaged, and there is no sound checkpoint before it")
        return None

    def write(self, data: Pieces) -> None:
        """Store a new checkpoint. The newest becomes the previous one, unless it is damaged."""
        write_atomically(self._newest, data, old=None if self._newest_is_damaged else self._previous)
        self._newest_is_damaged = False


def _sound_states(path: Path, arrays: bool) -> dict[str, State] | None:
    try:
        if (matches := checksum_matches(path)) is False:
            return None
        states = read_states(path, arrays)
        number = int(states["folder"]["format"])
    except (SafetensorError, KeyError, TypeError, ValueError):
        return None
    require_known_format(path, number)
    return states if matches or number == 1 else None  # Format 1 had no checksum.
