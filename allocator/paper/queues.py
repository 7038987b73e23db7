"""The latency queue Z, and the scales that it lends to the other queues."""

import math

import numpy as np

from joulefl.allocator.base import Problem
from joulefl.allocator.paper.forms import best_clock_hz, price_of_clock
from joulefl.core.records import State

#: A round that is twice too long raises ln Z by this much.
_GAIN = 0.3
#: The rounds over which time that was lost or saved is made up.
_REPAY_ROUNDS = 5.0
#: The most time that is remembered as saved and as lost, in rounds.
_DEBT_RANGE = (-5.0, 30.0)


def clip(value: float, low: float, high: float) -> float:
    """`numpy.clip` for one number, at a fraction of the cost."""
    return min(max(value, low), high)


class LatencyQueue:
    """(27): Z ← max(0, Z + ε·(L − L̄)).

    A constant ε is the paper's. Its right size follows the fourth power of the clock, so the adaptive step is
    in proportion to Z instead. It also makes up the time lost so far, `debt_s`, which (27) does only over
    many hundreds of rounds.
    """

    def __init__(self, problem: Problem, batch: int) -> None:
        """The scales are those of a typical device that works on `batch` samples."""
        self._settings = problem.scenario.policy.paper
        fleet = problem.fleet
        self._cycles = float(np.median(problem.cycles(np.arange(len(fleet)), batch)))
        self._kappa = float(np.median(fleet.kappa))
        self._clocks_hz = float(np.median(fleet.freq_min_hz)), float(np.median(fleet.freq_max_hz))
        self._radio_w = float(np.median(fleet.tx_power_max_w))

    def guess(self, limit_s: float) -> float:
        """Return the Z/V at which a typical device computes for three quarters of the limit."""
        freq_hz = clip(self._cycles / (0.75 * limit_s), *self._clocks_hz)
        return float(price_of_clock(freq_hz, self._cycles, self._kappa))

    def saturation(self, limit_s: float) -> float:
        """Return a Z/V past which a typical device is at full clock and full power."""
        clock = float(price_of_clock(self._clocks_hz[1], self._cycles, self._kappa))
        return max(clock, 100 * self._radio_w / limit_s)

    def device_w(self, time_price: float, limit_s: float) -> float:
        """Return the rough cost of one device that is busy for the whole limit."""
        freq_hz = clip(best_clock_hz(time_price, self._cycles, self._kappa), *self._clocks_hz)
        return time_price * limit_s + self._kappa * freq_hz**3

    def most_backlog(self, limit_s: float) -> float:
        """Return the most that another queue may pay for a device. Z can outbid it: latency comes first."""
        return 2 * self._settings.v * self.device_w(self.saturation(limit_s), limit_s)

    def price(self, state: State, limit_s: float) -> float:
        """Return Z/V, kept above zero so that the closed forms stay finite."""
        return max(float(state["Z"]) / self._settings.v, 1e-18 * self.saturation(limit_s))

    def moved(self, state: State, latency_s: float, limit_s: float, dry_gain: float = 0.0) -> State:
        """Return `Z` and `debt_s` after a round. `dry_gain`, if given, is the gain of a dry run."""
        settings, excess_s = self._settings, latency_s - limit_s
        debt_s = 0.0
        if settings.step_z is not None and not dry_gain:
            backlog = max(0.0, state["Z"] + settings.step_z * excess_s)
        else:
            if not dry_gain:
                debt_s = limit_s * clip((state["debt_s"] + excess_s) / limit_s, *_DEBT_RANGE)
            growth = (dry_gain or _GAIN / settings.v) * (excess_s + debt_s / _REPAY_ROUNDS) / limit_s
            backlog = settings.v * self.price(state, limit_s) * math.exp(clip(growth, -2.0, 2.0))
        return {"Z": min(backlog, 1e4 * settings.v * self.saturation(limit_s)), "debt_s": debt_s}
