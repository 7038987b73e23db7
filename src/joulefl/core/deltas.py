"""The compressed downlink: a model's change as bytes, applied alike by the server and by every device."""

from zlib import crc32

import numpy as np

from joulefl.core import rng
from joulefl.core.codecs import make_codec
from joulefl.core.messages import to_bytes, to_vector
from joulefl.core.records import Layout, Vector
from joulefl.core.scenario import Scenario
from joulefl.core.settings.codec import CodecSettings

_MAX_BITS = 16.0


class DeltaCodec:
    """A delta is a float32 scale, then the entropy codec's payload of the change.

    What one delta misses stays in the difference between the server's weights and the devices', and goes
    out with the next. The least-squares scale makes that difference shrink at any number of bits.
    """

    def __init__(self, scenario: Scenario, layout: Layout) -> None:
        self._codec = make_codec(CodecSettings(name="entropy"), layout.sizes)
        self._bits = min(scenario.codec.downlink_bits, _MAX_BITS)
        self._seed = scenario.run.seed

    def encode(self, change: Vector, version: int) -> bytes:
        """Return the delta that leads to `version`."""
        seed = rng.key(self._seed, "downlink", version)
        payload = self._codec.encode(change, self._bits, seed)
        estimate = self._codec.decode(payload, self._bits, seed).astype(float)
        power = estimate @ estimate
        return to_bytes(np.array([estimate @ change / power if power else 0], dtype=np.float32)) + payload

    def apply(self, weights: Vector, delta: bytes, version: int) -> Vector:
        """Return the weights of `version`, given those of the one before."""
        estimate = self._codec.decode(delta[4:], self._bits, rng.key(self._seed, "downlink", version))
        return weights + to_vector(delta[:4], 1) * estimate


def checksum(weights: Vector) -> int:
    return crc32(weights.data)
