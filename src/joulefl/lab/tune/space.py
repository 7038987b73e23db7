"""The settings that are searched for each policy, and their ranges."""

import math
from collections.abc import Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from joulefl.allocator.rivals.planned import PACED_DEVICES
from joulefl.core.errors import InputError
from joulefl.core.scenario import Scenario
from joulefl.core.tables import flatten

#: Ranges by dotted key.
Space = dict[str, BaseDistribution]
#: A setting's neighbourhood: this factor either way on a logarithmic scale, or else this share of its range.
_NEAR_FACTOR, _NEAR_SHARE = 2.5, 0.35
_FIRST_DOWNLINK_BITS = 2.0


def _scale(low: float, high: float) -> FloatDistribution:
    return FloatDistribution(low, high, log=True)


_DECAY, _AVERAGE = FloatDistribution(0.0, 0.99), FloatDistribution(0.0, 0.999)
_LOCAL_WORK: Space = {
    "policy.plan.batch": IntDistribution(1, 1024, log=True),
    "task.local_steps": IntDistribution(1, 256, log=True),
    "task.local_learning_rate": _scale(1e-4, 10),
    "optimizer.average": _AVERAGE,
}
_FEDAVG = _LOCAL_WORK | {"task.local_momentum": FloatDistribution(0.0, 0.95)}
_SERVER_STEP: Space = {"optimizer.learning_rate": _scale(1e-4, 1), "optimizer.momentum": _DECAY}
_BITS: Space = {"policy.plan.bits": _scale(0.1, 8), "codec.downlink_bits": _scale(0.25, 8)}
_PLANNED = _LOCAL_WORK | _SERVER_STEP | _BITS | {"policy.plan.deadline_share": _scale(0.05, 1)}

SPACES: dict[str, Space] = {
    "fedavg": _FEDAVG,
    "fedprox": _FEDAVG | {"task.proximal_mu": _scale(1e-4, 1)},
    "fedadam": _FEDAVG
    | _SERVER_STEP
    | {"optimizer.second_moment": FloatDistribution(0.8, 0.999), "optimizer.tau": _scale(1e-8, 0.1)},
    "scaffold": _LOCAL_WORK | {"optimizer.learning_rate": _scale(0.1, 10)},
    "fixed": _PLANNED,
    "oort": _PLANNED,
    "paper": _SERVER_STEP
    | {
        "policy.paper.pace": _scale(0.3, 100),
        "policy.paper.breadth": FloatDistribution(0.0, 1.0),
        "policy.paper.batches": IntDistribution(1, 1024, log=True),
    },
}


def search_space(scenario: Scenario, codec: bool) -> Space:
    """Return the ranges of the scenario's policy. With `codec`, the codec and its bits are searched too."""
    name = scenario.policy.name
    if name not in SPACES:
        raise InputError(f"{name} has no settings to search. Tune one of {', '.join(SPACES)}")
    space = dict(SPACES[name])
    if scenario.optimizer.name == "muon":  # Its local steps take their size from optimizer.learning_rate.
        space.pop("task.local_learning_rate", None)
    if name != "paper":
        space["policy.plan.devices"] = IntDistribution(1, scenario.devices.count, log=True)
    if codec:
        space |= _BITS | {"codec.name": CategoricalDistribution(("entropy", "top-k"))}
    return space


def in_effect(scenario: Scenario) -> dict[str, Any]:
    """Return a scenario's settings by dotted key, with values for the searched ones that it leaves unset."""
    is_paced = scenario.policy.name in ("fixed", "oort")
    return flatten(scenario.model_dump()) | {
        "policy.plan.devices": scenario.policy.plan.devices
        or (PACED_DEVICES if is_paced else scenario.devices.count),
        "task.local_steps": scenario.task.local_steps or 1,
        "optimizer.learning_rate": scenario.optimizer.rate,
        "codec.downlink_bits": scenario.codec.downlink_bits or _FIRST_DOWNLINK_BITS,
    }


def nearest(space: Space, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the point of the space that is nearest to some settings."""
    point = {}
    for key, limits in space.items():
        value = max(settings[key]) if isinstance(settings[key], tuple) else settings[key]
        if isinstance(limits, CategoricalDistribution):
            point[key] = value if value in limits.choices else limits.choices[0]
        elif isinstance(limits, FloatDistribution | IntDistribution):
            point[key] = min(max(value, limits.low), limits.high)
    return point


def neighbourhood(space: Space, point: Mapping[str, Any]) -> Space:
    """Return the part of the space around a point."""
    return {key: _around(limits, point[key]) for key, limits in space.items()}


def _around(limits: BaseDistribution, value: Any) -> BaseDistribution:
    if not isinstance(limits, FloatDistribution | IntDistribution):
        return limits
    reach = _NEAR_SHARE * (limits.high - limits.low)
    low, high = (value / _NEAR_FACTOR, value * _NEAR_FACTOR) if limits.log else (value - reach, value + reach)
    low, high = max(low, limits.low), min(high, limits.high)
    if isinstance(limits, IntDistribution):
        return IntDistribution(math.floor(low), math.ceil(high), log=limits.log)
    return FloatDistribution(low, high, log=limits.log)
