"""An emulated network: channels and bills come from the emulator."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from joulefl.allocator import ris
from joulefl.allocator.base import Policy, Problem
from joulefl.core import cost
from joulefl.core.messages import TrainReply
from joulefl.core.records import Bill, Bools, Decision, Emulator, Floats, Observation, State, Work
from joulefl.server.network.base import Network, Readings


class EmulatedNetwork(Network):
    """The emulator keeps nothing between rounds, so neither does this."""

    def __init__(self, problem: Problem, emulator: Emulator) -> None:
        self.problem = problem
        self._emulator = emulator
        self._actual_gain = self._told_gain = np.zeros(len(problem.fleet))
        self._elements_on = 0
        emulator.channel(problem.scenario, 1, 0.0)  # A bad trace or plug-in is refused before any work.

    def observe(self, blank: Observation, downlink_bits: Floats, policy: Policy, state: State) -> Observation:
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

    def settle(self, work: Work, replies: Mapping[int, TrainReply]) -> tuple[Work, Bill, Readings]:
        work = replace(work, ris_elements_on=self._elements_on)
        readings = {device: reply.readings for device, reply in replies.items()}
        return work, self._emulator.charge(self.problem.scenario, work), readings
