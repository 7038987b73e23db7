"""What the rivals share: the same work in every round, as `policy.plan` states it."""

import numpy as np

from joulefl.allocator.base import Policy, Problem
from joulefl.allocator.deadline import repaid_limit_s, slow_to_deadline
from joulefl.core.records import Decision, Feedback, Floats, Ints, Observation, State

#: A link counts as no worse than another if it has this share of its rate.
ALIKE = 0.9
#: The devices in a round of `fixed` or `oort`, unless the plan says.
PACED_DEVICES = 8


class PlannedPolicy(Policy):
    """Reads `policy.plan`, and brings it within what the fleet, the task and the codec allow."""

    #: Devices in each round, unless the plan says. None is all of them.
    usual_devices: int | None = None

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        plan, count = problem.scenario.policy.plan, len(problem.fleet)
        self.wanted = min(plan.devices or self.usual_devices or count, count)
        self.batch = max(plan.batch, problem.min_batch)
        self.bits = float(problem.codec.nearest_width(plan.bits))


class PacedPolicy(PlannedPolicy):
    """Gives its devices equal bandwidth, and the clocks that meet the round's deadline most cheaply.

    A round that overruns is paid back by the next ones (the queue Z, in seconds), so the mean latency holds.
    """

    queues = ("Z",)
    usual_devices = PACED_DEVICES

    def start(self) -> State:
        return {"Z": 0.0}

    def update(self, observation: Observation, decision: Decision, feedback: Feedback, state: State) -> State:
        if not len(decision.devices):
            return state
        return state | {"Z": max(0.0, state["Z"] + feedback.latency_s - observation.targets.latency_s)}

    def deadline_s(self, observation: Observation, state: State) -> float:
        limit_s = observation.targets.latency_s
        return min(
            self.problem.scenario.policy.plan.deadline_share * limit_s, repaid_limit_s(limit_s, state["Z"])
        )

    def upload_s(self, observation: Observation, devices: Ints) -> Floats:
        """Return each device's time to send its update, on a chosen device's share of the band."""
        problem = self.problem
        share_hz = problem.scenario.channel.bandwidth_hz / max(min(self.wanted, len(devices)), 1)
        with np.errstate(divide="ignore"):
            return problem.payload_bits(self.bits) / problem.max_rate_bps(observation, devices, share_hz)

    def candidates(self, observation: Observation, state: State) -> Ints:
        """Return the admitted devices whose messages take at most half the round, or else the quickest."""
        admitted = self.problem.admitted(observation)
        air_s = observation.delay_s[admitted] + self.upload_s(observation, admitted)
        return admitted[
            air_s <= max(self.deadline_s(observation, state) / 2, air_s.min(initial=np.inf) / ALIKE)
        ]

    def plan_for(self, observation: Observation, devices: Ints, weight: Floats, state: State) -> Decision:
        """Return the plan for some devices, in ascending order."""
        problem, count = self.problem, len(devices)
        if not count:
            return problem.nobody()
        batch, bits = np.full(count, self.batch), np.full(count, self.bits)
        share_hz = np.full(count, problem.scenario.channel.bandwidth_hz / count)
        deadline_s = self.deadline_s(observation, state)
        return slow_to_deadline(problem, observation, devices, batch, bits, share_hz, weight, deadline_s)
