"""Learn, from totals alone, what each part of a job costs."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import nnls

from joulefl.core.records import Floats

#: Standard deviations of a logarithm: of one measurement, and of a cost's change between two.
NOISE, DRIFT = 0.12, 0.05
#: A measurement this many standard deviations from its prediction is a surprise.
GATE = 3.0
_ITERATIONS = 16


class TimeFit:
    """Tracks the positive `costs` in ``seconds = costs · amounts``, such as a delay and the time of a bit.

    It is an iterated extended Kalman filter on the costs' logarithms. So costs stay positive, errors count
    relative to their size, and a change that the amounts cannot attribute is shared in proportion. One
    surprise is taken for a stall and passed over. Two in a row, in one direction, are taken for a change.
    """

    def __init__(self, costs: Sequence[float], spread: Sequence[float], jitter_s: float) -> None:
        """`costs` are guesses, `spread` the standard deviations of their logarithms, and `jitter_s` that of
        the errors that do not grow with a measurement."""
        self._logs = np.log(costs)
        alike = 0.5 + 0.5 * np.eye(len(self._logs))  # What slows one part often slows the others.
        self._ignorance = np.outer(spread, spread) * alike
        self._drift = DRIFT**2 * alike
        self._floor_s = jitter_s / NOISE  # Added to both sides, it turns relative errors into absolute ones.
        self._surprise = 0.0
        self._covariance = self._ignorance

    @property
    def costs(self) -> Floats:
        return np.exp(self._logs)

    def predict(self, amounts: ArrayLike) -> float:
        return float(self.costs @ np.asarray(amounts))

    def restart(self, amounts: ArrayLike, seconds: ArrayLike) -> None:
        """Forget everything but these measurements, one to a row, which must tell all the costs apart."""
        rows, times_s = np.asarray(amounts, dtype=float), np.asarray(seconds, dtype=float)
        units, scale_s = rows.max(axis=0), times_s + self._floor_s
        parts_s = nnls(rows / units / scale_s[:, None], times_s / scale_s)[0]
        # A part that is lost in the noise is small, but not nothing: it must be able to grow.
        self._logs = np.log(np.maximum(parts_s, NOISE * scale_s.min() / 4) / units)
        self._covariance = self._ignorance
        for row, time_s in zip(rows, times_s.tolist(), strict=True):
            self._learn(row, time_s)

    def update(self, amounts: ArrayLike, seconds: float) -> bool:
        """Take in a measurement, and return whether it was passed over as a surprise."""
        shares, residual = self._linearize(self._logs, amounts, seconds)
        fits = abs(residual) <= GATE * np.sqrt(shares @ self._covariance @ shares + NOISE**2)
        earlier, self._surprise = self._surprise, 0.0
        if not fits and earlier * residual <= 0:
            self._surprise = residual
            return True
        if not fits:
            self._covariance = self._ignorance
        self._learn(amounts, seconds)
        return False

    def _learn(self, amounts: ArrayLike, seconds: float) -> None:
        prior, logs = self._covariance + self._drift, self._logs
        for _ in range(_ITERATIONS):  # Damped Gauss-Newton.
            shares, residual = self._linearize(logs, amounts, seconds)
            gain = prior @ shares / (shares @ prior @ shares + NOISE**2)
            step = self._logs + gain * (residual + shares @ (logs - self._logs)) - logs
            largest = np.abs(step).max()
            logs = logs + step * 0.7 / max(1, largest)
            if largest < 0.01:
                break
        self._logs = logs
        covariance = prior - np.outer(gain, shares @ prior)
        # A cost that no measurement touches would grow ever less certain.
        scale = np.minimum(1, np.sqrt(np.diag(self._ignorance) / np.diag(covariance)))
        self._covariance = covariance * np.outer(scale, scale)

    def _linearize(self, logs: Floats, amounts: ArrayLike, seconds: float) -> tuple[Floats, float]:
        """Return each part's share of the prediction, and the logarithm of measurement over prediction."""
        parts = np.exp(logs) * amounts
        predicted_s = parts.sum() + self._floor_s
        return parts / predicted_s, float(np.log((seconds + self._floor_s) / predicted_s))
