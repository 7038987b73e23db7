"""The emulator as a library."""

import numpy as np

from joulefl.channel_emulator import ledger
from joulefl.channel_emulator.path_loss import make_path_loss
from joulefl.core import rng
from joulefl.core.cost import per_device
from joulefl.core.records import Bill, Channel, Links, Work
from joulefl.core.scenario import Scenario


class LocalEmulator:
    """The `Emulator` in this process. Its answers depend on its arguments alone."""

    _scenario: Scenario | None = None

    def channel(self, scenario: Scenario, round_number: int, time_s: float) -> Channel:
        settings, seed, count = scenario.channel, scenario.run.seed, scenario.devices.count
        if scenario is not self._scenario:
            law = make_path_loss(settings)
            distance_m = rng.generator(seed, "placement").uniform(
                settings.distance_min_m, settings.distance_max_m, count
            )
            if settings.distance_m:
                distance_m = per_device(settings.distance_m, count)
            loss_db = law.loss_db(distance_m, settings.carrier_hz)
            if settings.shadowing:
                loss_db += law.shadowing_db * rng.generator(seed, "shadowing").standard_normal(count)
            self._scenario, self._amplitude = scenario, 10 ** (-loss_db / 20)
        fading = (
            rng.generator(seed, "fading", round_number).standard_normal(2 * count).view(complex) * 0.5**0.5
        )
        if settings.fading == "rician":
            k = 10 ** (settings.rician_k_db / 10)
            fading = (k**0.5 + fading) / (k + 1) ** 0.5
        links = Links(self._amplitude * (1 + 0j if settings.fading == "none" else fading))
        return Channel(np.ones(count, dtype=bool), links, links)

    def charge(self, scenario: Scenario, work: Work) -> Bill:
        return ledger.charge(scenario, work)
