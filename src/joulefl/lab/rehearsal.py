"""Run a policy against the real emulator and ledger, with a formula in the place of a model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from joulefl.allocator.base import Policy, Problem
from joulefl.channel_emulator.local import LocalEmulator
from joulefl.core import cost, rng
from joulefl.core.codecs import make_codec
from joulefl.core.progress import sample_worth, step_worth
from joulefl.core.records import Decision, Observation, Score, State
from joulefl.core.scenario import Scenario
from joulefl.server.network.emulated import EmulatedNetwork
from joulefl.server.round import Allocation, Scores, Uploads
from joulefl.server.runs.record import Round

#: The accuracy after so many effective samples, in a given round.
Curve = Callable[[float, int], float]
_ROUNDS = 1000


@dataclass(frozen=True)
class Step:
    """One round. `samples` are the effective ones so far."""

    observation: Observation
    decision: Decision
    record: Round
    samples: float
    accuracy: float
    state: State


def cnn_problem(scenario: Scenario) -> Problem:
    """Return the problem of the papers' CNN on MNIST, without loading either."""
    count, codec = scenario.devices.count, make_codec(scenario.codec, (108_842,))
    fleet = cost.make_fleet(scenario.devices)
    return Problem(scenario, fleet, codec, 168, np.full(count, 1e7), np.full(count, 55_000 // count))


def power_law(needed: float, accuracy: float = 0.9, power: float = 0.6) -> Curve:
    """Return a curve that rises from chance to `accuracy` at `needed` effective samples."""
    return lambda samples, _: 1 - min(0.9, (1 - accuracy) * (max(samples, 1) / needed) ** -power)


def rehearse(
    problem: Problem,
    curve: Curve,
    alter: Callable[[Observation], Observation] = lambda seen: seen,
    *,
    make_policy: Callable[[Problem], Policy] | None = None,
    lose_one_in: int = 0,
) -> Iterator[Step]:
    """Yield `run.rounds` steps. Policies see what `alter` makes of a round, and noisy estimates.

    With `lose_one_in`, each device's gradient is lost once in so many rounds.
    """

    class Altered(EmulatedNetwork):
        def observe(self, blank: Observation, policy: Policy, state: State) -> Observation:
            return alter(super().observe(blank, policy, state))

    scenario, count, samples = problem.scenario, len(problem.fleet), 0.0
    rounds = Allocation(Altered(problem, LocalEmulator()), make_policy)
    every, size = scenario.evaluation.period_rounds, scenario.evaluation.validation_samples
    for number in range(1, (scenario.run.rounds or _ROUNDS) + 1):
        plan = rounds.plan(np.ones(count, bool))
        delivered = (plan.devices + number) % (lose_one_in or np.inf) > 0
        rounds.charge(problem.exchange(plan))
        samples += step_worth(float(np.sum(delivered * plan.samples * sample_worth(plan.bits))))
        accuracy, estimate = curve(samples, number), None
        if every and number % every == 0:
            right = rng.generator(scenario.run.seed, "rehearsal", number).binomial(size, accuracy)
            estimate = Score(right / size, size)
        record = rounds.close(Uploads(delivered, np.where(delivered, 1.0, np.nan)), Scores(estimate))
        yield Step(rounds.observation, plan, record, samples, accuracy, rounds.state)
