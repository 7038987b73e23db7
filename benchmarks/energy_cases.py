"""The scenarios of docs/results.md, and who is run on each."""

from dataclasses import dataclass, field
from typing import Any

Settings = dict[str, Any]


@dataclass(frozen=True)
class Case:
    title: str
    preset: str
    settings: Settings
    rivals: tuple[str, ...]
    samples_guess: float = 320
    """The effective samples that the first plan to be tried delivers in the time allowed."""
    tuning_share: float = 1.0
    """The share of the tuning seeds that it uses. Long runs get fewer."""
    variants: dict[str, Settings] = field(default_factory=dict)
    """Further contenders, by their settings. They are not tuned."""


_PLAIN = {
    "optimizer.centre_filters": False,
    "optimizer.smoothing": 0,
    "optimizer.whiten": False,
    "task.blend_norms": False,
}
_ABLATIONS = {
    "joule, uniform codec": {"codec.name": "uniform"},
    "joule, equal weights": {"optimizer.combine": "equal"},
    "joule, plain Adam": _PLAIN,
    "joule, free estimate": {"evaluation.source": "training"},
    "paper, entropy codec": {
        "policy.name": "paper",
        "codec.name": "entropy",
        "policy.paper.bits": [0.5, 1, 2],
    },
    "paper, held to batch 2": {"policy.name": "paper", "policy.paper.batches": [2], "policy.paper.bits": [4]},
}

CASES = {
    "headline": Case("`headline`", "headline", {}, ("paper", "fixed", "oort", "fedavg"), variants=_ABLATIONS),
    "charged": Case(
        "`headline`, codec cycles charged", "headline", {"codec.charge_cycles": True}, ("paper",)
    ),
    "pi-fleet": Case("`pi-fleet`", "pi-fleet", {}, ("paper", "fixed")),
    "mixed-fleet": Case("`mixed-fleet`", "mixed-fleet", {}, ("fixed", "oort"), samples_guess=600),
    "fast": Case("`headline` in 1.5 s", "headline", {"targets.within_s": 1.5}, ("fixed",)),
    "slow": Case("`headline` in 10 s", "headline", {"targets.within_s": 10}, ("fixed",)),
    "fashion": Case(
        "Fashion-MNIST, 80% in 3 s",
        "headline",
        {"task.dataset": "fashion-mnist", "targets.accuracy": 0.8, "run.rounds": 300},
        ("fixed",),
        samples_guess=1600,
    ),
    "strict": Case(
        "`headline`, 97% in 30 s",
        "headline",
        {"targets.accuracy": 0.97, "targets.within_s": 30},
        ("fixed",),
        samples_guess=4200,
        tuning_share=0.4,
    ),
}
