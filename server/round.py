"""The allocator's side of a round, written once for real learning, rehearsals and contract tests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import islice
from typing import Any

import numpy as np
from msgspec import UNSET

from joulefl.allocator import policy_maker
from joulefl.allocator.base import Policy, Problem
from joulefl.core import billing
from joulefl.core.messages import TrainReply
from joulefl.core.records import Bools, Decision, Exchange, Feedback, Floats, Ints, Observation, Score, Survey
from joulefl.core.settings.run import Targets
from joulefl.server.limits import EnergyLimits
from joulefl.server.network.base import Charge, Network, Readings
from joulefl.server.runs import itemize
from joulefl.server.runs.record import OtherWork, Round
from joulefl.server.runs.totals import Totals

#: Room in a quote for what is not known beforehand.
_QUOTE_MARGIN = 1.02
#: A line of the log lists at most so many devices' scores, and so many of the emptiest batteries.
_MOST_LISTED = 100


@dataclass(frozen=True)
class Uploads:
    """What became of the chosen devices' gradients. Arrays are over the chosen."""

    delivered: Bools
    loss_rms: Floats
    replies: dict[int, TrainReply] = field(default_factory=dict)
    """The well-formed ones, by device."""
    failures: dict[int, str] = field(default_factory=dict)
    """Why each other device's gradient was dropped."""
    scales: dict[int, float] = field(default_factory=dict)
    """What the replies that were too large were multiplied by."""
    surveys: dict[int, Survey] = field(default_factory=dict)
    """By position among the chosen."""


@dataclass(frozen=True)
class Scores:
    """What was measured of the model after a round."""

    estimate: Score | None = None
    test: Score | None = None
    coverage: float | None = None
    validation: float | None = None
    device_scores: dict[str, float | None] = field(default_factory=dict)
    met_target: bool = False
    suspects: Sequence[str] = ()


@dataclass(frozen=True)
class Quote:
    """The most that some work will cost the run."""

    seconds: float = 0.0
    joules: float = 0.0

    def __add__(self, other: "Quote") -> "Quote":
        return Quote(self.seconds + other.seconds, self.joules + other.joules)

    def __mul__(self, factor: float) -> "Quote":
        return Quote(self.seconds * factor, self.joules * factor)


