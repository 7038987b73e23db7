"""Searches over a surface's discrete phases.

`direct` is [device] and `cascade` is [device, element]. With coefficients v, a device's power gain is
``|direct + cascade @ v|²``.
"""

import cmath
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from joulefl.core import rng
from joulefl.core.records import Complexes, Floats

#: Maps power gains ([..., device]) to what each link then costs.
LinkCost = Callable[[Floats], Floats]

#: Devices whose own optimum is a start: those that could save the most.
SWEPT_DEVICES = 16
#: Up to this many configurations, trying them all is quicker than searching.
ENUMERATED = 2500
#: Up to this many configurations, each change is priced exactly and the search also starts at random.
SMALL, RANDOM_STARTS = 10**9, 96
#: The most steps from a start. More steps, or more starts on a large surface, save about 0.1%.
STEPS = 6


def phases(bits: int) -> Complexes:
    """Return the coefficients of an element that is on."""
    return np.exp(2j * np.pi * np.arange(2**bits) / 2**bits).round(15)


def greedy(direct: Complexes, cascade: Complexes, bits: int) -> Complexes:
    """The RIS paper's first stage: each element in turn maximises ``Σ_i δ_i·gain_i``.

    The paper's δ favours devices with a poor direct path, but its formula is illegible in our copy. Ours is
    ``1 / |direct|²``. Some phase always beats "off" on this objective, so every element ends up on.
    """
    levels = phases(bits).tolist()
    per_radian = len(levels) / (2 * np.pi)
    total = direct / np.abs(direct)
    chosen = []
    for paths in np.ascontiguousarray(cascade.T / np.abs(direct)):
        level = levels[round(cmath.phase(np.vdot(paths, total)) * per_radian) % len(levels)]
        total += paths * level
        chosen.append(level)
    return np.array(chosen)


def sweep(direct: Complexes, cascade: Complexes, bits: int) -> Complexes:
    """Return [device, element]: for each device, the exact maximum of its own gain.

    At the optimum each element takes the phase that turns its path nearest to the direction of the sum.
    As that direction turns through one step of phase, every element moves on by one step, once. So M sorted
    changes, each under every common rotation, hold the optimum (after Ren et al., arXiv:2211.04704).
    """
    levels = phases(bits)
    step_rad, rows = 2 * np.pi / len(levels), np.arange(len(direct))[:, None]
    whole, part = np.divmod(np.angle(cascade), step_rad)
    start = -whole.astype(int) % len(levels)
    order = np.argsort(part, axis=1)
    aligned = (cascade * levels[start])[rows, order]
    sums = aligned.sum(axis=1, keepdims=True) + (levels[1] - 1) * aligned.cumsum(axis=1)
    turn = np.rint(np.angle(direct[:, None] * sums.conj()) / step_rad).astype(int) % len(levels)
    best = _power(direct[:, None] + levels[turn] * sums).argmax(axis=1)[:, None]
    moved = np.empty(cascade.shape, dtype=bool)
    moved[rows, order] = np.arange(cascade.shape[1]) <= best
    return levels[(start + moved + turn[rows, best]) % len(levels)]


def descent(
    direct: Complexes, cascade: Complexes, bits: int, link_cost: LinkCost, element_cost: float = 0.0
) -> Complexes:
    """Return coefficients that lower the sum of `link_cost`, plus `element_cost` for each element that is on.

    It starts from each device's exact optimum, the greedy answer and the surface switched off, and takes only
    steps that lower the cost. So it never loses to any of those.
    """
    levels, elements = np.append(0, phases(bits)), cascade.shape[1]
    search = _Search(direct, np.ascontiguousarray(cascade.T), levels, link_cost, element_cost)
    configurations = len(levels) ** elements
    small = configurations <= SMALL
    if configurations <= ENUMERATED:
        return search.best(levels[np.indices((len(levels),) * elements).reshape(elements, -1).T])
    swept = np.arange(len(direct))
    if len(direct) > SWEPT_DEVICES:
        alone, aided = link_cost(np.array([abs(direct), abs(direct) + abs(cascade).sum(axis=1)]) ** 2)
        swept = np.argsort(aided - alone)[:SWEPT_DEVICES]
    own = sweep(direct[swept], cascade[swept], bits)
    starts = np.vstack([np.zeros(elements), greedy(direct, cascade, bits), own])
    if small:
        starts = np.vstack([starts, rng.generator(0, "ris starts").choice(levels, (RANDOM_STARTS, elements))])
    else:
        starts = search.best(starts)[None]
    return search.best(search.descend(starts, exact=small))


