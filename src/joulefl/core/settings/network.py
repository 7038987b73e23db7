"""Wi-Fi, emulated or real, in place of the papers' radio."""

from typing import Annotated, Any

from pydantic import Field

from joulefl.core.settings.base import NonNegative, Positive, Section

#: What `network.real` brings unless the user, or the policy, sets it. A real round costs tens of milliseconds
#: and a download whatever it does, so rounds are longer and fewer than on the papers' radio.
REAL_DEFAULTS: dict[str, Any] = {
    "targets.latency_s": 1.0,
    "targets.within_s": 60.0,
    "devices.tx_power_max_w": 0.5,
    "devices.rx_power_w": 0.5,
}


class Network(Section):
    """Wi-Fi, emulated or real. With neither goodput_bps nor real, devices are on the radio of [channel]."""

    goodput_bps: Positive | None = None
    """Emulate one channel of this rate, which all messages take in turn, up and down."""
    message_s: NonNegative = 0.0
    """With goodput_bps: the time on the air of each message, besides that of its bits."""
    round_trip_s: NonNegative = 0.0
    """The time of a request and its reply, besides their time on the air and the device's work."""
    real: bool = False
    """Emulate no channel: measure each device's link and speed, and hold the limits on the wall clock.
    It changes some other defaults to suit real links: docs/channels.md lists them."""
    probe_share: Annotated[float, Field(gt=0, le=1)] = 0.05
    """The most of the wall-clock time to spend on probing links."""

    @property
    def is_radio(self) -> bool:
        """Whether rates follow from gains and transmit powers, as in the papers."""
        return not self.real and self.goodput_bps is None
