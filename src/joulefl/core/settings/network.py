"""Real links in place of the emulated channel."""

from typing import Annotated, Any

from pydantic import Field

from joulefl.core.settings.base import Bits, Section

#: What `network.real` brings unless the user, or the policy, sets it. A real round costs tens of milliseconds
#: and a download whatever it does, so rounds are longer and fewer than on the papers' radio.
REAL_DEFAULTS: dict[str, Any] = {
    "targets.latency_s": 1.0,
    "targets.within_s": 60.0,
    "task.local_steps": 8,
    "task.local_learning_rate": 0.005,
    "optimizer.learning_rate": 0.002,
    "optimizer.momentum": 0.3,
    "codec.downlink_bits": 1.0,
}


class Network(Section):
    """The real network."""

    real: bool = False
    """Emulate no channel: measure each device's link and speed, and hold the limits on the wall clock.
    It changes some other defaults to suit real links: docs/real-network.md lists them."""
    uplink_bits: Bits = 0.5
    """The most bits a weight that joule sends up a real link, unless the payload is under 2 kB anyway."""
    probe_share: Annotated[float, Field(gt=0, le=1)] = 0.05
    """The most of the wall-clock time to spend on probing links. As much again may go on sending devices
    that were left out the steps that they missed."""
