"""The radio channel."""

from joulefl.core.settings.base import Positive, Section


class ChannelSettings(Section):
    """The uplink between the devices and the access point."""

    bandwidth_hz: Positive = 100e6
    """The bandwidth that the transmitting devices share."""
    noise_dbm_per_hz: float = -174.0
    """The noise's power spectral density."""
    downlink_power_w: Positive = 1.0
    """The access point's transmit power, shared by the chosen devices, if codec.charge_downlink is on."""

    @property
    def noise_w_per_hz(self) -> float:
        return 1e-3 * 10 ** (self.noise_dbm_per_hz / 10)


class Ris(Section):
    """Reconfigurable intelligent surfaces."""

    count: int = 0
    """How many surfaces there are."""
    element_power_w: float = 0.0
    """Power drawn by each element that is on."""
