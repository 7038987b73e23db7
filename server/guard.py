"""Bound what any one reply can do to the model, and name a device that keeps being unlike the rest.

It guards against faults, such as a glitching sensor. A device that lies can stay within the bounds.
"""

import logging
from collections.abc import Sequence

import numpy as np

from joulefl.core.records import Bools, State

log = logging.getLogger(__name__)

#: The sizes of a reply: the root mean square of its losses; the norm of its gradient, or of what its
#: orthogonalised local steps changed; and that of the buffers' change.
LOSS, GRADIENT, CHANGE, BUFFERS = range(4)
#: A change is cut to this many times the peers' recent ones.
_MOST = 4.0
#: A size this many times the peers' largest ever is a fault. Such a reply shrinks to `_LEFT` of theirs: it is
#: not dropped, so that data which is merely new is still learned, and then stops being a fault.
_FAULT, _LEFT = 10.0, 0.25
#: What a device's recent size keeps of itself at each reply. It is a peak, since at small batches the rare
#: large gradients are the ones that teach.
_RECENT = 0.9
#: Strikes fade by this at each reply, and a device is named at `_NAMED`.
_FADING, _NAMED = 0.9, 2.5
#: The good replies in a row that clear a device the first time: after failures, and after faulty sizes.
_CLEARING_FAILED, _CLEARING_UNLIKE = 3, 20


class Guard:
    """Holds each size of a reply against the median of the other devices' own."""

    def __init__(self, names: Sequence[str], enabled: bool) -> None:
        self._names, self._enabled = names, enabled
        self._recent, self._largest = np.full((2, 4, len(names)), np.nan)
        self._strikes, self._good_needed, self._good_in_a_row, self._times_named = np.zeros((4, len(names)))

    @property
    def suspects(self) -> Bools:
        return self._good_needed > 0

    @property
    def suspect_names(self) -> list[str]:
        return [self._names[device] for device in np.flatnonzero(self.suspects).tolist()]

    def introduce(self, device: int, kind: int, size: float) -> None:
        """Let a device's first reply serve the others as a peer, even in the round that it comes in."""
        if np.isnan(self._largest[kind, device]):
            self._recent[kind, device] = self._largest[kind, device] = size

    def is_fault(self, device: int, kind: int, size: float) -> bool:
        """Judge a size, and take note of it."""
        if not self._enabled:
            return False
        self.introduce(device, kind, size)
        largest = _among_peers(self._largest[kind], device)
        # A fault raises the bar only a little, but one that all devices share soon stops being one.
        self._largest[kind, device] = max(self._largest[kind, device], min(size, 2 * largest))
        return size > _FAULT * largest

    def scale(self, device: int, kind: int, size: float, faulty: bool) -> float:
        """Return what to multiply a change of this norm by."""
        if not (self._enabled and size):
            return 1.0
        recent = _among_peers(self._recent[kind], device)
        self._recent[kind, device] = max(_RECENT * self._recent[kind, device], min(size, _MOST * recent))
        return min((_LEFT if faulty else _MOST) * recent / size, 1.0)

    def good(self, device: int) -> None:
        self._strikes[device] *= _FADING
        self._good_in_a_row[device] += 1
        if 0 < self._good_needed[device] <= self._good_in_a_row[device]:
            self._good_needed[device] = self._strikes[device] = 0
            log.warning("%s has recovered", self._names[device])

    def unlike(self, device: int) -> None:
        self._strikes[device] = _FADING * self._strikes[device] + 1
        self._good_in_a_row[device] = 0
        if self._strikes[device] >= _NAMED:
            what = "keeps sending updates far larger than the other devices', which are scaled down"
            self._name(device, _CLEARING_UNLIKE, f"{what}. Check its sensors and data")

    def failed(self, device: int, what: str) -> None:
        self._good_in_a_row[device] = 0
        self._name(device, _CLEARING_FAILED, what)

    def _name(self, device: int, good_needed: int, what: str) -> None:
        if not self._good_needed[device]:
            self._times_named[device] += 1
            self._good_needed[device] = good_needed * self._times_named[device] ** 2  # It must not flap.
            log.warning("%s %s", self._names[device], what)

    def state(self) -> State:
        counts = self._strikes, self._good_needed, self._good_in_a_row, self._times_named
        return {"sizes": np.array([self._recent, self._largest]), "counts": np.array(counts)}

    def restore(self, state: State) -> None:
        self._recent, self._largest = state["sizes"].copy()
        self._strikes, self._good_needed, self._good_in_a_row, self._times_named = state["counts"].copy()


def _among_peers(sizes: np.ndarray, device: int) -> float:
    """Return the lower median of the other devices' sizes that are above 0, or infinity if there are none."""
    known = sizes > 0
    known[device] = False
    others = sizes[known]
    middle = (len(others) - 1) // 2
    return float(np.partition(others, middle)[middle]) if len(others) else np.inf
