"""The model's way down: which bytes each device needs to hold exactly the server's shared weights."""

from typing import Any

import numpy as np

from joulefl.core.deltas import DeltaCodec, checksum
from joulefl.core.messages import to_bytes
from joulefl.core.records import Floats, Layout, State, Vector
from joulefl.core.scenario import Scenario

_MAX_DELTAS = 256


class Downlink:
    """Sends a device the deltas that it has missed, or the whole model when that is shorter.

    Every device can build version 0 itself. With `codec.downlink_bits = 32` there are no deltas.
    """

    def __init__(self, scenario: Scenario, layout: Layout, weights: Vector, buffers: Vector) -> None:
        self._codec = DeltaCodec(scenario, layout) if scenario.codec.downlink_bits < 32 else None
        self._held = np.zeros(scenario.devices.count, dtype=np.int64)
        self._deltas: list[bytes] = []
        self._share(weights, buffers, 0)

    def publish(self, weights: Vector, buffers: Vector) -> None:
        """Move the shared weights one version on, toward the server's own."""
        version = self._version + 1
        if self._codec:
            self._deltas.append(self._codec.encode(weights - self._weights, version))
            weights = self._codec.apply(self._weights, self._deltas[-1], version)
            while len(self._deltas) > _MAX_DELTAS or sum(map(len, self._deltas)) >= weights.nbytes:
                del self._deltas[0]
        self._share(weights, buffers, version)

    def fields(self, device: int, whole: bool = False) -> dict[str, Any]:
        """Return the model's part of a device's `TrainRequest`."""
        missed = self._version - self._held[device]
        common = {"version": self._version, "checksum": self._checksum, "buffers": self._buffer_bytes}
        if whole or not self._codec or missed > len(self._deltas):
            return common | {"weights": self._weight_bytes, "deltas": []}
        return common | {"weights": b"", "deltas": self._deltas[len(self._deltas) - missed :]}

    def bits(self) -> Floats:
        """Return, over the fleet, the size of what `fields` would send."""
        chains = np.cumsum([0, *map(len, reversed(self._deltas))] if self._codec else [])
        sizes = np.append(chains, len(self._weight_bytes))
        return 8.0 * (sizes[np.minimum(self._version - self._held, len(chains))] + len(self._buffer_bytes))

    def confirm(self, device: int) -> None:
        """Note that a device holds the current version."""
        self._held[device] = self._version

    def _share(self, weights: Vector, buffers: Vector, version: int) -> None:
        self._weights, self._buffers, self._version = weights, buffers, version
        self._weight_bytes, self._buffer_bytes = to_bytes(weights), to_bytes(buffers)
        self._checksum = checksum(weights) if self._codec else 0

    def state(self) -> State:
        return {
            "weights": self._weights,
            "buffers": self._buffers,
            "version": self._version,
            "held": self._held,
            "deltas": np.frombuffer(b"".join(self._deltas), dtype=np.uint8),
            "lengths": [len(delta) for delta in self._deltas],
        }

    def restore(self, state: State) -> None:
        self._held = state["held"].copy()
        self._deltas = [
            part.tobytes() for part in np.split(state["deltas"], np.cumsum(state["lengths"], dtype=int))[:-1]
        ]
        self._share(state["weights"], state["buffers"], state["version"])
