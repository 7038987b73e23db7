"""A user's own channel model, with its answers checked."""

import numpy as np

from joulefl.channel_emulator.base import ChannelModel
from joulefl.core.errors import InputError
from joulefl.core.plugins import blame, load_object
from joulefl.core.records import Bools, Complexes
from joulefl.core.scenario import Scenario

#: A dead link gets this amplitude, so that no policy divides by zero.
FAINTEST = 1e-20


class PluginModel(ChannelModel):
    """The class that `channel.model` names."""

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        self._where = f"channel.model = {scenario.channel.model}"
        kind = load_object(scenario.channel.model)
        if not (isinstance(kind, type) and issubclass(kind, ChannelModel)) or kind.__abstractmethods__:
            raise InputError(
                f"{self._where}: should be a subclass of joulefl.channel_emulator.base.ChannelModel that "
                "defines amplitude(round_number, time_s)"
            )
        with blame("the channel model", self._where):
            self._model = kind(scenario)

    def amplitude(self, round_number: int, time_s: float) -> Complexes:
        amplitude = self._checked("amplitude", round_number, time_s)
        return np.where(np.abs(amplitude) < FAINTEST, FAINTEST, amplitude).astype(complex)

    def online(self, round_number: int, time_s: float) -> Bools:
        return self._checked("online", round_number, time_s).astype(bool)

    def _checked(self, method: str, round_number: int, time_s: float) -> np.ndarray:
        with blame("the channel model", self._where):
            answer = getattr(self._model, method)(round_number, time_s)
            values, count = np.asarray(answer), self.scenario.devices.count
        if values.shape != (count,) or values.dtype.kind not in "biufc" or not np.isfinite(values).all():
            raise InputError(
                f"{self._where}: {method} should return {count} finite values, one for each device, "
                f"not {answer!r:.80}"
            )
        return values
