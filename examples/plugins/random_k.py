"""A codec of your own: send a random share of the weights, scaled up so that the estimate is unbiased.

joulefl run --set codec.name=examples/plugins/random_k.py:RandomK
"""

import numpy as np

from joulefl.core.codecs import Codec


class RandomK(Codec):
    widths = (1.0, 2.0, 4.0, 8.0)
    encode_cycles_per_weight = decode_cycles_per_weight = 10.0  # A guess. `joulefl calibrate` times encode.

    def payload_bits(self, bits):
        return 32 * np.ceil(self.weights * bits / 32)

    def encode(self, vector, bits, seed):
        return vector[self._kept(bits, seed)].astype("<f4").tobytes()

    def decode(self, payload, bits, seed):
        kept = self._kept(bits, seed)
        self.require_length(payload, 4 * len(kept))
        vector = np.zeros(self.weights, np.float32)
        vector[kept] = np.frombuffer(payload, "<f4") * (self.weights / len(kept))
        return vector

    def _kept(self, bits, seed):
        count = int(self.payload_bits(bits)) // 32
        return np.random.default_rng(seed).choice(self.weights, count, replace=False)
