"""No compression: what a Flower app sends by default."""

from typing import Any

import numpy as np

from joulefl.core.codecs.base import Codec
from joulefl.core.errors import PayloadError
from joulefl.core.records import Vector


class Float32Codec(Codec):
    """The weights as little-endian float32."""

    encode_cycles_per_weight = 0.4
    decode_cycles_per_weight = 1.0
    widths = (32.0,)

    def payload_bits(self, bits: Any) -> Any:
        return np.full(np.shape(bits), 32.0 * self.weights)[()]

    def encode(self, vector: Vector, bits: float, seed: int) -> bytes:
        return vector.astype("<f4", copy=False).tobytes()

    def decode(self, payload: bytes, bits: float, seed: int) -> Vector:
        self.require_length(payload, 4 * self.weights)
        vector = np.frombuffer(payload, "<f4").astype(np.float32)
        if not np.isfinite(vector).all():
            raise PayloadError("the payload holds a value that is not finite")
        return vector
