"""How long a run goes on, and what it must achieve."""

from typing import Annotated

from pydantic import Field

from joulefl.core.settings.base import NonNegative, Positive, Section, TorchDevice

MAX_ROUNDS = 100_000_000


class Run(Section):
    """The run itself."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Keys every random draw: placement, fading, initial weights, batches and dither."""
    rounds: Annotated[int, Field(ge=1, le=MAX_ROUNDS)] = 1000
    """The most rounds to run."""
    stop_at_target: bool = True
    """End the run when the test metric first meets its target."""
    reply_timeout_s: Positive = 30.0
    """Wall-clock time that the server waits for a round's replies."""
    join_timeout_s: Positive = 300.0
    """Wall-clock time that the server waits for all devices at the start, and for any once all are gone."""
    checkpoint_every_s: NonNegative = 5.0
    """Wall-clock time between checkpoints."""
    slowdown: NonNegative = 0.0
    """Wall-clock seconds for each modelled second: 1 is real time, 0 is as fast as possible."""
    device: TorchDevice = "cpu"
    """The torch device of a simulation: cpu, cuda, cuda:N or mps."""


class Targets(Section):
    """What the run must achieve."""

    accuracy: float = 0.9
    """The test metric to reach: a fraction for classifiers, or a value of your task's own metric."""
    within_s: Annotated[float, Field(ge=1e-3, le=1e9)] = 3.0
    """The time by which to reach it."""
    latency_s: Annotated[float, Field(ge=1e-6, le=1e5)] = 0.05
    """The limit on the mean latency of a round."""
    msd_db: Annotated[float, Field(ge=-200, le=100)] = -40.0
    """For a strongly convex task: the mean-square deviation to reach."""
    rate: Annotated[float, Field(gt=0, le=1)] | None = None
    """The papers' convergence rate. Algorithm 1: the contraction of the error in a round. Algorithm 2: the
    gain in accuracy over its window; when unset, it follows from within_s."""
