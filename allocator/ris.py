"""The first stage of a round with surfaces: choose each element's reflection coefficient."""

import numpy as np

from joulefl.allocator.base import Policy
from joulefl.allocator.ris_search import descent, greedy
from joulefl.core.records import Complexes, Floats, Links, Observation, State


def configure(policy: Policy, observation: Observation, links: Links, state: State) -> Complexes:
    """Return a coefficient for each element of every surface: 0 (off), or one of its phases.

    The default search lowers the sum of `policy.link_cost` over the online devices, plus the joules that the
    elements which are on would draw in a round at the latency limit.
    """
    assert links.cascade is not None
    settings, online = policy.problem.scenario.ris, np.flatnonzero(observation.online)
    if not len(online):
        return np.zeros(links.cascade.shape[1], dtype=complex)
    direct, cascade = links.direct[online], links.cascade[online]
    if settings.search == "greedy":
        return greedy(direct, cascade, settings.phase_bits)

    def link_cost(gain: Floats) -> Floats:
        if len(online) == len(observation.online):
            return policy.link_cost(observation, gain, state)
        whole = np.tile(observation.gain, (*gain.shape[:-1], 1))
        whole[..., online] = gain
        return policy.link_cost(observation, whole, state)[..., online]

    element_j = settings.element_power_w * observation.targets.latency_s
    return descent(direct, cascade, settings.phase_bits, link_cost, element_j)
