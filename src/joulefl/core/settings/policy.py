"""Which policy allocates, and the settings of each."""

from typing import Annotated, Any

from pydantic import Field

from joulefl.core.settings.base import Batch, Bits, Count, Folded, Positive, Section, name_or_import_path
from joulefl.core.settings.paper import Paper

_PAPERS = {"codec": {"name": "uniform"}}
#: FedAvg and its kin send float32 both ways.
_FEDAVG = {
    "codec.name": "none",
    "codec.downlink_bits": 32,
    "policy.plan.batch": 32,
    "task.local_steps": 10,
    "task.local_learning_rate": 0.02,
    "task.local_momentum": 0.9,
    "optimizer.name": "fedavg",
    "optimizer.average": 0.8,
}

#: Every built-in policy, with the settings that it brings unless the user sets them.
POLICY_DEFAULTS: dict[str, dict[str, Any]] = {
    "joule": {},
    "paper": _PAPERS,
    "equal-rate": _PAPERS,
    "fixed-sb": _PAPERS,
    "random-joint": _PAPERS,
    "fixed": {},
    "oort": {},
    "fedavg": _FEDAVG,
    "fedprox": _FEDAVG | {"task.proximal_mu": 0.01},
    "fedadam": _FEDAVG
    | {
        "optimizer.name": "fedadam",
        "optimizer.learning_rate": 0.01,
        "optimizer.momentum": 0.5,
        "optimizer.second_moment": 0.99,
    },
    "scaffold": _FEDAVG
    | {
        "task.local_learning_rate": 0.05,
        "task.local_momentum": 0.0,
        "optimizer.name": "scaffold",
        "optimizer.learning_rate": 1.0,
    },
}


class Plan(Section):
    """The plan of the rivals: fixed, oort, fedavg, fedadam, fedprox and scaffold."""

    devices: Count | None = None
    """Devices in each round. When unset, fixed and oort take 8, and the others all."""
    batch: Batch = 2
    """Samples in each local step, unless the task needs more. When unset, fedavg and its kin take 32."""
    bits: Bits = 1.0
    """Bits a weight, where the codec offers a choice."""
    deadline_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of targets.latency_s that fixed and oort may slow their clocks to fill."""


class PolicySettings(Section):
    """The allocator."""

    name: Annotated[str, Folded, name_or_import_path(POLICY_DEFAULTS)] = "joule"
    """joule, paper, equal-rate, fixed-sb, random-joint, fixed, oort, fedavg, fedadam, fedprox, scaffold, or
    your own as file.py:Class."""
    options: dict[str, bool | int | float | str] = Field(default_factory=dict)
    """Settings for a policy of your own."""
    expected_samples: Positive | None = None
    """A first guess at the training samples that the target takes, in small rounds. joule paces itself
    by it until the learning curve knows better. A preset's guess holds only for the preset's own task."""
    plan: Plan = Field(default_factory=Plan)
    paper: Paper = Field(default_factory=Paper)
