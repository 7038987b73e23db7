"""The records that cross boundaries. Arrays are in SI units, and a gain is a linear power gain.

An array "over the fleet" has one entry for each device, in the order of `Devices.all_names`. An array
"over the chosen" lines up with `Decision.devices`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from joulefl.core.scenario import Scenario
    from joulefl.core.settings.run import Targets

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Complexes = NDArray[np.complex128]
#: A model's values, or a gradient, as one flat array.
Vector = NDArray[np.float32]
#: All that a policy remembers: numbers and arrays by name, so that a checkpoint can hold it.
State = dict[str, Any]
#: The length of a gradient's sketch. Its squared norm is then right to about 12%.
SKETCH_NUMBERS = 128


@dataclass(frozen=True)
class Links:
    """Complex amplitude gains from each device to the access point."""

    direct: Complexes
    """[device]"""
    cascade: Complexes | None = None
    """[device, RIS element]: both hops through each element of every surface."""

    def gain(self, reflection: Complexes | None = None) -> Floats:
        """Return the power gains over the fleet, given each RIS element's reflection coefficient."""
        if self.cascade is None or reflection is None:
            return np.abs(self.direct) ** 2
        return np.abs(self.direct + self.cascade @ reflection) ** 2


@dataclass(frozen=True)
class Channel:
    """The radio's state in one round."""

    online: Bools
    actual: Links
    estimate: Links
    """What the allocator is told. It equals `actual` unless estimates are stale or noisy."""


@dataclass(frozen=True)
class Curvature:
    """What Algorithm 1 needs to know of a strongly convex task, at its optimum."""

    hessians: Floats
    """[device, weight, weight]"""
    noise_covariances: Floats
    """[device, weight, weight]: of one sample's gradient, before quantization."""


@dataclass(frozen=True)
class Observation:
    """What a policy knows when it plans a round. Arrays are over the fleet."""

    round: int
    """Its number, from 1."""
    time_s: float
    """The run's time at its start."""
    targets: Targets
    """The targets now in force, which may differ from the scenario's first ones."""
    online: Bools
    """Who may be chosen: those in reach that have data, and energy to spend."""
    gain: Floats
    """Each uplink's linear power gain, as estimated and less any fade margin."""
    delay_s: Floats
    """Time that a device loses whatever it is asked, if it alone is chosen: the round trip, and the model's
    way down at the default width."""
    uplink_bps: Floats | None = None
    """On Wi-Fi, each link's rate while it has the air. Then `gain` means nothing and no band is split."""
    downlink_bps: Floats | None = None
    """Each link's rate down, if it alone is chosen. None if the downlink is free."""
    round_trip_s: Floats | None = None
    """The time of a request and its reply, besides their time on the air. None for none."""
    message_s: float = 0.0
    """The time on the air of each message, besides that of its bits."""
    sharing: float = 0.0
    """1 if messages take the air in turn, 0 if links work side by side. A real network lies between."""
    energy_j: float = 0.0
    """What the run has spent so far."""
    available_j: Floats | None = None
    """What each device may spend in this round, by its battery and its power limit. None without limits."""
    income_w: Floats | None = None
    """How fast `available_j` grows while the device idles. It is negative while a battery drains."""
    hot: Bools | None = None
    """Which boards say that they are hot or throttled. None if none does."""


@dataclass(frozen=True)
class Decision:
    """A round's plan. Arrays are over the chosen."""

    devices: Ints
    """Indices into the fleet, ascending. It may be empty."""
    bits: Floats
    """Bits a weight on the way up: a width that the codec has."""
    batch: Ints
    """Samples in each local step."""
    freq_hz: Floats
    """Each device's clock: one that it has."""
    bandwidth_hz: Floats
    """Each device's part of `channel.bandwidth_hz`. Wi-Fi ignores it."""
    rate_bps: Floats
    """Each upload's rate, at most `Problem.max_rate_bps`. On the radio it sets the transmit power."""
    weight: Floats
    """Each gradient's share of the mean, up to a common factor."""
    server_freq_hz: float
    """The server's clock."""
    steps: Ints | None = None
    """Local steps. None leaves them to `task.local_steps`."""
    downlink_bits: Floats | None = None
    """Bits a weight for the model's change on its way down. None leaves them to `codec.downlink_bits`."""
    survey: bool = False
    """Whether each device takes its first gradient on two batches, and reports a `Survey` of them."""

    @property
    def most_steps(self) -> int:
        return 1 if self.steps is None else int(self.steps.max(initial=1))

    @property
    def samples(self) -> Ints:
        """Those that each device trains on, once the steps are filled in."""
        assert self.steps is not None
        return self.batch * (self.steps + self.survey)


