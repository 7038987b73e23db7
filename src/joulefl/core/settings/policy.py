"""Which policy allocates, and the settings of each."""

from typing import Annotated, Any

from pydantic import Field

from joulefl.core.settings.base import Batch, Bits, Count, Folded, Section, name_or_import_path
from joulefl.core.settings.paper import Paper

_PAPERS = {"codec": {"name": "uniform"}}

#: Every built-in policy, with the settings that it brings unless the user sets them.
POLICY_DEFAULTS: dict[str, dict[str, Any]] = {
    "joule": {},
    "paper": _PAPERS,
    "equal-rate": _PAPERS,
    "fixed-sb": _PAPERS,
    "random-joint": _PAPERS,
    "fixed": {},
    "oort": {},
    "fedavg": {
        "codec": {"name": "none", "downlink_bits": 32},
        "task": {"local_steps": 5},
        "optimizer": {"name": "fedavg"},
    },
}


class Plan(Section):
    """The plan of the policies fixed, oort and fedavg."""

    devices: Count = 8
    """Devices in each round. fedavg takes them all."""
    batch: Batch = 2
    """Samples in each device's batch."""
    bits: Bits = 1.0
    """Bits a weight, where the codec offers a choice."""
    deadline_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of targets.latency_s that clocks are slowed to fill. fedavg runs at full clock."""


class PolicySettings(Section):
    """The allocator."""

    name: Annotated[str, Folded, name_or_import_path(POLICY_DEFAULTS)] = "joule"
    """joule, paper, equal-rate, fixed-sb, random-joint, fixed, oort, fedavg, or your own as file.py:Class."""
    options: dict[str, bool | int | float | str] = Field(default_factory=dict)
    """Settings for a policy of your own."""
    plan: Plan = Field(default_factory=Plan)
    paper: Paper = Field(default_factory=Paper)
