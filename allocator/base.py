"""What a policy is given, and what it must do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from joulefl.core import cost
from joulefl.core.codecs.base import Codec
from joulefl.core.cost import Fleet
from joulefl.core.records import Bools, Curvature, Decision, Feedback, Floats, Ints, Observation, State, Work
from joulefl.core.scenario import Scenario


@dataclass(frozen=True, eq=False)
class Problem:
    """The facts of a run that no policy can change, and the sizes of work that follow from them."""

    scenario: Scenario
    fleet: Fleet
    codec: Codec
    buffers: int
    """Float32 values that travel beside each gradient."""
    cycles_per_sample: Floats
    """Over the fleet."""
    samples: Ints
    """Over the fleet: the size of each device's training data."""
    curvature: Curvature | None = None
    """Given by a strongly convex task, whose target is `targets.msd_db`."""
    ceiling: float | None = 1.0
    """The metric of a perfect model, if the task knows it."""
    measured_cycles: tuple[Floats, float] | None = None
    """On a real network: each device's cycles a round whatever its batch, and the server's a gradient."""

    @cached_property
    def _round_cycles(self) -> tuple[Floats, Floats, float]:
        """Over the fleet, the cycles of a round whatever its batch and bits, and of encoding at 1 bit; then
        those of decoding at 1 bit. Measured cycles do not tell the widths apart."""
        devices, count = self.scenario.devices, len(self.fleet)
        if self.measured_cycles:
            return self.measured_cycles[0], np.zeros(count), 0.0
        charged = self.codec.weights if self.scenario.codec.charge_cycles else 0
        per_weight = devices.encode_cycles_per_weight or (self.codec.encode_cycles_per_weight,)
        return (
            cost.per_device(devices.cycles_per_step, count) * self.scenario.task.local_steps,
            charged * cost.per_device(per_weight, count),
            charged * self.codec.decode_cycles_per_weight,
        )

    @cached_property
    def idle_power_w(self) -> float:
        """Of the whole system."""
        return float(self.fleet.idle_power_w.sum()) + self.scenario.server.idle_power_w

    def cycles(self, devices: Ints | int, batch: Any, bits: Any = 1.0) -> Any:
        """Return each device's cycles for a round of local steps on `batch` samples each, and encoding."""
        fixed, encode, _ = self._round_cycles
        training = batch * self.scenario.task.local_steps * self.cycles_per_sample[devices]
        return training + fixed[devices] + encode[devices] * self.codec.encode_effort(bits)

    def server_cycles(self, bits: Any = 1.0) -> Any:
        """Return the server's cycles for each gradient of so many bits a weight."""
        given = self.measured_cycles[1] if self.measured_cycles else self.scenario.server.cycles_per_gradient
        return given + self._round_cycles[2] * self.codec.decode_effort(bits)

    @cached_property
    def server_cycles_per_gradient(self) -> float:
        """At 1 bit a weight."""
        return float(self.server_cycles())

    def payload_bits(self, bits: Any) -> Any:
        """Return the size of an upload at `bits` a weight, with its headers and buffers."""
        return self.codec.payload_bits(bits) + 32 * self.buffers

    def max_rate_bps(self, observation: Observation, devices: Ints, bandwidth_hz: Any) -> Any:
        """Return each device's rate at full power. The last axis runs over `devices`."""
        if observation.uplink_bps is not None:
            return observation.uplink_bps[devices] + 0 * bandwidth_hz
        noise = self.scenario.channel.noise_w_per_hz
        power_w = self.fleet.tx_power_max_w[devices]
        return cost.capacity_bps(power_w, bandwidth_hz, observation.gain[devices], noise)

    def admitted(self, observation: Observation, bandwidth_hz: float | None = None) -> Ints:
        """(37): the online devices that can send above their least rate, by default on an equal share."""
        online = np.flatnonzero(observation.online)
        bandwidth_hz = bandwidth_hz or self.scenario.channel.bandwidth_hz / max(len(online), 1)
        return online[self.max_rate_bps(observation, online, bandwidth_hz) > self.fleet.rate_min_bps[online]]

    def work(
        self, observation: Observation, plan: Decision, delivered: Bools, payload_bits: Floats | None = None
    ) -> Work:
        """Return a plan's work, with the server's on those `delivered`. Uploads are as planned by default."""
        return Work(
            decision=plan,
            gain=observation.gain[plan.devices],
            cycles=self.cycles(plan.devices, plan.batch, plan.bits),
            payload_bits=self.payload_bits(plan.bits) if payload_bits is None else payload_bits,
            downlink_s=observation.delay_s[plan.devices],
            server_cycles=float(self.server_cycles(plan.bits)[delivered].sum()),
            ris_elements_on=0,
            latency_limit_s=observation.targets.latency_s,
        )

    def nobody(self) -> Decision:
        """Return the plan of an empty round."""
        ints, floats = np.zeros(0, dtype=np.int64), np.zeros(0)
        return Decision(ints, floats, ints, floats, floats, floats, floats, self.scenario.server.freq_min_hz)


class Policy(ABC):
    """Plans rounds. Its methods are pure: they change no argument, and remember only what is in the state.

    A policy that needs chance draws it from `joulefl.core.rng.generator`, keyed by the seed and the round.
    """

    #: The entries of the state that are virtual queues, for the log and the metrics.
    queues: ClassVar[tuple[str, ...]] = ()

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def start(self) -> State:
        """Return the state before round 1."""
        return {}

    @abstractmethod
    def decide(self, observation: Observation, state: State) -> Decision:
        """Return the round's plan."""

    def update(self, observation: Observation, decision: Decision, feedback: Feedback, state: State) -> State:
        """Return the state after the round. It is called for empty rounds too."""
        return state

    def link_cost(self, observation: Observation, gain: Floats, state: State) -> Floats:
        """Return the joules that this policy would pay for each link at `gain` ([..., device]).

        The RIS search minimises their sum. By default a link costs the time of a one-bit upload on an equal
        share of the band, up to the latency limit. That time is priced at the radio's power, the device's
        share of idle power, and the faster clock that makes up for it.
        """
        problem, channel, limit_s = self.problem, self.problem.scenario.channel, observation.targets.latency_s
        fleet, everyone = problem.fleet, np.arange(len(problem.fleet))
        share_hz = channel.bandwidth_hz / len(fleet)
        rate_bps = cost.capacity_bps(fleet.tx_power_max_w, share_hz, gain, channel.noise_w_per_hz)
        payload_bits = problem.payload_bits(problem.codec.nearest_width(1.0))
        freq_hz = np.minimum(problem.cycles(everyone, 2) / limit_s, fleet.freq_max_hz)
        watts = (
            fleet.tx_power_max_w
            + problem.idle_power_w / len(fleet)
            + 2 * cost.cpu_power_w(fleet.kappa, freq_hz)
        )
        return watts * observation.online * payload_bits / (rate_bps + payload_bits / limit_s)
