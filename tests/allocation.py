"""A policy against the real emulator and ledger, with a formula in the place of a model."""

from dataclasses import dataclass

import numpy as np

from joulefl.allocator import Problem, make_policy
from joulefl.channel_emulator.local import LocalEmulator
from joulefl.core import cost
from joulefl.core.codecs import make_codec
from joulefl.core.loader import load_scenario
from joulefl.core.progress import sample_worth, step_worth
from joulefl.core.records import Bill, Decision, Feedback, Observation, Score, Work


@dataclass
class Step:
    observation: Observation
    decision: Decision
    bill: Bill
    samples: float
    accuracy: float
    state: dict


def cnn_problem(preset="headline", overrides=None, seed=0):
    scenario = load_scenario(preset, overrides, seed)
    count = scenario.devices.count
    codec = make_codec(scenario.codec, (108_842,))
    return Problem(
        scenario, cost.make_fleet(scenario.devices), codec, 168, np.full(count, 1e7), np.full(count, 1000)
    )


def power_law(needed, accuracy=0.9, power=0.55):
    """Return a learning curve that reaches `accuracy` after `needed` effective samples."""
    return lambda samples, round_number: 1 - min(0.9, (1 - accuracy) * (max(samples, 1) / needed) ** -power)


def steps(problem, curve):
    """Yield one `Step` after another, without end."""
    scenario, policy, emulator = problem.scenario, make_policy(problem), LocalEmulator()
    state, time_s, samples, noise = policy.start(), 0.0, 0.0, np.random.default_rng(scenario.run.seed)
    for number in range(1, 10**6):
        channel = emulator.channel(scenario, number, time_s)
        targets = scenario.targets.model_copy(
            update={"accuracy": scenario.changed("accuracy", number, scenario.targets.accuracy)}
        )
        seen = Observation(
            number, time_s, targets, channel.online, channel.actual.gain(), np.zeros(len(problem.fleet))
        )
        plan = policy.decide(seen, state)
        bill = charge(problem, seen, plan)
        time_s += bill.latency_s
        samples += step_worth(float(np.sum(plan.batch * sample_worth(plan.bits))))
        accuracy, size = curve(samples, number), scenario.evaluation.validation_samples
        estimate = Score(noise.binomial(size, accuracy) / size, size) if number % 4 == 0 else None
        ones = np.ones(len(plan.devices))
        state = policy.update(
            seen, plan, Feedback(bill.latency_s, bill.energy_j, ones > 0, ones, estimate), state
        )
        yield Step(seen, plan, bill, samples, accuracy, state)


def charge(problem, observation, plan):
    chosen = plan.devices
    work = Work(
        plan,
        observation.gain[chosen],
        problem.cycles(chosen, plan.batch),
        problem.payload_bits(plan.bits),
        observation.delay_s[chosen],
        problem.server_cycles_per_gradient * len(chosen),
        0,
        observation.targets.latency_s,
    )
    return LocalEmulator().charge(problem.scenario, work)