class Allocation:
    """A policy on a network. Each round is `plan`, then `charge` for each exchange, then `close`."""

    def __init__(self, network: Network, make_policy: Callable[[Problem], Policy] | None = None) -> None:
        scenario = network.problem.scenario
        self.network, self.metric, self.targets = network, network.problem.metric, scenario.targets
        self.totals, self.limits = Totals.start(scenario.devices.count), EnergyLimits(scenario.devices)
        self._make_policy = make_policy or policy_maker(scenario.policy.name)
        self.policy = self._make_policy(self.problem)
        self.state = self.policy.start()
        self.clocks = {"device_share": 1.0, "server_hz": scenario.server.freq_max_hz}
        """Those of the last training, the devices' as a mean share of their highest. Other work takes the
        same, since time is worth as much there."""
        self._charges: list[Charge] = []
        self._busy_s = self._waited_s = self._idle_j = self._worked_j = 0.0

    @property
    def problem(self) -> Problem:
        return self.network.problem

    @property
    def time_s(self) -> float:
        """With the round so far."""
        return self.totals.time_s + self._busy_s + self._waited_s

    @property
    def energy_j(self) -> float:
        """With the round so far, and a RIS whose elements are all on."""
        return self.totals.energy_j + self._worked_j + self._idle_j + self._ris_w * self._busy_s

    @property
    def _ris_w(self) -> float:
        ris = self.problem.scenario.ris
        return ris.count * ris.elements * ris.element_power_w

    def retarget(self, targets: Targets) -> None:
        """Put targets in force. A stricter one has yet to be reached."""
        reached = self.metric.target(self.targets)
        if reached is not None and not self.metric.meets(reached, targets):
            self.totals.time_to_target_s = self.totals.energy_to_target_j = None
        self.targets = targets

    def observe(self, connected: Bools) -> Observation:
        """Return the network as it is now, and keep that as `observation`."""
        problem, limits, limit_s, zeros = (
            self.problem,
            self.limits,
            self.targets.latency_s,
            np.zeros(len(connected)),
        )
        if self.policy.problem is not problem:
            self.policy = self._make_policy(problem)
        number, time_s = self.totals.rounds + 1, self.time_s
        seen = Observation(
            number, time_s, self.targets, connected, zeros, zeros, energy_j=self.energy_j, hot=limits.hot
        )
        if limits.binding:
            seen = replace(
                seen, available_j=limits.available_j(limit_s), income_w=limits.income_w(time_s, limit_s)
            )
        seen = self.network.observe(seen, self.policy, self.state)
        size_bits = problem.download_bits(problem.downlink_width)
        delay_s = problem.download_s(seen, np.arange(len(connected)), size_bits, 1) + seen.message_s
        self.observation = replace(
            seen, delay_s=delay_s if seen.round_trip_s is None else delay_s + seen.round_trip_s
        )
        return self.observation

    def plan(self, connected: Bools, resting: bool = False) -> Decision:
        """Observe the network, and ask the policy. While the run is `resting`, it is offered nobody."""
        for change in self.problem.scenario.changes:
            if change.round == self.totals.rounds + 1:
                new = change.model_dump(include=set(Targets.model_fields), exclude_none=True)
                self.retarget(self.targets.model_copy(update=new))
        seen = self.observe(connected)
        offered = seen.online & (self.problem.samples > 0) & (not resting)
        if self.limits.binding:
            offered &= self.limits.offered(self.targets.latency_s)
        self._offer = replace(seen, online=offered)
        self.decision = plan = self.problem.completed(self.policy.decide(self._offer, self.state))
        if len(plan.devices):
            shares = plan.freq_hz / self.problem.fleet.freq_max_hz[plan.devices]
            self.clocks = {"device_share": float(shares.mean()), "server_hz": float(plan.server_freq_hz)}
        return plan

    def empty_exchange(self, purpose: str, devices: Ints, downlink_bits: Any, uplink_bits: Any) -> Exchange:
        """Return an exchange that is no training, at full power on equal bands, with no work in it yet."""
        problem, ones = self.problem, np.ones(len(devices))
        band_hz = ones * problem.scenario.channel.bandwidth_hz / max(len(devices), 1)
        wanted_hz = self.clocks["device_share"] * problem.fleet.freq_max_hz[devices]
        freq_hz = problem.fleet.clock_hz(devices, wanted_hz)
        rate_bps = np.maximum(problem.max_rate_bps(self.observation, devices, band_hz), 1e-3)
        none, zeros = 0 * devices, 0 * ones
        plan = Decision(
            devices, zeros, none, freq_hz, band_hz, rate_bps, zeros, self.clocks["server_hz"], none
        )
        return Exchange(purpose, plan, downlink_bits * ones, uplink_bits * ones, zeros, zeros, zeros, 0.0)

    def quote(self, exchange: Exchange) -> Quote:
        in_background = exchange.purpose != "train" and not len(exchange.plan.devices)
        bill = (
            self.background_charge(exchange).bill
            if in_background
            else self.problem.bill(self.observation, exchange)
        )
        wait_s = self.limits.overdraft_s(exchange.plan.devices, bill.device_energy_j, bill.latency_s)
        joules = bill.energy_j + self.problem.idle_power_w * wait_s + self._ris_w * bill.latency_s
        return Quote(bill.latency_s + wait_s, joules) * _QUOTE_MARGIN

    def exceeded(self, quote: Quote) -> str | None:
        """Return the limit of the run, "energy" or "time", that such work would break."""
        if self.targets.energy_j is not None and self.energy_j + quote.joules > self.targets.energy_j:
            return "energy"
        return "time" if self.targets.best and self.time_s + quote.seconds > self.targets.within_s else None

    def affordable(self, exchange: Exchange, reserves: float = 0.0) -> Bools:
        """Return, over an exchange's devices, who has the energy for it and so many reserves besides.

        A device that cannot afford to train is not offered again until it could.
        """
        limits, devices = self.limits, exchange.plan.devices
        if not limits.binding:
            return np.ones(len(devices), bool)
        bill = self.problem.bill(self.observation, exchange)
        energy_j = bill.device_energy_j * _QUOTE_MARGIN
        able = energy_j <= (limits.in_battery_j(bill.latency_s) - reserves * limits.reserve_j)[devices]
        if exchange.purpose == "train":
            able &= energy_j <= limits.available_j(max(self.targets.latency_s, bill.latency_s))[devices]
            limits.refuse(devices[~able], energy_j[~able])
        return able

    def charge(
        self, exchange: Exchange, readings: Readings | None = None, failures: dict[int, str] | None = None
    ) -> Charge:
        """Bill what really happened, the work of devices that failed included."""
        charge = self.network.settle(self.observation, exchange, readings or {})
        return self.book(replace(charge, failures=failures) if failures else charge)

    def background_charge(self, exchange: Exchange) -> Charge:
        """Return the charge of an exchange with no device that holds up no round."""
        work = replace(self.problem.work(self.observation, exchange), latency_limit_s=0.0)
        return Charge(exchange, work, billing.charge(self.problem.scenario, self.problem.fleet, work))

    def book(self, charge: Charge) -> Charge:
        """Add a charge to the round."""
        bill, devices = charge.bill, charge.exchange.plan.devices
        wait_s = self.limits.overdraft_s(devices, bill.device_energy_j, bill.latency_s)
        self._pass(devices, bill.device_energy_j, bill.latency_s + wait_s)
        self._busy_s, self._waited_s = self._busy_s + bill.latency_s, self._waited_s + wait_s
        self._worked_j += bill.energy_j - bill.idle_energy_j - bill.ris_energy_j
        for device, readings in charge.readings.items():
            self.limits.hear(device, readings)
        self._charges.append(charge)
        return charge

    def wait(self, seconds: float) -> None:
        """Let time pass in which nobody works."""
        self._pass(np.zeros(0, int), np.zeros(0), seconds)
        self._waited_s += seconds

    def _pass(self, devices: Ints, energy_j: Floats, seconds: float) -> None:
        idle_j = self.limits.spend(devices, energy_j, self.time_s, seconds)
        self.totals.device_energy_j += idle_j
        self.totals.device_energy_j[devices] += energy_j
        self._idle_j += float(idle_j.sum()) + self.problem.scenario.server.idle_power_w * seconds

    def close(self, uploads: Uploads, scores: Scores) -> Round:
        """Move the policy's queues and the totals, and return the round's record."""
        if (more_s := self.network.wait(self._busy_s, self._waited_s) - self._waited_s) > 0:
            self.wait(more_s)
        record, plan = self._record(uploads, scores), self.decision
        met = None if scores.coverage is None else scores.met_target
        feedback = Feedback(
            record.latency_s,
            record.energy_j,
            uploads.delivered,
            uploads.loss_rms,
            scores.estimate,
            uploads.surveys,
            met,
        )
        self.state = self.policy.update(self._offer, plan, feedback, self.state)
        record.queues = {name: float(self.state[name]) for name in self.policy.queues}
        self.totals.device_samples[plan.devices] += uploads.delivered * plan.samples
        clock_share = float(np.sum(plan.freq_hz / self.problem.fleet.freq_max_hz[plan.devices]))
        self.totals.add(record, scores.met_target, clock_share)
        self._charges, self._busy_s, self._waited_s, self._idle_j, self._worked_j = [], 0.0, 0.0, 0.0, 0.0
        return record

    def _record(self, uploads: Uploads, scores: Scores) -> Round:
        problem, charges, seconds, test = (
            self.problem,
            self._charges,
            self._busy_s + self._waited_s,
            scores.test,
        )
        (training,) = (charge for charge in charges if charge.exchange.purpose == "train")
        ris_w = training.work.ris_elements_on * problem.scenario.ris.element_power_w
        parts_j = itemize.parts_j(charges) | {"idle": self._idle_j, "ris": float(ris_w * self._busy_s)}
        devices = itemize.device_work(problem, training)
        for device, entry in zip(self.decision.devices.tolist(), devices, strict=True):
            entry.scale = float(uploads.scales.get(device, 1.0))
        charge_j = self.limits.charge_j
        batteries = np.flatnonzero(np.isfinite(charge_j))
        stores = np.sort(batteries[np.argsort(charge_j[batteries], kind="stable")[:_MOST_LISTED]]).tolist()
        return Round(
            round=self.observation.round,
            time_s=float(self.time_s),
            **{self.metric.key: test.value if test else None},  # type: ignore[arg-type]
            test_samples=test.samples if test else None,
            test_coverage=scores.coverage,
            device_scores=dict(islice(scores.device_scores.items(), _MOST_LISTED)) or UNSET,
            validation=scores.validation,
            estimate=scores.estimate.value if scores.estimate else None,
            target=self.metric.target(self.targets),
            latency_limit_s=self.targets.latency_s,
            queues={},
            online=int(self._offer.online.sum()),
            latency_s=float(self._busy_s),
            waited_s=float(self._waited_s),
            sharing=float(training.work.sharing),
            energy_j=float(sum(parts_j.values())),
            parts_j={part: float(energy_j) for part, energy_j in parts_j.items()},
            validation_energy_j=parts_j["validation"],
            uplink_bytes=int(sum(charge.work.payload_bits.sum() for charge in charges)) // 8,
            downlink_bytes=int(sum(charge.exchange.downlink_bits.sum() for charge in charges)) // 8,
            idle_power_w=float(self._idle_j / seconds if stores and seconds else problem.idle_power_w),
            idle_energy_j=float(self._idle_j),
            ris_power_w=ris_w,
            ris_energy_j=parts_j["ris"],
            server=itemize.server_work(problem, training),
            devices=devices,
            others=[
                OtherWork(
                    charge.exchange.purpose,
                    float(charge.bill.latency_s),
                    itemize.server_work(problem, charge),
                    itemize.device_work(problem, charge),
                )
                for charge in charges
                if charge is not training
            ],
            charge_j={problem.fleet.names[d]: float(charge_j[d]) for d in stores} or UNSET,
            suspects=list(scores.suspects) or UNSET,
        )


def among(exchange: Exchange, kept: Bools) -> Exchange:
    """Return an exchange with only some of its devices."""

    def arrays(record: Decision | Exchange) -> dict[str, Any]:
        values = {each.name: getattr(record, each.name) for each in fields(record)}
        return {name: value[kept] for name, value in values.items() if isinstance(value, np.ndarray)}

    plan = replace(exchange.plan, **arrays(exchange.plan))
    return replace(
        exchange, plan=plan, server_cycles=exchange.server_cycles * bool(kept.any()), **arrays(exchange)
    )
