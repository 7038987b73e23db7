"""The facts that policies plan with: from the scenario and the task, then from each device that joins."""

import logging
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError

from joulefl.allocator.base import Problem
from joulefl.core import cost
from joulefl.core.codecs import make_codec
from joulefl.core.messages import Hello
from joulefl.core.scenario import Scenario
from joulefl.core.settings.base import Cycles, Frequency
from joulefl.server.optimizer import step_cycles
from joulefl.tasks.base import Trainer

log = logging.getLogger(__name__)

_CYCLES: TypeAdapter[float] = TypeAdapter(Cycles)
_STEPS: TypeAdapter[set[float]] = TypeAdapter(Annotated[set[Frequency], Field(max_length=256)])


def make_problem(scenario: Scenario, trainer: Trainer) -> Problem:
    """Return what policies are told of a run."""
    count = scenario.devices.count
    optimizer_cycles, shaping_cycles = step_cycles(scenario, trainer.layout)
    return Problem(
        scenario=scenario,
        fleet=cost.make_fleet(scenario.devices),
        codec=make_codec(scenario.codec, trainer.layout.sizes),
        buffers=trainer.layout.buffers,
        cycles_per_sample=cost.per_device(
            scenario.devices.cycles_per_sample or [trainer.cycles_per_sample], count
        ),
        samples=np.array([trainer.samples(i) if trainer.server_has_data else 1 for i in range(count)]),
        curvature=trainer.curvature,
        metric=trainer.metric,
        min_batch=trainer.min_batch,
        optimizer_cycles=optimizer_cycles,
        shaping_cycles=shaping_cycles,
    )


def with_samples(problem: Problem, device: int, samples: int) -> Problem:
    return replace(problem, samples=_with(problem.samples, device, samples))


def with_device(problem: Problem, device: int, hello: Hello) -> Problem:
    """Return the problem with a device's samples, cycles and clock steps; the same object without news.

    A device that cannot set its clock, or on a real network does not offer to, runs at one clock: the one
    that it names, or else the scenario's highest.
    """
    if problem.samples[device] != hello.samples:
        problem = with_samples(problem, device, hello.samples)
    if hello.min_batch > problem.min_batch:
        problem = replace(problem, min_batch=hello.min_batch)
    cycles = (
        None if problem.scenario.devices.cycles_per_sample else _claim(hello, "cycles_per_sample", _CYCLES)
    )
    if cycles and cycles != problem.cycles_per_sample[device]:
        problem = replace(problem, cycles_per_sample=_with(problem.cycles_per_sample, device, cycles))
    if "freq_steps_hz" not in hello.hardware and not problem.scenario.network.real:
        return problem
    fleet = problem.fleet
    steps = tuple(sorted(_claim(hello, "freq_steps_hz", _STEPS) or [float(fleet.freq_max_hz[device])]))
    if steps == fleet.freq_steps_hz[device]:
        return problem
    fleet = replace(
        fleet,
        freq_min_hz=_with(fleet.freq_min_hz, device, steps[0]),
        freq_max_hz=_with(fleet.freq_max_hz, device, steps[-1]),
        freq_steps_hz=tuple(_with(list(fleet.freq_steps_hz), device, steps)),
    )
    return replace(problem, fleet=fleet)


def _claim(hello: Hello, key: str, kind: TypeAdapter[Any]) -> Any:
    """Return one of the things that a device said, or None if it did not or it makes no sense."""
    try:
        return kind.validate_python(hello.hardware[key]) if key in hello.hardware else None
    except ValidationError:
        log.warning("Passing over the %s of %s, which makes no sense", key, hello.name)
        return None


def _with(values: Any, index: int, value: object) -> Any:
    values = values.copy()
    values[index] = value
    return values
