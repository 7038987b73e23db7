"""Settings of the papers' algorithms and of their baselines."""

from typing import Annotated, Literal

from pydantic import Field

from joulefl.core.settings.base import Batch, Bits, Count, Folded, Frequency, Section

Scale = Annotated[float, Field(ge=1e-30, le=1e30)]
Backlog = Annotated[float, Field(ge=0, le=1e30)]


class Paper(Section):
    """The journal paper's Algorithms 1 and 2, and its baselines equal-rate, fixed-sb and random-joint."""

    bits: Annotated[tuple[Bits, ...], Field(min_length=1, max_length=32)] = (2.0, 4.0, 8.0)
    """The bits a weight to choose among. Each becomes the nearest that the codec offers."""
    batches: Annotated[tuple[Batch, ...], Field(min_length=1, max_length=32)] = (1, 3, 7)
    """The batch sizes that Algorithm 2 chooses among. Algorithm 1 and the baselines take the smallest."""
    solver: Annotated[Literal["exact", "greedy"], Folded] = "exact"
    """How Algorithm 2 picks devices, bits and batch: exact, or the published greedy search."""
    samples_guess: Annotated[float, Field(ge=1, le=1e12)] = 280.0
    """A first guess at the samples that the target needs. The learning curve corrects it."""
    pace: Annotated[float, Field(ge=0.01, le=100)] = 1.05
    """Without targets.rate, Algorithm 2 aims to finish in targets.within_s divided by this."""
    breadth: Annotated[float, Field(ge=0, le=1)] = 0.25
    """The most that Algorithm 2's queue Q pays for a device, as a share of the price of a round's time."""
    window_rounds: Annotated[Count, Field(le=10_000)] = 10
    """K of (48): targets.rate is the gain in accuracy over this many rounds."""
    metric: Annotated[Literal["msd", "excess-risk"], Folded] = "msd"
    """What Algorithm 1 holds at targets.msd_db: the mean-square deviation (13) or the excess risk (14)."""
    v: Scale = 1.0
    """V, the weight of power against the queues. Unset steps suit 1; a larger V steadies the prices."""
    step_z: Scale | None = None
    """A constant step for the latency queue Z. When unset, the step adapts."""
    step_q: Scale | None = None
    """A constant step for the accuracy or deviation queue Q. When unset, the step adapts."""
    step_y: Scale | None = None
    """A constant step for the rate queue Y. When unset, the step adapts."""
    start_z: Backlog | None = None
    """Z before round 1. When unset, it starts at its steady value."""
    start_q: Backlog | None = None
    """Q before round 1. When unset, it starts at its steady value."""
    start_y: Backlog | None = None
    """Y before round 1. When unset, it starts at its steady value."""
    fixed_bits: Bits = 6.0
    """For equal-rate and fixed-sb: every device's bits a weight."""
    fixed_freq_hz: Frequency | None = None
    """For equal-rate: every device's clock. When unset, computing takes 40% of targets.latency_s."""
    fixed_server_freq_hz: Frequency | None = None
    """For equal-rate: the server's clock. When unset, its work takes 20% of targets.latency_s."""
