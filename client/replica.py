"""A device's copies of the model."""

from collections.abc import Callable

import numpy as np

from joulefl.core.deltas import DeltaCodec, checksum, unpack_buffers
from joulefl.core.messages import ModelRequest, to_vector
from joulefl.core.records import Vector
from joulefl.tasks.base import Trainer

#: Finds weights by their checksum. In a simulation the server has made them already.
Lookup = Callable[[int], Vector | None]


class Replica:
    """Holds, bit for bit, what the server takes each device to hold: weights for each kind of request."""

    def __init__(self, trainer: Trainer, seed: int, lookup: Lookup | None = None) -> None:
        layout, self._lookup = trainer.layout, lookup
        self._deltas = DeltaCodec(layout.sizes, seed)
        weights, self.initial_buffers = np.split(trainer.initial_values(), [layout.weights])
        self._initial = checksum(weights), weights
        self._held: dict[tuple[int, type], tuple[int, Vector]] = {}

    def values(self, device: int, request: ModelRequest) -> Vector | None:
        """Return the request's weights and buffers, or None if it starts from weights that are not here."""
        weights = self._lookup(request.checksum) if self._lookup else None
        if weights is None:
            if (weights := self._weights(device, request)) is None:
                return None
            self._held[device, type(request)] = request.checksum, weights
        buffers = unpack_buffers(request.buffers, self.initial_buffers)
        return np.concatenate([weights, buffers]) if len(buffers) else weights

    def _weights(self, device: int, request: ModelRequest) -> Vector | None:
        if request.weights:
            return to_vector(request.weights, len(self._initial[1]))
        weights = dict([self._initial, self._held.get((device, type(request)), self._initial)]).get(
            request.base
        )
        if weights is not None and request.delta:
            weights = self._deltas.apply(weights, request.delta, (request.base, request.version))
        return weights if weights is not None and checksum(weights) == request.checksum else None
