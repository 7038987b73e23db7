"""Bound what any one reply can do to the model, and name a device that keeps being unlike the rest.

It guards against faults, such as a glitching sensor. A device that lies can stay within the bounds.
"""

import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np

from joulefl.core.records import Bools, Floats, State

log = logging.getLogger(__name__)

#: The sizes of a reply: the root mean square of its losses; the norm of its gradient, or of what its
#: orthogonalised local steps changed; and that of the buffers' change.
LOSS, GRADIENT, CHANGE, BUFFERS = range(4)
#: What is known of each size: its value in the first round that had any, its peak, and its recent peak.
_FIRST, _PEAK, _RECENT = range(3)
#: A reply is cut to this many times the peers' peak. Their recent sizes would be too strict a bound: on
#: uneven data, most devices may have nothing left to learn while one still has.
_CUT_RATIO = 3.0
#: A size this many times the peers' peak is a fault. A loss may go with the square of an error.
_FAULT_RATIOS = (100.0, 10.0, 10.0, 10.0)
#: A reply on fewer samples than this may be larger in proportion. One sample of a rare class would otherwise
#: be a fault, where a normal batch would hold it unnoticed.
_NORMAL_SAMPLES = 16
#: A faulty reply shrinks to this share of the peers' recent peak. It is not dropped, so that data which is
#: merely new is still learned, and then stops being a fault.
_FAULT_SHARE = 0.25
#: What a device's recent peak keeps of itself at each reply.
_PEAK_FADING = 0.9
#: A device is not named before this many peers have replied, or all of a smaller fleet's.
_LEAST_PEERS = 3
#: A device's strikes fade by this at each reply, and it is named at so many.
_STRIKE_FADING, _STRIKES_TO_NAME = 0.9, 2.5
#: A device is named, but not held back, once its loss has for so many replies in a row been above the peers'
#: first losses, and this many times their recent ones. The model then does worse there than before training.
_UNFIT_REPLIES, _UNFIT_RATIO = 12, 3.0
#: The good replies in a row that clear a device the first time: after failures, and after faulty sizes.
_CLEARING_FAILED, _CLEARING_UNLIKE = 3, 20


