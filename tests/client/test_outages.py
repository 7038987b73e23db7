"""A client goes on by itself, and keeps its log small, whatever stands between it and its run."""

import logging
import socketserver
import ssl
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file
from services import Site, free_address, lms_settings, outcomes
from typer.testing import CliRunner

from joulefl.cli import app
from joulefl.client import logs, stream
from joulefl.client.admission import check_server
from joulefl.core.connection import UnreachableError, WrongServiceError, split_address
from joulefl.core.credentials import load_credentials
from joulefl.core.errors import JouleflError
from joulefl.server.security.provision import provision
from joulefl.server.transport.stream import StreamGrid

WEEK_S = 7 * 86_400
TASK = """
import numpy, torch, torchmetrics, joulefl

def read(folder):
    rows = torch.from_numpy(numpy.load(folder / "rows.npy"))
    return torch.utils.data.TensorDataset(rows, (rows[:, 0] > 0).long())

def make_task():
    loss, metric = torch.nn.CrossEntropyLoss(), torchmetrics.Accuracy("multiclass", num_classes=2)
    return joulefl.Task(model=lambda: torch.nn.Linear(3, 2), loss=loss, metric=metric, device_data=read)
"""


@contextmanager
def impostor(address, keys=None):
    """Answer everything with a redirect, as a captive portal does: over TLS if it has a folder of `keys`."""

    class Server(socketserver.TCPServer):
        allow_reuse_address = True

        def finish_request(self, connection, _):
            connection.settimeout(10)
            with suppress(OSError):
                if keys:
                    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                    context.load_cert_chain(keys / "cert.pem", keys / "key.pem")
                    connection = context.wrap_socket(connection, server_side=True)
                with connection:
                    connection.recv(4096)
                    connection.sendall(b"HTTP/1.1 302 Found\r\n\r\n")

    with Server(split_address(address), None) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("keys", "kind", "said"),
    [
        (None, JouleflError, "does not speak TLS.*Gave up"),
        ("devices/portal", JouleflError, "not joulefl's.*Gave up"),
        ("server", WrongServiceError, "do not match"),
    ],
)
def test_at_the_start_only_another_deployments_server_counts_as_bad_input(tmp_path, keys, kind, said):
    provision(tmp_path / "ours", ["a"], [])
    provision(tmp_path / "theirs", ["portal"], [])
    address = free_address()
    with impostor(address, keys and tmp_path / "theirs" / keys), pytest.raises(kind, match=said) as raised:
        stream.Device(address, tmp_path / "ours/devices/a").run(None, wait_s=0)
    assert raised.type is kind


def test_a_host_name_is_resolved_as_the_rest_of_the_system_does(tmp_path):
    """Like an mDNS name, this short form of 127.0.0.1 is known to getaddrinfo and not to DNS."""
    provision(tmp_path, ["a"], ["127.1"])
    address = free_address()
    with StreamGrid(address, load_credentials(tmp_path / "server"), ["a"], 10, 5.0):
        assert check_server(address.replace("127.0.0.1", "127.1"), tmp_path / "devices/a") == "a"


@pytest.mark.parametrize("joins", [False, True])
def test_a_week_of_faults_that_all_differ_takes_few_lines_and_tries(tmp_path, monkeypatch, caplog, joins):
    provision(tmp_path, ["a"], [])
    clock = SimpleNamespace(now_s=0.0, tries=0)

    def sleep(seconds):
        assert seconds <= 5
        clock.now_s += 100 * seconds  # The test takes every hundredth try.

    def join(device, app):
        clock.tries, device._joined = clock.tries + 1, joins
        if clock.now_s < WEEK_S:
            raise UnreachableError(f"reset by peer, from port {clock.tries}")

    monkeypatch.setattr(stream, "time", SimpleNamespace(monotonic=lambda: clock.now_s, sleep=sleep))
    monkeypatch.setattr(stream.Device, "_join", join)
    monkeypatch.setattr(caplog.handler, "filters", [logs.RateLimit(lambda: clock.now_s)])
    caplog.clear()
    with caplog.at_level(logging.WARNING):
        stream.Device("127.0.0.1:1", tmp_path / "devices/a").run(None)
    assert len(caplog.messages) == pytest.approx(logs.BURST + 7 * 24, abs=1)
    assert "were left out" in caplog.messages[-1]
    assert clock.tries == pytest.approx(WEEK_S / 100 / (0.5 if joins else 5), rel=0.01)


@pytest.mark.slow
def test_a_client_outlasts_portals_and_strangers_in_the_servers_place(tmp_path):
    provision(tmp_path / "theirs", ["portal"], [])
    with Site(tmp_path, lms_settings(1, slowdown=1.0)) as site:
        client, server = site.client("device-1"), site.server()
        client.says("Joined")
        server.kill()
        server.wait()
        for keys, said in [
            (None, "speak TLS"),
            ("devices/portal", "not joulefl's"),
            ("server", "do not match"),
        ]:
            with impostor(site.address, keys and tmp_path / "theirs" / keys):
                client.says(said)
        site.server("--runs", tmp_path / "more")
        client.says("Joined", times=2)


@pytest.mark.slow
def test_a_client_joins_by_itself_once_its_data_file_is_whole_and_keeps_the_model(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    (tmp_path / "data").mkdir()
    file = tmp_path / "data/rows.npy"
    np.save(file, np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32))
    whole = file.read_bytes()
    settings = {"task": {"factory": "task.py:make_task"}, "devices": {"count": 1}, "run": {"rounds": 3}}
    with Site(tmp_path, settings) as site:
        file.write_bytes(b"")
        options = ["--task=task.py:make_task", "--data-dir=data", "--save-model=kept/model.safetensors"]
        server, client = site.server(), site.client("device-1", *options)
        client.says("cannot load the task")
        file.write_bytes(whole[: len(whole) // 2])
        client.says("cannot load the task", times=2)
        file.write_bytes(whole)
        client.ends(0, "The run has ended")
        server.ends(0)
        assert outcomes(site.rounds()[0]) == {"device-1": "ok"}
        saved, final = (
            load_file(tmp_path / "kept/model.safetensors"),
            load_file(site.out / "model.safetensors"),
        )
    assert saved.keys() == final.keys()
    for name, tensor in final.items():
        np.testing.assert_allclose(saved[name], tensor, atol=0.01)


def test_a_model_that_could_not_be_kept_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    options = ["--credentials", tmp_path, "--save-model", tmp_path / "file/model.safetensors"]
    with mock.patch("joulefl.commands.devices.stop_on_sigterm"):
        result = CliRunner().invoke(app, ["client", *map(str, options)])
    assert "--save-model" in str(result.exception)
    assert result.exception.exit_status == 2
