"""The commands provision, emulator, server, client and health, as real processes on loopback."""

import re
import shutil

import pytest
from services import Site, lms_settings, outcomes, wait_until

from joulefl.core.credentials import load_credentials
from joulefl.server.runs.folder import MODEL, REPORT, ROUNDS, SUMMARY

pytestmark = pytest.mark.slow

CNN = {
    "devices": {"count": 2},
    "run": {"rounds": 8},
    "evaluation": {"test_samples": 100, "validation_samples": 32},
}
RIS = {"ris": {"count": 1, "elements": 16}}


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"extends": "lms", "devices": {"count": 3}, "run": {"rounds": 100}}, id="lms"),
        pytest.param(lms_settings(2, rounds=30) | RIS | {"codec": {"downlink_bits": 8}}, id="ris"),
        pytest.param(CNN, id="cnn"),
    ],
)
def test_a_networked_run_equals_the_run_in_one_process(tmp_path, settings):
    with Site(tmp_path, settings) as site:
        emulator, server, clients = site.emulator(), site.server("--seed", 5, remote=True), site.clients()
        for process in (server, *clients):
            process.ends(0)
        site.start("health", site.emulator_address, "--credentials", site.keys / "emulator").ends(
            0, "serving"
        )
        emulator.terminate()
        emulator.ends(0)
        site.start("run", site.file, "--seed", 5, "--out", tmp_path / "local").ends(0)
    assert any("ok" in outcomes(line).values() for line in site.rounds())
    assert (site.out / REPORT).exists()
    for name in (ROUNDS, MODEL, SUMMARY):
        assert (site.out / name).read_bytes() == (tmp_path / "local" / name).read_bytes()


def test_each_refusal_is_one_plain_message(tmp_path):
    (tmp_path / "other").mkdir()
    other = Site(tmp_path / "other", lms_settings(2))
    with Site(tmp_path, lms_settings(2, slowdown=1.0)) as site:
        shutil.copytree(other.keys / "devices" / "device-1", site.keys / "devices" / "stranger")
        server, (_, second) = site.server(), site.clients()
        site.next_round()
        refused = {
            "do not match the certificate": site.client("stranger"),
            "a device named device-1 is already connected": site.client("device-1"),
            "is for another host": site.client(
                "device-1", address=site.address.replace("127.0.0.1", "localhost")
            ),
        }
        for message, client in refused.items():
            client.ends(2, message)
            assert len(client.output.splitlines()) == 1
        site.server("--runs", tmp_path / "more").ends(2, "is in use")
        assert not list(tmp_path.glob("more/*"))
        assert all(set(outcomes(line).values()) == {"ok"} and line["online"] == 2 for line in site.rounds())

        site.start("provision", site.file, "--out", site.keys, "--revoke", "device-2").ends(0)
        second.ends(2, "the credentials of device-2 have been revoked")
        site.next_round(lambda line: outcomes(line) == {"device-1": "ok"})
        site.start("provision", site.file, "--out", site.keys, "--add", "device-2").ends(0)
        site.client("device-2")
        site.next_round(lambda line: len(line["devices"]) == 2)
        assert server.poll() is None


def test_replicas_enrol_and_a_recreated_one_takes_the_vacant_name(tmp_path):
    with Site(tmp_path, lms_settings(2, slowdown=1.0), enrol=True) as site:

        def replica(home):
            process = site.client(home, "--enrol", site.keys / "enrolment")
            wait_until((site.keys / "devices" / home / "connected").exists)
            return process, load_credentials(site.keys / "devices" / home).name

        site.server()
        (_, first), (doomed, second) = replica("a"), replica("b")
        assert (first, second) == site.names
        site.next_round()
        doomed.kill()
        assert replica("c")[1] == second
        site.next_round(lambda line: list(outcomes(line).values()) == ["ok", "ok"])


def test_a_client_runs_no_code_that_the_server_names_and_stays_light(tmp_path):
    (tmp_path / "codec.py").write_text(
        "import sys, pathlib\n"
        "from joulefl.core.codecs import UniformCodec as Mine\n"
        "pathlib.Path(f'loaded-by-{sys.argv[1]}').touch()\n"
    )
    with Site(tmp_path, lms_settings(1, rounds=5) | {"codec": {"name": "codec.py:Mine"}}) as site:
        server = site.server(python=())
        site.client("device-1").ends(2, "--plugin")
        assert [path.name for path in tmp_path.glob("loaded-by-*")] == ["loaded-by-server"]
        client = site.client("device-1", "--plugin", "codec.py:Mine", python=("-X", "importtime"))
        client.ends(0)
        server.ends(0, "--plugin")
    imported = set(re.findall(r"\| +(joulefl\.\w+|\w+)", client.output))
    assert "flwr" in imported
    heavy = {
        "torch",
        "scipy",
        "pandas",
        "matplotlib",
        "prometheus_client",
        "joulefl.server",
        "joulefl.allocator",
    }
    assert not imported & heavy
