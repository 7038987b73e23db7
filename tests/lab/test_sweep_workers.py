"""compare in worker processes and on a Ray cluster, as a user starts and stops it."""

import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from services import wait_until

from joulefl.core.loader import load_scenario
from joulefl.lab.batch import run_many
from joulefl.lab.workers import open_workers
from joulefl.server.runs.folder import read_lines, read_summary

pytestmark = pytest.mark.slow

BENCHMARKS = Path(__file__).resolve().parents[2] / "benchmarks"

#: Starts a cluster of its own, then runs a command with that cluster's address added.
WITH_CLUSTER = """
import ray, subprocess, sys
context = ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=10**8)
address = context.address_info["gcs_address"]
assert address.startswith("127.0.0.1:"), address
sys.exit(subprocess.run([*sys.argv[1:], "--ray", address]).returncode)
"""


def command(out, rounds, *options):
    compare = ["compare", "lms", "--policies=paper,fixed", "--seeds=2", f"--set=run.rounds={rounds}"]
    return [sys.executable, "-m", "joulefl", *compare, f"--out={out}", *options]


def assert_like_plain_runs(out, rounds):
    for policy, seed in (("paper", 0), ("paper", 1), ("fixed", 0), ("fixed", 1)):
        scenario = load_scenario("lms", {"policy.name": policy, "run.rounds": rounds}, seed)
        (alone,) = run_many([(scenario, None)], extract=lambda result: result)
        assert read_lines(out / policy / str(seed)) == alone.rounds
        assert read_summary(out / policy / str(seed)) == alone.summary


def test_work_is_spread_over_other_processes_with_one_thread_each():
    with open_workers(6, jobs=2) as workers:
        found = dict(workers.each(lambda item: (item, os.getpid(), os.environ["OMP_NUM_THREADS"]), range(6)))
    seen = [found[index] for index in range(6)]
    items, processes, threads = zip(*seen, strict=True)
    assert items == tuple(range(6))
    assert os.getpid() not in processes
    assert len(set(processes)) <= 2
    assert set(threads) == {"1"}


@pytest.mark.parametrize("stop", ["ctrl-c", "kill"])
def test_a_stopped_comparison_leaves_no_worker_and_resumes(tmp_path, stop):
    log = tmp_path / "paper/0/rounds.jsonl"
    slowly = ("--jobs=2", "--set=run.slowdown=50", "--set=run.checkpoint_every_s=0")
    process = subprocess.Popen(
        command(tmp_path, 100, *slowly), stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    try:
        wait_until(lambda: log.exists() and log.read_bytes().count(b"\n") >= 2, "two rounds")
        children = psutil.Process(process.pid).children(recursive=True)
        if stop == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)  # As a terminal does: to the workers too.
        else:
            process.kill()
        errors = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    if stop == "ctrl-c":
        assert process.returncode == 130
        assert errors.splitlines() == [
            "Stopped. Finished runs are kept, and the same command goes on from here."
        ]
    wait_until(lambda: not any(_alive(child) for child in children), "the workers to end")
    assert read_summary(tmp_path / "paper/0") is None
    subprocess.run(command(tmp_path, 100, "--jobs=1"), check=True, capture_output=True)
    assert_like_plain_runs(tmp_path, 100)


def _alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_ray_cluster_starts_and_resumes_runs_without_seeing_their_folders(tmp_path):
    pytest.importorskip("ray")
    run_many([(load_scenario("lms", {"run.rounds": 10}), tmp_path / "paper/0")])
    (tmp_path / "experiment.json").touch()
    with tempfile.TemporaryDirectory() as home:  # Short, since Ray keeps sockets in it.
        environment = runpy.run_path(BENCHMARKS / "loopback_ray.py")["ray_environment"](Path(home))
        done = subprocess.run(
            [sys.executable, "-c", WITH_CLUSTER, *command(tmp_path, 30)],
            env=environment | {"RAY_TMPDIR": home},
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    assert_like_plain_runs(tmp_path, 30)