def _power(amplitude: Complexes) -> Floats:
    return amplitude.real**2 + amplitude.imag**2


@dataclass(frozen=True)
class _Search:
    """Descents from several starts at once. Coefficients are [start, element]."""

    direct: Complexes
    paths: Complexes
    """[element, device]"""
    levels: Complexes
    """Off, then each phase."""
    link_cost: LinkCost
    element_cost: float

    def cost(self, totals: Complexes, elements_on: np.ndarray) -> Floats:
        return self.link_cost(_power(totals)).sum(axis=-1) + self.element_cost * elements_on

    def best(self, coefficients: Complexes) -> Complexes:
        costs = self.cost(self.direct + coefficients @ self.paths, (coefficients != 0).sum(axis=1))
        return coefficients[costs.argmin()]

    def descend(self, starts: Complexes, *, exact: bool) -> Complexes:
        """In each step, rank the elements by what their best change saves, and change the best first few."""
        coefficients, active, elements = starts.copy(), np.arange(len(starts)), starts.shape[1]
        lasts = np.unique((elements ** np.linspace(0, 1, 16)).round().astype(int)) - 1
        for _ in range(STEPS):
            now, rows = coefficients[active], np.arange(len(active))[:, None]
            totals, on = self.direct + now @ self.paths, now != 0
            shifts = self.levels[:, None, None] - now
            links, changes = (self._exact_changes if exact else self._linear_changes)(totals, shifts)
            changes += self.element_cost * ((self.levels != 0)[:, None, None] * 1.0 - on)
            changes[_power(shifts) < 1e-9] = np.inf
            order = changes.min(axis=0).argsort(axis=1)
            old, new = now[rows, order], self.levels[changes.argmin(axis=0)[rows, order]]
            moved = ((new - old)[:, :, None] * self.paths[order]).cumsum(axis=1)[:, lasts]
            switched = ((new != 0) * 1 - (old != 0)).cumsum(axis=1)[:, lasts]
            costs = self.cost(totals[:, None] + moved, switched)
            better = costs.min(axis=1) < links - 1e-9 * abs(links)
            taken = (np.arange(elements) <= lasts[costs.argmin(axis=1), None]) & better[:, None]
            coefficients[active[:, None], order] = np.where(taken, new, old)
            active = active[better]
            if not len(active):
                break
        return coefficients

    def _exact_changes(self, totals: Complexes, shifts: Complexes) -> tuple[Floats, Floats]:
        """Return the links' cost now, and [level, start, element]: its change if one element alone moves."""
        now = self.link_cost(_power(totals)).sum(axis=-1)
        after = self.link_cost(_power(totals[:, None] + shifts[..., None] * self.paths)).sum(axis=-1)
        return now, after - now[:, None]

    def _linear_changes(self, totals: Complexes, shifts: Complexes) -> tuple[Floats, Floats]:
        """The same to first order, which serves where one element moves a gain but little."""
        gain = _power(totals) + 1e-60
        now, below, above = self.link_cost(np.multiply.outer([1, 0.95, 1.05], gain))
        slope = (above - below) / (0.1 * gain)
        return now.sum(axis=-1), 2 * (shifts * ((slope * totals.conj()) @ self.paths.T)).real
