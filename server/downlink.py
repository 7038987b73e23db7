"""The model's way down. The server knows what each device holds, and sends it only what it lacks."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from joulefl.core.deltas import WHOLE, DeltaCodec, checksum, pack_buffers
from joulefl.core.messages import to_bytes
from joulefl.core.records import State, Vector
from joulefl.server.optimizer import norm

#: The copies that the server keeps take at most this much. A device whose copy went starts from the first.
_MOST_BYTES = 2**30
#: A copy that is further behind than this many steps' length gets more bits, to end up as near as the others.
_USUAL_LAG_STEPS = 4.0
#: The entropy codec takes about this many bits more than the log of signal over error.
_OVERHEAD_BITS = 0.3


@dataclass(frozen=True)
class Transfer:
    """Weights that a device is to hold, and how it gets them: whole, or as `delta` on those of `base`."""

    weights: Vector
    checksum: int
    width: float = WHOLE
    """The bits a weight. 0 if the device holds them already."""
    base: int = 0
    delta: bytes = b""

    @cached_property
    def fields(self) -> dict[str, Any]:
        """Its part of a `ModelRequest`."""
        if self.width == WHOLE:
            return {"weights": to_bytes(self.weights), "checksum": self.checksum}
        return {"base": self.base, "delta": self.delta, "checksum": self.checksum}

    @property
    def size_bytes(self) -> int:
        return self.weights.nbytes if self.width == WHOLE else len(self.delta)

    def whole(self) -> "Transfer":
        return Transfer(self.weights, self.checksum)

    def held(self) -> "Transfer":
        return Transfer(self.weights, self.checksum, 0.0, self.checksum)


class Downlink:
    """A device holds three sets of weights: the initial ones, its copy for training, and the last scored.

    Each trains on its own copy, which is near the server's weights. All score the very same weights.
    """

    def __init__(self, codec: DeltaCodec, devices: int, weights: Vector, buffers: Vector) -> None:
        self._codec, self._initial_buffers = codec, buffers
        self._initial = self._scoring = Transfer(weights, checksum(weights)).held()
        self._copies: dict[int, Transfer] = {}
        """By device, the least recently used first."""
        self._scored = np.full(devices, self._initial.checksum)
        self._made: dict[int, Vector] = {}
        """The weights that this round's transfers result in, by their checksum."""

    def packed(self, buffers: Vector) -> bytes:
        return pack_buffers(buffers, self._initial_buffers)

    def for_training(
        self, widths: dict[int, float], weights: Vector, version: int, step_norm: float
    ) -> dict[int, Transfer]:
        """Return each device's transfer. Devices with the same copy and width share one."""
        self._made = {}
        shared: dict[tuple[int, float], Transfer] = {}
        transfers = {}
        for device, width in widths.items():
            base = self._initial if self._codec.is_whole(width) else self._copies.get(device, self._initial)
            if (key := (base.checksum, width)) not in shared:
                tolerance = _USUAL_LAG_STEPS * step_norm * 2 ** (_OVERHEAD_BITS - width)
                shared[key] = made = self._transfer(base, weights, version, width, tolerance)
                self._made[made.checksum] = made.weights
            transfers[device] = shared[key]
        return transfers

    def trained(self, device: int, transfer: Transfer) -> None:
        """Note that a device has taken a transfer for training."""
        self._copies.pop(device, None)
        self._copies[device] = transfer.held()
        while (
            len(self._copies) * transfer.weights.nbytes > _MOST_BYTES and self._distinct_bytes() > _MOST_BYTES
        ):
            del self._copies[next(iter(self._copies))]

    def for_scoring(self, weights: Vector, version: int, tolerance: float, devices: list[int]) -> Transfer:
        """Return weights within about `tolerance` of these, and how the `devices` can all get them."""
        last = self._scoring
        base = last if (self._scored[devices] == last.checksum).all() else self._initial
        return self._transfer(base, weights, version, 1.0, tolerance)

    def route(self, device: int, transfer: Transfer) -> Transfer:
        """Return the shortest way for one device to get weights that are to be scored."""
        self._made[transfer.checksum] = transfer.weights
        if self._scored[device] == transfer.checksum:
            return transfer.held()
        return (
            transfer if transfer.base in (self._scored[device], self._initial.checksum) else transfer.whole()
        )

    def scored(self, device: int, transfer: Transfer) -> None:
        """Note that a device has taken a transfer for scoring."""
        self._scored[device], self._scoring = transfer.checksum, transfer.held()

    def find(self, wanted: int) -> Vector | None:
        """Return weights of this round by their checksum. Simulated devices need not decode them again."""
        return self._made.get(wanted)

    def _transfer(
        self, base: Transfer, weights: Vector, version: int, width: float, tolerance: float
    ) -> Transfer:
        """Use `width` bits a weight, or as many more as keep the error's norm within `tolerance`."""
        if not self._codec.is_whole(width):
            change = weights - base.weights
            if not (lag := norm(change)):
                return base
            width = max(width, math.log2(lag / tolerance) + _OVERHEAD_BITS if tolerance else WHOLE)
        if self._codec.is_whole(width) or not math.isfinite(width):
            return Transfer(weights, checksum(weights))
        delta, result = self._codec.encode(base.weights, change, width, (base.checksum, version))
        return Transfer(result, checksum(result), width, base.checksum, delta)

    def _distinct_bytes(self) -> int:
        return len({copy.checksum for copy in self._copies.values()}) * self._initial.weights.nbytes

    def state(self) -> State:
        kept = {f"copy-{copy.checksum}": copy.weights for copy in (*self._copies.values(), self._scoring)}
        copies = [[device, copy.checksum] for device, copy in self._copies.items()]
        return kept | {"copies": copies, "scoring": self._scoring.checksum, "scored": self._scored}

    def restore(self, state: State) -> None:
        def stored(number: int) -> Transfer:
            return replace(self._initial, weights=state[f"copy-{number}"], checksum=number, base=number)

        self._copies = {device: stored(number) for device, number in state["copies"]}
        self._scoring, self._scored = stored(state["scoring"]), state["scored"].copy()
