"""Choose the finest step at which a vector's frames will fit a budget.

A histogram of magnitudes gives the shape of the size against the step, and a trial encoding gives its
level. The trial has a dither of its own, so the step says nothing about the dither that is sent.
"""

from functools import cache
from math import log, log2, sqrt

import numpy as np

from joulefl.core.codecs.dither import CHUNK, chunks, dither
from joulefl.core.codecs.frames import INDEX_LIMIT, Frame
from joulefl.core.codecs.levels import FLOAT_MAX
from joulefl.core.records import Floats, Vector

#: The steps that the model tries, in octaves from the peak, and the magnitudes that it tells apart.
_STEPS, _MAGNITUDES = np.arange(-21, 12.5, 0.5), np.arange(-39.5, 0.5, 0.5)
_FINEST = 2.0**-149  # the least float32
#: A trial of far fewer bits than this is mostly luck, and hardly corrects the model.
_TRUST_BITS = 150
_TRIALS = 4


def round_to_step(values: Vector, step: float, noise: Vector) -> Vector:
    """Return the dithered indices of the values."""
    indices = values / np.float32(step)
    indices += noise
    return np.rint(indices, out=indices)


def choose_step(vector: Vector, peak: float, budget_bits: float) -> float:
    """Return a float32 step at which the frames nearly fill the budget, and seldom exceed it."""
    # A sample will do for the shape, if it holds some hundreds of the values that will not round to zero.
    stride = int(budget_bits / 8000) | 1
    model = _model_bits(vector, stride, peak)
    octaves = _solve(model, budget_bits)
    for _ in range(_TRIALS):
        bits, spread = _trial(vector, _step(peak, octaves))
        miss = abs(log(bits / budget_bits))
        settled = miss < 0.2 + 2 * spread or (bits < budget_bits and octaves <= -log2(INDEX_LIMIT))
        if not settled and stride > 1:
            stride, model = 1, _model_bits(vector, 1, peak)
        # Leave room for the dither's luck, and for the model's slope on the way from the trial.
        wanted_bits = budget_bits / (1 + 4 * spread + 0.15 * min(miss, 0.5))
        correction = (2 ** np.interp(octaves, _STEPS, np.log2(model)) + _TRUST_BITS) / (bits + _TRUST_BITS)
        octaves = _solve(model, wanted_bits * correction)
        if settled:
            break
    return _step(peak, octaves)


def _step(peak: float, octaves: float) -> float:
    finest = max(peak / (INDEX_LIMIT - 2), _FINEST)
    step = np.float32(min(max(peak * 2**octaves, finest), FLOAT_MAX))
    return float(step) if step >= finest else float(step) + float(np.spacing(step))


def _solve(model: Floats, bits: float) -> float:
    """Return the step, in octaves from the peak, at which the model gives `bits`."""
    return float(np.interp(-np.log(bits), -np.log(model), _STEPS))


def _model_bits(vector: Vector, stride: int, peak: float) -> Floats:
    """Return a rough size of the frames at each of `_STEPS`.

    The constants were fitted to frames of gradients, and of Gaussian, Laplacian and uniform vectors.
    """
    relative = np.abs(vector[::stride])
    relative /= np.float32(peak)
    bins = 2 * 127 + 1  # half octaves up to 1.0, as the leading bits of a float32 count them
    counts = stride * np.bincount(relative.view(np.int32) >> 22, minlength=bins)[-len(_MAGNITUDES) :]
    counts[-1] = max(counts[-1], 1)  # a sample may miss the peak
    kept, value_bits = np.einsum("ijk,k", _costs(), counts)
    gap_bits = kept * (1.15 * np.log2(10 + np.e * len(vector) / kept) - 1.12)
    table_bits = 56 + np.minimum(3 * kept, 200)
    return gap_bits + value_bits + table_bits


@cache
def _costs() -> Floats:
    """Return, for each step and magnitude, the chance that the index is not zero, and its value's bits."""
    ratio = 2 ** (_MAGNITUDES + 0.25 - _STEPS[:, None])
    return np.array([np.minimum(ratio, 1), np.log2(np.maximum(1.4 * ratio, 1))])


def _trial(vector: Vector, step: float) -> tuple[float, float]:
    """Return the bits of a trial encoding, and roughly their relative standard deviation."""
    bits = count = 0
    for chunk in chunks(len(vector)):
        noise = _trial_dither()[: chunk.stop - chunk.start]
        frame = Frame(round_to_step(vector[chunk], step, noise), noise)
        bits, count = bits + 8 * len(frame), count + frame.count
    return bits, sqrt(max(1 - count / len(vector), 0.1) / (count + 1))


@cache
def _trial_dither() -> Vector:
    return dither("trial", slice(0, CHUNK))
