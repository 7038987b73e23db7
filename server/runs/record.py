"""A round's result: one line of `rounds.jsonl`. docs/run-folder.md describes the fields."""

from typing import Any

from msgspec import UNSET, Struct, UnsetType

#: The content of `summary.json`.
Summary = dict[str, Any]


class DeviceWork(Struct, gc=False, omit_defaults=True):
    name: str
    kappa: float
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
    failure: str | None = None
    measured: dict[str, float] | None = None


class ServerWork(Struct, gc=False):
    cycles: float
    freq_hz: float
    kappa: float
    energy_j: float


class Round(Struct, gc=False, kw_only=True):
    """The log, the totals, the metrics and the report all come from this."""

    round: int
    time_s: float
    accuracy: float | UnsetType | None = UNSET
    msd_db: float | UnsetType | None = UNSET
    test_samples: int | None
    estimate: float | None
    target: float
    latency_limit_s: float
    validation_energy_j: float
    queues: dict[str, float | None]
    online: int
    latency_s: float
    energy_j: float
    idle_power_w: float
    idle_energy_j: float
    ris_power_w: float
    ris_energy_j: float
    server: ServerWork
    devices: list[DeviceWork]

    @property
    def score(self) -> float | None:
        """The test metric, under whichever key it is logged."""
        value = self.msd_db if self.accuracy is UNSET else self.accuracy
        return None if value is UNSET else value
