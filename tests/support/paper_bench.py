"""Drive a policy with the real emulator and ledger, and a synthetic learning curve for a model."""

from dataclasses import dataclass, field, replace

import numpy as np

from joulefl.allocator.base import Problem
from joulefl.channel_emulator.local import LocalEmulator
from joulefl.core import cost
from joulefl.core.codecs import make_codec
from joulefl.core.loader import load_scenario
from joulefl.core.records import Observation
from joulefl.lab import rehearsal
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


def observe(problem, round_number=1):
    channel = LocalEmulator().channel(problem.scenario, round_number, 0.0)
    gain = channel.estimate.gain()
    return Observation(round_number, 0.0, problem.scenario.targets, channel.online, gain, 0 * gain)


def curve(needed):
    """An accuracy that starts at chance and passes 0.9 at `needed` effective samples."""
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
    """Run the scenario's policy for `rounds`, or until the accuracy is at `until`."""
    overrides = {"run.rounds": rounds, "evaluation.validation_samples": 256}
    problem, trace = replace(problem, scenario=load_scenario(problem.scenario, overrides)), Trace()
    for step in rehearsal.rehearse(problem, accuracy_of or curve(550), alter):
        values = step.decision, step.state, step.record.latency_s, step.record.energy_j, step.accuracy
        for column, value in zip(vars(trace).values(), values, strict=True):
            column.append(value)
        if until and step.accuracy >= until:
            break
    return trace
