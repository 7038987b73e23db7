"""The radio channel."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from joulefl.core.settings.base import Folded, PerDevice, Positive, Section

Distance = Annotated[float, Field(ge=1, le=1e5)]
PathLossRow = Literal["umi-nlos", "umi-los", "uma-nlos", "uma-los", "inh-nlos", "inh-los"]


class ChannelSettings(Section):
    """The uplink between the devices and the access point."""

    bandwidth_hz: Positive = 100e6
    """The bandwidth that the transmitting devices share."""
    noise_dbm_per_hz: Annotated[float, Field(ge=-250, le=0)] = -174.0
    """The noise's power spectral density."""
    downlink_power_w: Positive = 1.0
    """The access point's transmit power, shared by the chosen devices, if codec.charge_downlink is on."""
    carrier_hz: Annotated[float, Field(ge=1e8, le=1e12)] = 23e9
    """The carrier frequency."""
    distance_min_m: Distance = 20.0
    """Devices are placed uniformly between this distance from the access point and distance_max_m."""
    distance_max_m: Distance = 80.0
    """The greatest distance from the access point."""
    distance_m: PerDevice[Distance] | None = None
    """Each device's own distance, in the place of a random one."""
    path_loss: Annotated[PathLossRow, Folded] = "umi-nlos"
    """A row of 3GPP TR 38.901: umi (street canyon), uma (macro cell) or inh (office), then -los or -nlos."""
    alpha: Annotated[float, Field(ge=0, le=10)] | None = None
    """Path loss in dB is 10·alpha·log10(metres) + beta + 10·gamma·log10(GHz). When unset, the row's."""
    beta: Annotated[float, Field(ge=-100, le=200)] | None = None
    """See alpha."""
    gamma: Annotated[float, Field(ge=0, le=10)] | None = None
    """See alpha."""
    shadowing: bool = False
    """Add log-normal shadowing, which changes as a device moves."""
    shadowing_db: Annotated[float, Field(ge=0, le=30)] | None = None
    """The shadowing's standard deviation. When unset, the row's."""
    fading: Annotated[Literal["rayleigh", "rician", "none"], Folded] = "rayleigh"
    """Small-scale fading: rayleigh, rician or none."""
    rician_k_db: Annotated[float, Field(ge=-100, le=100)] = 9.0
    """For rician fading: the power of the line of sight over that of the scattered paths."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.require_ordered("distance_min_m", "distance_max_m")
        return self

    @property
    def noise_w_per_hz(self) -> float:
        return 1e-3 * 10 ** (self.noise_dbm_per_hz / 10)


class Ris(Section):
    """Reconfigurable intelligent surfaces."""

    count: int = 0
    """How many surfaces there are."""
    element_power_w: float = 0.0
    """Power drawn by each element that is on."""
