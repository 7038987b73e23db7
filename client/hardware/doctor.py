"""Check that a device is fit to be a client, and say how to mend what is not."""

import platform
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from joulefl.client.hardware import board
from joulefl.client.hardware.battery import find_batteries, open_battery
from joulefl.client.hardware.clock import Clock
from joulefl.client.hardware.instruments import wants_clock
from joulefl.client.hardware.meters import FIXES, SHUNT_FIX, implausible, open_meter, power_now_w
from joulefl.client.hardware.polling import output_of
from joulefl.core.errors import InputError, JouleflError

#: Free memory below which torch cannot be relied on to load, and below which a small model is tight.
_LEAST_MEMORY_BYTES, _ENOUGH_MEMORY_BYTES = 250e6, 600e6
_IMPORT_TIMEOUT_S = 300
#: Each imports a library, uses its native code, and prints its version.
_TRIALS = {
    "torch": "import torch; torch.ones(2, 2) @ torch.ones(2, 2); print(torch.__version__)",
    "grpc": "import grpc; print(grpc.__version__)",
}
_INSTALL = "Install the client's libraries again: make client"


@dataclass(frozen=True)
class Finding:
    """A client still works despite a warning, and does not after a failure."""

    status: Literal["ok", "skip", "warn", "FAIL"]
    subject: str
    detail: str
    fix: str = ""


def examine(
    server: str | None,
    credentials: Path | None,
    clock: bool | None,
    meter: str | None,
    battery: str | None,
    root: Path,
) -> Iterator[Finding]:
    """Yield a finding for each check. The arguments are the client's options of the same names."""
    yield check_system(platform.machine(), sys.maxsize > 2**32)
    yield check_import("torch")
    yield (grpc := check_import("grpc"))
    yield check_memory(root)
    yield check_clock(clock, root)
    if board.is_raspberry_pi(root):
        yield check_throttling()
    yield check_meter(meter, root)
    yield from check_battery(battery, root)
    yield from map(check_wifi, board.wifi_interfaces(root))
    yield check_time()
    if grpc.status == "ok":
        yield from check_connection(server, credentials)
    else:
        yield Finding("skip", "server", "it takes grpc to reach it")


def check_system(machine: str, is_64_bit: bool) -> Finding:
    """A Pi with a 32-bit system usually has a 64-bit kernel, so it is Python that is asked."""
    if is_64_bit:
        return Finding("ok", "system", f"64-bit Python {platform.python_version()} on {machine}")
    fix = "torch has no 32-bit build. Write Raspberry Pi OS Lite (64-bit) to the card"
    return Finding("FAIL", "system", f"32-bit Python on {machine}", fix)


def check_import(library: str) -> Finding:
    """Import in a subprocess: a build for a newer processor kills its process."""
    command = [sys.executable, "-c", _TRIALS[library]]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=_IMPORT_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return Finding(
            "FAIL", library, f"no import in {_IMPORT_TIMEOUT_S} s", "Free memory, or use a faster card"
        )
    last_line = (done.stderr if done.returncode else done.stdout).strip().rpartition("\n")[2]
    if not done.returncode:
        return Finding("ok", library, last_line)
    if done.returncode == -signal.SIGILL:
        fix = "Install another version"
        if library == "torch":
            fix += ": 2.4.0 and 2.10.0 do this on a Pi 3 or 4, and 2.4.1 and 2.11.0 are reported to work"
        return Finding("FAIL", library, "illegal instruction: this build needs a newer processor", fix)
    if done.returncode < 0:
        detail = f"the import was ended by a signal ({signal.strsignal(-done.returncode)})"
        return Finding("FAIL", library, detail, f"Check that memory did not run out. {_INSTALL}")
    return Finding("FAIL", library, last_line, _INSTALL)


def check_memory(root: Path) -> Finding:
    free_bytes = board.available_memory_bytes(root)
    if free_bytes is None:
        return Finding("skip", "memory", "this system has no /proc/meminfo")
    detail = f"{free_bytes / 1e6:,.0f} MB available"
    if free_bytes >= _ENOUGH_MEMORY_BYTES:
        return Finding("ok", "memory", detail)
    fix = "torch alone takes a few hundred MB. Stop the desktop, add swap, or use a board with 2 GB"
    return Finding("warn" if free_bytes >= _LEAST_MEMORY_BYTES else "FAIL", "memory", detail, fix)


def check_clock(wanted: bool | None, root: Path) -> Finding:
    """Find out whether a client could set the clock, without changing it."""
    if not wants_clock(wanted, root):
        return Finding("skip", "clock", "left alone. --clock asks to set it")
    with closing(Clock(root)) as clock:
        if not clock.policies:
            fix = "A virtual machine has no clock to set. Elsewhere, load the board's cpufreq driver"
        elif isinstance(clock.problem, BlockingIOError):
            return Finding("ok", "clock", "in use by a running client")
        elif clock.problem:
            fix = "Install deploy/pi/joulefl.tmpfiles.conf and run as a user of the group joulefl. In a "
            fix += "container, mount cpufreq's folder writable"
        elif clock.policies[0].read("scaling_governor") == "userspace":
            fix = (
                f"If a killed client left it so: echo ondemand > {clock.policies[0].folder}/scaling_governor"
            )
            return Finding("warn", "clock", "the governor is userspace, and no client holds it", fix)
        else:
            steps = clock.steps_hz
            return Finding(
                "ok", "clock", f"{len(steps)} steps from {steps[0] / 1e6:g} to {steps[-1] / 1e6:g} MHz"
            )
        return Finding("warn", "clock", f"it will count as fixed: {clock.problem}", fix)


