"""What `joule` is measured against, besides the papers: a plan tuned by hand, and Flower's FedAvg."""

import numpy as np

from joulefl.allocator.base import Policy
from joulefl.allocator.deadline import repaid_limit_s, slow_to_deadline
from joulefl.core.records import Decision, Feedback, Ints, Observation, State


class PlannedPolicy(Policy):
    """Gives its devices `policy.plan`'s batch and bits on equal bandwidth, at clocks slowed to the deadline.

    A round that overruns is paid back by the next ones (the queue Z, in seconds), so the mean latency holds.
    """

    queues = ("Z",)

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

    def candidates(self, observation: Observation, state: State) -> Ints:
        """Return the admitted devices whose upload takes at most half the round, or else the quickest."""
        problem, plan = self.problem, self.problem.scenario.policy.plan
        admitted = problem.admitted(observation)
        share_hz = problem.scenario.channel.bandwidth_hz / max(min(plan.devices, len(admitted)), 1)
        payload_bits = problem.payload_bits(problem.codec.nearest_width(plan.bits))
        upload_s = payload_bits / problem.max_rate_bps(observation, admitted, share_hz)
        quick = observation.delay_s[admitted] + upload_s <= self.deadline_s(observation, state) / 2
        return admitted[quick] if quick.any() else admitted[np.argsort(upload_s)[:1]]

    def plan_for(self, observation: Observation, devices: Ints, state: State) -> Decision:
        if not len(devices):
            return self.problem.nobody()
        problem, plan, ones = self.problem, self.problem.scenario.policy.plan, np.ones(len(devices))
        batch, bits = np.full(len(devices), plan.batch), problem.codec.nearest_width(plan.bits) * ones
        share_hz = problem.scenario.channel.bandwidth_hz / len(devices) * ones
        deadline_s = self.deadline_s(observation, state)
        return slow_to_deadline(
            problem, observation, np.sort(devices), batch, bits, share_hz, ones, deadline_s
        )


class Fixed(PlannedPolicy):
    """The `policy.plan.devices` best channels of each round."""

    def decide(self, observation: Observation, state: State) -> Decision:
        problem, candidates = self.problem, self.candidates(observation, state)
        rate_bps = problem.max_rate_bps(observation, candidates, problem.scenario.channel.bandwidth_hz)
        best = candidates[np.argsort(-rate_bps, kind="stable")[: problem.scenario.policy.plan.devices]]
        return self.plan_for(observation, best, state)


class FedAvg(Policy):
    """Every admitted device at full clock and power, weighted by the size of its data. It heeds no limit."""

    def decide(self, observation: Observation, state: State) -> Decision:
        problem, plan = self.problem, self.problem.scenario.policy.plan
        devices = problem.admitted(observation)
        if not len(devices):
            return problem.nobody()
        share_hz = np.full(len(devices), problem.scenario.channel.bandwidth_hz / len(devices))
        return Decision(
            devices=devices,
            bits=np.full(len(devices), problem.codec.nearest_width(plan.bits), dtype=float),
            batch=np.full(len(devices), plan.batch),
            freq_hz=problem.fleet.freq_max_hz[devices],
            bandwidth_hz=share_hz,
            rate_bps=problem.max_rate_bps(observation, devices, share_hz),
            weight=problem.samples[devices].astype(float),
            server_freq_hz=problem.scenario.server.freq_max_hz,
        )
