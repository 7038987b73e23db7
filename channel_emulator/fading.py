"""Fading and shadowing that can be read at any round, time or place without the ones before it."""

from collections.abc import Callable

import numpy as np

from joulefl.core import rng
from joulefl.core.records import Complexes, Floats

#: Sinusoids in a correlated process. Its fourth moment is within 1% of a Gaussian's.
TERMS = 64


def complex_normal(generator: np.random.Generator, count: int) -> Complexes:
    """Return `count` draws of CN(0, 1)."""
    return generator.standard_normal(2 * count).view(np.complex128) * 0.5**0.5


class _Sinusoids:
    """Independent processes, each a sum of sinusoids whose correlation is the transform of their spectrum."""

    def __init__(
        self, generator: np.random.Generator, spectrum: Callable[[Floats], Floats], count: int, terms: int
    ) -> None:
        """`spectrum` maps quantiles ([process, term]) to radians for each unit of the argument."""
        within, turns = generator.random((count, 2, terms)).swapaxes(0, 1)
        self._rates = spectrum((np.arange(terms) + within) / terms)
        self._offsets = 2 * np.pi * turns

    def angles(self, at: float | Floats) -> Floats:
        return self._rates * at + self._offsets


class Fading:
    """Rayleigh fading of unit power on `count` paths.

    Without `doppler_hz` ([path]) it is drawn anew in each round. With it, it follows Clarke's model in time:
    ``E[g(t)·conj(g(t + τ))] = J0(2π·doppler_hz·τ)``.
    """

    def __init__(
        self, seed: int, purpose: str, count: int, doppler_hz: Floats | None, terms: int = TERMS
    ) -> None:
        self._seed, self._purpose, self._count = seed, purpose, count
        self._waves = None
        if doppler_hz is not None:
            most = 2 * np.pi * doppler_hz[:, None]
            generator = rng.generator(seed, purpose)
            self._waves = _Sinusoids(generator, lambda share: most * np.cos(np.pi * share), count, terms)

    def __call__(self, round_number: int, time_s: float) -> Complexes:
        if self._waves is None:
            return complex_normal(rng.generator(self._seed, self._purpose, round_number), self._count)
        angles = self._waves.angles(time_s)
        return np.exp(1j * angles).sum(axis=1) / angles.shape[1] ** 0.5


class Shadowing:
    """Normal shadowing of unit variance along each device's track.

    Two places s metres apart have Gudmundson's correlation, ``exp(-s / decorrelation_m)``, whose spectrum is
    Cauchy's law. A device that returns to a place meets the same shadow.
    """

    def __init__(self, seed: int, count: int, decorrelation_m: float) -> None:
        generator = rng.generator(seed, "shadowing")
        self._waves = _Sinusoids(generator, lambda q: np.tan(np.pi / 2 * q) / decorrelation_m, count, TERMS)

    def __call__(self, distance_m: Floats) -> Floats:
        return np.cos(self._waves.angles(distance_m[:, None])).sum(axis=1) * (2 / TERMS) ** 0.5
