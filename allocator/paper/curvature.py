"""The closed forms (13) to (15) for SGD on a strongly convex task."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from joulefl.core.records import Curvature, Floats


class Terms(NamedTuple):
    """What (13) to (15) need of a set S, with H = Σ H_i and R = Σ R_i over S. Arrays run over sets."""

    data: Floats
    """Tr(H⁻¹R) / 2 for the deviation, or Tr(R) / 4 for the excess risk."""
    quantization: Floats
    """The same with the identity in the place of R."""
    least_curvature: Floats
    """λ_min(H)."""


class SteadyState:
    """The steady state of ``w ← w − μ·Σ gradient_i``, when a fixed set of devices sends noisy gradients."""

    def __init__(self, curvature: Curvature, excess_risk: bool = False) -> None:
        self._excess_risk = excess_risk
        matrices = curvature.hessians, curvature.noise_covariances
        diagonals = [np.einsum("dii->di", stack) for stack in matrices]
        self._diagonal = all(
            np.count_nonzero(m) == np.count_nonzero(d) for m, d in zip(matrices, diagonals, strict=True)
        )
        self._hessians: Floats = diagonals[0] if self._diagonal else curvature.hessians
        self._noises: Floats = diagonals[1] if self._diagonal else curvature.noise_covariances
        #: Over the fleet: the mean variance of an entry of one sample's gradient.
        self.entry_variance: Floats = diagonals[1].mean(1)
        # The greedy search meets the same few sets in round after round.
        self.joined = lru_cache(maxsize=max(100_000 // len(self._hessians), 1))(self._joined)

    def of(self, devices: list[int]) -> Terms:
        """Return the terms of one set."""
        terms = self.joined(frozenset(devices[:-1]))
        return Terms(*(values[devices[-1]] for values in terms))

    def _joined(self, members: frozenset[int]) -> Terms:
        """Return the terms of `members` with each device of the fleet added in turn."""
        inside = sorted(members)
        hessians = self._hessians + self._hessians[inside].sum(0)
        noises = self._noises + self._noises[inside].sum(0)
        if not self._diagonal:  # In the eigenvectors of H, only the diagonal of R matters.
            hessians, vectors = np.linalg.eigh(hessians)
            noises = np.einsum("dij,dij->dj", vectors, noises @ vectors)
        # A set that leaves some direction without curvature has a vast deviation, not an infinite one.
        hessians = np.maximum(hessians, 1e-12 * max(float(hessians.max()), 1e-100))
        weights = np.full_like(hessians, 0.25) if self._excess_risk else 0.5 / hessians
        return Terms((weights * noises).sum(1), weights.sum(1), hessians.min(1))


def steady_error(terms: Terms, step: float, samples: int, quantization_variance: Any) -> Any:
    """(13) or (14), for gradients of `samples` each whose quantizers add these variances in all."""
    return step * (terms.data / samples + terms.quantization * quantization_variance)


def contraction(terms: Terms, step: float) -> Any:
    """(15): the factor by which the error's distance from its steady state shrinks in a round."""
    return 1 - 2 * step * terms.least_curvature
