"""Channels through reconfigurable surfaces: the outdoor model of SimRIS (Basar and Yildirim).

A hop is a line of sight, if it has one, plus clusters of scattered rays::

    h = sqrt(1/S)·Σ_s c_s·sqrt(G·L_NLOS(d_s))·a_s + [LOS]·sqrt(G·L_LOS(d))·exp(j·u)·a

with G the element's pattern, L the path gain with shadowing, and a the array's response. SimRIS draws
everything anew for each realisation. Here the scatterers, shadows and lines of sight are drawn once for a
seed, like the direct path's shadowing, and c and u fade from round to round.
"""

from dataclasses import dataclass
from math import isqrt

import numpy as np

from joulefl.channel_emulator.fading import Fading
from joulefl.channel_emulator.placement import ACCESS_POINT_M, Placement
from joulefl.core import rng
from joulefl.core.cost import per_device
from joulefl.core.errors import InputError
from joulefl.core.records import Complexes, Floats
from joulefl.core.scenario import Scenario

#: The most of devices × surfaces, and of devices × surfaces × elements.
MAX_HOPS, MAX_PATHS = 4096, 2**20

LIGHT_MPS = 299_792_458.0
LOS_EXPONENT, LOS_SHADOWING_DB = 1.98, 3.1
NLOS_EXPONENT, NLOS_SHADOWING_DB = 3.19, 8.2
#: An element's gain is π·cos(elevation)^(2·PATTERN_Q).
PATTERN_Q = 0.285
MEAN_CLUSTERS, MAX_RAYS_IN_CLUSTER, RAY_SPREAD_RAD = 1.8, 30, np.radians(5)


def los_probability(distance_m: float) -> float:
    near = np.exp(-distance_m / 39)
    return float(min(20 / distance_m, 1) * (1 - near) + near)


@dataclass(frozen=True)
class Rays:
    """A hop's rays as the surface sees them. The first is the line of sight."""

    amplitude: Floats
    """[ray]: 0 for one that is blocked, under the ground or behind the surface."""
    vertical: Complexes
    """[row of elements, ray]"""
    horizontal: Complexes
    """[ray, column of elements]"""

    def at_elements(self, fading: Complexes) -> Complexes:
        """Return the hop's gain at each element of the square, given CN(0, 1) for each ray."""
        gains = self.amplitude * fading
        gains[0] /= abs(fading[0])  # The line of sight takes only its phase from the fading.
        return ((self.vertical * gains) @ self.horizontal).ravel()


