"""Tasks of the suite through real processes, behind the shelf's shared link on loopback: docs/results.md.

predict   how well the simulation, given a profile from `calibrate`, foretells each round's wall-clock time
race      joule on a measured network, against Flower's own FedAvg with the settings of suite_tuned.json

Every figure is wall-clock time, so run it on a quiet machine.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import TUNED, reported_seeds
from flower_fedavg import Outcome, run_fedavg
from shelf import run_joulefl

from joulefl.client.hardware.calibration import calibrate
from joulefl.client.hardware.instruments import Instruments
from joulefl.core.loader import load_scenario

CALIBRATION_S, CALIBRATION_BATCH, MOST_S = 5.0, 256, 120.0


def predict(task: str, settings: dict, seeds: range, slowdown: float) -> None:
    """An emulated run over processes has the rounds of the simulation, and a wall clock besides."""
    profile = calibrate(
        load_scenario(task, settings), Instruments(), CALIBRATION_S, CALIBRATION_BATCH
    ).profile
    board = {key: value for key, value in profile.settings().items() if "cycles" in key}
    board |= {"freq_steps_hz": [[profile.freq_steps_hz[-1] / slowdown]], "power_steps_w": [[3.0]]}
    modelled_s, real_s, logged, counted = [], [], 0, 0
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            run = run_joulefl(
                load_scenario(task, settings | {"devices": board}, seed), Path(folder), slowdown
            )
        modelled_s += [record.latency_s for record in run.rounds[1:]]  # The first waits for data to load.
        real_s += np.diff(run.ended_s).tolist()
        logged += run.summary["uplink_bytes"] + run.summary["downlink_bytes"]
        counted += run.link.bytes_in_tls.total()
    errors = np.divide(modelled_s, real_s) - 1
    low, middle, high = np.percentile(errors, [5, 50, 95])
    print(
        f"{task}: {len(errors)} rounds of {1e3 * np.median(real_s):.0f} ms. The simulation is off by "
        f"{middle:+.0%} in the median ({low:+.0%} to {high:+.0%} for nine in ten), and within 20% in "
        f"{np.mean(np.abs(errors) <= 0.2):.0%}. Logged bytes are off by {logged / counted - 1:+.1%}."
    )


def race(task: str, settings: dict, seeds: range, slowdown: float) -> None:
    tuned = json.loads(TUNED.read_text())[task]["stock"]["fedavg"]["settings"]
    rows: dict[str, list[Outcome]] = {"joule": [], "FedAvg": []}
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            run = run_joulefl(
                load_scenario(task, settings | {"network.real": True}, seed), Path(folder), slowdown
            )
        reached, rounds, time_s = (run.summary[key] for key in ("reached", "rounds", "time_s"))
        rows["joule"].append(Outcome(reached, rounds, time_s, run.link.bytes.total()))
        rival = load_scenario(task, settings | {"policy.name": "fedavg"} | tuned, seed)
        rows["FedAvg"].append(run_fedavg(rival, slowdown, MOST_S))
        print(f"{task}, seed {seed}:", *(f"{name} {each[-1]}" for name, each in rows.items()), flush=True)
    for name, outcomes in rows.items():
        times_s = [outcome.time_s for outcome in outcomes]
        print(
            f"{task}, {name}: reached on {sum(each.reached for each in outcomes)} of {len(seeds)} seeds, "
            f"in {np.mean(times_s):.2f} s ({min(times_s):.2f} to {max(times_s):.2f}), "
            f"{np.mean([outcome.rounds for outcome in outcomes]):.0f} rounds and "
            f"{np.mean([outcome.wire_bytes for outcome in outcomes]) / 1e6:.1f} MB"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("predict", "race"))
    parser.add_argument("tasks", nargs="*", default=("air", "speech"))
    parser.add_argument("--data", type=Path, help="a folder that holds each task's archive in its own folder")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--slowdown", type=float, default=5.0, help="of a device against this machine")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for task in options.tasks:
        settings = {"task.data_dir": options.data / task} if options.data else {}
        seeds = reported_seeds(options.seeds)
        {"predict": predict, "race": race}[options.part](task, settings, seeds, options.slowdown)
        print(f"The machine's load over the last minute was {os.getloadavg()[0]:.1f}.", flush=True)


if __name__ == "__main__":
    main()
