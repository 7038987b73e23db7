"""Random draws keyed by (seed, purpose, device, round).

No generator outlives a draw, so every policy meets the same channels and data, and a resumed or
networked run equals an unbroken one in a single process.
"""

from hashlib import blake2b

import numpy as np


def key(seed: int, purpose: str, *indices: int) -> int:
    """Return 63 well-mixed bits that depend on every argument."""
    text = " ".join(map(str, (seed, purpose, *indices)))
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest()) >> 1


def generator(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    """Return the generator of one draw, such as ``generator(seed, "batch", device, round)``."""
    return np.random.default_rng(key(seed, purpose, *indices))
