"""Real joulefl processes on loopback, for the tests and benchmarks of the services."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import tomli_w

from joulefl.core.loader import load_scenario
from joulefl.server.runs.folder import ROUNDS, read_lines
from joulefl.server.security.provision import provision

#: Generous, for a loaded machine. Nothing waits this long unless it is failing.
PATIENCE_S = 120


def lms_settings(devices=3, **run):
    """Return a cheap scenario in which every device works in every round."""
    return {
        "task": {"dataset": "lms"},
        "devices": {"count": devices},
        "policy": {"name": "fixed", "plan": {"devices": devices, "batch": 1, "bits": 8.0}},
        "codec": {"name": "uniform"},
        "optimizer": {"name": "sgd", "learning_rate": 0.015},
        "channel": {"fading": "rician"},
        "run": {"rounds": 1_000_000, "stop_at_target": False, "join_timeout_s": PATIENCE_S, **run},
    }


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def wait_until(condition, what="a condition", patience_s=PATIENCE_S):
    deadline = time.monotonic() + patience_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.05)
    return result


class Process(subprocess.Popen):
    """A `joulefl` command whose output goes to a file."""

    def __init__(self, log: Path, *arguments, python=()):
        self.log = log
        environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with log.open("w") as file:
            command = [sys.executable, *python, "-m", "joulefl", *map(str, arguments)]
            super().__init__(command, stdout=file, stderr=file, cwd=log.parent, env=environment)

    @property
    def output(self):
        return self.log.read_text()

    def says(self, text, times=1):
        def said():
            running = self.poll() is None
            assert running or self.output.count(text) >= times, self.output
            return self.output.count(text) >= times

        wait_until(said, repr(text))

    def ends(self, status, saying="", patience_s=PATIENCE_S):
        assert self.wait(patience_s) == status, self.output
        assert saying in self.output
        assert "Traceback" not in self.output, self.output


class Site:
    """A scenario, its credentials and its run folder. Leaving the block kills the processes it started."""

    def __init__(self, folder: Path, settings, enrol=False):
        self.folder, self.keys, self.out = folder, folder / "credentials", folder / "run"
        self.file = folder / "scenario.toml"
        self.file.write_text(tomli_w.dumps(settings))
        self.scenario = load_scenario(self.file)
        self.names = self.scenario.devices.all_names
        provision(self.keys, self.names, ["127.0.0.1"], enrol=enrol)
        self.address, self.emulator_address = free_address(), free_address()
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.wait()

    def start(self, *arguments, **options):
        log = self.folder / f"{len(self._processes)}-{arguments[0]}.log"
        self._processes.append(Process(log, *arguments, **options))
        return self._processes[-1]

    def emulator(self):
        return self.start(
            "emulator", self.file, "--listen", self.emulator_address, "--credentials", self.keys / "emulator"
        )

    def server(self, *options, remote=False):
        options += ("--emulator", self.emulator_address) if remote else ()
        options += () if "--runs" in options else ("--out", self.out)
        return self.start(
            "server", self.file, "--listen", self.address, "--credentials", self.keys / "server", *options
        )

    def client(self, name, *options, address=None, **more):
        folder = self.keys / "devices" / name
        return self.start(
            "client", "--server", address or self.address, "--credentials", folder, *options, **more
        )

    def clients(self):
        return [self.client(name) for name in self.names]

    def rounds(self):
        return read_lines(self.out) if (self.out / ROUNDS).exists() else []

    def next_round(self, condition=lambda line: True, after=None):
        """Return the first round after the present one, or after round `after`, that meets a condition."""
        after = len(self.rounds()) if after is None else after
        return wait_until(lambda: next(filter(condition, self.rounds()[after:]), None), "a round")


def outcomes(line):
    """Return each working device's failure, or "ok"."""
    return {device["name"]: device.get("failure", "ok") for device in line["devices"]}
