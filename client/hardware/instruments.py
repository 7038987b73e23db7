"""A device's hardware, as the client uses it: set the clock for a round's work, and say what it read."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from joulefl.client.hardware import board
from joulefl.client.hardware.battery import BATTERY_PERIOD_S, Battery, open_battery
from joulefl.client.hardware.clock import Clock
from joulefl.client.hardware.meters import SHUNT_FIX, Meter, Metered, implausible, open_meter, power_now_w
from joulefl.client.hardware.polling import Poller

log = logging.getLogger(__name__)

#: How old a reading of the throttling or the Wi-Fi signal may be. Both ask the firmware, which is slow.
STATUS_PERIOD_S = 1.0


class Instruments:
    """The clock, the meter and the battery of one device. With none, it measures and reports nothing."""

    def __init__(
        self,
        clock: Clock | None = None,
        meter: Meter | None = None,
        root: Path = Path("/"),
        battery: Battery | None = None,
    ) -> None:
        self.clock = clock
        self.meter = meter
        self.root = root
        self.battery = battery
        self._reported: Metered | None = None
        self._health: dict[str, float] = {}
        self._charge: dict[str, float] = {}
        self.throttling_seen = 0
        """A mask of every cause in `board.THROTTLING` that was seen."""
        self._clock_is_fixed = False
        self._signal: tuple[float, float | None] = (-STATUS_PERIOD_S, None)
        self._mention_fixed_clock()

    @property
    def status(self) -> dict[str, float]:
        """The latest readings from the background, which cost nothing to fetch. One that failed is absent.

        Of a battery: `charge_j`, `capacity_j` and `charge_share`. Of a Raspberry Pi: `temperature_c`,
        `throttled` (a mask of `board.THROTTLING`) and, while it is throttled, its real `freq_hz`.
        """
        return self._health | self._charge

    def describe(self) -> dict[str, Any]:
        """Return what the server is told on joining, which also starts the meter's count anew."""
        self._reported = None
        return {**self.status, **({"freq_steps_hz": self.clock.steps_hz} if self.clock else {})}

    def set_clock(self, freq_hz: float) -> None:
        """Run at the board's next step at or above `freq_hz` from now on, if we may."""
        if self.clock:
            self.clock.set(freq_hz)
            self._mention_fixed_clock()

    @contextmanager
    def working(self, freq_hz: float) -> Iterator[dict[str, float]]:
        """Run the body at `freq_hz`. The readings that this yields are filled in when the body ends.

        `energy_j` covers the `metered_s` since the last readings, waiting and radio included, so that a run's
        readings add up to what the board drew. `work_energy_j` is the body's part of it.
        """
        readings: dict[str, float] = {}
        self.set_clock(freq_hz)
        before = self.meter.read() if self.meter else Metered()
        yield readings
        readings |= self.status
        if self.clock and (got_hz := self.clock.current_hz()):
            readings["freq_hz"] = min(got_hz, readings.get("freq_hz", got_hz))
        if self.meter:
            after = self.meter.read()
            since, self._reported = after - (self._reported or before), after
            if since.time_s > 0:
                work_j = (after - before).energy_j
                readings |= {"energy_j": since.energy_j, "metered_s": since.time_s, "work_energy_j": work_j}

    def signal_dbm(self) -> float | None:
        """Return the Wi-Fi signal, if the device has one."""
        if time.monotonic() - self._signal[0] >= STATUS_PERIOD_S:
            self._signal = (time.monotonic(), board.signal_dbm(self.root))
        return self._signal[1]

    def poll_status(self) -> None:
        """Read a Raspberry Pi's temperature and throttling, and its real clock while it is throttled."""
        temperature_c = board.temperature_c(self.root)
        status = {} if temperature_c is None else {"temperature_c": temperature_c}
        try:
            status["throttled"] = mask = board.throttled_mask() & board.THROTTLING_NOW
            if mask:
                status["freq_hz"] = board.real_clock_hz()
        finally:
            self._health = status
        if mask & ~self.throttling_seen:
            self.throttling_seen |= mask
            log.warning("The board is slowed down: %s.", board.throttling_causes(mask))

    def poll_battery(self) -> None:
        charge: dict[str, float] = {}
        try:
            charge = self.battery() if self.battery else {}
        finally:
            self._charge = charge

    def _mention_fixed_clock(self) -> None:
        if self.clock and self.clock.problem and not self._clock_is_fixed:
            self._clock_is_fixed = True
            message = "Cannot set the clock (%s), so it counts as fixed. `joulefl doctor` has the fix."
            log.warning(message, self.clock.problem)


def wants_clock(option: bool | None, root: Path) -> bool:
    """Unless --clock or --no-clock says otherwise, only a Raspberry Pi's clock is set."""
    return board.is_raspberry_pi(root) if option is None else option


@contextmanager
def open_instruments(
    clock: bool | None = None, meter: str | None = None, root: Path = Path("/"), battery: str | None = None
) -> Iterator[Instruments]:
    """Open what the options ask for, and keep the slow instruments read in the background."""
    with ExitStack() as stack:
        found = None if meter is None else open_meter(meter, root)
        if found:
            stack.enter_context(closing(Poller("the meter", found.poll, found.period_s)))
            if board.is_raspberry_pi(root) and (doubt := implausible(power_now_w(found), root)):
                log.warning("Do not trust the measured joules: %s. %s.", doubt, SHUNT_FIX)
        held = stack.enter_context(closing(Clock(root))) if wants_clock(clock, root) else None
        instruments = Instruments(held, found, root, open_battery(battery, root))
        if instruments.battery:
            # Read it once now, since the device may join before the poller has. The poller reports failures.
            with suppress(OSError, ValueError):
                instruments.poll_battery()
            stack.enter_context(closing(Poller("the battery", instruments.poll_battery, BATTERY_PERIOD_S)))
        if board.is_raspberry_pi(root):
            stack.enter_context(closing(Poller("the throttling", instruments.poll_status, STATUS_PERIOD_S)))
        yield instruments
