"""Run folders written by hand, with numbers that are easy to add up."""

import json

from joulefl.core.loader import load_scenario
from joulefl.lab.sweep.plan import MANIFEST, make_plan
from joulefl.lab.sweep.results import read_results
from joulefl.server.runs.record import PARTS

#: What a summary says of a run that did not reach its target, and of one that had none.
MISSED = {"reached": False, "in_time": False, "time_to_target_s": None, "energy_to_target_j": None}
BEST = MISSED | {"target": "best", "stopped": "plateau"}
#: Means something in HTML, a template, a legend, mathtext and LaTeX.
ODD_TEXT = "_</svg><script>$\\frac$ {{7}} &%#日"


def parts(**joules):
    return dict.fromkeys(PARTS, 0.0) | joules


def device(name, **changes):
    """A device that spends 3 mJ, 2 of them in its processor."""
    return {
        "name": name,
        **dict.fromkeys(("kappa", "gain", "bandwidth_hz", "rate_bps", "tx_power_w", "cycles"), 1.0),
        **dict.fromkeys(("downlink_bits", "downlink_s", "downlink_energy_j"), 0),
        "bits": 2.0,
        "batch": 4,
        "freq_hz": 1e9,
        "payload_bits": 8000,
        "compute_energy_j": 0.002,
        "energy_j": 0.003,
    } | changes


def line(number, devices, **changes):
    """A round of 40 ms, in which the server spends 1 mJ and idling 5 mJ."""
    parts_j = parts(compute=0.002 * len(devices), uplink=0.001 * len(devices), server=0.001, idle=0.005)
    return {
        "round": number,
        "time_s": 0.04 * number,
        "latency_s": 0.04,
        "latency_limit_s": 0.05,
        "target": 0.9,
        "energy_j": 0.006 + sum(each["energy_j"] for each in devices),
        "idle_energy_j": 0.005,
        "parts_j": parts_j,
        "validation_energy_j": 0.0,
        "uplink_bytes": 1000 * len(devices),
        "accuracy": number / (number + 5) if number % 4 == 0 else None,
        "online": 9,
        "queues": {"latency": number % 7},
        **dict.fromkeys(("idle_power_w", "ris_power_w", "ris_energy_j"), 0.0),
        **dict.fromkeys(("test_samples", "estimate")),
        "server": {"cycles": 1e6, "freq_hz": 1e9, "kappa": 1e-27, "energy_j": 0.001},
        "devices": devices,
    } | changes


def summary(**changes):
    """The summary of a run that reached its target in time."""
    return {
        "format": 2,
        "policy": "joule",
        "seed": 0,
        "rounds": 50,
        "time_s": 2.0,
        "stopped": "target",
        "metric": "accuracy",
        "higher_is_better": True,
        "target": 0.9,
        "reached": True,
        "time_to_target_s": 1.5,
        "energy_to_target_j": 2.5,
        "in_time": True,
        "limit": None,
        "energy_j": 4.0,
        "parts_j": parts(compute=2.0, uplink=1.0, validation=0.5, test=0.5),
        "validation_energy_j": 0.5,
        "mean_latency_s": 0.04,
        "p95_latency_s": 0.04,
        "test_accuracy": 0.91,
        "test_samples": 200,
        "coverage": 1.0,
        "validation": None,
        "model_round": changes.get("rounds", 50),
        "uplink_bytes": 1000,
        "downlink_bytes": 1000,
        "failures": 0,
        "energy_source": "modelled",
        "measured_energy_j": None,
        "devices": {},
    } | changes


def write_run(folder, lines, result=None, overrides=None):
    """Write a run folder. Without a `result`, the run is unfinished."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "scenario.toml").write_text(load_scenario("mnist", overrides).to_toml(), encoding="utf-8")
    with (folder / "rounds.jsonl").open("w") as log:
        log.writelines(json.dumps(each) + "\n" for each in lines)
    if result:
        (folder / "summary.json").write_text(json.dumps(result))
    return folder


def write_sweep(folder, grid, summaries, labels=None):
    """Write a sweep's folder, and return its results. `summaries` holds, for each row, one for each seed."""
    plan = make_plan("mnist", grid, {}, range(len(summaries[0])), labels)
    for variant, scenario, runs in zip(plan.manifest.variants, plan.scenarios, summaries, strict=True):
        for seed, run in enumerate(runs):
            lines = [line(number, [device("device-1")]) for number in range(1, 9)]
            write_run(
                folder / variant.folder / str(seed),
                lines,
                run | {"seed": seed, "policy": scenario.policy.name},
            )
    (folder / MANIFEST).write_text(plan.manifest.model_dump_json(exclude_none=True), encoding="utf-8")
    return read_results(folder)
