"""Power meters. Each becomes a counter of joules, whether it reads watts or counts energy itself."""

import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from joulefl.client.hardware import board
from joulefl.client.hardware.polling import COMMAND, command_in, output_of, printed_quantity
from joulefl.core.errors import InputError, JouleflError

INA_CHIPS = ("ina219", "ina226", "ina260")
#: The meters that need no argument, with what to do when one is missing.
FIXES = {
    "pmic": "It needs a Raspberry Pi 5, vcgencmd, and a user in the group video",
    **dict.fromkeys(INA_CHIPS, "Install the overlay deploy/pi/joulefl-ina.dts as its first lines say"),
    "rapl": "It needs an Intel or AMD processor, and deploy/pi/joulefl.tmpfiles.conf unless you are root",
}
SHUNT_FIX = (
    "An INA chip's driver assumes a shunt of 10 mΩ, and most boards have 100 mΩ: state yours to the overlay "
    "deploy/pi/joulefl-ina.dts. Any meter must measure this board alone"
)
_WATTS = {"": 1.0, "w": 1.0, "watt": 1.0, "watts": 1.0, "mw": 1e-3, "kw": 1e3}
_RAIL = re.compile(r"(\w+)_([AV]) (?:current|volt)\(\d+\)=(-?[\d.]+)[AV]")


@dataclass(frozen=True)
class Metered:
    """Energy, and the time over which it was measured. Time in which the meter failed is in neither."""

    energy_j: float = 0.0
    time_s: float = 0.0

    def __sub__(self, earlier: "Metered") -> "Metered":
        return Metered(self.energy_j - earlier.energy_j, self.time_s - earlier.time_s)

    @property
    def power_w(self) -> float:
        if not self.time_s:
            raise JouleflError("the meter stopped giving readings")
        return self.energy_j / self.time_s


