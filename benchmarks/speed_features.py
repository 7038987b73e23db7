"""The sections that cover the product: tenfold scaling, and each policy, codec and channel."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from speed_measure import Rows, duration, isolated, round_ends, round_s, seconds, verdict

from joulefl.core.settings.policy import POLICY_DEFAULTS

#: The CNN without its evaluation, which would hide everything else.
UNSCORED = {"evaluation.every_rounds": 0, "evaluation.test_samples": 1}
#: The same work in every round, whatever the codec and the channel: one gradient from each device.
EVERY_DEVICE = {"policy.name": "fedavg", "task.local_steps": 1, "codec.name": "entropy"}
#: A task that costs next to nothing.
LIGHT = EVERY_DEVICE | {"task.dataset": "lms"}


def round_cost(
    source: str, settings: Mapping[str, Any], rounds: int, out: Path | None = None
) -> tuple[float, float]:
    """Return the seconds of a round, and the run's peak memory in MB."""
    ends, peak_mb = isolated(round_ends, source, settings, rounds, out)
    return round_s(ends), peak_mb


def scaling(scratch: Path) -> Rows:
    """Ten times the size may take twelve times the time. Memory includes torch and the other libraries."""
    yield "What grows", "Size", "Time", "Times the row above", "Peak memory", "Target"
    every_device = UNSCORED | EVERY_DEVICE | {"policy.plan.batch": 1, "channel.fading": "none"}
    yield from _series(
        "Devices, all training the CNN (a round)",
        {n: round_cost("mnist", every_device | {"devices.count": n}, 2 + 200 // n) for n in (10, 100, 1000)},
    )
    yield from _series(
        "Devices, CNN under `joule` (a round)",
        {n: round_cost("mnist", UNSCORED | {"devices.count": n}, 12) for n in (10, 100, 1000)},
    )
    wide = LIGHT | {"task.local_learning_rate": 1e-9, "policy.plan.batch": 1}
    yield from _series(
        "Weights, LMS on 9 devices (a round)",
        {
            n: round_cost("mnist", wide | {"task.lms.weights": n}, 3 if n > 1e6 else 10)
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
    changes = {
        "codec.name": ["entropy", "uniform", "none"],
        "codec.downlink_bits": [2],
        "channel.fading": ["none", "rician"],
        "channel.speed_mps": [1.4],
        "channel.shadowing": [True],
        "channel.trace": [trace],
        "ris.count": [1],
        "evaluation.every_rounds": [4],
    }
    for key, values in changes.items():
        for value in values:
            cases[f"All nine, `{key}={Path(str(value)).name.lower()}`"] = EVERY_DEVICE | {key: value}
    for label, settings in cases.items():
        scored = "evaluation.every_rounds" in settings
        rounds = 5 if settings == {"policy.name": "fedavg"} else 16
        yield label, duration(round_cost("mnist", settings if scored else UNSCORED | settings, rounds)[0])
