"""How full the batteries are, as far as a run's log tells."""

from collections.abc import Mapping

from joulefl.core.cost import per_device
from joulefl.core.settings.devices import Devices


class Batteries:
    """Joins a line's `charge_j` with each battery's size, and with gauges that give only a share.

    >>> batteries = Batteries(Devices(count=2, battery_j=(10.0,)))
    >>> batteries.hear("device-2", {"capacity_j": 4.0})
    >>> batteries.shares({"device-1": 1.0, "device-2": 1.0})
    {'device-1': 0.1, 'device-2': 0.25}
    """

    def __init__(self, devices: Devices) -> None:
        sizes_j = per_device(devices.battery_j, devices.count).tolist() if devices.battery_j else []
        self._capacity_j: dict[str, float] = dict(zip(devices.all_names, sizes_j, strict=False))
        self._gauges: dict[str, float] = {}

    def hear(self, name: str, measured: Mapping[str, float]) -> None:
        """Take in a device's own readings."""
        if "capacity_j" in measured:
            self._capacity_j[name] = measured["capacity_j"]
        if "charge_share" in measured:
            self._gauges[name] = measured["charge_share"]

    def shares(self, charge_j: Mapping[str, float]) -> dict[str, float]:
        """Return each charge over its capacity. A battery of unknown size is listed only when it is empty."""
        shares = dict(self._gauges)
        for name, joules in charge_j.items():
            if capacity_j := self._capacity_j.get(name):
                shares[name] = min(joules / capacity_j, 1.0)
            elif not joules:
                shares.setdefault(name, 0.0)
        return shares
