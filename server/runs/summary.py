"""A finished run's `summary.json`, and its account of what kept the run from its target."""

from dataclasses import dataclass, field

from joulefl.core.metric import Metric
from joulefl.core.scenario import FORMAT, Scenario
from joulefl.core.settings.run import Targets
from joulefl.server.callbacks.wording import rounds_text, some_names
from joulefl.server.runs.record import Summary
from joulefl.server.runs.totals import Totals

_LATENCY_TOLERANCE = 1.05
_NEAR_FULL_CLOCK = 0.9


@dataclass(frozen=True)
class Verdict:
    """Why a run ended, and how the model that it keeps scored."""

    stopped: str
    round: int
    """The round after which that model was taken."""
    score: float | None = None
    test_samples: int = 0
    validation: float | None = None
    coverage: float = 1.0
    device_scores: dict[str, float | None] = field(default_factory=dict)
    untested: list[str] = field(default_factory=list)
    suspects: list[str] = field(default_factory=list)


def summarize(
    totals: Totals, scenario: Scenario, targets: Targets, metric: Metric, verdict: Verdict
) -> Summary:
    in_time = totals.time_to_target_s is not None and totals.time_to_target_s <= targets.within_s
    devices = {
        name: {"energy_j": energy_j, "samples": int(samples)}
        | ({"score": verdict.device_scores[name]} if name in verdict.device_scores else {})
        | ({"suspect": True} if name in verdict.suspects else {})
        for name, energy_j, samples in zip(
            scenario.devices.all_names, totals.device_energy_j.tolist(), totals.device_samples, strict=True
        )
    }
    return {
        "format": FORMAT,
        "policy": scenario.policy.name,
        "seed": scenario.run.seed,
        "rounds": totals.rounds,
        "time_s": totals.time_s,
        "stopped": verdict.stopped,
        "metric": metric.name,
        "higher_is_better": metric.higher_is_better,
        "target": "best" if targets.best else metric.target(targets),
        "reached": totals.reached,
        "in_time": in_time,
        "time_to_target_s": totals.time_to_target_s,
        "energy_to_target_j": totals.energy_to_target_j,
        "limit": None if in_time else _binding_limit(totals, targets, metric, verdict),
        "energy_j": totals.energy_j,
        "parts_j": totals.parts_j,
        "validation_energy_j": totals.parts_j["validation"],
        "mean_latency_s": totals.mean_latency_s,
        "p95_latency_s": totals.p95_latency_s,
        metric.summary_key: verdict.score,
        "test_samples": verdict.test_samples,
        "coverage": verdict.coverage,
        "validation": verdict.validation,
        "model_round": verdict.round,
        "uplink_bytes": totals.uplink_bytes,
        "downlink_bytes": totals.downlink_bytes,
        "failures": totals.failures,
        "energy_source": "modelled",
        "measured_energy_j": totals.measured_energy_j,
        "devices": devices,
    }


def _binding_limit(totals: Totals, targets: Targets, metric: Metric, verdict: Verdict) -> str | None:
    """Say what kept the run from its target, from the most basic cause down."""
    if not totals.uploads and verdict.stopped != "energy":
        if verdict.score is None and not verdict.untested:
            return "The data binds: no device has any samples. Check task.data_dir, or each one's --data-dir."
        return (
            "The channel binds: no device was ever admitted. Check distances, transmit power and bandwidth."
        )
    if totals.failures > totals.uploads / 2:
        return (
            f"Failures bind: {totals.failures} of {totals.uploads} gradients were dropped. The log says why."
        )
    if verdict.untested and not totals.reached:
        names = some_names(verdict.untested)
        return f"Coverage binds: the score leaves out {names}. A device in devices.excused is not waited for."
    if targets.best:
        return None
    if totals.reached:
        return _why_late(totals, targets)
    reachable = (
        "" if verdict.score is None else f" The model that is kept has {metric.name} {verdict.score:.4g}."
    )
    if verdict.stopped == "plateau":
        return f"The target itself binds: more training no longer improved the model.{reachable}"
    if verdict.stopped == "energy":
        return f"Energy binds: targets.energy_j or the batteries allowed no more work.{reachable}"
    if totals.time_s < targets.within_s and not _too_slow(totals, targets):
        return f"run.rounds binds: there was time left after {rounds_text(totals.rounds)}.{reachable}"
    return _why_late(totals, targets) + reachable


def _too_slow(totals: Totals, targets: Targets) -> bool:
    return (totals.mean_latency_s or 0) > _LATENCY_TOLERANCE * targets.latency_s


def _why_late(totals: Totals, targets: Targets) -> str:
    if _too_slow(totals, targets):
        mean_s = totals.mean_latency_s
        return f"targets.latency_s binds: the mean round took {mean_s:.3g} s, not {targets.latency_s:g} s."
    if totals.clock_share > _NEAR_FULL_CLOCK * totals.uploads:
        return f"Clocks bind: even near full speed, {targets.within_s:g} s was too short."
    return f"targets.within_s binds: the model needed more samples than it got in {targets.within_s:g} s."
