"""What a device measures of its gradients for the policy, in the few rounds that ask."""

import numpy as np

from joulefl.core.records import SKETCH_NUMBERS, Vector
from joulefl.core.shaping import Shaping, dot


def sketches(gradients: list[Vector], shaping: Shaping, generator: np.random.Generator) -> Vector:
    """Return a count sketch of each gradient, in the optimizer's own units.

    Sketches made with one generator's draws keep the gradients' inner products, on average.
    """
    length = len(gradients[0])
    signs = 1 - 2 * generator.integers(2, size=length, dtype=np.int8)
    signed = (shaping.scale(shaping.precondition(each.copy())) * signs for each in gradients)
    padded = (np.pad(each, (0, -length % SKETCH_NUMBERS)) for each in signed)
    return np.array([each.reshape(-1, SKETCH_NUMBERS).sum(axis=0) for each in padded])


def coding_error(vector: Vector, estimate: Vector, shaping: Shaping) -> float:
    """Return the codec's squared error over the squared norm, averaged over the tensors by their sizes."""
    errors, vector = shaping.precondition(estimate - vector), shaping.precondition(vector.copy())
    total = 0.0
    for tensor in shaping.tensors:
        if square := dot(vector[tensor.place], vector[tensor.place]):
            total += tensor.size * np.sqrt(dot(errors[tensor.place], errors[tensor.place]) / square)
    return float(np.nan_to_num((total / len(vector)) ** 2))
