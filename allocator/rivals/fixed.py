"""A plan tuned by hand: the strongest rival, since it has `joule`'s optimizer, codec and clock rule."""

import numpy as np

from joulefl.allocator.rivals.planned import ALIKE, PacedPolicy
from joulefl.core import rng
from joulefl.core.records import Decision, Feedback, Floats, Ints, Observation, State


class Fixed(PacedPolicy):
    """Takes the `policy.plan.devices` best links. Devices whose links are alike take turns.

    A device with n samples gets a turn in a share p of the rounds, in proportion to n but at most 1, and its
    update has the weight n/p. Every sample of these devices then counts alike.
    """

    def start(self) -> State:
        return super().start() | {"turns_owed": np.zeros(len(self.problem.fleet))}

    def decide(self, observation: Observation, state: State) -> Decision:
        pool, shares = self._pool(observation, state)
        # Without the shuffle, the same devices would always meet in a round.
        shuffle = rng.generator(self.problem.scenario.run.seed, "turns", observation.round).random(len(pool))
        claim = np.where(shares < 1, state["turns_owed"][pool] + shares + shuffle, np.inf)
        chosen = np.sort(np.argsort(-claim)[: self.wanted])
        return self.plan_for(observation, pool[chosen], (self.problem.samples[pool] / shares)[chosen], state)

    def update(self, observation: Observation, decision: Decision, feedback: Feedback, state: State) -> State:
        pool, shares = self._pool(observation, state)
        owed = state["turns_owed"].copy()
        owed[pool] += shares
        owed[decision.devices] -= 1
        return super().update(observation, decision, feedback, state) | {"turns_owed": owed}

    def _pool(self, observation: Observation, state: State) -> tuple[Ints, Floats]:
        """Return whose links are about as good as the last one needed, and their shares of turns."""
        candidates = self.candidates(observation, state)
        upload_s = self.upload_s(observation, candidates)
        pool = candidates[ALIKE * upload_s <= np.sort(upload_s)[: self.wanted].max(initial=0)]
        return pool, turn_shares(self.problem.samples[pool], self.wanted)


def turn_shares(samples: Ints, turns: int) -> Floats:
    """Share out a round's turns in proportion to the devices' samples, with at most one for each.

    >>> turn_shares(np.array([90, 6, 2]), turns=2).tolist()
    [1.0, 0.75, 0.25]
    """
    if turns >= len(samples):
        return np.ones(len(samples))
    # If the j largest devices get a whole turn each, the others share what is left, at so many turns
    # a sample. Too small a j wastes turns on devices that cannot use them, so the true rate is the highest.
    samples_left = np.sort(samples).cumsum()[::-1][:turns]
    return np.minimum(samples * np.max((turns - np.arange(turns)) / samples_left), 1.0)
