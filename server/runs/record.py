"""A round's result: one line of `rounds.jsonl`. docs/running.md describes the fields."""

from typing import Any

from msgspec import UNSET, Struct, UnsetType, field

#: The content of `summary.json`.
Summary = dict[str, Any]
#: What the whole bill is split into.
PARTS = ("compute", "codec", "uplink", "downlink", "server", "validation", "test", "idle", "ris")


class DeviceWork(Struct, gc=False, omit_defaults=True):
    """One device's part in an exchange."""

    name: str
    kappa: float
    """At this clock, the device draws kappa·f³ above idle."""
    gain: float
    bandwidth_hz: float
    rate_bps: float
    tx_power_w: float
    bits: float
    payload_bits: int
    batch: int
    cycles: float
    freq_hz: float
    downlink_bits: int
    downlink_s: float
    downlink_energy_j: float
    compute_energy_j: float
    energy_j: float
    steps: int = 1
    codec_cycles: float = 0.0
    validation_cycles: float = 0.0
    downlink_width: float = 32.0
    rx_power_w: float = 0.0
    round_trip_s: float = 0.0
    scale: float = 1.0
    """What its reply was multiplied by, for being far larger than the other devices'."""
    failure: str | None = None
    measured: dict[str, float] | None = None


class ServerWork(Struct, gc=False, omit_defaults=True):
    cycles: float
    freq_hz: float
    kappa: float
    energy_j: float
    access_point_power_w: float = 0.0
    access_point_energy_j: float = 0.0


class OtherWork(Struct, gc=False):
    """An exchange besides the round's training."""

    purpose: str
    latency_s: float
    server: ServerWork
    devices: list[DeviceWork]


class Unlogged(Struct, gc=False):
    """The rounds just before a line that a long log leaves out."""

    rounds: int
    energy_j: float
    parts_j: dict[str, float]


class Round(Struct, gc=False, kw_only=True):
    """The log, the totals, the metrics and the report all come from this."""

    round: int
    time_s: float
    accuracy: float | UnsetType | None = UNSET
    msd_db: float | UnsetType | None = UNSET
    test_samples: int | None
    test_coverage: float | None = None
    """The share of the fleet that took part in a test on the devices."""
    device_scores: dict[str, float | None] | UnsetType = UNSET
    validation: float | None = None
    estimate: float | None
    target: float | None
    """None if the best model is asked for."""
    latency_limit_s: float
    queues: dict[str, float | None]
    online: int
    latency_s: float
    waited_s: float = 0.0
    """Time besides `latency_s` in which nobody worked."""
    sharing: float = 0.0
    energy_j: float
    parts_j: dict[str, float] = field(default_factory=dict)
    validation_energy_j: float
    uplink_bytes: int = 0
    downlink_bytes: int = 0
    idle_power_w: float
    idle_energy_j: float
    ris_power_w: float
    ris_energy_j: float
    server: ServerWork
    devices: list[DeviceWork]
    others: list[OtherWork] = field(default_factory=list)
    charge_j: dict[str, float] | UnsetType = UNSET
    """What is left in each battery."""
    suspects: list[str] | UnsetType = UNSET
    """The devices that are named as faulty."""
    unlogged: Unlogged | UnsetType = UNSET

    @property
    def score(self) -> float | None:
        """The test metric, under whichever key it is logged."""
        value = self.msd_db if self.accuracy is UNSET else self.accuracy
        return None if value is UNSET else value