def check_throttling() -> Finding:
    try:
        mask = board.throttled_mask()
    except (OSError, ValueError) as error:
        return Finding(
            "warn", "throttling", f"unknown: {error}", "Install vcgencmd, and join the group video"
        )
    if causes := board.throttling_causes(mask | mask >> 16):
        detail = f"{causes} ({'now' if mask & board.THROTTLING_NOW else 'since boot'})"
        return Finding("warn", "throttling", detail, "Use the official power supply, and a heat sink or fan")
    return Finding("ok", "throttling", "none since boot")


def check_meter(name: str | None, root: Path) -> Finding:
    if name is None:
        found = []
        for kind in (kind for kind in FIXES if kind != "pmic" or board.is_raspberry_pi(root)):
            with suppress(InputError):
                open_meter(kind, root)
                found.append(f"--meter {kind}")
        offer = f"This device offers {' and '.join(found)}" if found else "None was found"
        return Finding("skip", "meter", f"none asked for, so energy is modelled only. {offer}")
    try:
        meter = open_meter(name, root)
    except InputError as error:
        return Finding("FAIL", "meter", str(error), "Mend that, or leave --meter out")
    power_w = power_now_w(meter)
    if doubt := implausible(power_w, root):
        return Finding("FAIL", "meter", doubt, SHUNT_FIX)
    return Finding("ok", "meter", f"{name} reads {power_w:.2f} W")


def check_battery(name: str | None, root: Path) -> Iterator[Finding]:
    """Say nothing of a device that has no battery and was told of none."""
    try:
        battery = open_battery(name, root)
        reading = battery() if battery else {}
    except (OSError, ValueError) as error:
        yield Finding("FAIL" if name else "warn", "battery", str(error), "Mend that, or give --battery none")
        return
    forms = {"charge_share": "{:.0%}", "charge_j": "{:,.0f} J"}
    if amounts := [form.format(reading[key]) for key, form in forms.items() if key in reading]:
        yield Finding("ok", "battery", f"{', '.join(amounts)} left")
    elif found := find_batteries(root):
        yield Finding("skip", "battery", f"not read. This device offers --battery {' or '.join(found)}")


def check_wifi(interface: str) -> Finding:
    try:
        if not board.saves_power(interface):
            return Finding("ok", "wifi", f"power saving is off on {interface}")
    except OSError as error:
        return Finding("skip", "wifi", f"it takes iw to see whether {interface} saves power: {error}")
    detail = f"power saving is on, so a message to {interface} may wait for a beacon, 100 ms or more"
    fix = "For short rounds: sudo nmcli connection modify NAME wifi.powersave disable, then reconnect"
    return Finding("warn", "wifi", detail, fix)


def check_time() -> Finding:
    """A Pi has no battery for its clock. joulefl's own certificates and timings do not depend on the date."""
    today = time.strftime("%Y-%m-%d %H:%M %Z")
    fix = "Run: sudo timedatectl set-ntp true. pip, apt and Flower's SuperLink all need the right time"
    if time.time() < Path(__file__).stat().st_mtime - 86_400:
        return Finding("warn", "time", f"{today} is before joulefl was installed", fix)
    try:
        synchronized = output_of(["timedatectl", "show", "--property=NTPSynchronized", "--value"]).strip()
    except OSError:
        return Finding("skip", "time", f"{today}. Without systemd, compare that with the server's yourself")
    if synchronized == "yes":
        return Finding("ok", "time", f"{today}, synchronized")
    return Finding("warn", "time", f"{today}, not synchronized", fix)


def check_connection(server: str | None, folder: Path | None) -> Iterator[Finding]:
    """Check the credentials on disk, the route, and that the server would admit this device."""
    from joulefl.client.admission import check_server
    from joulefl.core.connection import CONNECT_TIMEOUT_S, split_address
    from joulefl.core.credentials import load_credentials

    credentials = Finding("skip", "credentials", "give --credentials DIR to check them")
    if folder:
        try:
            credentials = Finding("ok", "credentials", f"of {load_credentials(folder, 'device').name}")
        except InputError as error:
            fix = "Copy this device's folder from `joulefl provision`, and let this user read it"
            credentials = Finding("FAIL", "credentials", str(error), fix)
    yield credentials
    if not server:
        yield Finding("skip", "route", "give --server HOST:PORT to check it")
        return
    try:
        socket.create_connection(split_address(server), CONNECT_TIMEOUT_S).close()
    except (OSError, InputError) as error:
        fix = "Check the address, start `joulefl server` with --listen 0.0.0.0:PORT, and open its firewall"
        yield Finding("FAIL", "route", f"cannot reach {server}: {error}", fix)
        return
    yield Finding("ok", "route", f"{server} answers")
    if folder and credentials.status == "ok":
        try:
            yield Finding("ok", "server", f"admits this device as {check_server(server, folder)}")
        except JouleflError as error:
            fix = "Check `joulefl provision`: --host names this address, and the scenario this device"
            yield Finding("FAIL", "server", str(error), fix)
