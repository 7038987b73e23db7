"""What every codec offers."""

from abc import ABC, abstractmethod
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import numpy as np

from joulefl.core.errors import PayloadError
from joulefl.core.records import Vector
from joulefl.core.settings.codec import CodecSettings


class Codec(ABC):
    """Turns vectors of one known length into bytes and back.

    Both ends know the length, the bits and the seed, so a payload holds none of them.
    """

    #: Processor cycles for each weight at 1 bit, which `codec.charge_cycles` charges.
    encode_cycles_per_weight: ClassVar[float] = 0.0
    decode_cycles_per_weight: ClassVar[float] = 0.0
    #: Whether the estimate is biased, so that a device keeps what a payload missed and adds it to the next.
    error_feedback: ClassVar[bool] = False
    #: The bits a weight that policies choose among, ascending.
    widths: ClassVar[tuple[float, ...]] = (1.0, 2.0, 4.0, 8.0)

    def __init__(self, settings: CodecSettings, sizes: tuple[int, ...]) -> None:
        """`sizes` are the lengths of the tensors that make up a vector."""
        self.settings = settings
        self.sizes = sizes
        self.weights = sum(sizes)

    @cached_property
    def tensors(self) -> list[slice]:
        """Where each tensor that is not empty lies in a vector."""
        return [slice(start, stop) for start, stop in pairwise((0, *accumulate(self.sizes))) if stop > start]

    def nearest_width(self, bits: float) -> float:
        """Return the bits a weight that this codec uses when asked for `bits`."""
        return min(self.widths, key=lambda width: abs(width - bits))

    def encode_effort(self, bits: Any) -> Any:
        """Return the cycles of encoding at a number or an array of widths, relative to those at 1 bit."""
        return np.ones(np.shape(bits))

    def decode_effort(self, bits: Any) -> Any:
        """Return the same for decoding."""
        return np.ones(np.shape(bits))

    @abstractmethod
    def payload_bits(self, bits: Any) -> Any:
        """Return the most bits of a payload, headers included, for a number or an array of widths."""

    @abstractmethod
    def encode(self, vector: Vector, bits: float, seed: int) -> bytes:
        """Return the payload of a finite vector."""

    @abstractmethod
    def decode(self, payload: bytes, bits: float, seed: int) -> Vector:
        """Return the estimate, or raise `PayloadError`. It allocates in proportion to the weights alone."""

    def encode_with_estimate(self, vector: Vector, bits: float, seed: int) -> tuple[bytes, Vector]:
        """Return the payload, and what `decode` makes of it, to the bit. A codec may know a shorter way."""
        payload = self.encode(vector, bits, seed)
        return payload, self.decode(payload, bits, seed)

    @staticmethod
    def require_length(payload: bytes, length: int) -> None:
        """Raise `PayloadError` unless the payload has exactly `length` bytes."""
        if len(payload) != length:
            raise PayloadError(f"the payload has {len(payload):,} bytes, not {length:,}")
