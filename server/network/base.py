"""What the round needs of a network, emulated or real."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
from flwr.serverapp import Grid

from joulefl.allocator.base import Policy, Problem
from joulefl.core.messages import Hello, TrainReply
from joulefl.core.records import Bill, Bools, Decision, Floats, Observation, State, Work
from joulefl.server.problem import with_device
from joulefl.server.roster import Roster

#: What was read off each device's hardware, or learned of its link.
Readings = dict[int, dict[str, float]]


class Network(ABC):
    """Shows each round to the policy, and bills it. A round calls its methods in the order below."""

    problem: Problem
    """Replaced, never changed, when the network learns something."""

    def join(self, device: int, hello: Hello) -> None:
        """Take note of a device that has just joined."""
        self.problem = with_device(self.problem, device, hello)

    def prepare(self, grid: Grid, roster: Roster) -> None:  # noqa: B027
        """Measure whatever needs it before a round."""

    @abstractmethod
    def observe(self, blank: Observation, downlink_bits: Floats, policy: Policy, state: State) -> Observation:
        """Fill in an observation that holds only the round, the time, the targets and who is connected."""

    def outages(self, decision: Decision) -> Bools:
        """Return, over the chosen, whose upload is lost on the air."""
        return np.zeros(len(decision.devices), dtype=bool)

    @abstractmethod
    def settle(self, work: Work, replies: Mapping[int, TrainReply]) -> tuple[Work, Bill, Readings]:
        """Return the work as it really went, its bill, and the readings to log."""

    def allows_test(self) -> bool:
        """Return whether there is time to test on the devices."""
        return True

    def elapsed_s(self, bill: Bill) -> float:
        """Return how far the round moves the run's clock."""
        return float(bill.latency_s)
