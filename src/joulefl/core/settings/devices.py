"""The processors: the devices and the edge server."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from joulefl.core.settings.base import (
    MAX_DEVICES,
    Cycles,
    FilePath,
    Frequency,
    Kappa,
    NonNegative,
    PerDevice,
    Positive,
    Section,
)
from joulefl.core.settings.profile import with_profiles

DeviceName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$")]


class Devices(Section):
    """The devices. A list gives each its own value, and is repeated if it is shorter than the fleet."""

    count: Annotated[int, Field(ge=1, le=MAX_DEVICES)] = 9
    """How many devices there are."""
    names: tuple[DeviceName, ...] = ()
    """Their names, which set the count. When unset: device-1, device-2 and so on."""
    profile: Annotated[PerDevice[str] | None, Field(exclude=True)] = None
    """pi-3b-plus, pi-4b, pi-5 (all uncalibrated), or a file from joulefl calibrate. It supplies the settings
    below that you leave unset."""
    kappa: PerDevice[Kappa] = (1e-27,)
    """Switched capacitance: a processor at f Hz draws kappa·f³ watts above idle."""
    freq_min_hz: PerDevice[Frequency] = (0.1e9,)
    """The lowest clock."""
    freq_max_hz: PerDevice[Frequency] = (2.5e9,)
    """The highest clock."""
    freq_steps_hz: tuple[tuple[Frequency, ...], ...] = ()
    """For each device, the only clocks that it can run at. An empty list means any clock in its range."""
    power_steps_w: tuple[tuple[NonNegative, ...], ...] = ()
    """For each device, its power above idle at each of freq_steps_hz. An empty list means kappa·f³."""
    idle_power_w: PerDevice[NonNegative] = (0.0,)
    """Power drawn all the time, chosen or not."""
    tx_power_max_w: PerDevice[Positive] = (0.015,)
    """The most transmit power."""
    rx_power_w: PerDevice[NonNegative] = (0.0,)
    """Power drawn while the model comes down."""
    rate_min_bps: PerDevice[Positive] = (1e3,)
    """A device whose channel cannot carry this rate is not admitted to the round."""
    cycles_per_sample: PerDevice[Cycles] | None = None
    """Processor cycles for one sample's gradient. When unset, the task supplies or counts them."""
    cycles_per_step: PerDevice[NonNegative] = (0.0,)
    """Processor cycles that each local step takes whatever its batch."""
    cycles_per_round: PerDevice[NonNegative] = (0.0,)
    """Processor cycles that each reply takes whatever its steps."""
    encode_cycles_per_weight: PerDevice[NonNegative] | None = None
    """Processor cycles to encode one weight, if codec.charge_cycles is on. When unset, the codec's own."""
    decode_cycles_per_weight: PerDevice[NonNegative] | None = None
    """The same for decoding the model's change."""
    battery_j: PerDevice[Positive] | None = None
    """Each device's store of energy, full at the start. When unset, it is on the mains or reports its own."""
    harvest_w: PerDevice[NonNegative] | FilePath = (0.0,)
    """What flows into the battery, as from a solar panel. Or a CSV file that repeats: a column of times, and
    one of watts for all devices or one for each."""
    power_limit_w: PerDevice[Positive] | None = None
    """The limit on each device's mean power since the start, idling included."""
    excused: tuple[DeviceName, ...] = ()
    """Devices that are not waited for: a test without them still counts as the whole fleet's."""

    @model_validator(mode="before")
    @classmethod
    def _apply_profiles(cls, values: object) -> object:
        if not isinstance(values, dict) or values.get("profile") is None:
            return values
        return with_profiles(values, {name: field.default for name, field in cls.model_fields.items()})

    @model_validator(mode="before")
    @classmethod
    def _count_names(cls, values: object) -> object:
        if isinstance(values, dict) and isinstance(values.get("names"), list | tuple) and values["names"]:
            return {"count": len(values["names"])} | values
        return values

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.names and len(self.names) != self.count:
            raise ValueError(f"names must hold {self.count} different names, as count says")
        for name, count in Counter(map(str.lower, self.names)).items():
            if count > 1:  # Logs, host names and some file systems ignore case.
                raise ValueError(f"names must differ by more than their case, but {count} are {name}")
        if any(low > high for low, high in self._by_device(self.freq_min_hz, self.freq_max_hz)):
            raise ValueError("freq_min_hz is above freq_max_hz")
        tables = self._by_device(self.freq_steps_hz or [()], self.power_steps_w or [()])
        if any(powers and len(powers) != len(clocks) for clocks, powers in tables):
            raise ValueError("power_steps_w needs one power for each of a device's freq_steps_hz")
        if any(limit <= idle for limit, idle in self._by_device(self.power_limit_w or (), self.idle_power_w)):
            raise ValueError("power_limit_w counts idling too, so it must be above idle_power_w")
        if self.excused and (unknown := set(self.excused) - set(self.all_names)):
            raise ValueError(f"excused names {min(unknown)}, which is not one of the devices")
        return self

    def _by_device(self, *settings: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
        return islice(zip(*map(cycle, settings), strict=False), self.count)

    @property
    def all_names(self) -> tuple[str, ...]:
        """Every device's name. A name's position is the device's index in every array."""
        return self.names or tuple(f"device-{i + 1}" for i in range(self.count))


class Server(Section):
    """The edge server's processor."""

    cycles_per_gradient: Cycles | None = None
    """Cycles to fold one gradient into the model, with its share of the optimizer's step. When unset, they
    are counted from the model."""
    kappa: Kappa = 1e-27
    """Switched capacitance."""
    freq_min_hz: Frequency = 0.1e9
    """The lowest clock."""
    freq_max_hz: Frequency = 3.3e9
    """The highest clock."""
    idle_power_w: NonNegative = 0.0
    """Power drawn all the time."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.require_ordered("freq_min_hz", "freq_max_hz")
        return self
