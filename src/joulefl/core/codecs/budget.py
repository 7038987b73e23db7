"""What the codecs that take any budget have in common."""

from typing import Any, ClassVar

import numpy as np

from joulefl.core.codecs.base import Codec

MIN_BITS, MAX_BITS = 0.1, 16.0
#: No budget is smaller than this.
MIN_BYTES = 32
#: The widths at which benchmarks/codec_quality.py counts cycles.
TIMED_BITS = (0.25, 0.5, 1, 2, 4, 8)
#: The cycles were counted on a core with wide vector units. An older one took this many times as many.
_OLDER_CORE = 2.3


def charged(*counted: float) -> tuple[float, ...]:
    """Return the cycles that a run charges, given those that the benchmark counted."""
    return tuple(_OLDER_CORE * cycles for cycles in counted)


def budget_bytes(weights: int, bits: Any) -> Any:
    """Return the most bytes that `weights` values may take at `bits` each."""
    return np.maximum(np.ceil(weights * bits / 8), MIN_BYTES)


class BudgetCodec(Codec):
    """Takes any budget from 0.1 to 16 bits a weight, and never exceeds it."""

    #: Cycles a weight at each of `TIMED_BITS`. The work follows how many indices are not zero.
    encode_cycles: ClassVar[tuple[float, ...]]
    decode_cycles: ClassVar[tuple[float, ...]]
    widths = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)

    def nearest_width(self, bits: float) -> float:
        return min(max(bits, MIN_BITS), MAX_BITS)

    def encode_effort(self, bits: Any) -> Any:
        return np.interp(bits, TIMED_BITS, self.encode_cycles) / self.encode_cycles_per_weight

    def decode_effort(self, bits: Any) -> Any:
        return np.interp(bits, TIMED_BITS, self.decode_cycles) / self.decode_cycles_per_weight

    def payload_bits(self, bits: Any) -> Any:
        return 8 * budget_bytes(self.weights, bits)
