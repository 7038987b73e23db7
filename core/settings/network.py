"""Real links in place of the emulated channel."""

from joulefl.core.settings.base import Section


class Network(Section):
    """The real network."""

    real: bool = False
    """Emulate no channel: measure each device's link and speed, and hold the limits on the wall clock."""
