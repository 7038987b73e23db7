"""The journal paper's closed forms for rates and clocks, before they are clipped to their ranges.

`time_price` is Z/V: the watts that the policy would pay to shorten a round by one second.
"""

from typing import Any

import numpy as np
from scipy.special import wrightomega

from joulefl.core.cost import LN2


def best_rate_bps(
    time_price: float, payload_bits: Any, bandwidth_hz: Any, gain: Any, noise_w_per_hz: float
) -> Any:
    """(42): the rate R that minimises ``time_price · payload_bits / R`` plus the transmit power (23).

    R = (2W / ln 2) · W0( sqrt(time_price · payload_bits · gain · ln 2 / N0) / 2W ), with W the bandwidth and
    W0 Lambert's function. The argument printed in both papers is sqrt(2 ln 2) = 1.177 times too large.
    """
    argument = np.sqrt(time_price * LN2 / noise_w_per_hz * payload_bits * gain) / (2 * bandwidth_hz)
    return 2 / LN2 * bandwidth_hz * wrightomega(np.log(argument))  # W0(x) = ω(ln x), in real arithmetic.


def best_clock_hz(time_price: float, cycles: Any, kappa: Any) -> Any:
    """(44) and (46): the clock f that minimises ``time_price · cycles / f + kappa · f³``."""
    return (time_price * cycles / (3 * kappa)) ** 0.25


def price_of_clock(freq_hz: Any, cycles: Any, kappa: Any) -> Any:
    """Return the `time_price` at which `best_clock_hz` is `freq_hz`."""
    return 3 * kappa * freq_hz**4 / cycles
