"""What a channel model must do. Path loss with fading, a replayed log and a user's own all look alike."""

from abc import ABC, abstractmethod

import numpy as np

from joulefl.core.records import Bools, Complexes
from joulefl.core.scenario import Scenario


class ChannelModel(ABC):
    """The direct paths from the devices to the access point.

    Its answers depend on the scenario and their arguments alone, since rounds are asked for in any order
    and more than once. Draw chance from `joulefl.core.rng.generator`. The emulator adds blockage, surfaces,
    spells offline and imperfect estimates to any model.
    """

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario

    @abstractmethod
    def amplitude(self, round_number: int, time_s: float) -> Complexes:
        """Return each device's amplitude gain, real or complex. Its squared modulus is the power gain."""

    def online(self, round_number: int, time_s: float) -> Bools:
        """Return which devices can be reached."""
        return np.ones(self.scenario.devices.count, dtype=bool)
