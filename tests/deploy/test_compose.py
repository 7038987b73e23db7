"""The real compose file, on the stand-in images of `.ci/stand-ins`. Grafana has none and is left out."""

import json
import math
import os
import shlex
import shutil
import subprocess
import time
import uuid
from http.client import HTTPConnection
from urllib.parse import urlencode

import pytest
import tomli_w
import yaml
from checkout import ROOT, call, copy_checkout
from dashboards import QUERIES
from services import free_address, lms_settings, wait_until

from joulefl.core.loader import load_scenario
from joulefl.server.runs.folder import ROUNDS, read_lines, read_summary

PYTHON, PROMETHEUS = "joulefl-stand-in/python", "joulefl-stand-in/prometheus"
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
PATIENCE_S = 400


def test_published_ports_are_on_loopback_and_lasting_services_have_health_checks():
    ports = [port for service in SERVICES.values() for port in service.get("ports", ())]
    assert [port.split(":")[0] for port in ports] == ["127.0.0.1"] * 2
    assert [name for name, service in SERVICES.items() if "healthcheck" not in service] == [
        "settings",
        "provision",
    ]


def test_every_container_has_a_bounded_log():
    assert all({"max-size", "max-file"} <= set(each["logging"]["options"]) for each in SERVICES.values())


def test_only_services_that_start_as_root_read_the_checkout_and_the_rest_get_readable_copies(tmp_path):
    for service in SERVICES.values():
        assert service.get("user") == "root" or not any(each.startswith(".") for each in service["volumes"])
    closed, copies = shutil.copytree(ROOT / "deploy", tmp_path / "deploy"), tmp_path / "copies"
    call("chmod", "-R", "go=", closed)
    (closed / "scenarios/old.toml").touch()
    call("sh", closed / "copy-settings", closed, copies, umask=0o077)
    (closed / "scenarios/old.toml").unlink()
    call("sh", closed / "copy-settings", closed, copies, umask=0o077)
    assert all(path.stat().st_mode & 0o004 for path in copies.rglob("*"))
    assert not (copies / "scenarios/old.toml").exists()

    copied = dict(each.split(":")[:2] for each in SERVICES["settings"]["volumes"])
    for service, file in [
        ("emulator", "/scenarios/demo.toml"),
        ("client", "/scenarios/demo.toml"),
        ("prometheus", "/etc/prometheus/prometheus.yml"),
        ("grafana", "/etc/grafana/provisioning/datasources/prometheus.yml"),
        ("grafana", "/etc/grafana/dashboards/joulefl.json"),
    ]:
        mounts = [each.split(":")[:2] for each in SERVICES[service]["volumes"]]
        (source,) = [file.replace(path, copied[volume]) for volume, path in mounts if file.startswith(path)]
        assert (tmp_path / source.lstrip("/")).is_file()


def test_the_demo_lasts_for_minutes():
    demo = load_scenario(ROOT / "deploy/scenarios/demo.toml")
    assert not demo.run.stop_at_target
    assert 180 < demo.run.rounds * demo.targets.latency_s * demo.run.slowdown < 900


class Project:
    """A copy of the checkout that only an ordinary user can read, under a project name of its own."""

    def __init__(self, folder):
        self.folder, self.runs, self._prometheus = (
            copy_checkout(folder),
            folder / "runs/compose",
            free_address(),
        )
        self.name = f"joulefl-test-{uuid.uuid4().hex[:8]}"
        self.owner = os.getuid() or 1234
        call("chown", "-R", self.owner, folder)
        # The name of a stopped container must not be looked up anywhere else.
        local_names = {
            name: {"dns": ["127.0.0.1"]} for name in SERVICES if "network_mode" not in SERVICES[name]
        }
        (folder / "docker-compose.override.yml").write_text(yaml.dump({"services": local_names}))
        call("chmod", "-R", "go=", folder)
        self._environment = {key: value for key, value in os.environ.items() if key != "CLIENTS"} | {
            "COMPOSE_PROJECT_NAME": self.name,
            "DOCKER_BUILDKIT": "0",
            "PYTHON_IMAGE": PYTHON,
            "TORCH_INDEX": "",
            "PROMETHEUS_IMAGE": PROMETHEUS,
            "GRAFANA_IMAGE": PROMETHEUS,
            "PROMETHEUS_PORT": self._prometheus.split(":")[1],
            "SCENARIO": "test.toml",
        }

    def compose(self, *arguments, **variables):
        program = shlex.split(os.environ.get("COMPOSE", "docker compose"))
        return call(*program, *arguments, cwd=self.folder, env=self._environment | variables, timeout=900)

    def up(self, **variables):
        self.compose("up", "--detach", "--pull", "never", "--scale", "grafana=0", **variables)

    def write_scenario(self, settings):
        (self.folder / "deploy/scenarios/test.toml").write_text(tomli_w.dumps(settings))

    def containers(self, *services):
        return json.loads(
            call("docker", "inspect", *self.compose("ps", "--all", "--quiet", *services).split())
        )

    def rounds(self, run="run-0001"):
        return read_lines(self.runs / run) if (self.runs / run / ROUNDS).exists() else []

    def query(self, expression):
        """Return the finite values that Prometheus has for an expression now."""
        connection = HTTPConnection(self._prometheus, timeout=60)
        connection.request("GET", f"/api/v1/query?{urlencode({'query': expression})}")
        answer = json.load(connection.getresponse())
        assert answer["status"] == "success", (expression, answer)
        values = [float(series["value"][1]) for series in answer["data"]["result"]]
        return list(filter(math.isfinite, values))

    def wait_for_the_end(self):
        """Return the exit status of the server and of each client."""
        ids = [container["Id"] for container in self.containers("server", "client")]
        return [int(status) for status in call("docker", "wait", *ids, timeout=PATIENCE_S).split()]


