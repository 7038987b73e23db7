"""Run a policy against the real emulator and ledger, with a formula in the place of a model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from joulefl.allocator import Problem, make_policy
from joulefl.channel_emulator.local import LocalEmulator
from joulefl.core import cost, rng
from joulefl.core.codecs import make_codec
from joulefl.core.progress import sample_worth, step_worth
from joulefl.core.records import Bill, Decision, Emulator, Feedback, Observation, Score, State
from joulefl.core.scenario import Scenario

#: The accuracy after so many effective samples, in a given round.
Curve = Callable[[float, int], float]
_CHANGEABLE = ("accuracy", "msd_db", "latency_s")


@dataclass(frozen=True)
class Step:
    """One round. `time_s` and `samples` (effective ones) are totals at its end."""

    observation: Observation
    decision: Decision
    bill: Bill
    time_s: float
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


def observe(emulator: Emulator, scenario: Scenario, number: int, time_s: float) -> Observation:
    """Return what a policy sees of a round's direct links, and the targets then in force."""
    channel, targets = emulator.channel(scenario, number, time_s), scenario.targets
    changed = {name: scenario.changed(name, number, getattr(targets, name)) for name in _CHANGEABLE}
    gain = channel.estimate.gain()
    return Observation(number, time_s, targets.model_copy(update=changed), channel.online, gain, 0 * gain)


def rehearse(
    problem: Problem, curve: Curve, alter: Callable[[Observation], Observation] = lambda seen: seen
) -> Iterator[Step]:
    """Yield `run.rounds` steps. Every gradient arrives, and estimates have their binomial noise."""
    scenario, policy, emulator = problem.scenario, make_policy(problem), LocalEmulator()
    state, time_s, samples = policy.start(), 0.0, 0.0
    every = scenario.evaluation.every_rounds
    for number in range(1, scenario.run.rounds + 1):
        seen = alter(observe(emulator, scenario, number, time_s))
        plan = policy.decide(seen, state)
        ones = np.ones(len(plan.devices))
        bill = emulator.charge(scenario, problem.work(seen, plan, ones > 0))
        time_s += bill.latency_s
        samples += step_worth(float(np.sum(plan.batch * sample_worth(plan.bits))))
        accuracy, size, estimate = curve(samples, number), scenario.evaluation.validation_samples, None
        if every and number % every == 0:
            right = rng.generator(scenario.run.seed, "rehearsal", number).binomial(size, accuracy)
            estimate = Score(right / size, size)
        feedback = Feedback(bill.latency_s, bill.energy_j, ones > 0, ones, estimate)
        state = policy.update(seen, plan, feedback, state)
        yield Step(seen, plan, bill, time_s, samples, accuracy, state)
