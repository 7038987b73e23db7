"""Real joulefl processes on loopback, for the tests and benchmarks of the services."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import tomli_w

from joulefl import cli
from joulefl.core.loader import load_scenario
from joulefl.server.runs.folder import ROUNDS, read_lines
from joulefl.server.security.provision import provision

#: Generous, for a loaded machine. Nothing waits this long unless it is failing.
PATIENCE_S = 240
_FORKS = multiprocessing.get_context("forkserver")
#: What takes a process seconds to import.
_FORKS.set_forkserver_preload([__name__, "joulefl.lab.served", "joulefl.tasks.device_trainer"])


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


class Command:
    """A running `joulefl` command whose output goes to the file `log`."""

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


class Process(Command, subprocess.Popen):
    """A command in a new interpreter, which takes the options in `python`."""

    def __init__(self, log: Path, *arguments, python=()):
        self.log = log
        environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with log.open("w") as file:
            command = [sys.executable, *python, "-m", "joulefl", *map(str, arguments)]
            super().__init__(command, stdout=file, stderr=file, cwd=log.parent, env=environment)


class Fork(Command):
    """A command in a process of its own that starts with the libraries loaded."""

    def __init__(self, log: Path, *arguments):
        self.log = log
        log.touch()
        self._process = _FORKS.Process(target=_command, args=(log, [*map(str, arguments)], dict(os.environ)))
        self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


def _command(log, arguments, environment):
    os.chdir(log.parent)
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.modules["torch"].set_num_threads(1)
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.argv = ["joulefl", *arguments]
    cli.main()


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

    def start(self, *arguments, python=None):
        """Start a command: in a new interpreter if there are options for `python`, even none."""
        log = self.folder / f"{len(self._processes)}-{arguments[0]}.log"
        self._processes.append(
            Fork(log, *arguments) if python is None else Process(log, *arguments, python=python)
        )
        return self._processes[-1]

    def emulator(self):
        return self.start(
            "emulator", self.file, "--listen", self.emulator_address, "--credentials", self.keys / "emulator"
        )

    def server(self, *options, remote=False, **more):
        options += ("--emulator", self.emulator_address) if remote else ()
        options += () if "--runs" in options else ("--out", self.out)
        return self.start(
            "server",
            self.file,
            "--listen",
            self.address,
            "--credentials",
            self.keys / "server",
            *options,
            **more,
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
