"""What each device may spend: its battery, its income, and the limit on its mean power."""

from collections.abc import Mapping

import numpy as np

from joulefl.core import cost
from joulefl.core.records import Bools, Floats, Ints, State
from joulefl.core.settings.devices import Devices

#: A Raspberry Pi starts to throttle at 80 °C.
_HOT_C = 75.0
#: A gauge that gives only a share, of a battery whose size is unknown, counts as flat below this.
_FLAT_SHARE = 0.05
#: A device that could not afford its work is offered again once it has this share of that, each round.
_FORGETTING = 0.9


class EnergyLimits:
    """Two accounts for each device, each infinite where it has no such limit:

        charge ← min(charge + income − spending, capacity)      never below 0: a flat device is off
        allowance ← allowance + power limit · time − spending   a round lasts until this is 0 or more

    Spending includes idling. A real device's own gauge overrules its modelled charge.
    """

    def __init__(self, devices: Devices) -> None:
        count = devices.count
        self._idle_w = cost.make_fleet(devices).idle_power_w
        self._limit_w = cost.per_device(devices.power_limit_w, count) if devices.power_limit_w else None
        self._capacity_j = cost.per_device(devices.battery_j or (np.inf,), count)
        self._harvest = _Harvest(devices)
        self.charge_j, self._allowance_j = self._capacity_j.copy(), np.zeros(count)
        self.reserve_j = np.zeros(count)
        """What training leaves in each battery, for the final test."""
        self._needs_j = np.zeros(count)
        self._gauges: dict[int, float] = {}
        self._hot = np.zeros(count, bool)

    @property
    def binding(self) -> bool:
        return self._limit_w is not None or bool(np.isfinite(self.charge_j).any())

    @property
    def hot(self) -> Bools | None:
        return self._hot.copy() if self._hot.any() else None

    def hear(self, device: int, readings: Mapping[str, float]) -> None:
        """Take in a board's own readings. Between the steps of its gauge, the model counts down."""
        self._hot[device] = bool(readings.get("throttled")) or readings.get("temperature_c", 0) >= _HOT_C
        self._capacity_j[device] = readings.get("capacity_j", self._capacity_j[device])
        share, capacity_j = readings.get("charge_share"), self._capacity_j[device]
        if "charge_j" in readings:
            charge_j = readings["charge_j"]
        elif share is not None:
            charge_j = (
                share * capacity_j if np.isfinite(capacity_j) else np.inf if share >= _FLAT_SHARE else 0.0
            )
        else:
            return
        if charge_j != self._gauges.get(device) or not self.charge_j[device]:
            self.charge_j[device] = self._gauges[device] = max(charge_j, 0.0)

    def in_battery_j(self, seconds: float) -> Floats:
        """Return what each battery holds besides its idling for so long."""
        return self.charge_j - self._idle_w * seconds

    def available_j(self, seconds: float) -> Floats:
        """Return what each device may spend on training in a round of at most so long."""
        available_j = self.charge_j - self.reserve_j
        if self._limit_w is not None:
            available_j = np.minimum(
                available_j, self._allowance_j + (self._limit_w - self._idle_w) * seconds
            )
        return np.maximum(available_j, 0.0)

    def income_w(self, time_s: float, seconds: float) -> Floats:
        harvest_w = self._harvest.between(time_s, seconds) / seconds
        income_w = np.where(np.isfinite(self.charge_j), harvest_w, np.inf)
        return (income_w if self._limit_w is None else np.minimum(income_w, self._limit_w)) - self._idle_w

    def offered(self, seconds: float) -> Bools:
        """Return who is shown to the policy as online: not those who could not afford their last work."""
        self._needs_j *= _FORGETTING
        return self.available_j(seconds) > self._needs_j

    def refuse(self, devices: Ints, energy_j: Floats) -> None:
        self._needs_j[devices] = energy_j / _FORGETTING**2

    @property
    def exhausted(self) -> Bools:
        """Whose battery will never again hold more than it does now."""
        return np.isfinite(self.charge_j) & (~self._harvest.ever | (self.charge_j >= self._capacity_j))

    def overdraft_s(self, devices: Ints, energy_j: Floats, seconds: float) -> float:
        """Return how long the fleet would have to wait after such work, to be within its power limits."""
        if self._limit_w is None:
            return 0.0
        spare_w, allowance_j = self._limit_w - self._idle_w, self._allowance_j.copy()
        allowance_j[devices] -= energy_j
        return max(float((-allowance_j / spare_w).max()) - seconds, 0.0)

    def spend(self, devices: Ints, energy_j: Floats, time_s: float, seconds: float) -> Floats:
        """Let time pass, in which some devices work. Return, over the fleet, the energy of idling."""
        self.charge_j[devices] = np.maximum(self.charge_j[devices] - energy_j, 0.0)
        self.charge_j += self._harvest.between(time_s, seconds)
        idle_j = self._idle_w * seconds
        drawn_j = np.minimum(idle_j, self.charge_j)
        self.charge_j = np.minimum(self.charge_j - drawn_j, self._capacity_j)
        if self._limit_w is not None:
            self._allowance_j += self._limit_w * seconds - drawn_j
            self._allowance_j[devices] -= energy_j
        return drawn_j

    def state(self) -> State:
        accounts = self.charge_j, self._allowance_j, self.reserve_j, self._needs_j
        return {"accounts": np.array(accounts)}

    def restore(self, state: State) -> None:
        self.charge_j, self._allowance_j, self.reserve_j, self._needs_j = state["accounts"].copy()


class _Harvest:
    """Each device's income over time. A file's values hold until its next row, and the file repeats."""

    def __init__(self, devices: Devices) -> None:
        if isinstance(devices.harvest_w, str):
            from joulefl.channel_emulator.trace.harvest import read_harvest  # Only a file needs pandas.

            times_s, self._watts = read_harvest(devices.harvest_w, devices.all_names)
        else:
            times_s, self._watts = np.zeros(1), cost.per_device(devices.harvest_w, devices.count)[None]
        self.ever: Bools = self._watts.max(axis=0) > 0
        steps_s = np.diff(times_s)
        self._edges_s = np.append(times_s, times_s[-1] + (np.median(steps_s) if len(steps_s) else 1.0))
        earned_j = np.cumsum(self._watts * np.diff(self._edges_s)[:, None], axis=0)
        self._earned_j = np.vstack([np.zeros(devices.count), earned_j])

    def between(self, time_s: float, seconds: float) -> Floats:
        """Return the joules that come in from `time_s` on."""
        if len(self._watts) == 1:
            return self._watts[0] * seconds
        return self._until(time_s + seconds) - self._until(time_s)

    def _until(self, time_s: float) -> Floats:
        repeats, rest_s = divmod(time_s, self._edges_s[-1])
        row = np.searchsorted(self._edges_s, rest_s, side="right") - 1
        return (
            repeats * self._earned_j[-1]
            + self._earned_j[row]
            + self._watts[row] * (rest_s - self._edges_s[row])
        )