@dataclass(frozen=True)
class Exchange:
    """One message to each of some devices, their work, and their replies. Arrays are over those devices."""

    purpose: str
    """train; or test, validation, join, probe or delivery."""
    plan: Decision
    downlink_bits: Floats
    uplink_bits: Floats
    """Of whole messages."""
    cycles: Floats
    """All of each device's."""
    codec_cycles: Floats
    validation_cycles: Floats
    """Two parts of `cycles`."""
    server_cycles: float


@dataclass(frozen=True)
class Work:
    """An exchange on the links that it met. The ledger needs nothing else."""

    decision: Decision
    """Its rates allow for each message's own time on the air."""
    gain: Floats
    """Over the chosen: the gain that each device set its transmit power for."""
    cycles: Floats
    payload_bits: Floats
    downlink_s: Floats
    round_trip_s: Floats
    sharing: float
    server_cycles: float
    ris_elements_on: int
    latency_limit_s: float
    """How long the round lasts if nobody was chosen."""


@dataclass(frozen=True)
class Bill:
    """The time and energy of one exchange. Arrays are over the chosen."""

    latency_s: float
    tx_power_w: Floats
    compute_energy_j: Floats
    uplink_energy_j: Floats
    downlink_energy_j: Floats
    access_point_energy_j: float
    server_energy_j: float
    idle_energy_j: float
    ris_energy_j: float

    @property
    def device_energy_j(self) -> Floats:
        """Above idling."""
        return self.compute_energy_j + self.uplink_energy_j + self.downlink_energy_j

    @property
    def energy_j(self) -> float:
        """The whole system's energy."""
        shared_j = self.access_point_energy_j + self.server_energy_j + self.idle_energy_j + self.ris_energy_j
        return float(self.device_energy_j.sum()) + shared_j


@dataclass(frozen=True)
class Score:
    """A metric, and the number of samples behind it."""

    value: float
    samples: int


@dataclass(frozen=True)
class Tally:
    """A metric's state after some samples. Tallies merge into that of all their samples together."""

    samples: int = 0
    state: bytes = b""
    """Sums and counts, which only the task's `Trainer` reads. It holds no label or output."""


@dataclass(frozen=True)
class Survey:
    """What a device measured of its own gradients."""

    sketches: Vector
    """[batch, `SKETCH_NUMBERS`]: random projections of two batches' gradients, the same on every device."""
    coding_error: float
    """The codec's squared error, over the squared norm of what was sent."""


@dataclass(frozen=True)
class Feedback:
    """What a policy learns once its round is over. Arrays are over the chosen."""

    latency_s: float
    """The round's length, with any test in it."""
    energy_j: float
    """Its whole bill."""
    delivered: Bools
    """Whose gradient reached the model."""
    loss_rms: Floats
    """The root mean square of each device's losses on its samples; NaN if it delivered nothing."""
    estimate: Score | None = None
    """The metric on training batches or validation data, in rounds that have it. Never the test's."""
    surveys: dict[int, Survey] = field(default_factory=dict)
    """By position among the chosen, if the plan asked for them."""
    met: bool | None = None
    """Whether a test on the devices met the target, in the rounds that paid for one."""


@dataclass(frozen=True)
class Layout:
    """How a model lies in one `Vector`: the trainable weights, then the buffers."""

    shapes: dict[str, tuple[int, ...]]
    """The trainable tensors, in order."""
    buffer_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Floating-point buffers, such as BatchNorm's statistics. They bypass the codec and the optimizer."""
    kinds: dict[str, str] = field(default_factory=dict)
    """What the module says each trainable tensor is: linear, convolution, recurrent, attention, embedding,
    norm or bias. A tensor that it says nothing of is absent."""
    maps: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For a linear layer's weight whose input is flattened feature maps: their height and width."""

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(int(np.prod(shape)) for shape in self.shapes.values())

    @cached_property
    def weights(self) -> int:
        return sum(self.sizes)

    @cached_property
    def buffers(self) -> int:
        return sum(int(np.prod(shape)) for shape in self.buffer_shapes.values())

    @cached_property
    def signature(self) -> str:
        """A readable digest, equal for two models only if all their tensors have the same shapes."""
        shapes = repr([[*map(tuple, part.values())] for part in (self.shapes, self.buffer_shapes)])
        return f"{self.weights:,} weights in {len(self.shapes)} tensors (shapes {crc32(shapes.encode()):08x})"


class Emulator(Protocol):
    """The channel emulator, in this process or remote. It keeps no totals, so a retry charges nothing."""

    def channel(self, scenario: Scenario, round_number: int, time_s: float) -> Channel: ...

    def charge(self, scenario: Scenario, work: Work) -> Bill: ...
