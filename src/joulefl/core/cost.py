"""The cost model, (18) to (25) of the journal paper. Policies predict with it and the ledger charges with it.

Every function takes numbers or arrays, and broadcasts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from joulefl.core.records import Floats, Ints
from joulefl.core.settings.devices import Devices

LN2 = float(np.log(2))


def cpu_power_w(kappa: Any, freq_hz: Any) -> Any:
    """(22) and (24)."""
    return kappa * freq_hz * freq_hz * freq_hz


def cpu_energy_j(kappa: Any, cycles: Any, freq_hz: Any) -> Any:
    """`cpu_power_w` for the ``cycles / freq_hz`` seconds of (18) or (20)."""
    return kappa * cycles * freq_hz * freq_hz


def capacity_bps(power_w: Any, bandwidth_hz: Any, gain: Any, noise_w_per_hz: float) -> Any:
    """Shannon's rate."""
    return bandwidth_hz / LN2 * np.log1p(power_w * gain / (noise_w_per_hz * bandwidth_hz))


def tx_power_w(rate_bps: Any, bandwidth_hz: Any, gain: Any, noise_w_per_hz: float) -> Any:
    """(23): the power at which `capacity_bps` is `rate_bps`."""
    return bandwidth_hz * noise_w_per_hz / gain * np.expm1(rate_bps * LN2 / bandwidth_hz)


def air_wait_s(air_s: Floats, sharing: float) -> Floats:
    """Return how long the air holds up each device: its own messages or, taking turns, everyone's.

    >>> air_wait_s(np.array([1.0, 2.0]), sharing=1.0).tolist()
    [3.0, 3.0]
    """
    return air_s + sharing * (air_s.sum(axis=-1, keepdims=True) - air_s)


def round_latency_s(device_s: Floats, server_cycles: float, server_freq_hz: float) -> float:
    """(21): the slowest device, then the server."""
    return float(device_s.max()) + server_cycles / server_freq_hz


@dataclass(frozen=True, eq=False)
class Fleet:
    """The devices' parameters, as arrays over the fleet. See `Devices` for their meaning."""

    names: tuple[str, ...]
    kappa: Floats
    """For a device with a table of powers, the one that fits its highest clock."""
    freq_min_hz: Floats
    freq_max_hz: Floats
    freq_steps_hz: tuple[tuple[float, ...], ...]
    power_tables: tuple[tuple[tuple[float, float], ...], ...]
    """Each device's (clock, power above idle) pairs, ascending. Empty where the power is κf³."""
    idle_power_w: Floats
    tx_power_max_w: Floats
    rx_power_w: Floats
    rate_min_bps: Floats

    def __len__(self) -> int:
        return len(self.names)

    def clock_hz(self, devices: Ints, wanted_hz: Floats) -> Floats:
        """Return the slowest clock of each device that is at least `wanted_hz`, or else its fastest.

        The last axis of `wanted_hz` runs over `devices`.
        """
        freq_hz = np.minimum(np.maximum(wanted_hz, self.freq_min_hz[devices]), self.freq_max_hz[devices])
        for steps_hz, members in self._step_groups:
            stepped = members[devices]
            above = np.searchsorted(steps_hz, freq_hz[..., stepped] * (1 - 1e-9))
            freq_hz[..., stepped] = steps_hz[above]
        return freq_hz

    def cycle_j(self, devices: Ints, freq_hz: Floats) -> Floats:
        """Return the energy of one cycle. The last axis of `freq_hz` runs over `devices`."""
        energy_j = cpu_energy_j(self.kappa[devices], 1.0, freq_hz)
        for (steps_hz, power_w), members in self._table_groups:
            energy_j = np.where(members[devices], np.interp(freq_hz, steps_hz, power_w / steps_hz), energy_j)
        return energy_j

    @cached_property
    def _table_groups(self) -> list[tuple[Floats, Any]]:
        kinds = set(self.power_tables) - {()}
        return [(np.array(kind).T, np.array([own == kind for own in self.power_tables])) for kind in kinds]

    @cached_property
    def _step_groups(self) -> list[tuple[Floats, Any]]:
        kinds = set(self.freq_steps_hz) - {()}
        return [(np.sort(kind), np.array([steps == kind for steps in self.freq_steps_hz])) for kind in kinds]


def per_device(values: Sequence[float], count: int) -> Floats:
    """Repeat a `PerDevice` setting until it covers the fleet."""
    return np.resize(np.asarray(values, dtype=float), count)


@lru_cache(maxsize=8)
def make_fleet(devices: Devices) -> Fleet:
    """Return the fleet that the settings describe. Clock steps, where given, set a device's range."""
    count = devices.count
    kinds = devices.freq_steps_hz or ((),)
    steps = tuple(kinds[i % len(kinds)] for i in range(count))
    lows, highs = per_device(devices.freq_min_hz, count), per_device(devices.freq_max_hz, count)
    powers = devices.power_steps_w or ((),)
    tables = tuple(
        tuple(sorted(zip(own, powers[i % len(powers)], strict=False))) for i, own in enumerate(steps)
    )
    kappas = per_device(devices.kappa, count)
    return Fleet(
        names=devices.all_names,
        kappa=np.array(
            [max(t[-1][1], 1e-9) / t[-1][0] ** 3 if t else k for t, k in zip(tables, kappas, strict=True)]
        ),
        power_tables=tables,
        freq_min_hz=np.array([min(own, default=low) for own, low in zip(steps, lows, strict=True)]),
        freq_max_hz=np.array([max(own, default=high) for own, high in zip(steps, highs, strict=True)]),
        freq_steps_hz=steps,
        idle_power_w=per_device(devices.idle_power_w, count),
        tx_power_max_w=per_device(devices.tx_power_max_w, count),
        rx_power_w=per_device(devices.rx_power_w, count),
        rate_min_bps=per_device(devices.rate_min_bps, count),
    )