def eventually(condition, what):
    """Wait, asking only once a second, since each question costs a process or a query."""
    return wait_until(lambda: condition() or time.sleep(1), what, PATIENCE_S)


@pytest.fixture
def project(tmp_path):
    inspect = ["docker", "image", "inspect", PYTHON, PROMETHEUS]
    if not shutil.which("docker") or subprocess.run(inspect, capture_output=True).returncode:
        assert "COMPOSE" not in os.environ, "COMPOSE is set, but .ci/stand-ins has not run"
        pytest.skip("needs Docker and the images of .ci/stand-ins")
    project = Project(tmp_path)
    yield project
    try:
        print(project.compose("logs", "--tail", "40"))
    finally:
        project.compose("down", "--volumes", "--timeout", "1")
        # `down --rmi` removes images in parallel, and fails when services share one.
        built = [f"{project.name}-{service}" for service in SERVICES if "build" in SERVICES[service]]
        subprocess.run(["docker", "rmi", *built], capture_output=True)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_compose_trains_survives_faults_resumes_and_feeds_the_dashboard(project):
    targets = {"accuracy": 0.9, "within_s": 3.0}
    settings = {"extends": "demo.toml", "targets": targets, "run": {"slowdown": 10.0, "rounds": 100_000}}
    project.write_scenario(settings)
    project.compose("build", "server")  # First and alone, so that the other services find its layers.
    project.up()
    eventually(lambda: len(project.rounds()) >= 8, "rounds")
    lasting = ("emulator", "server", "client", "prometheus")
    health = lambda: [each["State"]["Health"]["Status"] for each in project.containers(*lasting)]  # noqa: E731
    eventually(lambda: health() == ["healthy"] * 12, "twelve healthy containers")
    for container in project.containers(*lasting):
        _, *processes = call("docker", "top", container["Id"], "-o", "pid,uid,comm").splitlines()
        users = [row.split()[1] for row in processes if row.split()[2] in ("joulefl", "prometheus")]
        assert set(users) - {"0"}, processes
    for query in QUERIES:
        eventually(lambda query=query: project.query(query), query)

    # A killed client is missed, the run goes on, and the client comes back.
    victim = project.containers("client")[0]["Id"]
    call("docker", "kill", victim)
    eventually(lambda: project.query("sum(joulefl_device_connected)") == [8], "the loss to show")
    eventually(lambda: project.rounds()[-1]["online"] == 8, "a round without it")
    call("docker", "start", victim)
    eventually(lambda: project.rounds()[-1]["online"] == 9, "its return")

    targets["latency_s"] = 0.06
    project.write_scenario(settings)
    eventually(lambda: project.query("joulefl_latency_limit_seconds") == [0.06], "the new target")

    # New containers have lost their keys. They enrol again, and the same run goes on to its end.
    project.compose("down")
    before = project.rounds()
    assert read_summary(project.runs / "run-0001") is None
    settings["run"] = {"slowdown": 0.0, "rounds": max(len(before) + 10, 150)}
    project.write_scenario(settings)
    project.up()
    assert project.wait_for_the_end() == [0] * 10
    after = project.rounds()
    assert after[:4] == before[:4]
    assert [line["round"] for line in after] == list(range(1, settings["run"]["rounds"] + 1))
    assert after[-1]["latency_limit_s"] == 0.06
    assert read_summary(project.runs / "run-0001")["reached"]
    assert (project.runs / "run-0001/report.html").exists()
    assert {path.stat().st_uid for path in project.folder.glob("runs/**/*")} == {project.owner}
    assert project.query("last_over_time(joulefl_run_finished[5m])") == [1]

    # The next start is a new run: here another task on fewer devices, in a checkout that is root's.
    if os.getuid() == 0:
        call("chown", "-R", 0, project.folder)
    project.write_scenario(lms_settings(rounds=20, slowdown=5.0))
    project.up(CLIENTS="2")
    assert project.wait_for_the_end() == [0] * 3
    assert {line["online"] for line in project.rounds("run-0002")} == {2}
    assert {path.stat().st_uid for path in project.folder.glob("runs/**/*")} == {os.getuid()}
    assert project.query("last_over_time(joulefl_msd_decibels[5m])")
