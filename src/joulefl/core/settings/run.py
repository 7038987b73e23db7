"""How long a run goes on, and what it must achieve."""

import math
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field, PlainSerializer, WrapValidator

from joulefl.core.settings.base import NonNegative, Positive, Section, TorchDevice

MAX_ROUNDS = 100_000_000
#: The `within_s` of a run with no deadline.
NO_DEADLINE_S = 1e9


def _read_best(value: Any, read_number: Callable[[Any], float]) -> float:
    return math.inf if str(value).strip().lower() in ("best", "inf") else read_number(value)


#: A score, or the word "best", which is infinity in Python.
Goal = Annotated[float, WrapValidator(_read_best), PlainSerializer(lambda v: "best" if v == math.inf else v)]


class Run(Section):
    """The run itself."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Keys every random draw: placement, fading, initial weights, batches and dither."""
    rounds: Annotated[int, Field(ge=1, le=MAX_ROUNDS)] | None = None
    """The most rounds to run. When unset, the run ends by its targets, or when learning has stalled."""
    stop_at_target: bool = True
    """End the run when the test metric first meets its target. Otherwise it ends after rounds or, if
    that is unset, after targets.within_s."""
    reply_timeout_s: Positive = 30.0
    """Wall-clock time that the server waits for a round's replies."""
    join_timeout_s: Positive | None = None
    """Wall-clock time that the server waits for all devices at the start, and for any once all are gone.
    When unset, it starts without the missing ones after 300 s, and waits out an outage of any length."""
    checkpoint_every_s: NonNegative | None = None
    """Wall-clock time between checkpoints. When unset, it grows with their size and the run's age."""
    slowdown: NonNegative = 0.0
    """Wall-clock seconds for each modelled second: 1 is real time, 0 is as fast as possible."""
    device: TorchDevice = "cpu"
    """The torch device of a simulation: cpu, cuda, cuda:N or mps."""

    @property
    def patience_s(self) -> float:
        return self.join_timeout_s or 300.0


class Targets(Section):
    """What the run must achieve."""

    accuracy: Goal = 0.9
    """The test metric to reach: a fraction for classifiers, or a value of your task's own metric. "best", the
    default for a task of your own, asks for as good a model as within_s and energy_j allow."""
    within_s: Annotated[float, Field(ge=1e-3, le=NO_DEADLINE_S)] = 3.0
    """The time by which to reach it. With "best" there is no deadline unless you set one."""
    energy_j: Positive | None = None
    """The most that the run may spend."""
    latency_s: Annotated[float, Field(ge=1e-6, le=1e5)] = 0.05
    """The limit on the mean latency of a round."""
    msd_db: Annotated[float, Field(ge=-200, le=100)] = -40.0
    """For a strongly convex task: the mean-square deviation to reach."""
    rate: Annotated[float, Field(gt=0, le=1)] | None = None
    """The papers' convergence rate. Algorithm 1: the contraction of the error in a round. Algorithm 2: the
    gain in accuracy over its window; when unset, it follows from within_s."""

    @property
    def best(self) -> bool:
        return self.accuracy == math.inf
