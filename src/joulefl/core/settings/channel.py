"""The radio channel, and the surfaces that reflect it."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from joulefl.core.settings.base import (
    FilePath,
    Folded,
    NonNegative,
    PerDevice,
    Positive,
    Section,
    name_or_import_path,
)

Distance = Annotated[float, Field(ge=1, le=1e5)]
Coordinate = Annotated[float, Field(ge=-1e5, le=1e5)]
Loss = Annotated[float, Field(ge=0, le=100)]
Spread = Annotated[float, Field(ge=0, le=30)]
Column = Annotated[str, BeforeValidator(str)]
PathLossRow = Literal["umi-nlos", "umi-los", "uma-nlos", "uma-los", "inh-nlos", "inh-los"]
Quantity = Literal["rssi", "rsrp", "snr", "gain", "gain-db", "path-loss"]
TimeUnit = Literal["ns", "us", "ms", "s", "min", "h", "day"]


class ChannelSettings(Section):
    """The uplink between the devices and the access point."""

    bandwidth_hz: Positive = 100e6
    """The bandwidth that the transmitting devices share."""
    noise_dbm_per_hz: Annotated[float, Field(ge=-250, le=0)] = -174.0
    """The noise's power spectral density."""
    downlink_power_w: Positive = 1.0
    """The access point's transmit power, which the chosen devices share equally, as they do the band."""
    paper_downlink: bool = False
    """The journal paper's downlink instead: at each device's full-power uplink rate, and free of energy."""
    model: Annotated[str, Folded, name_or_import_path(("abg",))] = "abg"
    """abg (path loss, shadowing and fading, as set below), or your own as file.py:Class."""
    options: dict[str, bool | int | float | str] = Field(default_factory=dict)
    """Settings for a model of your own."""

    carrier_hz: Annotated[float, Field(ge=1e8, le=1e12)] = 23e9
    """The carrier frequency."""
    distance_min_m: Distance = 20.0
    """Devices are placed uniformly between this distance from the access point and distance_max_m."""
    distance_max_m: Distance = 80.0
    """The greatest distance from the access point."""
    distance_m: PerDevice[Distance] | None = None
    """Each device's own distance, in the place of a random one."""
    speed_mps: PerDevice[Annotated[float, Field(ge=0, le=1e4)]] = (0.0,)
    """Each device moves to and fro at this speed, between distance_min_m and distance_max_m."""
    path_loss: Annotated[PathLossRow, Folded] = "umi-nlos"
    """A row of 3GPP TR 38.901: umi (street canyon), uma (macro cell) or inh (office), then -los or -nlos."""
    alpha: Annotated[float, Field(ge=0, le=10)] | None = None
    """Path loss in dB is 10·alpha·log10(metres) + beta + 10·gamma·log10(GHz). When unset, the row's."""
    beta: Annotated[float, Field(ge=-100, le=200)] | None = None
    """The path loss at 1 m and 1 GHz, in dB. When unset, the row's."""
    gamma: Annotated[float, Field(ge=0, le=10)] | None = None
    """How path loss grows with frequency: see alpha. When unset, the row's."""
    blockage_db: PerDevice[Loss] = (0.0,)
    """An obstacle's extra loss on each device's direct path."""
    shadowing: bool = False
    """Add log-normal shadowing, which changes as a device moves."""
    shadowing_db: Spread | None = None
    """The shadowing's standard deviation. When unset, the row's."""
    decorrelation_m: Annotated[float, Field(ge=1e-3)] | None = None
    """The distance over which the shadowing's correlation falls to 1/e. When unset, the row's."""
    fading: Annotated[Literal["rayleigh", "rician", "none"], Folded] = "rayleigh"
    """Small-scale fading: rayleigh, rician or none."""
    rician_k_db: Annotated[float, Field(ge=-100, le=100)] = 9.0
    """For rician fading: the power of the line of sight over that of the scattered paths."""
    doppler_hz: PerDevice[Annotated[float, Field(ge=0, le=1e6)]] | None = None
    """Correlate fading in time, with this Doppler shift (speed over wavelength). When unset, fading is drawn
    anew in each round."""

    online_fraction: PerDevice[Annotated[float, Field(gt=0, le=1)]] = (1.0,)
    """The share of the time that a device is online."""
    online_spell_s: Annotated[float, Field(ge=1e-6, le=1e9)] = 2.0
    """The mean length of a spell online."""

    estimate_age_s: Annotated[float, Field(ge=0, le=1e6)] = 0.0
    """The allocator is told the channel of this long ago."""
    estimate_error_db: Spread = 0.0
    """The standard deviation of the error in each gain that the allocator is told."""
    fade_margin_db: Loss | None = None
    """The allocator plans for gains this much below their estimates. When unset, the margin that loses about
    5% of uploads to outage, which is 0 if estimates are exact."""

    trace: FilePath | None = None
    """A CSV log of RSSI, RSRP, SNR, gain or path loss, replayed in the place of the model."""
    trace_time_column: Column | None = None
    """The log's column of times. When unset, it is found by its name."""
    trace_device_column: Column | None = None
    """The column that says whose reading a row holds. When unset, one named device, node or the like. With
    none, or "", the log is one link."""
    trace_value_columns: PerDevice[Column] | None = None
    """The column of readings, or a list with one for each device. When unset, they are found by name."""
    trace_quantity: Annotated[Quantity, Folded] | None = None
    """rssi or rsrp (dBm), snr, gain-db or path-loss (dB), or gain (linear). When unset, the columns' names
    or else their values say."""
    trace_time_unit: Annotated[TimeUnit, Folded] | None = None
    """ns, us, ms, s, min, h or day. When unset, the column's name or the size of an epoch says, or else s."""
    trace_date_format: str | None = None
    """How dates are written, such as %d/%m/%Y %H:%M:%S. Needed only where they can be read in two ways."""
    trace_tx_power_dbm: Annotated[float, Field(ge=-100, le=100)] | None = None
    """The transmit power behind the log's RSSI, RSRP or SNR. When unset, devices.tx_power_max_w."""
    trace_mean_gain_db: Annotated[float, Field(ge=-250, le=0)] | None = None
    """Shift the whole log so that its gains, in dB, have this mean."""
    trace_gap_s: NonNegative | None = None
    """A device is offline while its last reading is older than this. When unset, ten usual intervals."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.require_ordered("distance_min_m", "distance_max_m")
        if self.trace and self.model != "abg":
            raise ValueError("set trace or model, not both")
        low, high = self.distance_min_m, self.distance_max_m
        if any(self.speed_mps) and not (low < high and all(low <= d <= high for d in self.distance_m or ())):
            raise ValueError(
                "devices that move need room between distance_min_m and distance_max_m, and any distance_m "
                "within that range"
            )
        drawn_anew = self.model == "abg" and not self.trace and self.fading != "none" and not self.doppler_hz
        if self.estimate_age_s and drawn_anew:
            raise ValueError("estimate_age_s needs doppler_hz, which says how fast the fading changes")
        return self

    @property
    def noise_w_per_hz(self) -> float:
        return 1e-3 * 10 ** (self.noise_dbm_per_hz / 10)


class Ris(Section):
    """Reconfigurable intelligent surfaces."""

    count: Annotated[int, Field(ge=0, le=16)] = 0
    """How many surfaces there are."""
    elements: Annotated[int, Field(ge=1, le=16_384)] = 256
    """Elements in each surface, on a square grid half a wavelength apart."""
    phase_bits: Annotated[int, Field(ge=1, le=6)] = 1
    """An element is off, or reflects with one of 2^phase_bits phases."""
    element_power_w: NonNegative = 0.0
    """Power drawn by each element that is on."""
    position_m: tuple[tuple[Coordinate, Coordinate, Annotated[float, Field(gt=0, le=1e5)]], ...] = ()
    """Each surface's [x, y, z]. The access point is at [0, 0, 10], with the devices towards +x. When unset,
    the surfaces stand in a row 3 m behind it."""
    search: Annotated[Literal["descent", "greedy"], Folded] = "descent"
    """descent lowers what the policy pays for its links; greedy is the RIS paper's first stage."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if 0 < len(self.position_m) < self.count:
            raise ValueError(f"position_m needs an [x, y, z] for each of the {self.count} surfaces")
        if any(abs(x) < 1 for x, _, _ in self.position_m):
            raise ValueError(
                "position_m: x must be 1 m or more from 0, for a surface to face the access point"
            )
        return self
