"""A user's own policy, with its plans checked: the ledger would charge an impossible one without a word."""

from dataclasses import replace
from inspect import isabstract
from typing import Any

import numpy as np

from joulefl.allocator.base import Policy, Problem
from joulefl.core.errors import InputError
from joulefl.core.plugins import blame, defined_at, load_object
from joulefl.core.records import Decision, Feedback, Floats, Observation, State
from joulefl.core.settings.base import MAX_BATCH

_SLACK = 1 + 1e-6
_ARRAYS = ("devices", "bits", "batch", "freq_hz", "bandwidth_hz", "rate_bps", "weight")


class PluginPolicy(Policy):
    """What the import path in `policy.name` makes of a `Problem`."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        path = problem.scenario.policy.name
        make = load_object(path)
        self._where = defined_at(make, path)
        with blame("making the policy", self._where):
            policy = make(problem) if callable(make) and not isabstract(make) else None
        if not isinstance(policy, Policy):
            raise InputError(
                f"{self._where}: policy.name should name a subclass of joulefl.allocator.base.Policy that "
                "defines decide(observation, state)"
            )
        self._policy, self.queues = policy, policy.queues  # type: ignore[misc]
        # Nothing tells whether it reads them.
        self.wants_sample_losses = type(policy).update is not Policy.update  # type: ignore[misc]
        self._decide_at = defined_at(policy.decide, self._where)

    def start(self) -> State:
        with blame("the policy's start", self._where):
            return self._checked(self._policy.start(), "start")

    def decide(self, observation: Observation, state: State) -> Decision:
        where = self._decide_at
        with blame("the policy's decide", where):
            plan = self._policy.decide(observation, state)
            if not isinstance(plan, Decision):
                raise InputError(f"{where}: decide should return a Decision, not {type(plan).__name__}")
            arrays: dict[str, Any] = {name: np.asarray(getattr(plan, name)) for name in _given(plan)}
            plan = replace(plan, **arrays)
            if fault := fault_in(self.problem, observation, plan):
                raise InputError(f"{where}: in the plan for round {observation.round}, {fault}")
        return plan if len(plan.devices) else self.problem.nobody()

    def update(self, observation: Observation, decision: Decision, feedback: Feedback, state: State) -> State:
        with blame("the policy's update", self._where):
            return self._checked(self._policy.update(observation, decision, feedback, state), "update")

    def link_cost(self, observation: Observation, gain: Floats, state: State) -> Floats:
        with blame("the policy's link_cost", self._where):
            return self._policy.link_cost(observation, gain, state)

    def _checked(self, state: State, method: str) -> State:
        if not isinstance(state, dict) or not state.keys() >= set(self.queues):
            raise InputError(
                f"{self._where}: {method} should return the state: a dict that holds every queue"
            )
        return state


def _given(plan: Decision) -> list[str]:
    return [*_ARRAYS, *(name for name in ("steps", "downlink_bits") if getattr(plan, name) is not None)]


def fault_in(problem: Problem, observation: Observation, plan: Decision) -> str | None:
    """Return why the devices and the server could not carry a plan out, or None if they can."""
    devices, fleet, server = plan.devices, problem.fleet, problem.scenario.server
    for name in _given(plan):
        values = getattr(plan, name)
        if values.shape != (devices.size,) or not np.isfinite(values).all():
            return f"{name} should hold one finite number for each chosen device"
    if not devices.size:
        return None
    if devices.dtype.kind not in "iu" or not np.array_equal(
        devices, np.intersect1d(devices, np.flatnonzero(observation.online))
    ):
        return "devices should be the indices of devices that are online, in ascending order"
    if plan.batch.dtype.kind not in "iu" or not ((plan.batch >= 1) & (plan.batch <= MAX_BATCH)).all():
        return f"batch should hold integers from 1 to {MAX_BATCH:,}"
    if plan.steps is not None and (plan.steps.dtype.kind not in "iu" or not (plan.steps >= 1).all()):
        return "steps should hold integers of 1 or more"
    if (
        plan.downlink_bits is not None
        and not ((plan.downlink_bits >= 0.1) & (plan.downlink_bits <= 32)).all()
    ):
        return "downlink_bits should lie between 0.1 and 32"
    if any(problem.codec.nearest_width(bits) != bits for bits in set(plan.bits.tolist())):
        return "bits should be widths that the codec has: see its nearest_width"
    if not np.allclose(fleet.clock_hz(devices, plan.freq_hz), plan.freq_hz, rtol=_SLACK - 1):
        return "freq_hz should be clocks that the devices have: see the fleet's clock_hz"
    if not server.freq_min_hz / _SLACK <= plan.server_freq_hz <= server.freq_max_hz * _SLACK:
        return "server_freq_hz should lie between server.freq_min_hz and server.freq_max_hz"
    if (plan.weight < 0).any() or not plan.weight.any():
        return "weight should not be negative, nor zero for all"
    if observation.uplink_bps is None and not (
        (plan.bandwidth_hz > 0).all()
        and plan.bandwidth_hz.sum() <= problem.scenario.channel.bandwidth_hz * _SLACK
    ):
        return "bandwidth_hz should be positive, and add up to at most channel.bandwidth_hz"
    most_bps = problem.max_rate_bps(observation, devices, plan.bandwidth_hz)
    if not ((plan.rate_bps > 0) & (plan.rate_bps <= most_bps * _SLACK)).all():
        return "rate_bps should be positive, and at most the problem's max_rate_bps"
    return None
