"""The allocator's side of a round, written once for real learning, rehearsals and contract tests."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from joulefl.allocator import policy_maker
from joulefl.allocator.base import Policy, Problem
from joulefl.core.messages import TrainReply
from joulefl.core.metric import Metric
from joulefl.core.records import Bill, Bools, Decision, Feedback, Floats, Observation, Score, Work
from joulefl.core.settings.run import Targets
from joulefl.server.network.base import Network, Readings
from joulefl.server.runs.record import DeviceWork, Round, ServerWork
from joulefl.server.runs.totals import Totals


@dataclass(frozen=True)
class Uploads:
    """What became of the chosen devices' gradients. Arrays are over the chosen."""

    delivered: Bools
    payload_bits: Floats
    """The bits sent, or for a device that gave no reply the bits planned."""
    loss_rms: Floats
    replies: dict[int, TrainReply] = field(default_factory=dict)
    """The well-formed ones, by device."""
    failures: dict[int, str] = field(default_factory=dict)
    """Why each other device's gradient was dropped."""


@dataclass(frozen=True)
class Scores:
    """What was measured of the model after a round."""

    estimate: Score | None = None
    test: Score | None = None
    validation_j: float = 0.0


class Allocation:
    """A policy on a network. Each round is `plan`, then `charge` for the work done, then `close`."""

    def __init__(
        self, network: Network, metric: Metric, make_policy: Callable[[Problem], Policy] | None = None
    ) -> None:
        scenario = network.problem.scenario
        self.network, self.metric, self.targets, self.totals = network, metric, scenario.targets, Totals()
        self._make_policy = make_policy or policy_maker(scenario.policy.name)
        self.policy = self._make_policy(self.problem)
        self.state = self.policy.start()

    @property
    def problem(self) -> Problem:
        return self.network.problem

    def plan(self, connected: Bools, downlink_bits: Floats) -> Decision:
        """Observe the network, and ask the policy."""
        number = self.totals.rounds + 1
        for change in self.problem.scenario.changes:
            if change.round == number:
                new = change.model_dump(include=set(Targets.model_fields), exclude_none=True)
                self.targets = self.targets.model_copy(update=new)
        if self.policy.problem is not self.problem:
            self.policy = self._make_policy(self.problem)
        online, zeros = connected & (self.problem.samples > 0), np.zeros(len(connected))
        blank = Observation(number, self.totals.time_s, self.targets, online, zeros, zeros)
        self.observation = self.network.observe(blank, downlink_bits, self.policy, self.state)
        self.decision, self._downlink_bits = self.policy.decide(self.observation, self.state), downlink_bits
        return self.decision

    def charge(self, uploads: Uploads) -> None:
        """Bill what really happened, the work of devices that failed included."""
        work = self.problem.work(self.observation, self.decision, uploads.delivered, uploads.payload_bits)
        self._uploads, self._charged = uploads, self.network.settle(work, uploads.replies)

    def close(self, scores: Scores) -> Round:
        """Move the policy's queues and the totals, and return the round's record."""
        seen, plan, uploads, (work, bill, readings) = (
            self.observation,
            self.decision,
            self._uploads,
            self._charged,
        )
        feedback = Feedback(
            bill.latency_s, bill.energy_j, uploads.delivered, uploads.loss_rms, scores.estimate
        )
        self.state = self.policy.update(seen, plan, feedback, self.state)
        scenario, test = self.problem.scenario, scores.test
        record = Round(
            round=seen.round,
            time_s=float(self.totals.time_s + self.network.elapsed_s(bill)),
            **{self.metric.key: test.value if test else None},
            test_samples=test.samples if test else None,
            estimate=scores.estimate.value if scores.estimate else None,
            target=self.metric.target(self.targets),
            latency_limit_s=self.targets.latency_s,
            validation_energy_j=float(scores.validation_j),
            queues={name: float(self.state[name]) for name in self.policy.queues},
            online=int(seen.online.sum()),
            latency_s=float(bill.latency_s),
            energy_j=float(bill.energy_j),
            idle_power_w=self.problem.idle_power_w,
            idle_energy_j=float(bill.idle_energy_j),
            ris_power_w=work.ris_elements_on * scenario.ris.element_power_w,
            ris_energy_j=float(bill.ris_energy_j),
            server=ServerWork(
                float(work.server_cycles),
                float(work.decision.server_freq_hz),
                scenario.server.kappa,
                float(bill.server_energy_j),
            ),
            devices=self._devices(work, bill, readings),
        )
        clock_share = float(np.sum(plan.freq_hz / self.problem.fleet.freq_max_hz[plan.devices]))
        self.totals.add(record, bool(test and self.metric.meets(test.value, self.targets)), clock_share)
        return record

    def _devices(self, work: Work, bill: Bill, readings: Readings) -> list[DeviceWork]:
        plan, fleet, failures = work.decision, self.problem.fleet, self._uploads.failures
        columns = {
            "kappa": fleet.kappa[plan.devices],
            "gain": work.gain,
            "bandwidth_hz": plan.bandwidth_hz,
            "rate_bps": plan.rate_bps,
            "tx_power_w": bill.tx_power_w,
            "bits": plan.bits,
            "payload_bits": work.payload_bits.astype(int),
            "batch": plan.batch,
            "cycles": work.cycles,
            "freq_hz": plan.freq_hz,
            "downlink_bits": self._downlink_bits[plan.devices].astype(int),
            "downlink_s": work.downlink_s,
            "downlink_energy_j": fleet.rx_power_w[plan.devices] * work.downlink_s,
            "compute_energy_j": bill.compute_energy_j,
            "energy_j": bill.compute_energy_j + bill.radio_energy_j,
        }
        rows = zip(plan.devices.tolist(), *(column.tolist() for column in columns.values()), strict=True)
        return [
            DeviceWork(
                name=fleet.names[device],
                failure=failures.get(device),
                measured={key: float(value) for key, value in readings.get(device, {}).items()} or None,
                **dict(zip(columns, values, strict=True)),
            )
            for device, *values in rows
        ]
