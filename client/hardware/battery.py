"""What is left in a device's battery: from Linux's power_supply class, or from a command of the user's.

A reading holds whichever of `charge_j`, `capacity_j` (when full) and `charge_share` (0 to 1) the gauge knows.
The class's files are in µWh, µAh, µV and percent (Documentation/power/power_supply_class.rst).
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from joulefl.client.hardware import board
from joulefl.client.hardware.polling import COMMAND, command_in, output_of, printed_quantity
from joulefl.core.errors import InputError

SUPPLIES = "sys/class/power_supply"
BATTERY_PERIOD_S = 5.0
_J_PER_WH = 3600.0
_JOULES = {"j": 1.0, "kj": 1e3, "mwh": 1e-3 * _J_PER_WH, "wh": _J_PER_WH, "kwh": 1e3 * _J_PER_WH}

#: Returns a reading, or raises OSError or ValueError.
Battery = Callable[[], dict[str, float]]


def read_supply(folder: Path) -> dict[str, float]:
    """Read one power supply. A driver may lack any of its files."""

    def number(name: str) -> float | None:
        text = board.text_of(folder / name)
        return max(float(int(text)), 0.0) if text else None

    now, full = number("energy_now"), number("energy_full")
    joules_each: float | None = 1e-6 * _J_PER_WH
    if now is None:
        now, full = number("charge_now"), number("charge_full")
        # The voltage falls as the charge is spent, so the present one would promise too much.
        microvolts = number("voltage_min_design") or number("voltage_now")
        joules_each = 1e-12 * _J_PER_WH * microvolts if microvolts else None
    percent = 100 * now / full if now is not None and full else number("capacity")
    reading = {} if percent is None else {"charge_share": min(percent / 100, 1.0)}
    if now is not None and joules_each:
        reading |= {"charge_j": now * joules_each} | ({"capacity_j": full * joules_each} if full else {})
    if not reading or number("present") == 0:
        raise OSError(f"{folder} shows no charge")
    return reading


def printed_charge(text: str) -> dict[str, float]:
    """Read what a command printed. It needs a unit: a bare 1 could be a percent, a full battery or a joule.

    >>> printed_charge("battery: 87.5%"), printed_charge("2 Wh")
    ({'charge_share': 0.875}, {'charge_j': 7200.0})
    """
    number, unit = printed_quantity(text, ["%", *_JOULES], "one charge with its unit, such as 87% or 9.5 Wh")
    return {"charge_share": min(number / 100, 1.0)} if unit == "%" else {"charge_j": number * _JOULES[unit]}


def find_batteries(root: Path) -> list[str]:
    """Return the supplies that store this machine's energy. A mouse's battery has the scope "Device"."""
    return [
        folder.name
        for folder in sorted((root / SUPPLIES).glob("*"))
        if board.text_of(folder / "type") in ("Battery", "UPS")
        and board.text_of(folder / "scope") != "Device"
        and board.text_of(folder / "present") != "0"
    ]


def open_battery(name: str | None, root: Path) -> Battery | None:
    """Return the battery that ``--battery`` names, once it has given a reading.

    Without that option, only a Raspberry Pi's is read, if it has one.
    """
    found = find_batteries(root)
    if name is None:
        is_obvious = board.is_raspberry_pi(root) and len(found) == 1
        return partial(read_supply, root / SUPPLIES / found[0]) if is_obvious else None
    name = name.strip()
    if name.lower() == "none":
        return None
    try:
        battery = _find(name, found, root)
        battery()
    except (OSError, ValueError) as error:
        raise InputError(f"--battery {name}: {error}") from None
    return battery


def _find(name: str, found: list[str], root: Path) -> Battery:
    if command := command_in(name):
        return lambda: printed_charge(output_of(command))
    if name.lower() == "auto" and len(found) == 1:
        name = found[0]
    if name and (root / SUPPLIES / name).is_dir():
        return partial(read_supply, root / SUPPLIES / name)
    offer = f"name one of {', '.join(found)}" if found else f"{root / SUPPLIES} lists no battery"
    raise ValueError(f"{offer}. '{COMMAND}PROGRAM ARGUMENTS' reads any other")
