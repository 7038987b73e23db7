"""What a board says of itself: its model, its throttling and temperature, and its Wi-Fi."""

import math
import re
import shutil
from contextlib import suppress
from pathlib import Path

from joulefl.client.hardware.polling import output_of

#: The low bits of ``vcgencmd get_throttled``, which hold now. Sixteen places up, they have held since boot.
THROTTLING = {1: "under-voltage", 2: "frequency capped", 4: "throttled", 8: "soft temperature limit"}
THROTTLING_NOW = sum(THROTTLING)
#: The least and the most watts that a board can draw, by the start of its name. The least is well below any
#: published idle power, and the most is what its recommended supply delivers at 5.1 V.
_POWER_RANGES_W = {
    "Raspberry Pi 5": (1.0, 25.5),
    "Raspberry Pi 4": (1.0, 15.3),
    "Raspberry Pi 3": (0.5, 12.75),
    "Raspberry Pi": (0.2, 25.5),
}


def text_of(file: Path) -> str:
    """Return the text of a file that many machines lack."""
    with suppress(OSError):
        return file.read_text(errors="replace").strip("\0 \n")
    return ""


def model(root: Path) -> str:
    """Return the board's name, such as "Raspberry Pi 4 Model B Rev 1.4", or "" if it has no device tree."""
    return text_of(root / "sys/firmware/devicetree/base/model")


def is_raspberry_pi(root: Path) -> bool:
    return model(root).startswith("Raspberry Pi")


def power_range_w(root: Path) -> tuple[float, float]:
    name = model(root)
    return next((watts for start, watts in _POWER_RANGES_W.items() if name.startswith(start)), (0, math.inf))


def _firmware(*query: str) -> int:
    """Return the number in an answer such as ``throttled=0x50005`` or ``frequency(48)=1500345728``."""
    return int(output_of(["vcgencmd", *query]).partition("=")[2], 0)


def throttled_mask() -> int:
    return _firmware("get_throttled")


def real_clock_hz() -> float:
    """Return the clock as the firmware measures it. Unlike cpufreq's, it shows throttling."""
    return float(_firmware("measure_clock", "arm"))


def throttling_causes(mask: int) -> str:
    return ", ".join(cause for bit, cause in THROTTLING.items() if mask & bit)


def temperature_c(root: Path) -> float | None:
    text = text_of(root / "sys/class/thermal/thermal_zone0/temp")
    return int(text) / 1000 if text else None


def signal_dbm(root: Path) -> float | None:
    """Return the level of the strongest connected Wi-Fi interface, or None if there is none."""
    # Each line: name, status, link quality, level. An interface without statistics has level 0 or -256.
    levels = re.findall(r"^\s*\S+: +\w{4} +\d+\.? +(-\d+)", text_of(root / "proc/net/wireless"), re.MULTILINE)
    return max((float(level) for level in levels if level != "-256"), default=None)


def wifi_interfaces(root: Path) -> list[str]:
    """Return the Wi-Fi interfaces that are up."""
    folders = [link.parent for link in sorted((root / "sys/class/net").glob("*/phy80211"))]
    return [folder.name for folder in folders if text_of(folder / "operstate") == "up"]


def saves_power(interface: str) -> bool:
    """Return whether a Wi-Fi interface dozes between the access point's beacons."""
    # Debian keeps iw in /usr/sbin, off an ordinary user's path. Anyone may ask it this.
    iw = shutil.which("iw") or "/usr/sbin/iw"
    return "Power save: on" in output_of([iw, "dev", interface, "get", "power_save"])


def nominal_clock_hz(root: Path) -> float | None:
    """Return the clock in /proc/cpuinfo, which is all that a virtual machine shows. Arm kernels give none."""
    found = re.search(r"^cpu MHz\s*: ([\d.]+)", text_of(root / "proc/cpuinfo"), re.MULTILINE)
    return 1e6 * round(float(found[1])) if found else None


def available_memory_bytes(root: Path) -> int | None:
    found = re.search(r"^MemAvailable: +(\d+) kB", text_of(root / "proc/meminfo"), re.MULTILINE)
    return 1024 * int(found[1]) if found else None
