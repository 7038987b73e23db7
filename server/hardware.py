"""Take what a device says of itself on joining into the facts that policies plan with."""

import logging
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from joulefl.allocator.base import Problem
from joulefl.core.messages import Hello
from joulefl.core.settings.base import Frequency

log = logging.getLogger(__name__)


def with_device(problem: Problem, device: int, hello: Hello) -> Problem:
    """Return the problem with a device's samples and clock steps; the same object if they are no news.

    A device that cannot set its clock, or on a real network does not offer to, runs at one clock: the one
    that it names, or else the scenario's highest.
    """
    if problem.samples[device] != hello.samples:
        problem = replace(problem, samples=_with(problem.samples, device, hello.samples))
    if "freq_steps_hz" not in hello.hardware and not problem.scenario.network.real:
        return problem
    fleet = problem.fleet
    steps = _steps_hz(hello) or (float(fleet.freq_max_hz[device]),)
    if steps == fleet.freq_steps_hz[device]:
        return problem
    fleet = replace(
        fleet,
        freq_min_hz=_with(fleet.freq_min_hz, device, steps[0]),
        freq_max_hz=_with(fleet.freq_max_hz, device, steps[-1]),
        freq_steps_hz=tuple(_with(list(fleet.freq_steps_hz), device, steps)),
    )
    return replace(problem, fleet=fleet)


def _steps_hz(hello: Hello) -> tuple[float, ...]:
    steps = hello.hardware.get("freq_steps_hz", [])
    try:
        return tuple(
            sorted(TypeAdapter(Annotated[set[Frequency], Field(max_length=256)]).validate_python(steps))
        )
    except ValidationError:
        log.warning("%s lists clock steps that make no sense, so its clock counts as fixed", hello.name)
        return ()


def _with(values: Any, index: int, value: object) -> Any:
    values = values.copy()
    values[index] = value
    return values
