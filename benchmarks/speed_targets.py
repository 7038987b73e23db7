"""The sections that have a target of their own: peers, decisions, LMS, start-up and the report."""

import json
import os
import statistics
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from loopback_ray import ray_environment
from speed_measure import (
    CPU_TIME,
    Rows,
    clock,
    command_s,
    duration,
    isolated,
    round_ends,
    seconds,
    verdict,
)

from joulefl.core.loader import load_scenario

PEERS = Path(__file__).with_name("speed_peers.py")


def peers(scratch: Path) -> Rows:
    """The same CNN training, in rounds a second. Each peer gets its better of one thread and all."""
    yield "Devices", "Runtime", "Rounds a second", "joulefl's speed against it", "Target"
    sizes = {9: 40, 100: 6}
    ours = _peer_rates("ours", sizes, scratch)
    rivals = {
        "A bare torch loop": ("bare", "torch", 1 / 1.3),
        "pfl-research": ("pfl", "pfl", 2),
        "Flower's Ray simulation": ("flower", "ray", 3),
    }
    rates = {
        label: _peer_rates(name, sizes, scratch)
        for label, (name, package, _) in rivals.items()
        if find_spec(package) and not (package == "ray" and os.environ.get(CPU_TIME))
    }
    for index, devices in enumerate(sizes):
        yield devices, "joulefl", f"{ours[index]:.3g}", "", ""
        for label, (_, package, target) in rivals.items():
            if label not in rates:
                yield devices, label, f"not run: needs `{package}` and the wall clock", "", ""
                continue
            ratio = ours[index] / rates[label][index]
            yield (
                devices,
                label,
                f"{rates[label][index]:.3g}",
                f"{ratio:.2f}",
                verdict(f"{target:.2g}", ratio >= target),
            )


def _peer_rates(name: str, sizes: dict[int, int], scratch: Path) -> list[float]:
    environment = {key: value for key, value in ray_environment(scratch).items() if key != "OMP_NUM_THREADS"}
    jobs = [f"{devices}x{rounds}" for devices, rounds in sizes.items()]
    rates = []
    for batch in [[job] for job in jobs] if name == "flower" else [jobs]:  # Flower starts Ray once a process.
        command = [sys.executable, PEERS, name, *batch]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        if done.returncode:
            raise RuntimeError(f"{name} failed: {done.stderr[-2000:]}")
        rates += json.loads(done.stdout.splitlines()[-1])
    return rates


def decisions(scratch: Path) -> Rows:
    """One decision with its update of the queues, on the CNN's sizes: the median of 60 rounds."""
    yield "Policy", "9 devices", "100", "1,000", "Target"
    for policy in ("joule", "paper", "equal-rate", "fixed-sb", "random-joint", "fixed", "oort", "fedavg"):
        times_s = [isolated(_decision_s, policy, devices)[0] for devices in (9, 100, 1000)]
        met = times_s[0] <= 2.5e-3 and times_s[2] <= 50e-3
        yield (
            f"`{policy}`",
            *map(duration, times_s),
            verdict("2.5 and 50 ms", met) * (policy in ("joule", "paper")),
        )


def _decision_s(name: str, devices: int) -> float:
    """Nothing is trained: the policy meets the emulator's channels, and an accuracy that rises with time."""
    import numpy as np

    from joulefl.allocator import make_policy
    from joulefl.channel_emulator.local import LocalEmulator
    from joulefl.core.records import Feedback, Observation, Score
    from joulefl.server.strategy import make_problem
    from joulefl.tasks import make_trainer

    scenario = load_scenario("mnist", {"policy.name": name, "devices.count": devices})
    policy, emulator = make_policy(make_problem(scenario, make_trainer(scenario))), LocalEmulator()
    state, latency_s, times_s = policy.start(), scenario.targets.latency_s, []
    for number in range(1, 61):
        time_s = (number - 1) * latency_s
        channel = emulator.channel(scenario, number, time_s)
        seen = Observation(
            number, time_s, scenario.targets, channel.online, channel.estimate.gain(), np.zeros(devices)
        )
        estimate = Score(number / (number + 8), 256) if number % 4 == 0 else None
        began = clock()
        plan = policy.decide(seen, state)
        ones = np.ones(len(plan.devices))
        state = policy.update(seen, plan, Feedback(latency_s, 0.05, ones > 0, ones, estimate), state)
        times_s.append(clock() - began)
    return statistics.median(times_s)


def lms(scratch: Path) -> Rows:
    """Fifty runs of the preset, on all cores, with their folders, the table and the report."""
    options = "--policies=paper", "--seeds=50", "--set=run.rounds=1000", f"--out={scratch / 'lms'}"
    taken_s = command_s("compare", "lms", *options)
    yield "Command", "Time", "Target"
    yield "`joulefl compare lms`, 50 runs of 1,000 rounds", duration(taken_s), verdict("60 s", taken_s <= 60)
    yield "The same again, with every run kept", duration(command_s("compare", "lms", *options)), ""


def startup(scratch: Path) -> Rows:
    """Commands that do no work: the median of five."""
    yield "Command", "Time", "Target"
    for command, status in {
        "--help": 0,
        "run --set devices.cuont=3": 2,
        "compare mnist --policies joule,papre --out runs/x": 2,
        "sweep mnist --vary devices.count=9,100000 --out runs/x": 2,
    }.items():
        taken_s = statistics.median(command_s(*command.split(), status=status) for _ in range(5))
        yield f"`joulefl {command}`", duration(taken_s), verdict("0.5 s", taken_s <= 0.5)


def report(scratch: Path) -> Rows:
    """`joulefl report`, start-up included, on a real log that is repeated up to the length shown."""
    yield "Rounds", "Devices, all in every round", "Log", "Time", "Page", "Peak memory", "Target"
    for rounds, devices in (100, 9), (10_000, 9), (100_000, 9), (1_000, 1_000):
        folder = scratch / f"report-{rounds}"
        isolated(_write_long_run, folder, rounds, devices)
        taken_s, peak_mb = command_s("report", folder), isolated(_report_s, folder, torch=False)[1]
        log_mb, page_mb = ((folder / name).stat().st_size / 1e6 for name in ("rounds.jsonl", "report.html"))
        target = verdict("10 s and 5 MB", taken_s <= 10 and page_mb <= 5) * (rounds == 100_000)
        cells = f"{log_mb:.3g} MB", duration(taken_s), f"{page_mb:.2f} MB", f"{peak_mb:.0f} MB"
        yield f"{rounds:,}", f"{devices:,}", *cells, target
        (folder / "rounds.jsonl").unlink()


def _write_long_run(folder: Path, rounds: int, devices: int) -> None:
    from pydantic_core import to_json

    from joulefl.server.runs.folder import read_lines

    settings = {
        "policy.name": "fedavg",
        "task.local_steps": 1,
        "devices.count": devices,
        "channel.bandwidth_hz": 1e8,
    }
    round_ends("lms", settings, min(rounds, 10_000 // devices), folder)
    lines: list[dict[str, Any]] = read_lines(folder)
    time_s = 0.0
    with (folder / "rounds.jsonl").open("wb") as log:
        for index in range(rounds):
            line = lines[index % len(lines)]
            time_s += line["latency_s"]
            log.write(to_json(line | {"round": index + 1, "time_s": time_s}) + b"\n")


def _report_s(folder: Path) -> float:
    from joulefl.lab.report import write_report

    return seconds(write_report, folder)