class Guard:
    """Holds each size of a reply against the median of the other devices' own."""

    def __init__(self, names: Sequence[str], enabled: bool) -> None:
        self._names, self._enabled = names, enabled
        self._sizes = np.full((3, 4, len(names)), np.nan)
        self._peers: dict[int, list[list[float]]] = {}
        self._is_first, self._has_peers = np.zeros(4, bool), False
        self._strikes, self._good_needed, self._good_in_a_row, self._times_named = np.zeros((4, len(names)))
        self._replies_to_change, self._is_unfit = np.zeros((2, len(names)))

    @property
    def suspects(self) -> Bools:
        """Those whose replies are scaled down or dropped."""
        return self._good_needed > 0

    @property
    def suspect_names(self) -> list[str]:
        """Those, and the devices that the model does not fit."""
        return [self._names[device] for device in np.flatnonzero(self.suspects + self._is_unfit).tolist()]

    def begin(self, sizes: Mapping[int, Mapping[int, float]]) -> None:
        """Set a round's bounds, given each replying device's sizes that show before its gradient is decoded.

        A device's first sizes serve the others as a peer's, even in the round that they come in.
        """
        self._is_first = np.isnan(self._sizes[_PEAK]).all(axis=1)
        for device, own in sizes.items():
            if not self._good_needed[device]:  # A named device does not become a peer.
                for kind, size in own.items():
                    self._introduce(device, kind, size)
        medians = _among_peers(self._sizes, list(sizes))
        self._peers = dict(zip(sizes, medians.transpose(2, 0, 1).tolist(), strict=True))
        heard = np.count_nonzero(~np.isnan(self._sizes[_PEAK, LOSS]))
        self._has_peers = int(heard) > min(_LEAST_PEERS, len(self._names) - 1)

    def _introduce(self, device: int, kind: int, size: float, learned: float = 1.0) -> None:
        if math.isnan(self._sizes[_PEAK, kind, device]):
            self._sizes[:, kind, device] = size * learned if self._is_first[kind] else math.nan, size, size

    def judge(self, device: int, sizes: Mapping[int, float], samples: int) -> tuple[bool, dict[int, float]]:
        """Take note of a reply's sizes. Return whether it is faulty, and what to multiply each part by."""
        if not self._enabled:
            self._good(device)
            return False, dict.fromkeys(sizes, 1.0)
        firsts, peaks, recents = self._peers[device]
        leeway = max(_NORMAL_SAMPLES / samples, 1)
        bars = {kind: leeway * max(firsts[kind], peaks[kind]) or math.inf for kind in sizes}
        faults = {kind for kind, size in sizes.items() if size > _FAULT_RATIOS[kind] * bars[kind]}
        # Gradients alone may jump on all devices, as when BatchNorm freezes. They shrink only once named.
        faulty, scales = bool(faults & {LOSS, BUFFERS} or (faults and self._good_needed[device])), {}
        # A kind of reply that first comes late in the run would have been larger on the untrained model.
        learned = max(firsts[LOSS] / sizes[LOSS], 1) if sizes[LOSS] else 1
        for kind, size in sizes.items():
            bound = _FAULT_SHARE * recents[kind] if faulty else _CUT_RATIO * bars[kind]
            scales[kind] = min(bound / size, 1.0) if size else 1.0
            # A fault raises the bar only so far, but one that most devices share soon stops being one.
            noted = min(size, _FAULT_RATIOS[kind] * bars[kind])
            self._introduce(device, kind, noted, learned)
            own = self._sizes[:, kind, device]
            own[_PEAK] = max(own[_PEAK], noted)
            own[_RECENT] = max(_PEAK_FADING * own[_RECENT], size * scales[kind])
        (self._unlike if faults and self._has_peers else self._good)(device)
        usual_loss = max(firsts[LOSS] or peaks[LOSS], _UNFIT_RATIO * recents[LOSS])
        self._note_fit(device, self._has_peers and not faults and sizes[LOSS] > usual_loss > 0)
        return faulty, scales

    def _note_fit(self, device: int, is_unfit: bool) -> None:
        """A named device is cleared by as many replies that fit."""
        name, was_unfit = self._names[device], bool(self._is_unfit[device])
        self._replies_to_change[device] = (self._replies_to_change[device] + 1) * (is_unfit != was_unfit)
        if self._replies_to_change[device] < _UNFIT_REPLIES:
            return
        self._replies_to_change[device], self._is_unfit[device] = 0, is_unfit
        if is_unfit:
            log.warning(
                "%s keeps a far higher loss than the other devices. Check its sensors and labels", name
            )
        else:
            log.warning("%s has recovered", name)

    def _good(self, device: int) -> None:
        self._strikes[device] *= _STRIKE_FADING
        self._good_in_a_row[device] += 1
        if 0 < self._good_needed[device] <= self._good_in_a_row[device]:
            self._good_needed[device] = self._strikes[device] = 0
            log.warning("%s has recovered", self._names[device])

    def _unlike(self, device: int) -> None:
        self._strikes[device] = _STRIKE_FADING * self._strikes[device] + 1
        self._good_in_a_row[device] = 0
        if self._strikes[device] >= _STRIKES_TO_NAME:
            what = "keeps sending updates far larger than the other devices', which are scaled down"
            self._name(device, _CLEARING_UNLIKE, f"{what}. Check its sensors and data")

    def failed(self, device: int, what: str) -> None:
        if np.isnan(self._sizes[_PEAK, [GRADIENT, CHANGE], device]).all():  # It has never been a true peer.
            self._sizes[:, :, device] = np.nan
        self._good_in_a_row[device] = 0
        self._name(device, _CLEARING_FAILED, what)

    def _name(self, device: int, good_needed: int, what: str) -> None:
        if not self._good_needed[device]:
            self._times_named[device] += 1
            self._good_needed[device] = good_needed * self._times_named[device] ** 2  # It must not flap.
            log.warning("%s %s", self._names[device], what)

    def state(self) -> State:
        counts = self._strikes, self._good_needed, self._good_in_a_row, self._times_named
        return {
            "sizes": self._sizes,
            "counts": np.array(counts),
            "fit": np.array([self._replies_to_change, self._is_unfit]),
        }

    def restore(self, state: State) -> None:
        self._sizes = state["sizes"].copy()
        self._replies_to_change, self._is_unfit = state["fit"].copy()
        self._strikes, self._good_needed, self._good_in_a_row, self._times_named = state["counts"].copy()


def _among_peers(sizes: Floats, devices: list[int]) -> Floats:
    """Return for each of `devices` the lower median of the others' sizes above 0, or 0 if there are none.

    >>> _among_peers(np.array([4.0, 1.0, np.nan, 9.0, 2.0]), [0, 1, 2]).tolist()
    [2.0, 4.0, 2.0]
    """
    known = sizes > 0
    ordered, own = np.sort(np.where(known, sizes, np.inf)), sizes[..., devices]
    others = known.sum(axis=-1, keepdims=True) - known[..., devices]
    middle = np.maximum(others - 1, 0) // 2
    middle += (others > 0) & (own > 0) & (own <= np.take_along_axis(ordered, middle, axis=-1))
    return np.where(others > 0, np.take_along_axis(ordered, middle, axis=-1), 0.0)
