"""Alpha-beta-gamma path loss, with the rows of 3GPP TR 38.901 for a device 1.5 m above the ground."""

from dataclasses import dataclass, replace

import numpy as np

from joulefl.core.records import Floats
from joulefl.core.settings.channel import ChannelSettings


@dataclass(frozen=True)
class PathLoss:
    """``10·alpha·log10(d / 1 m) + beta + 10·gamma·log10(f / 1 GHz)`` dB, and the shadowing around it."""

    alpha: float
    beta: float
    gamma: float
    shadowing_db: float
    decorrelation_m: float
    floor: "PathLoss | None" = None
    """The standard lets no link without a line of sight lose less than one with."""

    def loss_db(self, distance_m: Floats, carrier_hz: float) -> Floats:
        at_one_metre_db = self.beta + 10 * self.gamma * np.log10(carrier_hz / 1e9)
        loss_db = 10 * self.alpha * np.log10(distance_m) + at_one_metre_db
        return np.maximum(loss_db, self.floor.loss_db(distance_m, carrier_hz)) if self.floor else loss_db


ROWS = {
    "umi-los": PathLoss(2.1, 32.4, 2.0, 4.0, 10.0),
    "uma-los": PathLoss(2.2, 28.0, 2.0, 4.0, 37.0),
    "inh-los": PathLoss(1.73, 32.4, 2.0, 3.0, 10.0),
}
ROWS |= {
    "umi-nlos": PathLoss(3.53, 22.4, 2.13, 7.82, 13.0, ROWS["umi-los"]),
    "uma-nlos": PathLoss(3.908, 13.54, 2.0, 6.0, 50.0, ROWS["uma-los"]),
    "inh-nlos": PathLoss(3.83, 17.3, 2.49, 8.03, 6.0, ROWS["inh-los"]),
}


def make_path_loss(settings: ChannelSettings) -> PathLoss:
    """Return the scenario's row, with any numbers that the user gave in the place of its own."""
    own = settings.model_dump(include={"alpha", "beta", "gamma"}, exclude_none=True)
    spread = settings.model_dump(include={"shadowing_db", "decorrelation_m"}, exclude_none=True)
    row = ROWS[settings.path_loss]
    return replace(row, **own, **spread, floor=None if own else row.floor)
