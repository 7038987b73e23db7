"""Learn, from totals alone, what each part of a job costs."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from joulefl.core.records import Bools, Floats, Ints

#: Standard deviations of a logarithm: the least of one measurement, and that of a cost's change between two.
NOISE, DRIFT = 0.12, 0.05
#: The noise is estimated from about this many updates.
_NOISE_UPDATES = 16
#: A measurement this many standard deviations from its prediction is a surprise.
GATE = 3.0
_ITERATIONS = 24


class TimeFit:
    """Tracks the positive `costs` in ``seconds = costs · amounts``, such as a delay and the time of a bit.

    It is an iterated extended Kalman filter on the costs' logarithms. So costs stay positive, errors count
    relative to their size, and a change that the amounts cannot attribute is shared in proportion. One
    surprise is taken for a stall and passed over. Two in a row, in one direction, are taken for a change.

    Each device has costs of its own. The first axis of every array runs over devices.
    """

    def __init__(self, costs: ArrayLike, spread: Sequence[float], jitter_s: float) -> None:
        """`costs` are guesses, `spread` the standard deviations of their logarithms, and `jitter_s` that of
        the errors that do not grow with a measurement."""
        self.costs: Floats = np.array(costs, dtype=float)
        alike = 0.5 + 0.5 * np.eye(len(spread))  # What slows one part often slows the others.
        self._prior = np.outer(spread, spread) * alike
        self._drift = DRIFT**2 * alike
        self._floor_s = jitter_s / NOISE  # Added to both sides, it turns relative errors into absolute ones.
        self._noise_variance = NOISE**2
        self._surprise = np.zeros(len(self.costs))
        self._covariance = np.tile(self._prior, (len(self.costs), 1, 1))

    def predict(self, devices: Ints, amounts: Floats) -> Floats:
        return (self.costs[devices] * amounts).sum(axis=1)

    def restart(self, devices: Ints, amounts: Floats, seconds: Floats) -> None:
        """Take in several measurements of each device, and treat what was known of it as a mere guess."""
        self._covariance[devices], self._surprise[devices] = self._prior, 0.0
        self._learn(devices, amounts, seconds)

    def update(self, devices: Ints, amounts: Floats, seconds: Floats) -> Bools:
        """Take in one measurement of each device. Return which were passed over as a surprise."""
        amounts, seconds = amounts[:, None], seconds[:, None]
        shares, residuals = self._linearize(self.costs[devices], amounts, seconds)
        variance = (shares @ self._covariance[devices] * shares).sum(axis=(1, 2)) + self._noise_variance
        residual = residuals[:, 0]
        odd = residual * residual > GATE**2 * variance
        if len(devices):  # On a jittery network, or a busy board, each measurement counts for less.
            excess = np.minimum(residual * residual / variance, GATE**2 / 2).mean() - 1
            self._noise_variance = max(self._noise_variance * (1 + excess / _NOISE_UPDATES), NOISE**2)
        passed = odd & (self._surprise[devices] * residual <= 0)
        self._surprise[devices] = passed * residual
        self._covariance[devices[odd & ~passed]] = self._prior
        self._learn(devices[~passed], amounts[~passed], seconds[~passed])
        return passed

    def _learn(self, devices: Ints, amounts: Floats, seconds: Floats) -> None:
        """`amounts` are [device, measurement, cost]."""
        prior, before = self._covariance[devices] + self._drift, self.costs[devices]
        noise, moved = self._noise_variance * np.eye(seconds.shape[1]), np.zeros(before.shape)
        for _ in range(_ITERATIONS):  # Gauss-Newton, damped while its steps are long.
            shares, residuals = self._linearize(before * np.exp(moved), amounts, seconds)
            seen = shares @ prior
            gain = np.linalg.solve(seen @ shares.swapaxes(1, 2) + noise, seen).swapaxes(1, 2)
            step = (gain @ (residuals[..., None] + shares @ moved[..., None]))[..., 0] - moved
            longest = np.abs(step).max(axis=1, keepdims=True)
            moved += step / (1 + longest)
            if longest.max(initial=0) < 0.1:
                break
        self.costs[devices] = before * np.exp(moved)
        covariance = prior - gain @ seen
        # A cost that no measurement touches would grow ever less certain.
        scale = np.minimum(1, np.sqrt(self._prior.diagonal() / covariance.diagonal(0, 1, 2)))
        self._covariance[devices] = covariance * scale[:, None] * scale[..., None]

    def _linearize(self, costs: Floats, amounts: Floats, seconds: Floats) -> tuple[Floats, Floats]:
        """Return each part's share of the prediction, and the logarithm of measurement over prediction."""
        parts = costs[:, None] * amounts
        predicted_s = parts.sum(axis=2) + self._floor_s
        return parts / predicted_s[..., None], np.log((seconds + self._floor_s) / predicted_s)
