"""Choose the finest step at which a vector's frames will fit a budget.

A histogram of magnitudes gives the shape of the size against the step, and a trial encoding gives its
level. Both look at a sample of a long vector. The trial has a dither of its own, so the step says nothing
about the dither that is sent.
"""

from collections.abc import Callable
from functools import cache
from math import log, log2, sqrt

import numpy as np

from joulefl.core.codecs.dither import CHUNK, chunks, dither_words
from joulefl.core.codecs.frames import INDEX_LIMIT, Frame
from joulefl.core.codecs.levels import FLOAT_MAX
from joulefl.core.records import Floats, Ints, Vector

#: The steps that the model tries, in octaves from the peak, and the magnitudes that it tells apart.
_STEPS, _MAGNITUDES = np.arange(-21, 12.5, 0.5), np.arange(-39.5, 0.5, 0.5)
_FINEST = 2.0**-149  # the least float32
#: A trial of far fewer bits than this is mostly luck, and hardly corrects the model.
_TRUST_BITS = 150
_TRIALS = 4
#: A sample holds one weight in √(budget / `_SAMPLE_BITS`), and at least one in `_MAX_STRIDE`.
_SAMPLE_BITS = 3300
_MAX_STRIDE = 12
#: A sample is made of strips of weights, because what a gap costs depends on the neighbours.
_STRIP = 64
_MIN_STRIPS = 64
#: About the size of a Huffman table, which a sample pays in full.
_TABLE_BITS = 300


class RateControl:
    """The search for a step, for one way of rounding."""

    def __init__(
        self, frame: Callable[[Vector, float], Frame], kept: Callable[[Floats], Floats], margin: float
    ) -> None:
        """`frame` rounds one chunk to a step, and `kept` is the chance that |x|/step does not round to zero.

        `margin` is how much of the budget to leave, in standard deviations of a trial's size.
        """
        self._frame, self._margin = frame, margin
        ratio = 2 ** (_MAGNITUDES + 0.25 - _STEPS[:, None])
        self._costs = np.array([kept(ratio), np.log2(np.maximum(1.4 * ratio, 1))])

    def choose_step(self, vector: Vector, peak: float, budget_bits: float) -> float:
        """Return a float32 step at which the frames nearly fill the budget, and seldom exceed it."""
        stride = min(
            int(sqrt(budget_bits / _SAMPLE_BITS)), len(vector) // (_MIN_STRIPS * _STRIP), _MAX_STRIDE
        )
        sample = _sample(vector, stride)
        model = self._log_bits(sample, len(vector), peak)
        octaves = _solve(model, budget_bits)
        for _ in range(_TRIALS):
            bits, spread = self._trial(sample, vector, _step(peak, octaves))
            miss = abs(log(bits / budget_bits))
            settled = miss < 0.2 + 2 * spread or (bits < budget_bits and octaves <= -log2(INDEX_LIMIT))
            if spread > 0.1 and sample is not vector:  # too few of the values that count are in the sample
                sample, model, settled = vector, self._log_bits(vector, len(vector), peak), False
            # Leave room for luck, and for the model's slope on the way from the trial.
            wanted_bits = budget_bits / (1 + self._margin * spread + 0.15 * min(miss, 0.5))
            correction = (np.exp(np.interp(octaves, _STEPS, model)) + _TRUST_BITS) / (bits + _TRUST_BITS)
            octaves = _solve(model, wanted_bits * correction)
            if settled:
                break
        return _step(peak, octaves)

    def _log_bits(self, sample: Vector, weights: int, peak: float) -> Floats:
        """Return the logarithm of a rough size of the frames, at each of `_STEPS`.

        The constants were fitted to frames of gradients, and of Gaussian, Laplacian and uniform vectors.
        """
        relative = np.abs(sample)
        relative /= np.float32(peak)
        bins = 2 * 127 + 1  # half octaves up to 1.0, as the leading bits of a float32 count them
        counts = np.bincount(relative.view(np.int32) >> 22, minlength=bins)[-len(_MAGNITUDES) :]
        scaled = counts * (weights / len(sample))
        scaled[-1] = max(scaled[-1], 1)  # a sample may miss the peak
        kept, value_bits = self._costs @ scaled
        gap_bits = kept * (1.15 * np.log2(10 + np.e * weights / kept) - 1.12)
        return np.log(gap_bits + value_bits + 56 + np.minimum(3 * kept, 200))

    def _trial(self, sample: Vector, vector: Vector, step: float) -> tuple[float, float]:
        """Return the bits that a trial encoding predicts, and roughly their relative standard deviation."""
        bits = count = 0
        for chunk in chunks(len(sample)):
            frame = self._frame(sample[chunk], step)
            bits, count = bits + 8 * len(frame), count + frame.count
        scale = 1 if sample is vector else (_bulk(vector, step) + 1) / (_bulk(sample, step) + 1)
        repeated_bits = (scale - 1) * min(_TABLE_BITS, bits / 10)
        return scale * bits - repeated_bits, sqrt(max(1 - count / len(sample), 0.1) / (count + 1))


def _sample(vector: Vector, stride: int) -> Vector:
    """Return one strip from each `stride` in a row, at random, so that a matrix's columns count alike."""
    if stride < 2:
        return vector
    parts = (vector[chunk] for chunk in chunks(len(vector) // _STRIP * _STRIP))
    strips = (part.reshape(-1, _STRIP) for part in parts)
    return np.concatenate([rows[_sample_rows(stride)[: len(rows) // stride]] for rows in strips]).ravel()


@cache
def _sample_rows(stride: int) -> Ints:
    count = CHUNK // _STRIP // stride
    return stride * np.arange(count) + dither_words("sample", slice(0, count)) // 256 % stride


def _bulk(vector: Vector, step: float) -> float:
    """Return about Σ log₂(1 + 6·|x|/step), which a frame's size follows closely whatever the values."""
    total = 0.0
    for chunk in chunks(len(vector)):
        terms = np.abs(vector[chunk])
        terms /= np.float32(step)
        terms += np.float32(1 / 6)
        logs = terms.view(np.int32)  # a float's bits, read as an integer, grow as its logarithm
        logs -= np.float32(1 / 6).view(np.int32)
        total += float(logs.astype(np.float32).sum())
    return total / 2**23


def _step(peak: float, octaves: float) -> float:
    finest = max(peak / (INDEX_LIMIT - 2), _FINEST)
    step = np.float32(min(max(peak * 2**octaves, finest), FLOAT_MAX))
    return float(step) if step >= finest else float(step) + float(np.spacing(step))


def _solve(log_bits: Floats, bits: float) -> float:
    """Return the step, in octaves from the peak, at which the model gives `bits`."""
    return float(np.interp(log(bits), log_bits[::-1], _STEPS[::-1]))
