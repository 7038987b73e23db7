"""The processor's clock, through Linux's cpufreq (Documentation/admin-guide/pm/cpufreq.rst).

Its files hold kHz. A policy is a group of cores that share a clock; a Raspberry Pi has one.
"""

import logging
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

log = logging.getLogger(__name__)

CPUFREQ = "sys/devices/system/cpu/cpufreq"
#: The spacing of the steps that we offer where the driver lists none.
_STEP_KHZ = 100_000
#: Waits until its input closes, then writes each value to its file. The kernel closes the pipe however we
#: die, so this also covers SIGKILL, the out-of-memory killer and a crash in native code.
_GUARDIAN = 'trap "" HUP INT TERM; read _; while [ $# -gt 0 ]; do echo "$2" > "$1"; shift 2; done'


class Policy:
    """One cpufreq policy: its steps, and the governor and file through which it can be held at one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        low, high = int(self.read("scaling_min_freq")), int(self.read("scaling_max_freq"))
        steps = [*range(low, high, _STEP_KHZ), high]
        if (folder / "scaling_available_frequencies").exists():
            steps = sorted(map(int, self.read("scaling_available_frequencies").split()))
        self.steps_khz = [step for step in steps if low <= step <= high] or [high]
        if "userspace" in self.read("scaling_available_governors").split():
            self.governor, self.knob = "userspace", "scaling_setspeed"
        else:  # intel_pstate and amd-pstate
            self.governor, self.knob = "performance", "scaling_max_freq"

    def read(self, name: str) -> str:
        return (self.folder / name).read_text().strip()

    def write(self, name: str, value: object) -> None:
        (self.folder / name).write_text(f"{value}\n")

    def check_access(self) -> None:
        """Raise OSError unless we may write what holding the clock takes. Nothing is changed."""
        for name in ("scaling_governor", self.knob):
            os.close(os.open(self.folder / name, os.O_WRONLY))

    def settings(self) -> list[str]:
        """Return the files and values, in turn, that put the policy back as it is now.

        The kernel forgets a governor's tunables when the last policy leaves it. They are in a folder of its
        name, the policy's own or one that all share, which comes back as root's.
        """
        files, governor = [self.folder / "scaling_governor"], self.read("scaling_governor")
        if self.read(self.knob).isdigit():  # scaling_setspeed is "<unsupported>" under other governors.
            files.append(self.folder / self.knob)
        for folder in (self.folder / governor, self.folder.parent / governor):
            files += [file for file in sorted(folder.glob("*")) if _is_tunable(file)]
        return [text for file in files for text in (str(file), file.read_text().strip())]

    def step_khz(self, wanted_hz: float) -> int:
        """Return the slowest step that is at least `wanted_hz`, or else the fastest."""
        return next((step for step in self.steps_khz if step >= round(wanted_hz / 1e3)), self.steps_khz[-1])


def _is_tunable(file: Path) -> bool:
    """A governor's folder also holds files that can only be read, or only be written."""
    return file.stat().st_mode & 0o600 == 0o600


def find_policies(root: Path) -> list[Policy]:
    """Return the policies that have a core online, the fastest first."""
    folders = sorted((root / CPUFREQ).glob("policy*"))
    policies = []
    for folder in folders:
        try:
            policies.append(Policy(folder))
        except OSError as error:  # EBUSY, once all of its cores are offline.
            log.debug("Skipping %s: %s", folder, error)
    return sorted(policies, key=lambda policy: -policy.steps_khz[-1])


class Clock:
    """Holds every core at a chosen step, and hands the clock back on `close` or when the process dies.

    The governor stays as it is until the first `set`. Without access the clock counts as fixed: `problem`
    says why, and `set` does nothing.
    """

    def __init__(self, root: Path) -> None:
        self.policies = find_policies(root)
        self.problem: OSError | None = None
        self._held_hz: float | None = None
        self._cleanup = ExitStack()
        try:
            self._acquire(root)
        except OSError as error:
            self._give_up(error)

    @property
    def steps_hz(self) -> list[float]:
        """The clocks to choose from: one if the clock is fixed, none if it is unknown too."""
        steps = [1e3 * step for step in self.policies[0].steps_khz] if self.policies else []
        return steps[-1:] if self.problem else steps

    def set(self, wanted_hz: float) -> None:
        """Run at the slowest step that is at least `wanted_hz`."""
        if self.problem or wanted_hz == self._held_hz:
            return
        try:
            for policy in self.policies:
                if policy.read("scaling_governor") != policy.governor:
                    policy.write("scaling_governor", policy.governor)
                policy.write(policy.knob, policy.step_khz(wanted_hz))
            self._held_hz = wanted_hz
        except OSError as error:
            self._give_up(error)

    def current_hz(self) -> float | None:
        """Return the clock that the kernel last set. A Pi's firmware may hold the real one below it."""
        return 1e3 * int(self.policies[0].read("scaling_cur_freq")) if self.policies else None

    def close(self) -> None:
        """Put the governor back, and wait until that is done."""
        self._cleanup.close()

    def _acquire(self, root: Path) -> None:
        if not self.policies:
            raise OSError(f"no cpufreq policy in {root / CPUFREQ}")
        import fcntl  # Not on Windows, which has no cpufreq either.

        for policy in self.policies:
            policy.check_access()
        # A second client would save our governor as the one to restore. The guardian shares the lock.
        lock = self._cleanup.enter_context((self.policies[0].folder / "scaling_governor").open())
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockingIOError("another joulefl process holds it") from None
        settings = [text for policy in self.policies for text in policy.settings()]
        guardian = subprocess.Popen(
            ["/bin/sh", "-c", _GUARDIAN, "joulefl-clock", *settings],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # Only root may write the tunables. For others, the unit does it.
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
        self._cleanup.callback(guardian.communicate, b"\n")

    def _give_up(self, error: OSError) -> None:
        self.problem = error
        self.close()
