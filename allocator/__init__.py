"""Policies: pure functions from an observation and a state to a round's plan."""

from collections.abc import Callable

from joulefl.allocator.base import Policy, Problem
from joulefl.allocator.plugin import PluginPolicy
from joulefl.core.plugins import load_object

#: Each built-in policy's name, and what makes it from a `Problem`.
POLICIES = {
    "joule": "joulefl.allocator.joule.policy:Joule",
    "paper": "joulefl.allocator.paper:make_paper",
    "equal-rate": "joulefl.allocator.paper.baselines:EqualRate",
    "fixed-sb": "joulefl.allocator.paper.baselines:FixedSchedule",
    "random-joint": "joulefl.allocator.paper.baselines:make_random_joint",
    "fixed": "joulefl.allocator.rivals.fixed:Fixed",
    "oort": "joulefl.allocator.rivals.oort:Oort",
    **dict.fromkeys(("fedavg", "fedadam", "fedprox", "scaffold"), "joulefl.allocator.rivals.fedavg:FedAvg"),
}


def policy_maker(name: str) -> Callable[[Problem], Policy]:
    """Return what makes the policy of a built-in name or an import path."""
    return load_object(POLICIES[name]) if name in POLICIES else PluginPolicy


def make_policy(problem: Problem) -> Policy:
    """Return the policy that the scenario names."""
    return policy_maker(problem.scenario.policy.name)(problem)
