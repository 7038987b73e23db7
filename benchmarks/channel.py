"""The emulator's processor time for a round, and for reading a log."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from joulefl.channel_emulator.local import LocalEmulator
from joulefl.core.loader import load_scenario

WALKING = {"channel.speed_mps": 1.4, "channel.shadowing": True, "channel.online_fraction": 0.7}


def measure(label, overrides, rounds):
    scenario, emulator = load_scenario("mnist", overrides), LocalEmulator()
    started = time.process_time()
    emulator.channel(scenario, 1, 0.0)
    ready = time.process_time()
    for number in range(1, rounds + 1):
        emulator.channel(scenario, number, 0.05 * number)
    round_us = (time.process_time() - ready) / rounds * 1e6
    print(f"| {label} | {scenario.devices.count:,} | {ready - started:.3f} | {round_us:,.0f} |")


def write_log(path, readings):
    generator = np.random.default_rng(0)
    columns = {
        "time_s": generator.exponential(0.01, readings).cumsum().round(4),
        "device": "sensor" + pd.Series(generator.integers(9, size=readings)).astype(str),
        "rssi_dbm": generator.integers(-95, -50, readings),
    }
    pd.DataFrame(columns).to_csv(path, index=False)


if __name__ == "__main__":
    print("| Channel | Devices | First call, s | A round, µs |\n| --- | --- | --- | --- |")
    for count, rounds in [(9, 10_000), (1000, 2000), (10_000, 500)]:
        measure("default", {"devices.count": count}, rounds)
    for count, rounds in [(30, 2000), (1000, 200), (10_000, 50)]:
        measure("walking, shadowed, coming and going", WALKING | {"devices.count": count}, rounds)
    measure("correlated fading", {"channel.doppler_hz": 10}, 2000)
    measure("a surface of 256 elements", {"ris.count": 1}, 1000)
    with tempfile.TemporaryDirectory() as folder:
        for readings in (100_000, 1_000_000):
            write_log(log := Path(folder) / "log.csv", readings)
            measure(f"a log of {readings:,} readings", {"channel.trace": log}, 2000)