class Meter(ABC):
    """A counter that only grows. Someone must call `poll` every `period_s`; any thread may `read`."""

    period_s: float
    lag_s = 0.0
    """How long a change of the power may take to show."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._lock = threading.Lock()
        self._total = Metered()
        self._counted_until_s = now()

    @abstractmethod
    def poll(self) -> None:
        """Take a sample, or raise OSError or ValueError."""

    @abstractmethod
    def _energy_j(self, elapsed_s: float) -> float | None:
        """Return the energy since the last call, `elapsed_s` ago, or None if it is unknown."""

    def read(self) -> Metered:
        """Return the total so far."""
        with self._lock:
            now_s = self._now()
            elapsed_s, self._counted_until_s = now_s - self._counted_until_s, now_s
            energy_j = self._energy_j(elapsed_s)
            if energy_j is not None:
                self._total = Metered(self._total.energy_j + energy_j, self._total.time_s + elapsed_s)
            return self._total


class PowerMeter(Meter):
    """Integrates readings of watts. Each holds until the next."""

    def __init__(
        self, watts: Callable[[], float], period_s: float, now: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(now)
        self.period_s = self.lag_s = period_s
        self._watts = watts
        self._power_w: float | None = None

    def poll(self) -> None:
        power_w = None
        try:
            power_w = self._watts()
        finally:
            self.read()
            self._power_w = power_w

    def _energy_j(self, elapsed_s: float) -> float | None:
        return None if self._power_w is None else self._power_w * elapsed_s


class Rapl(Meter):
    """The energy counters of Intel and AMD processors: every package, and its memory."""

    period_s = 10.0  # A counter wraps after a minute at the soonest, and must not do so twice unseen.

    def __init__(self, root: Path, now: Callable[[], float] = time.monotonic) -> None:
        super().__init__(now)
        # The other zones (core, uncore, psys) lie inside these or around them, and would count twice.
        names = sorted((root / "sys/class/powercap").glob("intel-rapl:*/name"))
        self._zones = [name.parent for name in names if name.read_text().startswith(("package", "dram"))]
        if not self._zones:
            raise OSError(f"no package zone in {root / 'sys/class/powercap'}")
        self._last_uj: list[int] | None = self._counters_uj()

    def poll(self) -> None:
        self.read()
        self._counters_uj()  # `read` passes over a failure, and `poll` must raise it.

    def _counters_uj(self) -> list[int]:
        return [int((zone / "energy_uj").read_text()) for zone in self._zones]

    def _energy_j(self, elapsed_s: float) -> float | None:
        before, self._last_uj = self._last_uj, None
        try:
            self._last_uj = self._counters_uj()
            if before is None:
                return None
            return 1e-6 * sum(
                new - old + (int((zone / "max_energy_range_uj").read_text()) if new < old else 0)
                for zone, old, new in zip(self._zones, before, self._last_uj, strict=True)
            )
        except (OSError, ValueError):
            return None


def pmic_watts(text: str) -> float:
    """Return the sum over the rails in the output of ``vcgencmd pmic_read_adc``. USB and HATs are on none."""
    values = {(rail, kind): float(value) for rail, kind, value in _RAIL.findall(text)}
    rails = [rail for rail, kind in values if kind == "A" and (rail, "V") in values]
    if not rails:
        raise ValueError(f"vcgencmd lists no rail: {text.strip()!r:.80}")
    return sum(values[rail, "A"] * values[rail, "V"] for rail in rails)


def printed_watts(text: str) -> float:
    """Return the one number that a command printed, such as ``4.2``, ``Power: 4,2 W`` or ``4200 mW``."""
    number, unit = printed_quantity(text, _WATTS, "one number of watts, 0 or more")
    return number * _WATTS[unit]


def _ina(chip: str, root: Path) -> Meter:
    names = sorted((root / "sys/class/hwmon").glob("hwmon*/name"))
    found = [name.parent for name in names if name.read_text().strip() == chip]
    if not found:
        raise OSError(f"no {chip} in {root / 'sys/class/hwmon'}")
    if len(found) > 1:
        files = " or ".join(str(folder / "power1_input") for folder in found)
        raise InputError(f"--meter {chip}: there are {len(found)} of them. Name one: --meter {files}")
    return _hwmon(found[0] / "power1_input")


def _hwmon(file: Path) -> Meter:
    return PowerMeter(lambda: 1e-6 * int(file.read_text()), period_s=0.02)


def _find(name: str, root: Path) -> Meter:
    kind = name.lower()
    if command := command_in(name):
        return PowerMeter(lambda: printed_watts(output_of(command)), period_s=0.5)
    if re.search(r"/power\d+_input$", name):
        return _hwmon(Path(name))
    if kind == "pmic":
        return PowerMeter(lambda: pmic_watts(output_of(["vcgencmd", "pmic_read_adc"])), period_s=0.1)
    if kind == "rapl":
        return Rapl(root)
    if kind in INA_CHIPS:
        return _ina(kind, root)
    raise InputError(f"--meter {name}: choose {', '.join(FIXES)}, or '{COMMAND}PROGRAM ARGUMENTS'")


def open_meter(name: str, root: Path) -> Meter:
    """Return the meter that ``--meter`` names, once it has given a reading."""
    name = name.strip()
    try:
        meter = _find(name, root)
        meter.poll()
    except InputError:
        raise
    except (OSError, ValueError) as error:
        fix = FIXES.get(name.lower())
        raise InputError(f"--meter {name}: {error}" + (f". {fix}" if fix else "")) from None
    return meter


def power_now_w(meter: Meter) -> float:
    """Return the mean power over the next tenth of a second."""
    before = meter.read()
    time.sleep(0.1)
    return (meter.read() - before).power_w


def implausible(power_w: float, root: Path) -> str:
    """Return why a reading cannot be this Raspberry Pi's, or "" if it can be or this is another machine."""
    least_w, most_w = board.power_range_w(root)
    if least_w <= power_w <= most_w:
        return ""
    return f"the meter reads {power_w:.2f} W, but this board draws {least_w:g} to {most_w:g} W"
