"""Bring the log, summary and checkpoint of format 1 to today's format as they are read.

Format 1 kept validation out of `energy_j`, and did not charge tests or tell the codec's cycles from the
training's. `joulefl.core.stored_scenario` upgrades its scenario.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from joulefl.core.cost import per_device
from joulefl.core.errors import InputError
from joulefl.core.loader import validated
from joulefl.core.metric import MSD, Metric
from joulefl.core.records import State
from joulefl.core.scenario import Scenario
from joulefl.core.stored_scenario import from_format_1
from joulefl.core.tables import flatten
from joulefl.server.runs.record import PARTS, Round, Summary
from joulefl.server.runs.summary import Verdict, summarize
from joulefl.server.runs.totals import Totals

States = dict[str, State]
_AS_COUNTED = ("rounds", "time_s", "uplink_bytes", "downlink_bytes", "failures", "measured_energy_j")


def upgrade_round(record: Round, local_steps: int) -> None:
    """Give a line of format 1, which has no `parts_j`, the whole of what it recorded."""
    devices = record.devices
    compute_j = sum(device.compute_energy_j for device in devices)
    downlink_j = sum(device.downlink_energy_j for device in devices)
    record.parts_j = dict.fromkeys(PARTS, 0.0) | {
        "compute": float(compute_j),
        "uplink": max(sum(device.energy_j for device in devices) - compute_j - downlink_j, 0.0),
        "downlink": float(downlink_j),
        "server": record.server.energy_j,
        "validation": record.validation_energy_j,
        "idle": record.idle_energy_j,
        "ris": record.ris_energy_j,
    }
    record.energy_j += record.validation_energy_j
    record.uplink_bytes = sum(device.payload_bits // 8 for device in devices)
    record.downlink_bytes = sum(device.downlink_bits // 8 for device in devices)
    for device in devices:
        device.steps = local_steps


def upgraded_summary(stored: Summary, scenario: Scenario, log: Iterable[Round]) -> Summary:
    """Return a summary of format 1 with today's keys. Its `format` still says where it came from."""
    totals, last = _totals(stored, scenario, log)
    metric, targets = MSD if MSD.key in stored else Metric(), scenario.targets
    if scenario.task.factory and metric is not MSD:
        metric = Metric("score")  # Format 1 did not store the name of a user's metric.
    if last and last.target is not None:
        targets = targets.model_copy(update={metric.key: last.target})
    stopped = "target" if stored["reached"] and scenario.run.stop_at_target else "rounds"
    summary = summarize(totals, scenario, targets, metric, Verdict(stopped, totals.rounds))
    unknown = {"test_samples": None, "coverage": None}
    return summary | unknown | stored | {key: summary[key] for key in ("energy_j", "energy_to_target_j")}


def upgraded_states(states: States, log: Iterable[Round]) -> States:
    """Return a checkpoint's states as they are stored today. What is left out starts afresh."""
    own, counted = states["folder"], states["totals"]
    if own["format"] > 1:
        return states
    scenario = validated(from_format_1(flatten(own["scenario"])), "the checkpoint")
    totals, _ = _totals(counted, scenario, log)
    totals.uploads, totals.clock_share = counted["uploads"], counted["clock_share"]
    upgraded = {
        "folder": {"format": 1, "scenario": scenario.identity()},
        "log": {"bytes": own["log_bytes"], "round": totals.rounds, "tail": "\n" * bool(own["log_bytes"])},
        "model": states["model"],
        "targets": states["targets"],
        "totals": totals.state(),
    }
    return upgraded | ({} if scenario.policy.name == "joule" else {"policy": states["policy"]})


def completed_states(states: States, fresh: States) -> States:
    """Fill the gaps in the upgraded states of format 1 from those of a run that has not started."""
    if states["folder"]["format"] > 1:
        return states
    model = fresh["model"] | {
        name: value for name, value in states["model"].items() if _fits(value, fresh["model"].get(name))
    }
    policy = states.get("policy", {})
    is_own = ":" in states["folder"]["scenario"]["policy.name"]
    if not (is_own or all(_fits(policy.get(name), value) for name, value in fresh["policy"].items())):
        policy = fresh["policy"]
    return states | {"model": model, "policy": policy}


def _fits(stored: Any, fresh: Any) -> bool:
    return stored is not None and fresh is not None and np.shape(stored) == np.shape(fresh)


def _totals(counted: State, scenario: Scenario, log: Iterable[Round]) -> tuple[Totals, Round | None]:
    """Return the totals that a summary or a checkpoint `counted`, and the last line that they cover.

    Only the log has the parts. If it lost lines, those that are left stand for them.
    """
    index = {name: device for device, name in enumerate(scenario.devices.all_names)}
    totals, last, validation_to_target_j = Totals.start(len(index)), None, 0.0
    with suppress(InputError):
        for record in log:
            if record.round > counted["rounds"]:
                break
            totals.add(last := record, met_target=False, clock_share=0.0)
            if record.time_s <= (counted["time_to_target_s"] or 0):
                validation_to_target_j += record.validation_energy_j
            for work in (work for work in record.devices if work.name in index):
                totals.device_energy_j[index[work.name]] += work.energy_j
                totals.device_samples[index[work.name]] += work.batch * work.steps * (work.failure is None)
    logged_j = totals.energy_j - totals.parts_j["validation"]
    shares = (
        {part: joules / logged_j for part, joules in totals.parts_j.items()} if logged_j else {"compute": 1}
    )
    totals.parts_j = {part: shares.get(part, 0.0) * counted["energy_j"] for part in PARTS}
    totals.parts_j["validation"] = counted["validation_energy_j"]
    totals.energy_j = counted["energy_j"] + counted["validation_energy_j"]
    idle_w = per_device(scenario.devices.idle_power_w, len(index))
    if all_idle_w := idle_w.sum() + scenario.server.idle_power_w:
        totals.device_energy_j += totals.parts_j["idle"] * idle_w / all_idle_w
    for name in (*_AS_COUNTED, "time_to_target_s"):
        setattr(totals, name, counted[name])
    if totals.reached:
        totals.energy_to_target_j = counted["energy_to_target_j"] + validation_to_target_j
    return totals, last
