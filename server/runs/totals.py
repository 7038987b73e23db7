"""What a run adds up to."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from joulefl.core.records import Floats, State
from joulefl.server.runs.record import PARTS, Round


@dataclass
class Totals:
    """Sums over the rounds so far. They live in the checkpoint, so a resume charges nothing twice."""

    device_energy_j: Floats
    """Over the fleet, idling included."""
    device_samples: Floats
    """Over the fleet: the samples whose gradients reached the model."""
    rounds: int = 0
    time_s: float = 0.0
    energy_j: float = 0.0
    parts_j: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))
    measured_energy_j: float | None = None
    time_to_target_s: float | None = None
    energy_to_target_j: float | None = None
    uplink_bytes: int = 0
    downlink_bytes: int = 0
    uploads: int = 0
    failures: int = 0
    clock_share: float = 0.0
    """The sum, over uploads, of the clock as a share of the device's highest."""
    worked_s: float = 0.0
    """The sum of the latencies of the rounds in which a device worked."""
    latencies_s: Counter[float] = field(default_factory=Counter)
    """How often each of those latencies occurred, rounded to four digits."""

    @classmethod
    def start(cls, devices: int) -> Self:
        return cls(np.zeros(devices), np.zeros(devices))

    @property
    def reached(self) -> bool:
        return self.time_to_target_s is not None

    @property
    def mean_latency_s(self) -> float | None:
        return self.worked_s / self.latencies_s.total() if self.latencies_s else None

    @property
    def p95_latency_s(self) -> float | None:
        if not self.latencies_s:
            return None
        values, counts = zip(*self.latencies_s.items(), strict=True)
        return float(np.percentile(values, 95, weights=counts, method="inverted_cdf"))

    def add(self, record: Round, met_target: bool, clock_share: float) -> None:
        self.rounds, self.time_s = record.round, record.time_s
        self.energy_j += record.energy_j
        for part, energy_j in record.parts_j.items():
            self.parts_j[part] += energy_j
        self.uplink_bytes += record.uplink_bytes
        self.downlink_bytes += record.downlink_bytes
        self.clock_share += clock_share
        self.uploads += len(record.devices)
        self.failures += sum(device.failure is not None for device in record.devices)
        for device in (*record.devices, *(device for other in record.others for device in other.devices)):
            if device.measured and "energy_j" in device.measured:
                self.measured_energy_j = (self.measured_energy_j or 0.0) + device.measured["energy_j"]
        if record.devices:
            self.worked_s += record.latency_s
            self.latencies_s[float(f"{record.latency_s:.4g}")] += 1
        if met_target and not self.reached:
            self.time_to_target_s, self.energy_to_target_j = self.time_s, self.energy_j

    def state(self) -> State:
        return vars(self) | {"latencies_s": np.array(list(self.latencies_s.items())).reshape(-1, 2)}

    @classmethod
    def restored(cls, state: State) -> Self:
        counts = Counter({value: int(count) for value, count in state["latencies_s"].tolist()})
        return replace(cls(**state), latencies_s=counts)
