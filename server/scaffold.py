"""SCAFFOLD's control variates (Karimireddy et al., ICML 2020), in its option II."""

import numpy as np

from joulefl.core.records import Ints, State, Vector


class ControlVariates:
    """A device adds c − c_i to each local gradient, and then c_i ← (mean corrected gradient) − (c − c_i).

    That mean is what it uploads anyway, so the server keeps every c_i and nothing more goes up. c is their
    mean over the fleet, weighted by samples.
    """

    def __init__(self, devices: int, weights: int) -> None:
        self._own = np.zeros((devices, weights), np.float32)
        self._mean = np.zeros(weights, np.float32)

    def begin(self, samples: Ints) -> None:
        """Fix c for a round."""
        self._mean = (samples / max(samples.sum(), 1)).astype(np.float32) @ self._own

    def correction(self, device: int) -> Vector:
        return self._mean - self._own[device]

    def learn(self, device: int, gradient: Vector) -> None:
        self._own[device] = gradient - self.correction(device)

    def state(self) -> State:
        return {"own": self._own}

    def restore(self, state: State) -> None:
        self._own = state["own"].copy()
