"""Read instruments through commands, and in the background, so that a round never waits for one."""

import logging
import math
import re
import shlex
import subprocess
import threading
from collections.abc import Callable, Container, Sequence

log = logging.getLogger(__name__)

COMMAND = "command:"
COMMAND_TIMEOUT_S = 10.0
_QUANTITY = re.compile(r"(?<![\w.])(-?\d*[.,]?\d+(?:e[-+]?\d+)?)[ \t]*([a-z%]*)")


def command_in(option: str) -> list[str]:
    """Return the words of an option's value ``command:PROGRAM ARGUMENTS``, or none for any other value."""
    return shlex.split(option[len(COMMAND) :]) if option.lower().startswith(COMMAND) else []


def printed_quantity(text: str, units: Container[str], wanted: str) -> tuple[float, str]:
    """Return the one number that a command printed, and its unit in lower case. `wanted` words the error."""
    found = _QUANTITY.findall(text.lower())
    if len(found) == 1 and found[0][1] in units:
        digits, unit = found[0]
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", digits):
            raise ValueError(f"the comma in {digits} could mark decimals or thousands: print a point")
        if 0 <= (number := float(digits.replace(",", "."))) < math.inf:
            return number, unit
    raise ValueError(f"it must print {wanted}, and printed {text.strip()!r:.80}")


def output_of(command: Sequence[str]) -> str:
    """Return what a command prints, or raise OSError with the cause. No shell is involved."""
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=COMMAND_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"{command[0]} did not end within {COMMAND_TIMEOUT_S:g} s") from None
    if done.returncode:
        said = (done.stderr or done.stdout).strip()[-200:]
        raise OSError(f"{command[0]} ended with status {done.returncode}: {said}")
    return done.stdout


class Poller:
    """Calls `poll` every `period_s` in a thread of its own. Its first failure is logged; it keeps trying."""

    def __init__(self, subject: str, poll: Callable[[], None], period_s: float) -> None:
        self._closed = threading.Event()
        threading.Thread(target=self._run, args=(subject, poll, period_s), name=subject, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self, subject: str, poll: Callable[[], None], period_s: float) -> None:
        level = logging.WARNING
        while not self._closed.is_set():
            try:
                poll()
            except (OSError, ValueError) as error:
                log.log(level, "Cannot read %s: %s", subject, error)
                level = logging.DEBUG
            self._closed.wait(period_s)
