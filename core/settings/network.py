"""Real links in place of the emulated channel."""

from typing import Annotated

from pydantic import Field

from joulefl.core.settings.base import Section


class Network(Section):
    """The real network."""

    real: bool = False
    """Emulate no channel: measure each device's link and speed, and hold the limits on the wall clock."""
    probe_share: Annotated[float, Field(gt=0, le=1)] = 0.05
    """The most of the wall-clock time to spend on probing links. As much again may go on sending devices
    that were left out the steps that they missed."""
