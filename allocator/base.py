"""What a policy is given, and what it must do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from joulefl.core import billing, cost
from joulefl.core.codecs.base import Codec
from joulefl.core.cost import Fleet
from joulefl.core.deltas import WHOLE, DeltaCodec
from joulefl.core.messages import HEADER_BYTES
from joulefl.core.metric import Metric
from joulefl.core.records import (
    SKETCH_NUMBERS,
    Bill,
    Curvature,
    Decision,
    Exchange,
    Feedback,
    Floats,
    Ints,
    Observation,
    State,
    Work,
)
from joulefl.core.scenario import Scenario

#: A forward pass's share of the cycles of a gradient.
FORWARD_SHARE = 1 / 3
_USUAL_DOWNLINK_BITS = 2.0
#: In a larger fleet, a device is admitted by its rate on this share of the band: rounds seldom choose more.
_MOST_SHARES = 64
#: The server's cycles to read a reply, and to check and add in each of its weights.
_REPLY_CYCLES, _FOLD_CYCLES_PER_WEIGHT = 1e5, 2.0
#: A device's cycles to sketch two gradients, and to work out the codec's error.
_SURVEY_CYCLES_PER_WEIGHT = 30.0


class _DeviceCycles(NamedTuple):
    """Over the fleet: the overhead of a round and of a local step, and the codec's for a weight at 1 bit."""

    round: Floats
    step: Floats
    encode: Floats
    decode: Floats


