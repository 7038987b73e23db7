"""Where the devices are."""

import numpy as np

from joulefl.core import rng
from joulefl.core.cost import per_device
from joulefl.core.records import Floats
from joulefl.core.scenario import Scenario

ACCESS_POINT_M = np.array([0.0, 0.0, 10.0])
DEVICE_HEIGHT_M = 1.5
#: Devices lie within this angle of the x axis, as in one sector of a cell.
SECTOR_RAD = np.pi / 3


class Placement:
    """Each device keeps its bearing from the access point, and moves to and fro along it.

    It turns at the ends of the distance range, so distances that start uniform stay uniform.
    """

    def __init__(self, scenario: Scenario) -> None:
        settings, seed, count = scenario.channel, scenario.run.seed, scenario.devices.count
        self._near_m, self._far_m = settings.distance_min_m, settings.distance_max_m
        self._start_m = rng.generator(seed, "placement").uniform(self._near_m, self._far_m, count)
        if settings.distance_m:
            self._start_m = per_device(settings.distance_m, count)
        bearing, heading = rng.generator(seed, "bearing").uniform(-1, 1, (count, 2)).T
        self._bearing_rad = SECTOR_RAD * bearing
        self._velocity_mps = np.copysign(per_device(settings.speed_mps, count), heading)
        self.moves = bool(self._velocity_mps.any())

    def distance_m(self, time_s: float) -> Floats:
        """Return each device's distance from the access point."""
        if not self.moves:
            return self._start_m
        width_m = self._far_m - self._near_m
        lap_m = (self._start_m - self._near_m + self._velocity_mps * time_s) % (2 * width_m)
        return self._far_m - np.abs(lap_m - width_m)

    def position_m(self, time_s: float) -> Floats:
        """Return [device, (x, y, z)]. A device nearer than the access point is high stands at its foot."""
        drop_m = ACCESS_POINT_M[2] - DEVICE_HEIGHT_M
        ground_m = np.sqrt(np.maximum(self.distance_m(time_s) ** 2 - drop_m**2, 0))
        x_m, y_m = ground_m * np.cos(self._bearing_rad), ground_m * np.sin(self._bearing_rad)
        return np.column_stack([x_m, y_m, np.full_like(x_m, DEVICE_HEIGHT_M)])