class Hop:
    """The scatterers between a surface and a device or the access point."""

    def __init__(self, generator: np.random.Generator, surface_m: Floats, *, leaves_surface: bool) -> None:
        self._surface_m, self._leaves_surface = surface_m, leaves_surface
        clusters = max(1, generator.poisson(MEAN_CLUSTERS))
        sizes = generator.integers(1, MAX_RAYS_IN_CLUSTER + 1, clusters)
        widest_rad = np.radians([45 if leaves_surface else 90, 45])
        mean_rad = np.repeat(generator.uniform(-widest_rad, widest_rad, (clusters, 2)), sizes, axis=0)
        offset_rad = generator.laplace(0, RAY_SPREAD_RAD / 2**0.5, mean_rad.shape)
        self._azimuth_rad, self._elevation_rad = (mean_rad + offset_rad).T
        self._cluster_dip = np.maximum(-np.sin(mean_rad[:, 1]), 1e-9)
        self._reach_share = np.repeat(generator.random(clusters), sizes)
        self._los_draw = generator.random()
        self._exponent = np.append(LOS_EXPONENT, np.full(sizes.sum(), NLOS_EXPONENT))
        spread_db = np.append(LOS_SHADOWING_DB, np.full(sizes.sum(), NLOS_SHADOWING_DB))
        self._shadow_db = generator.normal(0, spread_db)

    def __len__(self) -> int:
        return len(self._exponent)

    def rays(self, end_m: Floats, wavelength_m: float, side: int) -> Rays:
        """Return the rays to the hop's other end, for a square of `side` × `side` elements."""
        source_m, sink_m = (self._surface_m, end_m) if self._leaves_surface else (end_m, self._surface_m)
        length_m = max(float(np.linalg.norm(sink_m - source_m)), 1.0)
        reach_m, scatterers_m = self._scatterers(source_m, sink_m, length_m)
        path_m = np.append(length_m, reach_m + np.linalg.norm(sink_m - scatterers_m, axis=1))
        above = scatterers_m[:, 2] >= 0
        share = np.append(self._los_draw < los_probability(length_m), above / max(above.sum(), 1))
        seen_m = np.vstack([end_m, scatterers_m]) - self._surface_m
        x, y, z = seen_m.T / np.maximum(np.linalg.norm(seen_m, axis=1), 1e-9)
        in_front = x * self._surface_m[0] < 0  # The surface is parallel to y and z, and faces the origin.
        pattern = np.pi * np.hypot(x, y) ** (2 * PATTERN_Q) * in_front
        gain = (wavelength_m / (4 * np.pi)) ** 2 * path_m**-self._exponent * 10 ** (-self._shadow_db / 10)
        steps = 1j * np.pi * np.arange(side)
        return Rays(np.sqrt(share * pattern * gain), np.exp(np.outer(steps, z)), np.exp(np.outer(y, steps)))

    def _scatterers(self, source_m: Floats, sink_m: Floats, length_m: float) -> tuple[Floats, Floats]:
        """Return each scatterer's distance from the source, and its [x, y, z]."""
        reach_m = 1 + self._reach_share * (length_m - 1)
        # A cluster under the ground comes a fifth nearer, as often as it takes.
        excess = np.maximum(reach_m * self._cluster_dip / source_m[2], 1)
        reach_m *= 0.8 ** np.ceil(-np.log(excess) / np.log(0.8))
        azimuth_rad = self._azimuth_rad + np.arctan2(sink_m[1] - source_m[1], sink_m[0] - source_m[0])
        level, up = np.cos(self._elevation_rad), np.sin(self._elevation_rad)
        direction = np.column_stack([level * np.cos(azimuth_rad), level * np.sin(azimuth_rad), up])
        return reach_m, source_m + reach_m[:, None] * direction


class Surface:
    """One surface, with a hop from each device and a last one to the access point."""

    def __init__(self, scenario: Scenario, index: int) -> None:
        settings, ris = scenario.channel, scenario.ris
        seed, count = scenario.run.seed, scenario.devices.count
        if count * ris.count > MAX_HOPS or count * ris.count * ris.elements > MAX_PATHS:
            raise InputError(
                f"devices.count × ris.count may be at most {MAX_HOPS:,}, and that × ris.elements at most "
                f"{MAX_PATHS:,}: they are {count:,}, {ris.count} and {ris.elements:,}"
            )
        behind_m = ACCESS_POINT_M + np.array([-3.0, 0.5 * index, 0.0])
        place_m = np.array(ris.position_m[index]) if ris.position_m else behind_m
        self._hops = [
            Hop(rng.generator(seed, "scatterers", index, device), place_m, leaves_surface=device < 0)
            for device in (*range(count), -1)  # -1 is the access point.
        ]
        sizes = [len(hop) for hop in self._hops]
        self._splits = np.cumsum(sizes)[:-1]
        doppler_hz = None
        if settings.fading == "none":
            doppler_hz = np.zeros(sum(sizes))
        elif settings.doppler_hz:  # The surface and the access point stand still.
            doppler_hz = np.repeat(np.append(per_device(settings.doppler_hz, count), 0), sizes)
        self._fading = Fading(seed, f"surface {index}", sum(sizes), doppler_hz, terms=8)
        self._placement, self._elements = Placement(scenario), ris.elements
        self._wavelength_m = LIGHT_MPS / settings.carrier_hz
        self._at_rest = self._rays(0.0)

    def cascade(self, round_number: int, time_s: float) -> Complexes:
        """Return [device, element]: the product of the two hops through each element."""
        rays = self._rays(time_s) if self._placement.moves else self._at_rest
        fading = np.split(self._fading(round_number, time_s), self._splits)
        hops = np.array([own.at_elements(gains) for own, gains in zip(rays, fading, strict=True)])
        return hops[:-1, : self._elements] * hops[-1, : self._elements]

    def _rays(self, time_s: float) -> list[Rays]:
        ends_m = np.vstack([self._placement.position_m(time_s), ACCESS_POINT_M])
        side = isqrt(self._elements - 1) + 1
        return [
            hop.rays(end_m, self._wavelength_m, side) for hop, end_m in zip(self._hops, ends_m, strict=True)
        ]