@dataclass(frozen=True, eq=False)
class Problem:
    """The facts of a run that no policy can change, and the sizes of work that follow from them."""

    scenario: Scenario
    fleet: Fleet
    codec: Codec
    buffers: int
    """Float32 values that travel beside each gradient: the buffers that training changes."""
    cycles_per_sample: Floats
    """Over the fleet."""
    samples: Ints
    """Over the fleet: the size of each device's training data."""
    curvature: Curvature | None = None
    """Given by a strongly convex task, whose target is `targets.msd_db`."""
    metric: Metric = field(default_factory=lambda: Metric(ceiling=1.0))
    min_batch: int = 1
    """The least batch whose gradient is that of a normal one. A plan's smaller batch is raised to it."""
    optimizer_cycles: float = 0.0
    """The server's, for its passes over the weights in each step."""
    shaping_cycles: float = 0.0
    """For shaping one step: on the server or, with local steps, on the devices."""

    @property
    def ceiling(self) -> float | None:
        return self.metric.ceiling

    @cached_property
    def idle_power_w(self) -> float:
        """Of the whole system."""
        return float(self.fleet.idle_power_w.sum()) + self.scenario.server.idle_power_w

    @property
    def local_steps(self) -> int:
        """Those of a plan that chooses none."""
        return self.scenario.task.local_steps or 1

    @property
    def downlink_width(self) -> float:
        """The bits a weight down of a plan that chooses none."""
        codec = self.scenario.codec
        return codec.downlink_bits or (_USUAL_DOWNLINK_BITS if codec.charge_downlink else WHOLE)

    @cached_property
    def deltas(self) -> DeltaCodec:
        """The downlink's codec."""
        return DeltaCodec(self.codec.sizes, self.scenario.run.seed)

    @cached_property
    def header_bits(self) -> int:
        return 8 * HEADER_BYTES * self.scenario.codec.charge_headers

    # The sizes of work. Each takes numbers or arrays, whose last axis runs over `devices`.

    @cached_property
    def _device_cycles(self) -> _DeviceCycles:
        devices, count = self.scenario.devices, len(self.fleet)
        settings = (
            devices.cycles_per_round,
            devices.cycles_per_step,
            devices.encode_cycles_per_weight or (self.codec.encode_cycles_per_weight,),
            devices.decode_cycles_per_weight or (self.deltas.decode_cycles_per_weight,),
        )
        return _DeviceCycles(*(cost.per_device(setting, count) for setting in settings))

    def receive_cycles(self, devices: Ints | int, downlink_bits: Any) -> Any:
        """Return each device's cycles for decoding the model."""
        codec = self.scenario.codec
        charged = codec.charge_cycles and codec.charge_downlink
        return charged * self.deltas.decode_cycles(downlink_bits, self._device_cycles.decode[devices])

    def codec_cycles(self, devices: Ints | int, bits: Any, downlink_bits: Any) -> Any:
        """Return each device's cycles for decoding the model and encoding its gradient."""
        weights = self.codec.weights * self.scenario.codec.charge_cycles
        encode = weights * self._device_cycles.encode[devices] * self.codec.encode_effort(bits)
        return encode + self.receive_cycles(devices, downlink_bits)

    def cycles(
        self,
        devices: Ints | int,
        batch: Any,
        bits: Any = 1.0,
        steps: Any = None,
        downlink_bits: Any = None,
        survey: bool = False,
    ) -> Any:
        """Return each device's cycles for a round of local steps on `batch` samples each, and the codec."""
        per_round, per_step = self._device_cycles.round[devices], self._device_cycles.step[devices]
        steps = self.local_steps if steps is None else steps
        training = per_round + (steps + survey) * (per_step + batch * self.cycles_per_sample[devices])
        training = training + (steps > 1) * steps * self.shaping_cycles + survey * self._survey_cycles
        width = self.downlink_width if downlink_bits is None else downlink_bits
        return training + self.codec_cycles(devices, bits, width)

    @cached_property
    def least_compute_s(self) -> Floats:
        """Over the fleet: the time of the least batch and the fewest bits, at the highest clock."""
        everyone = np.arange(len(self.fleet))
        return self.cycles(everyone, self.min_batch, self.codec.widths[0]) / self.fleet.freq_max_hz

    @property
    def _survey_cycles(self) -> float:
        return self.scenario.codec.charge_cycles * _SURVEY_CYCLES_PER_WEIGHT * self.codec.weights

    def scoring_cycles(self, devices: Ints, samples: Any) -> Any:
        """Return each device's cycles for forward passes alone."""
        passes = self._device_cycles.step[devices] * (samples > 0) + samples * self.cycles_per_sample[devices]
        return FORWARD_SHARE * passes

    def send_cycles(self, downlink_bits: Any) -> Any:
        """Return the server's cycles for encoding one device's copy of the model."""
        codec = self.scenario.codec
        charged = codec.charge_cycles and codec.charge_downlink
        return charged * self.deltas.encode_cycles(downlink_bits)

    def fold_cycles(self, bits: Any) -> Any:
        """Return the server's cycles for decoding one gradient and adding it in."""
        codec, given = self.codec, self.scenario.server.cycles_per_gradient
        decode = (
            self.scenario.codec.charge_cycles * codec.decode_cycles_per_weight * codec.decode_effort(bits)
        )
        return (given or _REPLY_CYCLES + _FOLD_CYCLES_PER_WEIGHT * codec.weights) + decode * codec.weights

    def server_cycles(self, bits: Any = 1.0, downlink_bits: Any = None) -> Any:
        """Return the server's cycles for each chosen device, both ways. `step_cycles` come on top."""
        return self.fold_cycles(bits) + self.send_cycles(
            self.downlink_width if downlink_bits is None else downlink_bits
        )

    def step_cycles(self, steps: Any = None) -> Any:
        """Return the server's cycles in a round of so many local steps, however many devices it has."""
        own = not self.scenario.server.cycles_per_gradient
        shapes = (self.local_steps if steps is None else steps) == 1
        return own * (self.optimizer_cycles + shapes * self.shaping_cycles)

    @cached_property
    def server_cycles_per_gradient(self) -> float:
        """At 1 bit a weight."""
        return float(self.server_cycles())

    def payload_bits(self, bits: Any, survey: bool = False) -> Any:
        """Return the most bits of an upload at `bits` a weight, with its headers and buffers."""
        return (
            self.codec.payload_bits(bits)
            + 32 * (self.buffers + 2 * SKETCH_NUMBERS * survey)
            + self.header_bits
        )

    def download_bits(self, downlink_bits: Any) -> Any:
        """Return the same of a download."""
        return self.deltas.payload_bits(downlink_bits) + 32 * self.buffers + self.header_bits

    def download_s(self, observation: Observation, devices: Ints, size_bits: Any, count: Any) -> Any:
        """Return each download's time on the air, if `count` devices are chosen: a radio's band is split."""
        if observation.downlink_bps is None:
            return np.zeros(np.broadcast_shapes(np.shape(size_bits), devices.shape))
        channel = self.scenario.channel
        if channel.paper_downlink and observation.uplink_bps is None:
            rate_bps = self.max_rate_bps(observation, devices, channel.bandwidth_hz / np.maximum(count, 1))
            return size_bits / np.maximum(rate_bps, 1.0)
        split = count if observation.uplink_bps is None else 1
        return observation.message_s + size_bits * split / observation.downlink_bps[devices]

    def max_rate_bps(self, observation: Observation, devices: Ints, bandwidth_hz: Any) -> Any:
        """Return each device's rate at full power. The last axis runs over `devices`."""
        if observation.uplink_bps is not None:
            return observation.uplink_bps[devices] + 0 * bandwidth_hz
        noise = self.scenario.channel.noise_w_per_hz
        power_w = self.fleet.tx_power_max_w[devices]
        return cost.capacity_bps(power_w, bandwidth_hz, observation.gain[devices], noise)

    def admitted(self, observation: Observation, bandwidth_hz: float | None = None) -> Ints:
        """Return the online devices that can send above their least rate, by default on an equal share.

        That is (37) of the journal paper.
        """
        online = np.flatnonzero(observation.online)
        bandwidth_hz = bandwidth_hz or self.scenario.channel.bandwidth_hz / min(
            len(online) or 1, _MOST_SHARES
        )
        return online[self.max_rate_bps(observation, online, bandwidth_hz) > self.fleet.rate_min_bps[online]]

    # From a plan to its bill.

    def completed(self, plan: Decision) -> Decision:
        """Fill in the steps and the downlink that a plan left open, and raise batches to `min_batch`."""
        count = len(plan.devices)
        steps = np.full(count, self.local_steps) if plan.steps is None else plan.steps
        if self.scenario.optimizer.sends_change(steps.max(initial=1)):
            steps = np.maximum(steps, 2)  # One step's reply is a gradient, which does not mix with changes.
        return replace(
            plan,
            batch=np.maximum(plan.batch, self.min_batch),
            steps=steps,
            downlink_bits=np.full(count, self.downlink_width)
            if plan.downlink_bits is None
            else plan.downlink_bits,
        )

    def exchange(self, plan: Decision) -> Exchange:
        """Return a plan's training exchange, if every payload fills its budget and every gradient arrives."""
        plan, devices = self.completed(plan), plan.devices
        server_cycles = float(self.server_cycles(plan.bits, plan.downlink_bits).sum())
        return Exchange(
            purpose="train",
            plan=plan,
            downlink_bits=self.download_bits(plan.downlink_bits),
            uplink_bits=self.payload_bits(plan.bits, plan.survey) + np.zeros(len(devices)),
            cycles=self.cycles(devices, plan.batch, plan.bits, plan.steps, plan.downlink_bits, plan.survey),
            codec_cycles=self.codec_cycles(devices, plan.bits, plan.downlink_bits),
            validation_cycles=np.zeros(len(devices)),
            server_cycles=server_cycles + self.step_cycles(plan.most_steps) * bool(len(devices)),
        )

    def work(self, observation: Observation, exchange: Exchange) -> Work:
        """Return an exchange on this round's links."""
        plan, devices, bits = exchange.plan, exchange.plan.devices, exchange.uplink_bits
        if observation.message_s:
            plan = replace(
                plan, rate_bps=np.maximum(bits, 1) / (bits / plan.rate_bps + observation.message_s)
            )
        round_trip_s = observation.round_trip_s
        return Work(
            decision=plan,
            gain=observation.gain[devices],
            cycles=exchange.cycles,
            payload_bits=bits,
            downlink_s=self.download_s(observation, devices, exchange.downlink_bits, len(devices)),
            round_trip_s=np.zeros(len(devices)) if round_trip_s is None else round_trip_s[devices],
            sharing=observation.sharing,
            server_cycles=exchange.server_cycles,
            ris_elements_on=0,
            latency_limit_s=observation.targets.latency_s,
        )

    def bill(self, observation: Observation, work: Decision | Exchange) -> Bill:
        """Return what the ledger would charge for a plan or an exchange, apart from any RIS."""
        exchange = self.exchange(work) if isinstance(work, Decision) else work
        return billing.charge(self.scenario, self.fleet, self.work(observation, exchange))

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
    #: Whether `Feedback.loss_rms` must be over single samples, which takes devices a little longer.
    wants_sample_losses: ClassVar[bool] = False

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
