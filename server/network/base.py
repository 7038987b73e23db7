"""What the round needs of a network, emulated or real."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

import numpy as np
from flwr.serverapp import Grid

from joulefl.allocator.base import Policy, Problem
from joulefl.core.messages import Hello
from joulefl.core.records import Bill, Bools, Decision, Exchange, Observation, State, Work
from joulefl.server.problem import with_device, with_samples
from joulefl.server.roster import Roster

#: What was read off each device's hardware, or learned of its link. Each device that replied has an entry.
Readings = dict[int, dict[str, float]]


@dataclass(frozen=True)
class Charge:
    """An exchange as it really went, and its bill."""

    exchange: Exchange
    work: Work
    bill: Bill
    readings: Readings = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)


class Network(ABC):
    """Shows each round to the policy, and bills it. A round calls its methods in the order below."""

    problem: Problem
    """Replaced, never changed, when the network learns something."""
    is_real = False

    def join(self, device: int, hello: Hello) -> None:
        """Take note of a device that has just joined."""
        self.problem = with_device(self.problem, device, hello)

    def resize(self, device: int, samples: int) -> None:
        """Take note of a device's data having grown. 0 is no news."""
        if samples and samples != self.problem.samples[device]:
            self.problem = with_samples(self.problem, device, samples)

    def count_buffers(self, changing: int) -> None:
        """Take note of how many of the model's buffers training changes."""
        if changing != self.problem.buffers:
            self.problem = replace(self.problem, buffers=changing)

    def prepare(self, grid: Grid, roster: Roster, charged: Bools) -> list[Charge]:
        """Measure whatever needs it before a round, and return what that cost.

        `charged` says, over the fleet, whose battery is not flat.
        """
        return []

    @abstractmethod
    def observe(self, blank: Observation, policy: Policy, state: State) -> Observation:
        """Fill in the links of an observation, and who of those online can be reached."""

    def begin(self) -> None:  # noqa: B027
        """Note that an exchange starts. A round's first starts when it is observed."""

    def timeout_s(self, observation: Observation, exchange: Exchange) -> float:
        """Return the wall-clock time to wait for an exchange's replies."""
        return self.problem.scenario.run.reply_timeout_s

    def outages(self, decision: Decision) -> Bools:
        """Return, over the chosen, whose upload is lost on the air."""
        return np.zeros(len(decision.devices), dtype=bool)

    @abstractmethod
    def settle(self, observation: Observation, exchange: Exchange, readings: Readings) -> Charge:
        """Return an exchange as it really went, with its bill."""

    def wait(self, busy_s: float, least_s: float) -> float:
        """End a round whose exchanges took `busy_s`. Return the time besides, which is at least `least_s`."""
        return least_s
