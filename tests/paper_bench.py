"""Drive a policy with the real emulator and ledger, and a synthetic learning curve for a model."""

from dataclasses import dataclass, field

import numpy as np

from joulefl.allocator import make_policy
from joulefl.allocator.base import Problem
from joulefl.channel_emulator.local import LocalEmulator
from joulefl.core import cost
from joulefl.core.codecs import make_codec
from joulefl.core.loader import load_scenario
from joulefl.core.records import Feedback, Observation, Score
from joulefl.tasks.lms import LmsTrainer

CNN_WEIGHTS = 108_842


def problem_of(preset="headline", overrides=None, seed=100, curvature=None):
    scenario = load_scenario(preset, {"policy.name": "paper"} | (overrides or {}), seed)
    count, lms = scenario.devices.count, scenario.task.dataset == "lms"
    if lms and curvature is None:
        curvature = LmsTrainer(scenario).curvature
    weights = CNN_WEIGHTS if curvature is None else curvature.hessians.shape[1]
    return Problem(
        scenario,
        cost.make_fleet(scenario.devices),
        make_codec(scenario.codec, (weights,)),
        buffers=0 if lms else 168,
        cycles_per_sample=cost.per_device(scenario.devices.cycles_per_sample or (1e7,), count),
        samples=np.full(count, 1000),
        curvature=curvature,
    )


def observe(problem, round_number=1, time_s=0.0, emulator=None):
    scenario = problem.scenario
    channel = (emulator or LocalEmulator()).channel(scenario, round_number, time_s)
    names = ("accuracy", "msd_db", "latency_s")
    changed = {name: scenario.changed(name, round_number, getattr(scenario.targets, name)) for name in names}
    targets = scenario.targets.model_copy(update=changed)
    delay_s = np.zeros(len(problem.fleet))
    return Observation(round_number, time_s, targets, channel.online, channel.estimate.gain(), delay_s)


def curve(needed):
    """An accuracy that starts at chance and passes 0.9 at `needed` samples, taken nine a round."""
    return lambda samples, round_number: 1 - 0.9 / (1 + (9**1.25 - 1) * samples / needed) ** 0.8


@dataclass
class Trace:
    plans: list = field(default_factory=list)
    states: list = field(default_factory=list)
    latency_s: list = field(default_factory=list)
    energy_j: list = field(default_factory=list)
    accuracy: list = field(default_factory=list)

    @property
    def mean_latency_s(self):
        return np.mean([s for s, plan in zip(self.latency_s, self.plans, strict=True) if len(plan.devices)])

    @property
    def samples(self):
        return np.array([plan.batch.sum() for plan in self.plans])


def drive(problem, rounds, accuracy_of=None, until=None, alter=lambda observation: observation):
    """Run the scenario's policy for `rounds`, or until an evaluation finds the accuracy at `until`."""
    scenario, emulator, policy = problem.scenario, LocalEmulator(), make_policy(problem)
    accuracy_of, every = accuracy_of or curve(550), scenario.evaluation.every_rounds
    state, trace, samples, time_s = policy.start(), Trace(), 0, 0.0
    noise = np.random.default_rng(scenario.run.seed)
    for number in range(1, rounds + 1):
        observation = alter(observe(problem, number, time_s, emulator))
        plan = policy.decide(observation, state)
        chosen = plan.devices
        bill = emulator.charge(scenario, problem.work(observation, plan, len(chosen)))
        samples += plan.batch.sum() * 29 / (20 + plan.batch.sum())  # A large round teaches less a sample.
        time_s += bill.latency_s
        accuracy, evaluated = accuracy_of(samples, number), every and number % every == 0
        estimate = Score(noise.binomial(256, accuracy) / 256, 256) if evaluated else None
        ones = np.ones(len(chosen))
        feedback = Feedback(bill.latency_s, bill.energy_j, ones > 0, ones, estimate)
        state = policy.update(observation, plan, feedback, state)
        values = plan, state, bill.latency_s, bill.energy_j, accuracy
        for column, value in zip(vars(trace).values(), values, strict=True):
            column.append(value)
        if until and evaluated and accuracy >= until:
            break
    return trace
