"""The sections that cover the product: tenfold scaling, and each policy, codec, channel and interface."""

import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from speed_measure import Rows, command_s, duration, isolated, round_ends, round_s, seconds, verdict

from joulefl.core.settings.policy import POLICY_DEFAULTS

ROOT = Path(__file__).resolve().parents[1]

#: The CNN without its evaluation, which would hide everything else.
UNSCORED = {"evaluation.every_rounds": 0, "evaluation.test_samples": 1}
#: A task that costs next to nothing, on which every device works in every round.
LIGHT = {
    "task.dataset": "lms",
    "policy.name": "fixed",
    "policy.plan.devices": 10_000,
    "optimizer.name": "sgd",
}


def _round(
    source: str, settings: Mapping[str, Any], rounds: int, out: Path | None = None
) -> tuple[float, float]:
    """Return the seconds of a round, and the run's peak memory in MB."""
    ends, peak_mb = isolated(round_ends, source, settings, rounds, out)
    return round_s(ends), peak_mb


def scaling(scratch: Path) -> Rows:
    """Ten times the size may take twelve times the time. Memory includes torch and the other libraries."""
    yield "What grows", "Size", "Time", "Times the row above", "Peak memory", "Target"
    every_device = UNSCORED | {"policy.name": "fixed", "policy.plan.devices": 10_000, "policy.plan.batch": 1}
    every_device |= {"channel.bandwidth_hz": 1e11, "devices.tx_power_max_w": 100}
    yield from _series(
        "Devices, all training the CNN (a round)",
        {n: _round("mnist", every_device | {"devices.count": n}, 2 + 200 // n) for n in (10, 100, 1000)},
    )
    yield from _series(
        "Devices, CNN under `joule` (a round)",
        {n: _round("mnist", UNSCORED | {"devices.count": n}, 12) for n in (10, 100, 1000)},
    )
    wide = LIGHT | {"channel.bandwidth_hz": 1e11, "devices.tx_power_max_w": 100, "targets.latency_s": 100}
    wide |= {"optimizer.learning_rate": 1e-9, "policy.plan.batch": 1}
    yield from _series(
        "Weights, LMS on 9 devices (a round)",
        {
            n: _round("mnist", wide | {"task.lms.weights": n}, 3 if n > 1e6 else 10)
            for n in (20, 10**5, 10**6, 10**7)
        },
    )
    whole = {}
    for rounds in (100, 1000, 10_000, 100_000):
        whole[rounds] = isolated(_timed_run, LIGHT | {"devices.count": 1}, rounds, scratch / f"long-{rounds}")
    yield from _series("Rounds, LMS on 1 device (the run, with its log)", whole)


def _timed_run(settings: Mapping[str, Any], rounds: int, out: Path) -> float:
    from joulefl.lab.simulation import run

    limits = {"run.rounds": rounds, "run.stop_at_target": False}
    return seconds(run, "mnist", overrides={**settings, **limits}, out=out, report=False)


def _series(label: str, figures: Mapping[int, tuple[float, float]]) -> Iterator[tuple[str, ...]]:
    for size, (taken_s, peak_mb) in figures.items():
        ratio = taken_s / figures[size // 10][0] if size // 10 in figures else None
        growth, target = (f"{ratio:.1f}", verdict("12", ratio <= 12)) if ratio else ("", "")
        yield label, f"{size:,}", duration(taken_s), growth, f"{peak_mb:,.0f} MB", target
        label = ""


def features(scratch: Path) -> Rows:
    """A simulated round of the CNN on 9 devices, without evaluation. Policies order different work."""
    yield "Setting", "A round"
    trace = scratch / "trace.csv"
    lines = (
        f"{step / 20},device-{i + 1},{-110 - (7 * i + step) % 9}\n" for step in range(2000) for i in range(9)
    )
    trace.write_text("time_s,device,gain_db\n" + "".join(lines))
    cases: dict[str, dict[str, Any]] = {
        f"`policy.name={name}`": {"policy.name": name} for name in POLICY_DEFAULTS
    }
    fixed = {
        "codec.name": ["none", "uniform"],
        "codec.downlink_bits": [2],
        "channel.fading": ["none", "rician"],
        "channel.speed_mps": [1.4],
        "channel.shadowing": [True],
        "ris.count": [1],
        "evaluation.every_rounds": [4],
    }
    for key, values in fixed.items():
        cases |= {
            f"`fixed`, `{key}={str(value).lower()}`": {"policy.name": "fixed", key: value} for value in values
        }
    cases["`fixed`, `channel.trace`"] = {"policy.name": "fixed", "channel.trace": str(trace)}
    for label, settings in cases.items():
        scored = "evaluation.every_rounds" in settings
        rounds = 5 if settings["policy.name"] == "fedavg" else 16
        yield label, duration(_round("mnist", settings if scored else UNSCORED | settings, rounds)[0])


def interfaces(scratch: Path) -> Rows:
    """The same jobs through the command line, Python, and a process for each service and device."""
    yield "Interface", "Job", "Time"
    yield (
        "CLI",
        "`joulefl run`: the CNN to 90%, with start-up and the report",
        duration(command_s("run", "--out", scratch / "cli")),
    )
    yield (
        "Python",
        "`joulefl.run()`: the same, after the imports and with no folder",
        duration(isolated(_python_run_s)[0]),
    )
    yield (
        "CLI",
        "`joulefl run lms`: 1,500 rounds",
        duration(command_s("run", "lms", "--out", scratch / "lms")),
    )
    grid = "--vary=devices.count=3,9", "--vary=targets.latency_s=0.02,0.04", "--set=run.rounds=100"
    yield (
        "CLI",
        "`joulefl sweep lms`: 4 settings, 5 seeds, 100 rounds",
        duration(command_s("sweep", "lms", *grid, "--seeds=5", "--out", scratch / "sweep")),
    )
    for label, settings, rounds in (
        ("LMS", LIGHT, 300),
        ("the CNN", UNSCORED | {"policy.name": "fixed"}, 40),
    ):
        yield "Python", f"A round of {label}, 9 devices", duration(_round("mnist", settings, rounds)[0])
        folder = scratch / f"served-{rounds}"
        yield (
            "Processes",
            "The same, over TLS on loopback",
            duration(_served_round_s(folder, settings, rounds)),
        )


def _python_run_s() -> float:
    import joulefl

    return seconds(joulefl.run)


def _served_round_s(folder: Path, settings: Mapping[str, Any], rounds: int) -> float:
    """Time rounds on the wall clock, by the growth of the server's log."""
    sys.path.append(str(ROOT / "tests"))
    from services import Site, wait_until

    def logged() -> int:
        log = site.out / "rounds.jsonl"
        return log.read_bytes().count(b"\n") if log.exists() else 0

    folder.mkdir()
    with Site(folder, {**settings, "run.rounds": 10**6, "run.stop_at_target": False}) as site:
        site.emulator()
        site.server(remote=True)
        site.clients()
        wait_until(lambda: logged() >= 5, "the first rounds")
        first, began = logged(), time.perf_counter()
        wait_until(lambda: logged() >= first + rounds, "the rounds")
        return (time.perf_counter() - began) / (logged() - first)


def containers(scratch: Path) -> Rows:
    """The job under `docker compose`, where Docker and the images exist."""
    subprocess.run([sys.executable, ROOT / "benchmarks" / "compose.py"], check=True)
    return ()
