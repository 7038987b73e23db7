"""Devices that come and go."""

from functools import lru_cache

import numpy as np

from joulefl.core import rng
from joulefl.core.cost import per_device
from joulefl.core.records import Bools, Floats
from joulefl.core.scenario import Scenario

#: The mean number of tosses in a block of time, and the number drawn, which is too few once in 10^14 blocks.
_TOSSES, _DRAWN = 16, 56


class Presence:
    """A two-state Markov chain for each device: spells online and offline have exponential lengths.

    At the events of a Poisson process, a device tosses a coin that says "online" with the chance
    `online_fraction`. Its state is its last toss, so any time can be read from two blocks of keyed draws.
    """

    def __init__(self, scenario: Scenario) -> None:
        self._seed, self._spell_s = scenario.run.seed, scenario.channel.online_spell_s
        fractions = per_device(scenario.channel.online_fraction, scenario.devices.count)
        self._count = len(fractions)
        self._groups = [(f, np.flatnonzero(fractions == f)) for f in np.unique(fractions[fractions < 1])]
        self._tosses = lru_cache(maxsize=2 * len(self._groups))(self._draw)

    def online(self, time_s: float) -> Bools:
        online = np.ones(self._count, dtype=bool)
        for group, (fraction, members) in enumerate(self._groups):
            # A toss ends a spell online with the chance 1 - fraction, which sets the time between tosses.
            block, into = divmod(time_s / (self._spell_s * (1 - fraction)), _TOSSES)
            times, states = self._tosses(group, int(block))
            online[members] = _latest(times, states, into)
        return online

    def _draw(self, group: int, block: int) -> tuple[Floats, Bools]:
        """Return the times of a block's tosses, and the states: the one it inherits, then one a toss."""
        fraction, members = self._groups[group]
        draws = []
        for index in (block - 1, block):
            generator = rng.generator(self._seed, "presence", group, index)
            times = generator.standard_exponential((len(members), _DRAWN)).cumsum(axis=1)
            draws.append((times, generator.random((len(members), _DRAWN + 1)) < fraction))
        before, (times, states) = draws
        states[:, 0] = _latest(*before, _TOSSES)
        return times, states


def _latest(times: Floats, states: Bools, at: float) -> Bools:
    return states[np.arange(len(states)), (times <= at).sum(axis=1)]
