"""`flwr run` gives the log of the same run in one process, in simulation and on a SuperLink."""

import os
import runpy
import socket
import subprocess
import sysconfig
from contextlib import suppress

import psutil
import pytest
import tomli_w
from checkout import ROOT, call
from services import free_address, lms_settings, wait_until

import joulefl
from joulefl.server.runs.folder import read_lines

pytestmark = pytest.mark.slow


class Flower:
    """A SuperLink on loopback with a home folder of its own, and the processes around it."""

    def __init__(self, folder):
        self.folder, self.address, self._processes = folder, free_address(), []
        self._environment = runpy.run_path(ROOT / "benchmarks/loopback_ray.py")["ray_environment"](folder) | {
            "FLWR_HOME": str(folder),
            "PATH": f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}",
            "OMP_NUM_THREADS": "1",
        }
        connections = {"default": "test", "test": {"address": self.address, "insecure": True}}
        (folder / "config.toml").write_text(tomli_w.dumps({"superlink": connections}))

    def start(self, program, address, *options):
        host, port = address.split(":")
        command = [program, "--insecure", "--host", host, "--port", port, *options]
        self._processes.append(
            psutil.Popen(command, cwd=self.folder, env=self._environment, stdin=subprocess.DEVNULL)
        )
        wait_until(lambda: _listens(host, int(port)), program)

    def run(self, *options):
        """Run two rounds on two devices, and compare them with the same run in this process."""
        scenario, out = self.folder / "lms.toml", self.folder / "run"
        scenario.write_text(tomli_w.dumps(lms_settings(devices=2)))
        config = f"scenario='{scenario}' out='{out}' set='run.rounds=2 run.seed=3'"
        command = ["flwr", "run", ROOT / "deploy/flower", "--stream", "--run-config", config, *options]
        said = call(*command, cwd=self.folder, env=self._environment, timeout=400)

        assert (out / "report.html").exists(), said
        expected = joulefl.run(scenario, overrides={"run.rounds": 2}, seed=3).rounds
        assert [len(line["devices"]) for line in expected] == [2, 2]
        assert read_lines(out) == expected

    def close(self):
        family = [each for own in self._processes for each in (own, *own.children(recursive=True))]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(self._processes, timeout=10)


def _listens(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


@pytest.fixture
def flower(tmp_path):
    flower = Flower(tmp_path)
    yield flower
    flower.close()


def test_flwr_run_in_simulation(flower):
    pytest.importorskip("ray", reason="needs the ray extra")
    flower.start(
        "flower-superlink", flower.address, "--simulation", "--disable-runtime-dependency-installation"
    )
    flower.run("--federation-config", "num-supernodes=2 client-resources-num-cpus=1")


def test_flwr_run_on_a_superlink(flower):
    flower.start("flower-superlink", flower.address, "--disable-runtime-dependency-installation")
    for identity in ("name='device-2'", "partition-id=0"):
        flower.start(
            "flower-supernode", free_address(), "--superlink", flower.address, "--node-config", identity
        )
    flower.run()
