"""Real-network mode, with three client processes behind throttled links on loopback.

    python benchmarks/real_network.py adapt
    python benchmarks/real_network.py race --data-dir MNIST_FOLDER [--only joule | --only fedavg]

Every figure is wall-clock time, so run it on a quiet machine.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import vibration_task
from shelf import run_joulefl
from throttle import Link

from joulefl.core.loader import load_scenario
from joulefl.server.runs.folder import read_summary

LIMIT_S = 0.4
SLOWED_DEVICE, SLOWED_AFTER, ADAPT_ROUNDS = 1, 25, 70
#: FedAvg's local steps to try. Each stops once it is behind the best so far, so the likeliest comes first.
FEDAVG_STEPS = (200, 100, 400)
MOST_S = 240.0


def run_adapt(folder: Path, seed: int = 0) -> list[dict]:
    """Train a user's model on each device's own data, and slow one link tenfold on the way."""
    factory = f"{vibration_task.__file__}:make_task"
    for device in range(3):
        vibration_task.write_device(folder / f"data-{device}", device)
    settings = {
        "network.real": True,
        "devices.count": 3,
        "task.factory": factory,
        "targets": {"latency_s": LIMIT_S, "accuracy": 1.01},  # Out of reach, so that the limit always binds.
        "run.rounds": ADAPT_ROUNDS,
    }

    def slow_down(line: dict, links: list[Link]) -> None:
        if line["round"] == SLOWED_AFTER:
            links[SLOWED_DEVICE].rate_bps /= 10

    def options(device: int) -> list[str]:
        return ["--task", factory, "--data-dir", str(folder / f"data-{device}")]

    return run_joulefl(load_scenario("mnist", settings, seed), folder, options, slow_down)


def adapt(folder: Path, seed: int) -> None:
    lines = run_adapt(folder, seed)
    spans = {
        "All": (0, ADAPT_ROUNDS),
        "Before": (0, SLOWED_AFTER),
        "The first after": (SLOWED_AFTER, SLOWED_AFTER + 1),
        "The next 19": (SLOWED_AFTER + 1, SLOWED_AFTER + 20),
        "The rest": (SLOWED_AFTER + 20, ADAPT_ROUNDS),
    }
    print(
        f"| Rounds | Mean latency | Against {LIMIT_S} s | Slowed device: rounds | Batch | Mbit/s up | Down |"
    )
    print("| --- " * 7 + "|")
    for name, (start, stop) in spans.items():
        latency_s = np.mean([line["latency_s"] for line in lines[start:stop]])
        worked = [device for line in lines[start:stop] for device in line["devices"]]
        own = [d | d.get("measured", {}) for d in worked if d["name"] == f"device-{SLOWED_DEVICE + 1}"]
        cells = [
            f"{name} ({start + 1} to {stop})",
            f"{latency_s:.3f} s",
            f"{latency_s / LIMIT_S - 1:+.0%}",
            len(own),
        ]
        for key, unit in (("batch", 1), ("uplink_bps", 1e6), ("downlink_bps", 1e6)):
            cells.append(f"{np.median([d[key] for d in own]) / unit:.3g}" if own else "")
        print("|", " | ".join(map(str, cells)), "|")
    print(f"\nFinal test accuracy: {read_summary(folder / 'run')['test_accuracy']:.1%}")


def race(folder: Path, seed: int, data_dir: str, only: str | None, steps: list[int]) -> None:
    """Time both to 97% on one test: the same 2,000 samples, scored by the same code on the server."""
    from flower_fedavg import Outcome, run_fedavg

    settings = {
        "network.real": True,
        "devices.count": 3,
        "task": {"data_dir": data_dir, "partition": "dirichlet", "dirichlet_alpha": 0.3},
        "targets": {"accuracy": 0.97, "within_s": 10},  # Too soon to be met: as fast as it can.
        "evaluation.misses": "skip",
        "run.rounds": 200,
    }
    scenario = load_scenario("mnist", settings, seed)

    def show(name: str, outcome: Outcome) -> None:
        sign = "" if outcome.reached else "over "
        cells = f"{sign}{outcome.time_s:.1f} | {sign}{outcome.wire_bytes / 1e6:.2f}"
        print(f"| {name} | {outcome.rounds} | {cells} |", flush=True)

    print("| To 97% | Rounds | Seconds | MB, both ways |\n| --- | --- | --- | --- |", flush=True)
    joule = best = None
    if only != "fedavg":
        last = run_joulefl(scenario, folder)[-1]
        joule = Outcome((last["accuracy"] or 0) >= 0.97, last["round"], last["time_s"], last["wire_bytes"])
        show("joule", joule)
    for count in steps if only != "joule" else ():
        outcome = run_fedavg(
            load_scenario(scenario, {"task.local_steps": count}), best.time_s if best else MOST_S
        )
        show(f"Flower's FedAvg, {count} local steps", outcome)
        if outcome.reached and (not best or outcome.time_s < best.time_s):
            best = outcome
    if joule and joule.reached and best:
        sooner, leaner = best.time_s / joule.time_s, best.wire_bytes / joule.wire_bytes
        print(f"| FedAvg's best over joule | | {sooner:.1f}× | {leaner:.1f}× |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("adapt", "race"))
    parser.add_argument("--data-dir", help="the four idx files of MNIST, for the race")
    parser.add_argument("--only", choices=("joule", "fedavg"))
    parser.add_argument("--steps", type=int, nargs="+", default=FEDAVG_STEPS, help="FedAvg's local steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a new folder in which to keep joulefl's run")
    arguments = parser.parse_args()
    if arguments.part == "race" and not arguments.data_dir:
        parser.error("the race needs --data-dir")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.out or Path(scratch)
        if arguments.part == "adapt":
            adapt(folder, arguments.seed)
        else:
            race(folder, arguments.seed, arguments.data_dir, arguments.only, arguments.steps)


if __name__ == "__main__":
    main()
