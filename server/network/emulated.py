"""An emulated network: channels and bills come from the emulator."""

from dataclasses import replace

import numpy as np

from joulefl.allocator import ris
from joulefl.allocator.base import Policy, Problem
from joulefl.core import cost
from joulefl.core.records import Bools, Decision, Emulator, Exchange, Observation, State
from joulefl.server.network.base import Charge, Network, Readings


class EmulatedNetwork(Network):
    """The emulator keeps nothing between rounds, so neither does this."""

    def __init__(self, problem: Problem, emulator: Emulator) -> None:
        self.problem, self._emulator = problem, emulator
        self._actual_gain = self._told_gain = np.zeros(len(problem.fleet))
        self._elements_on = 0
        emulator.channel(problem.scenario, 1, 0.0)  # A bad trace or plug-in is refused before any work.

    def observe(self, blank: Observation, policy: Policy, state: State) -> Observation:
        scenario, ones = self.problem.scenario, np.ones(len(blank.online))
        network, radio = scenario.network, scenario.channel
        channel = self._emulator.channel(scenario, blank.round, blank.time_s)
        seen = replace(blank, online=blank.online & channel.online, round_trip_s=network.round_trip_s * ones)
        if network.goodput_bps:
            down_bps = network.goodput_bps * ones
            seen = replace(seen, uplink_bps=down_bps, message_s=network.message_s, sharing=1.0)
        else:
            seen, reflection = replace(seen, gain=channel.estimate.gain()), None
            if channel.estimate.cascade is not None:
                reflection = ris.configure(policy, seen, channel.estimate, state)
                seen = replace(seen, gain=channel.estimate.gain(reflection))
                self._elements_on = int(np.count_nonzero(reflection))
            self._told_gain, self._actual_gain = seen.gain, channel.actual.gain(reflection)
            down_bps = cost.capacity_bps(
                radio.downlink_power_w, radio.bandwidth_hz, seen.gain, radio.noise_w_per_hz
            )
        return (
            replace(seen, downlink_bps=np.maximum(down_bps, 1.0)) if scenario.codec.charge_downlink else seen
        )

    def outages(self, decision: Decision) -> Bools:
        """Return, over the chosen, whose rate is above the true capacity at its transmit power."""
        return self._actual_gain[decision.devices] < self._told_gain[decision.devices]

    def settle(self, observation: Observation, exchange: Exchange, readings: Readings) -> Charge:
        work = replace(self.problem.work(observation, exchange), ris_elements_on=self._elements_on)
        return Charge(exchange, work, self._emulator.charge(self.problem.scenario, work), readings)
