"""Settings of the papers' algorithms and of their baselines."""

from joulefl.core.settings.base import Positive, Section


class Paper(Section):
    """The journal paper's Algorithms 1 and 2."""

    v: Positive | None = None
    """The weight of power against the queues. When unset, it is scaled from the scenario."""
