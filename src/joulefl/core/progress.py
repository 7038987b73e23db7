"""How much a round teaches the model. The `joule` policy plans with it, and the optimizer scales by it."""

from typing import Any

#: The step at which a sample teaches half of what it would in a very small one: the critical batch size.
CRITICAL_SAMPLES = 64.0
_PENALTY_AT_ONE_BIT, _PENALTY_POWER = 0.04, 1.15


def sample_worth(bits: Any) -> Any:
    """Return the share of a sample's worth that survives quantization to `bits` a weight."""
    return 1 / (1 + _PENALTY_AT_ONE_BIT * bits**-_PENALTY_POWER)


def step_worth(samples: Any) -> Any:
    """Return the effective samples of one optimizer step on `samples`. It is concave."""
    return samples / (1 + samples / CRITICAL_SAMPLES)
