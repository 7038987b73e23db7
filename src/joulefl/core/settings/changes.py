"""What changes in mid-run."""

from typing import Annotated

from pydantic import Field

from joulefl.core.settings.base import Count, NonNegative, Positive, Section


class Change(Section):
    """Something that changes from one round on. Write each as a [[changes]] table."""

    round: Count
    """The first round after the change."""
    classes: tuple[Annotated[int, Field(ge=0, le=9)], ...] | None = None
    """New classes in the place of task.classes, as many as before."""
    optimum_shift: NonNegative | None = None
    """How far the LMS optimum jumps, in a random direction."""
    accuracy: float | None = None
    """A new targets.accuracy."""
    msd_db: float | None = None
    """A new targets.msd_db."""
    latency_s: Positive | None = None
    """A new targets.latency_s."""
