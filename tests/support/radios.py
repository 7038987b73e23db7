"""Shorthands for the tests of the channel emulator."""

import numpy as np

from joulefl.channel_emulator.local import LocalEmulator
from joulefl.core.loader import load_scenario


def radio(count=9, seed=100, preset="mnist", others=None, **channel):
    """Return the channel as a function of the round and the time. Keywords are keys of [channel]."""
    scenario = load_scenario(preset, {"devices.count": count, "channel": channel} | (others or {}), seed)
    emulator = LocalEmulator()
    return lambda round_number=1, time_s=0.0: emulator.channel(scenario, round_number, time_s)


def db(gain):
    return 10 * np.log10(gain)


def gain_db(channel):
    return db(channel.actual.gain())
