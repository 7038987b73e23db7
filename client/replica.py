"""A device's copy of the model."""

import numpy as np

from joulefl.core.deltas import DeltaCodec, checksum
from joulefl.core.messages import TrainRequest, to_vector
from joulefl.core.records import Vector
from joulefl.core.scenario import Scenario
from joulefl.tasks.base import Trainer


class Replica:
    """Follows the server's weights bit for bit. The devices of a simulation share one."""

    def __init__(self, scenario: Scenario, trainer: Trainer) -> None:
        self._layout = trainer.layout
        self._deltas = DeltaCodec(scenario, trainer.layout)
        self._version = 0
        self._weights = trainer.initial_values()[: self._layout.weights]

    def values(self, request: TrainRequest) -> Vector | None:
        """Return the request's weights and buffers, or None if its deltas do not lead from this copy."""
        if request.weights:
            weights = to_vector(request.weights, self._layout.weights)
        else:
            weights, missed = self._weights, request.version - self._version
            if not 0 <= missed <= len(request.deltas):
                return None
            for version, delta in enumerate(
                request.deltas[len(request.deltas) - missed :], self._version + 1
            ):
                weights = self._deltas.apply(weights, delta, version)
            if checksum(weights) != request.checksum:
                return None
        self._weights, self._version = weights, request.version
        return np.concatenate([weights, to_vector(request.buffers, self._layout.buffers)])
