"""Dithered quantization with one step, and entropy-coded indices."""

import struct
from typing import Any

import numpy as np
import zstandard

from joulefl.core.codecs.base import Codec
from joulefl.core.codecs.dither import chunks, dither
from joulefl.core.errors import PayloadError
from joulefl.core.records import Vector


class EntropyCodec(Codec):
    """The finest step whose indices fit the budget."""

    encode_cycles_per_weight = 25.0
    decode_cycles_per_weight = 8.0
    widths = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)

    def nearest_width(self, bits: float) -> float:
        return min(max(bits, 0.1), 16.0)

    def payload_bits(self, bits: Any) -> Any:
        return 8 * np.maximum(np.ceil(self.weights * bits / 8), 32)

    def encode(self, vector: Vector, bits: float, seed: int) -> bytes:
        noise = np.concatenate([dither(seed, chunk) for chunk in chunks(self.weights)])
        step = float(np.abs(vector).mean()) * 4 / bits / 2**bits + 1e-30
        while True:
            indices = np.rint(vector / np.float32(step) + noise).astype("<i4")
            zigzag = (indices << 1) ^ (indices >> 31)
            payload = struct.pack("<f", step) + zstandard.compress(
                zigzag.view(np.uint8).reshape(-1, 4).T.tobytes(), 1
            )
            if 8 * len(payload) <= self.payload_bits(bits) or not indices.any():
                return payload
            step *= 1.4

    def decode(self, payload: bytes, bits: float, seed: int) -> Vector:
        try:
            (step,) = struct.unpack_from("<f", payload)
            planes = np.frombuffer(zstandard.decompress(payload[4:]), np.uint8).reshape(4, self.weights)
        except (ValueError, struct.error, zstandard.ZstdError) as error:
            raise PayloadError("the payload is damaged") from error
        zigzag = planes.T.copy().view("<i4")[:, 0]
        vector = ((zigzag >> 1) ^ -(zigzag & 1)).astype(np.float32)
        if bits >= 1:
            vector -= np.concatenate([dither(seed, chunk) for chunk in chunks(self.weights)])
        return vector * np.float32(step)
