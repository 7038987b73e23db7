"""What a run adds up to: the running totals, and the summary made from them."""

from array import array
from dataclasses import dataclass, field, fields

import numpy as np

from joulefl.core.metric import Metric
from joulefl.core.records import State
from joulefl.core.scenario import FORMAT, Scenario
from joulefl.core.settings.run import Targets
from joulefl.server.runs.record import Round, Summary

_LATENCY_TOLERANCE = 1.05
_NEAR_FULL_CLOCK = 0.9


@dataclass
class Totals:
    """Sums over the rounds so far. They live in the checkpoint, so a resume charges nothing twice."""

    rounds: int = 0
    time_s: float = 0.0
    energy_j: float = 0.0
    validation_energy_j: float = 0.0
    measured_energy_j: float | None = None
    time_to_target_s: float | None = None
    energy_to_target_j: float | None = None
    uplink_bytes: int = 0
    downlink_bytes: int = 0
    uploads: int = 0
    failures: int = 0
    clock_share: float = 0.0
    """The sum, over uploads, of the clock as a share of the device's highest."""
    latencies_s: "array[float]" = field(default_factory=lambda: array("d"))
    """Of the rounds in which a device worked."""

    @property
    def reached(self) -> bool:
        return self.time_to_target_s is not None

    def add(self, record: Round, met_target: bool, clock_share: float) -> None:
        self.rounds, self.time_s = record.round, record.time_s
        self.energy_j += record.energy_j
        self.validation_energy_j += record.validation_energy_j
        self.clock_share += clock_share
        for device in record.devices:
            self.uploads += 1
            self.failures += device.failure is not None
            self.uplink_bytes += device.payload_bits // 8
            self.downlink_bytes += device.downlink_bits // 8
            if device.measured and "energy_j" in device.measured:
                self.measured_energy_j = (self.measured_energy_j or 0.0) + device.measured["energy_j"]
        if record.devices:
            self.latencies_s.append(record.latency_s)
        if met_target:
            self.mark_reached()

    def mark_reached(self) -> None:
        if not self.reached:
            self.time_to_target_s, self.energy_to_target_j = self.time_s, self.energy_j

    def state(self) -> State:
        return {f.name: getattr(self, f.name) for f in fields(self)} | {
            "latencies_s": np.array(self.latencies_s)
        }

    @classmethod
    def restored(cls, state: State) -> "Totals":
        totals = cls(**state)
        totals.latencies_s = array("d", state["latencies_s"].tobytes())
        return totals


def summarize(
    totals: Totals, scenario: Scenario, targets: Targets, metric: Metric, score: float | None
) -> Summary:
    """Return the content of `summary.json`. `score` is the final model's."""
    latencies_s = np.array(totals.latencies_s)
    in_time = totals.time_to_target_s is not None and totals.time_to_target_s <= targets.within_s
    return {
        "format": FORMAT,
        "policy": scenario.policy.name,
        "seed": scenario.run.seed,
        "rounds": totals.rounds,
        "time_s": totals.time_s,
        "reached": totals.reached,
        "in_time": in_time,
        "time_to_target_s": totals.time_to_target_s,
        "energy_to_target_j": totals.energy_to_target_j,
        "limit": None if in_time else _binding_limit(totals, targets),
        "energy_j": totals.energy_j,
        "validation_energy_j": totals.validation_energy_j,
        "mean_latency_s": float(latencies_s.mean()) if latencies_s.size else None,
        "p95_latency_s": float(np.percentile(latencies_s, 95)) if latencies_s.size else None,
        metric.summary_key: score,
        "uplink_bytes": totals.uplink_bytes,
        "downlink_bytes": totals.downlink_bytes,
        "failures": totals.failures,
        "energy_source": "modelled",
        "measured_energy_j": totals.measured_energy_j,
    }


def _binding_limit(totals: Totals, targets: Targets) -> str:
    """Say what kept the run from its target, from the most basic cause down."""
    if not totals.uploads:
        return (
            "The channel binds: no device was ever admitted. Check distances, transmit power and bandwidth."
        )
    if totals.failures > totals.uploads / 2:
        return (
            f"Failures bind: {totals.failures} of {totals.uploads} gradients were dropped. The log says why."
        )
    mean_s = float(np.mean(totals.latencies_s))
    if mean_s > _LATENCY_TOLERANCE * targets.latency_s:
        return f"targets.latency_s binds: the mean round took {mean_s:.3g} s, not {targets.latency_s:g} s."
    if not totals.reached and totals.time_s < targets.within_s:
        return f"run.rounds binds: the run ended after {totals.rounds} rounds, with time still left."
    if totals.clock_share > _NEAR_FULL_CLOCK * totals.uploads:
        return f"Clocks bind: even near full speed, {targets.within_s:g} s was too short."
    if totals.reached:
        return f"targets.within_s binds: the model needed more samples than it got in {targets.within_s:g} s."
    return f"The target itself binds: the model had not met it after {totals.rounds} rounds (run.rounds)."
