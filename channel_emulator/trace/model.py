"""Replay a measured log as the channel."""

import logging
import re

import numpy as np

from joulefl.channel_emulator.base import ChannelModel
from joulefl.channel_emulator.trace.log import read_log
from joulefl.channel_emulator.trace.table import listed, words
from joulefl.core.cost import make_fleet
from joulefl.core.errors import InputError
from joulefl.core.records import Bools, Complexes, Floats, Ints
from joulefl.core.scenario import Scenario

logger = logging.getLogger(__name__)

#: By default a link is lost after a silence of this many times the 90th percentile of its intervals.
GAP_INTERVALS = 10


class TraceModel(ChannelModel):
    """Each link holds its last reading until the next, and the log starts again when it ends.

    Times are whole microseconds. All links lie on one axis, a period apart, so one search serves the fleet.
    """

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        settings, count = scenario.channel, scenario.devices.count
        quantity, log = read_log(settings)
        links = self._links_in_order(log.link.unique().tolist())
        readings = log.assign(
            link=log.link.map({link: index for index, link in enumerate(links)}),
            time_us=(log.time_s * 1e6).round(),
        )
        series = readings.groupby(["link", "time_us"]).db.mean()
        link, time_us = (series.index.get_level_values(level).to_numpy(np.int64) for level in (0, 1))
        starts = np.searchsorted(link, np.arange(len(links)))
        steps_us = [np.diff(own) for own in np.split(time_us, starts[1:])]
        typical_us = np.median(np.concatenate(steps_us)) if len(link) > len(links) else 1e6
        self._period_us = int(time_us.max() + typical_us)
        usual_us = [np.quantile(own, 0.9, method="lower") if len(own) else typical_us for own in steps_us]

        # With more devices than links, each link is replayed several times, at evenly spaced offsets.
        repeat, replayed = np.divmod(np.arange(count), len(links))
        self._axis_us, self._origin_us = link * self._period_us + time_us, replayed * self._period_us
        self._shift_us = (repeat / (repeat.max() + 1) * self._period_us).astype(np.int64)
        self._first = starts[replayed]
        self._gap_us = GAP_INTERVALS * np.array(usual_us)[replayed]
        if settings.trace_gap_s is not None:
            self._gap_us = np.full(count, settings.trace_gap_s * 1e6)
        self._db = series.to_numpy() * (-1 if quantity == "path-loss" else 1)
        self._to_gain_db = self._offset_db(quantity)
        logger.info(
            "%s: replaying %.4g s of %s on %d devices, from %d links (%s)%s",
            *(settings.trace, time_us.max() / 1e6, quantity, count, len(links)),
            listed(links),
            ". Devices that share a link start at different times in it" * (count > len(links)),
        )

    def amplitude(self, round_number: int, time_s: float) -> Complexes:
        rows, _ = self._latest(time_s)
        return 10 ** ((self._db[rows] + self._to_gain_db) / 20) + 0j

    def online(self, round_number: int, time_s: float) -> Bools:
        _, age_us = self._latest(time_s)
        return np.abs(age_us) <= self._gap_us

    def _latest(self, time_s: float) -> tuple[Ints, Ints]:
        """Return each device's last reading, or before that its first, and the reading's age."""
        now_us = self._origin_us + (round(time_s * 1e6) % self._period_us + self._shift_us) % self._period_us
        rows = np.maximum(self._axis_us.searchsorted(now_us, side="right") - 1, self._first)
        return rows, now_us - self._axis_us[rows]

    def _links_in_order(self, links: list[str]) -> list[str]:
        """Return the links that devices replay: those of their own names, or else the first by name."""
        devices = self.scenario.devices
        by_name = {words(link).replace(" ", ""): link for link in links}
        own = [by_name.get(words(name).replace(" ", ""), "") for name in devices.all_names]
        if all(own) and len(set(own)) == len(own):
            return own
        if devices.names and any(own) and not all(own):
            missing = devices.names[own.index("")]
            raise InputError(f"{self.scenario.channel.trace}: no readings for {missing!r} of devices.names")
        if len(self.scenario.channel.trace_value_columns or ()) < 2:  # Sort so that pi-2 precedes pi-10.
            links.sort(key=lambda link: (re.sub(r"\d+", lambda run: run[0].zfill(20), link.lower()), link))
        return links[: devices.count]

    def _offset_db(self, quantity: str) -> float | Floats:
        """Return what turns a reading into a power gain."""
        settings = self.scenario.channel
        if settings.trace_mean_gain_db is not None:
            return settings.trace_mean_gain_db - float(self._db.mean())
        sent_dbm = settings.trace_tx_power_dbm
        if sent_dbm is None:
            sent_dbm = 30 + 10 * np.log10(make_fleet(self.scenario.devices).tx_power_max_w)
        noise_dbm = settings.noise_dbm_per_hz + 10 * np.log10(settings.bandwidth_hz)
        return {"rssi": -sent_dbm, "rsrp": -sent_dbm, "snr": noise_dbm - sent_dbm}.get(quantity, 0.0)
