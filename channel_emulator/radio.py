"""One scenario's radio: a channel model, and what the emulator adds to any model."""

import logging

import numpy as np

from joulefl.channel_emulator.abg import AbgModel
from joulefl.channel_emulator.base import ChannelModel
from joulefl.channel_emulator.fading import complex_normal
from joulefl.channel_emulator.presence import Presence
from joulefl.channel_emulator.surfaces import Surface
from joulefl.core import rng
from joulefl.core.cost import per_device
from joulefl.core.records import Channel, Complexes, Links
from joulefl.core.scenario import Scenario

logger = logging.getLogger(__name__)

#: The share of uploads that the default fade margin loses, and the links that are sampled to find it.
_OUTAGE, _SAMPLED_LINKS = 0.05, 4000
#: They are sampled at random times within the deadline, or within this if it is longer.
_LEAST_SPAN_S = 100


def make_model(scenario: Scenario) -> ChannelModel:
    """Return the channel model that the scenario names."""
    if scenario.channel.trace:
        from joulefl.channel_emulator.trace.model import TraceModel  # Only a log needs pandas.

        return TraceModel(scenario)
    if scenario.channel.model != "abg":
        from joulefl.channel_emulator.plugin import PluginModel

        return PluginModel(scenario)
    return AbgModel(scenario)


class Radio:
    """The channel in any round, and what the allocator is told of it."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario, settings = scenario, scenario.channel
        self._surfaces = [Surface(scenario, index) for index in range(scenario.ris.count)]
        self._model = make_model(scenario)
        self._presence = Presence(scenario) if min(settings.online_fraction) < 1 else None
        self._past_obstacle = 10 ** (-per_device(settings.blockage_db, scenario.devices.count) / 20)
        self.margin_db = settings.fade_margin_db or 0.0
        if settings.fade_margin_db is None and (settings.estimate_age_s or settings.estimate_error_db):
            self.margin_db = self._find_margin_db()
            logger.info("Channel estimates are imperfect: planning with a %.1f dB margin", self.margin_db)

    def channel(self, round_number: int, time_s: float) -> Channel:
        online = self._model.online(round_number, time_s)
        if self._presence:
            online = online & self._presence.online(time_s)
        actual = self._links(round_number, time_s)
        estimate = self._estimate(actual, round_number, time_s)
        if self.margin_db:
            scale = 10 ** (-self.margin_db / 20)
            cascade = None if estimate.cascade is None else scale * estimate.cascade
            estimate = Links(scale * estimate.direct, cascade)
        return Channel(online, actual, estimate)

    def _links(self, round_number: int, time_s: float) -> Links:
        direct = self._model.amplitude(round_number, time_s) * self._past_obstacle
        cascades = [surface.cascade(round_number, time_s) for surface in self._surfaces]
        return Links(direct, np.hstack(cascades) if cascades else None)

    def _estimate(self, actual: Links, round_number: int, time_s: float) -> Links:
        """Return the links as they were, each path with its own error: log-normal, and as large in phase."""
        age_s, error_db = self.scenario.channel.estimate_age_s, self.scenario.channel.estimate_error_db
        seen = self._links(round_number, max(time_s - age_s, 0.0)) if age_s else actual
        if not error_db:
            return seen
        generator = rng.generator(self.scenario.run.seed, "estimate", round_number)
        spread = 2**0.5 * error_db * np.log(10) / 20

        def blurred(paths: Complexes) -> Complexes:
            return paths * np.exp(spread * complex_normal(generator, paths.size)).reshape(paths.shape)

        return Links(blurred(seen.direct), None if seen.cascade is None else blurred(seen.cascade))

    def _find_margin_db(self) -> float:
        """Return the margin that all but `_OUTAGE` of estimates stay within, by sampling the model."""
        scenario = self.scenario
        ratios: list[float] = []
        generator = rng.generator(scenario.run.seed, "margin")
        rounds = _SAMPLED_LINKS // scenario.devices.count + 4
        times_s = generator.uniform(0, max(scenario.targets.within_s, _LEAST_SPAN_S), rounds)
        for round_number, time_s in enumerate(scenario.channel.estimate_age_s + times_s, 1):
            actual = self._links(round_number, time_s)
            estimate, reflection = self._estimate(actual, round_number, time_s), None
            if (
                estimate.cascade is not None
            ):  # Phases fitted to an estimate add up its errors too, in its favour.
                reflection = np.exp(-1j * np.angle(1 / estimate.direct @ estimate.cascade))
            online = self._model.online(round_number, time_s)
            ratios.extend((estimate.gain(reflection) / actual.gain(reflection))[online])
        return max(10 * float(np.log10(np.quantile(ratios or [1.0], 1 - _OUTAGE))), 0.0)
