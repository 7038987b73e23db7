"""Time the product, and print the tables of docs/speed.md. The section `peers` needs `pip install pfl`."""

import argparse
import gc
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

from speed_measure import (
    CPU_TIME,
    DATA,
    ONE_GRADIENT,
    UNTESTED,
    Rows,
    clock,
    command_s,
    duration,
    isolated,
    peak_mb,
    print_table,
    round_ends,
    round_s,
    seconds,
    task_settings,
)
from speed_peers import peers
from speed_runtimes import runtimes

import joulefl
from joulefl.allocator import make_policy

SUITE = ("air", "activity", "text", "fashion", "speech")
RESNET = task_settings("resnet", 9) | {"targets.latency_s": 600, "targets.within_s": 1e5}
RESNET_MB = 44.7


def suite(scratch: Path) -> Rows:
    """`joulefl run` on each preset of the suite, to its target, with start-up and the report."""
    yield "Preset", "Rounds", "The command", "With `run.rounds=1`"
    for name in SUITE:
        options = _options(task_settings(name))
        taken_s = command_s("run", name, *options, f"--out={scratch / name}")
        first_s = command_s("run", name, *options, "--set=run.rounds=1", f"--out={scratch / 'short' / name}")
        rounds = (scratch / name / "rounds.jsonl").read_bytes().count(b"\n")
        yield f"`{name}`", rounds, duration(taken_s), duration(first_s)


def commands(scratch: Path) -> Rows:
    """Each feature on a small model and on a large one. A command includes its start-up."""
    large = RESNET | {"devices.count": 2, "run.rounds": 2}
    small = task_settings("air", 12) | {"run.rounds": 20}
    yield "Work", "`air`: 12 devices, 20 rounds", "ResNet-18: 2 devices, 2 rounds"
    columns = _features(scratch / "air", small), _features(scratch / "resnet", large)
    for (label, small_s), (_, large_s) in zip(*columns, strict=True):
        yield label, duration(small_s), duration(large_s)


def _features(folder: Path, settings: dict[str, Any]) -> Iterable[tuple[str, float]]:
    folder.mkdir()
    scenario = "shelf", *_options(settings | {"run.stop_at_target": False})
    run, task = folder / "run", settings["task.factory"]
    yield "`init`", command_s("init", f"--out={folder / 'new.toml'}", f"--task={folder / 'task.py'}")
    yield "`run`", command_s("run", *scenario, f"--out={run}")
    more = f"--set=run.rounds={settings['run.rounds'] + 1}"
    yield "`run --resume`, for one more round", command_s("run", *scenario, more, f"--out={run}", "--resume")
    yield "`report`", command_s("report", run)
    yield "`export`", command_s("export", run, f"--out={folder / 'model.onnx'}", f"--task={task}")
    yield "`joulefl.load_model`, after the imports", seconds(joulefl.load_model, run, task)
    compare = "compare", *scenario, "--policies=joule,fixed", "--seeds=1", f"--out={folder / 'compare'}"
    yield "`compare`: 2 policies, 1 seed", command_s(*compare, "--jobs=1")
    yield "The same again, with its runs kept", command_s(*compare)
    search = "--policy=fedavg", "--trials=1", "--seeds=1", f"--out={folder / 'tune'}"
    held = "--set=task.local_steps=1", "--set=targets.accuracy=0.01"  # So that the trial reaches it.
    yield "`tune`: 1 trial, 1 seed", command_s("tune", *scenario, *held, *search)


def _options(settings: dict[str, Any]) -> list[str]:
    return [
        f"--set={key}={str(value).lower() if value is False else value}" for key, value in settings.items()
    ]


def decisions(scratch: Path) -> Rows:
    """A policy's decision in a run of `air`, and its update after the round: medians of up to 30 rounds."""
    yield "Policy", "Devices", "The decision", "The update"
    for policy, devices in product(("joule", "paper"), (30, 1000)):
        yield f"`{policy}`", f"{devices:,}", *map(duration, _decision_s(policy, devices))


def _decision_s(name: str, devices: int, rounds: int = 30) -> tuple[float, float]:
    times_s: list[float] = []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began, result = clock(), method(*arguments)
            times_s.append(clock() - began)
            return result

        return call

    def make_timed(problem: Any) -> Any:
        policy = make_policy(problem)
        policy.decide, policy.update = timed(policy.decide), timed(policy.update)
        return policy

    with patch("joulefl.server.round.policy_maker", lambda _: make_timed):
        round_ends(task_settings("air", devices) | UNTESTED | {"policy.name": name}, rounds)
    return statistics.median(times_s[::2]), statistics.median(times_s[1::2])


def scaling(scratch: Path) -> Rows:
    """A linear model, of which every device takes one gradient in each round."""
    yield "Devices", "Start and first round", "A round"
    for devices in (50, 500, 5000):
        settings = task_settings("linear", devices) | ONE_GRADIENT
        gc.collect()
        began, ends = clock(), round_ends(settings, 4)
        yield f"{devices:,}", duration(ends[0] - began), duration(round_s(ends))


def memory(scratch: Path) -> Rows:
    """ResNet-18 on 9 devices, for 12 rounds with a run folder. The peak is above that of torch at work."""
    yield "Policy", "A round", "Peak memory", "In models"
    for policy, settings in {"joule": {}, "fedavg": {"task.local_steps": 1}}.items():
        taken_s, above_mb = isolated(_memory, RESNET | settings | {"policy.name": policy}, scratch / policy)
        yield f"`{policy}`", duration(taken_s), f"{above_mb:,.0f} MB", f"{above_mb / RESNET_MB:.1f}"


def _memory(settings: dict[str, Any], out: Path) -> tuple[float, float]:
    import torch
    import torchvision  # noqa: F401 (its memory is not the run's)

    torch.nn.Conv2d(3, 8, 3)(torch.ones(2, 3, 8, 8)).sum().backward()
    before_mb = peak_mb()
    return round_s(round_ends(settings, 12, out)), peak_mb() - before_mb


SECTIONS = {each.__name__: each for each in (suite, peers, decisions, scaling, memory, commands, runtimes)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--data", help="holds a folder for each task of the suite; by default they download")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds, for a busy machine")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(unknown)}: choose from {', '.join(SECTIONS)}")
    os.environ |= {CPU_TIME: "1" * arguments.cpu_time, DATA: arguments.data or ""}
    if sys.dont_write_bytecode:
        print("PYTHONDONTWRITEBYTECODE is set, so each start-up may include compiling the libraries.\n")
    for name in arguments.sections or SECTIONS:
        print(f"\n## {name}\n\n{SECTIONS[name].__doc__}\n")
        with tempfile.TemporaryDirectory() as scratch:
            print_table(SECTIONS[name](Path(scratch)))


if __name__ == "__main__":
    main()
