"""What lies between the server and the devices: it shows each round to the policy, and bills it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from flwr.serverapp import Grid

from joulefl.allocator import ris
from joulefl.allocator.base import Policy, Problem
from joulefl.core import cost
from joulefl.core.messages import Hello, TrainReply
from joulefl.core.records import Bill, Bools, Decision, Emulator, Floats, Observation, State, Work
from joulefl.server.problem import with_device
from joulefl.server.roster import Roster


class EmulatedMedium:
    """Channels and bills from the emulator. Each round calls `observe`, `outages` and `settle`, in order."""

    def __init__(self, problem: Problem, emulator: Emulator) -> None:
        self.problem = problem
        """Replaced, never changed, when the medium learns something: the strategy then remakes its policy."""
        self._emulator = emulator
        self._actual_gain = self._told_gain = np.zeros(len(problem.fleet))
        self._elements_on = 0
        emulator.channel(problem.scenario, 1, 0.0)  # A bad trace or plug-in is refused before any work.

    def join(self, device: int, hello: Hello) -> None:
        """Take note of a device that has just joined."""
        self.problem = with_device(self.problem, device, hello)

    def prepare(self, grid: Grid, roster: Roster) -> None:
        """Called before each round. A real network is probed here."""

    def observe(self, blank: Observation, downlink_bits: Floats, policy: Policy, state: State) -> Observation:
        """Fill in an observation that holds only the round, the time, the targets and who is connected."""
        scenario = self.problem.scenario
        channel = self._emulator.channel(scenario, blank.round, blank.time_s)
        seen = replace(blank, online=blank.online & channel.online, gain=channel.estimate.gain())
        reflection = None
        if channel.estimate.cascade is not None:
            reflection = ris.configure(policy, seen, channel.estimate, state)
            seen = replace(seen, gain=channel.estimate.gain(reflection))
            self._elements_on = int(np.count_nonzero(reflection))
        self._told_gain, self._actual_gain = seen.gain, channel.actual.gain(reflection)
        if not scenario.codec.charge_downlink:
            return seen
        radio = scenario.channel
        whole_band_bps = cost.capacity_bps(
            radio.downlink_power_w, radio.bandwidth_hz, seen.gain, radio.noise_w_per_hz
        )
        return replace(seen, delay_s=downlink_bits * seen.online.sum() / np.maximum(whole_band_bps, 1.0))

    def outages(self, decision: Decision) -> Bools:
        """Return, over the chosen, whose rate is above the true capacity at its transmit power."""
        return self._actual_gain[decision.devices] < self._told_gain[decision.devices]

    def settle(
        self, work: Work, replies: Mapping[int, TrainReply], nodes: Mapping[int, int], grid: Grid | None
    ) -> tuple[Work, Bill]:
        """Return the work as it is to be logged, and its bill. `replies` and `nodes` are keyed by device."""
        work = replace(work, ris_elements_on=self._elements_on)
        return work, self._emulator.charge(self.problem.scenario, work)

    def elapsed_s(self, bill: Bill) -> float:
        """Return how far the round moves the run's clock."""
        return float(bill.latency_s)

    def allows_test(self) -> bool:
        """Return whether there is time to test on the devices. An emulated test takes none."""
        return True

    def state(self) -> State:
        return {}

    def restore(self, state: State) -> None:
        """The emulator keeps nothing between rounds."""
