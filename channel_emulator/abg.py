"""The built-in channel model: path loss, shadowing and fading."""

from joulefl.channel_emulator.base import ChannelModel
from joulefl.channel_emulator.fading import Fading, Shadowing
from joulefl.channel_emulator.path_loss import make_path_loss
from joulefl.channel_emulator.placement import Placement
from joulefl.core.cost import per_device
from joulefl.core.records import Complexes, Floats
from joulefl.core.scenario import Scenario


class AbgModel(ChannelModel):
    """``10^(-(path loss + shadowing) / 20)`` times fading of unit power."""

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        settings, seed, count = scenario.channel, scenario.run.seed, scenario.devices.count
        self._placement = Placement(scenario)
        self._law = make_path_loss(settings)
        self._shadowing = Shadowing(seed, count, self._law.decorrelation_m) if settings.shadowing else None
        doppler_hz = per_device(settings.doppler_hz, count) if settings.doppler_hz else None
        self._fading = Fading(seed, "fading", count, doppler_hz)
        self._at_rest = self._rms_amplitude(0.0)

    def amplitude(self, round_number: int, time_s: float) -> Complexes:
        settings = self.scenario.channel
        rms = self._rms_amplitude(time_s) if self._placement.moves else self._at_rest
        if settings.fading == "none":
            return rms.astype(complex)
        fading = self._fading(round_number, time_s)
        if settings.fading == "rician":
            k = 10 ** (settings.rician_k_db / 10)
            fading = (k**0.5 + fading) / (k + 1) ** 0.5
        return rms * fading

    def _rms_amplitude(self, time_s: float) -> Floats:
        distance_m = self._placement.distance_m(time_s)
        loss_db = self._law.loss_db(distance_m, self.scenario.channel.carrier_hz)
        if self._shadowing:
            loss_db += self._law.shadowing_db * self._shadowing(distance_m)
        return 10 ** (-loss_db / 20)
