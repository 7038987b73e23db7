"""A channel model of your own: devices walk away over flat ground, whose echo fades them in and out.

joulefl run --set channel.model=examples/plugins/two_rays.py:TwoRays
"""

import numpy as np

from joulefl.channel_emulator.base import ChannelModel
from joulefl.core.rng import generator

WAVELENGTH_M, MAST_M, DEVICE_M, SPEED_MPS = 0.013, 10.0, 1.5, 1.4


class TwoRays(ChannelModel):
    def amplitude(self, round_number, time_s):
        scenario = self.scenario
        start_m = generator(scenario.run.seed, "walk").uniform(100, 300, scenario.devices.count)
        paths_m = np.hypot(start_m + SPEED_MPS * time_s, [[MAST_M - DEVICE_M], [MAST_M + DEVICE_M]])
        direct, echo = WAVELENGTH_M / (4 * np.pi * paths_m) * np.exp(-2j * np.pi * paths_m / WAVELENGTH_M)
        return direct - 0.9 * echo
