"""Faults, each with real processes on loopback."""

import select
import signal
import socket
import socketserver
import threading
import time
from itertools import chain, repeat

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from services import Site, free_address, lms_settings, outcomes

from joulefl.client import flower_compat
from joulefl.client.app import make_client_app
from joulefl.client.stream import Device
from joulefl.core.connection import split_address
from joulefl.core.messages import RECORD
from joulefl.lab import simulation
from joulefl.lab.grid import InProcessGrid
from joulefl.server.loop import RunLoop
from joulefl.server.runs.folder import MODEL, ROUNDS, read_summary

pytestmark = pytest.mark.slow

TIMEOUT_S = 4.0
BOTH_WORK = {"device-1": "ok", "device-2": "ok"}


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path, lms_settings(2, reply_timeout_s=TIMEOUT_S, slowdown=1.0)) as site:
        yield site


def both_work(line):
    return outcomes(line) == BOTH_WORK


def assert_charged_and_left_behind(site, after):
    """Device 2 has just fallen silent."""
    lost = site.next_round(lambda line: not both_work(line), after)
    assert outcomes(lost) == {"device-1": "ok", "device-2": "timeout"}
    assert lost["devices"][1]["compute_energy_j"] > 0
    assert lost["energy_j"] >= sum(device["energy_j"] for device in lost["devices"])
    assert outcomes(site.next_round(after=lost["round"])) == {"device-1": "ok"}


def test_a_slow_a_frozen_and_a_killed_client(site):
    site.server()
    _, victim = site.clients()
    site.next_round(both_work)

    victim.send_signal(signal.SIGSTOP)
    time.sleep(TIMEOUT_S / 2)
    victim.send_signal(signal.SIGCONT)
    before = site.next_round(after=len(site.rounds()) + 1)["round"]
    assert all(map(both_work, site.rounds())), "a slow client within the time is never dropped"

    victim.send_signal(signal.SIGSTOP)
    assert_charged_and_left_behind(site, before)
    victim.send_signal(signal.SIGCONT)
    before = site.next_round(both_work)["round"]

    victim.send_signal(signal.SIGSTOP)  # So that the kill is sure to fall inside a round.
    time.sleep(1)
    victim.kill()
    assert_charged_and_left_behind(site, before)
    site.client("device-2")
    site.next_round(both_work)


class Cable(socketserver.ThreadingTCPServer):
    """A TCP relay that can be unplugged: it then passes nothing on, not even the end of a connection."""

    daemon_threads, block_on_close = True, False

    def __init__(self, target):
        self.address, self.plugged = free_address(), threading.Event()
        self._target = split_address(target)
        self.plugged.set()
        super().__init__(split_address(self.address), None)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, near, _):
        with socket.create_connection(self._target) as far:
            while True:
                source = select.select([near, far], [], [])[0][0]
                self.plugged.wait()
                if not (data := source.recv(65536)):
                    return
                (far if source is near else near).sendall(data)

    def handle_error(self, *_):
        """A reset connection is routine here."""


def test_a_client_that_is_cut_off_rejoins(site):
    site.server()
    with Cable(site.address) as cable:
        site.client("device-1")
        victim = site.client("device-2", address=cable.address)
        before = site.next_round(both_work)["round"]
        cable.plugged.clear()
        assert_charged_and_left_behind(site, before)
        cable.plugged.set()
        site.next_round(both_work)
        assert victim.poll() is None
        cable.shutdown()


def test_a_real_network_goes_on_through_a_cut_cable_a_frozen_server_and_a_revocation(tmp_path):
    settings = lms_settings(2, reply_timeout_s=TIMEOUT_S, slowdown=4.0) | {"network": {"real": True}}
    with Site(tmp_path, settings) as site, Cable(site.address) as cable:
        server, _ = site.server(), site.client("device-1")
        victim = site.client("device-2", address=cable.address)
        site.next_round(both_work)
        cable.plugged.clear()
        site.next_round(lambda line: line["online"] == 1 and outcomes(line) == {"device-1": "ok"})
        cable.plugged.set()
        site.next_round(both_work)

        server.send_signal(signal.SIGSTOP)
        time.sleep(TIMEOUT_S + 1)
        server.send_signal(signal.SIGCONT)
        site.next_round(both_work, after=len(site.rounds()) + 2)

        site.start("provision", site.file, "--out", site.keys, "--revoke", "device-2").ends(0)
        victim.ends(2, "revoked")
        site.next_round(lambda line: outcomes(line) == {"device-1": "ok"})
        assert "Traceback" not in server.output
        cable.shutdown()


def test_bad_replies_are_counted_and_never_reach_the_model(tmp_path, monkeypatch):
    floats = np.ones(20, np.float32)
    faults = [
        ("malformed", {"frame": b"\xff not protobuf"}),
        ("malformed", {"gradient": "text"}),
        ("malformed", {"gradient": floats[:19].tobytes()}),
        ("malformed", {"gradient": floats.tobytes() * 2}),
        ("malformed", {"gradient": (floats * np.nan).tobytes()}),
        ("non-finite", {"gradient": (floats * 1e30).tobytes()}),
        ("non-finite", {"loss_rms": np.inf}),
        ("timeout", {"late_s": TIMEOUT_S + 1}),
        ("timeout", {"gradient": bytes(2**21)}),  # Over the size limit, which breaks the stream.
        ("timeout", {"round": 1}),  # The answer to an earlier round.
    ]
    honest, pack = make_client_app(), flower_compat.pack_reply
    script = chain(faults, repeat(faults[0]))

    def rogue(message, context):
        reply = honest(message, context)
        if message.metadata.message_type != "train":
            return reply
        _, fields = next(script)
        time.sleep(fields.get("late_s", 0))
        return Message(
            RecordDict({RECORD: ConfigRecord({**reply.content[RECORD], **fields})}), reply_to=message
        )

    monkeypatch.setattr(
        flower_compat, "pack_reply", lambda reply: reply.content[RECORD].get("frame") or pack(reply)
    )
    settings = lms_settings(2, reply_timeout_s=TIMEOUT_S, slowdown=1.0, rounds=160) | {
        "codec": {"name": "none"}
    }
    with Site(tmp_path, settings) as site:
        device = Device(site.address, site.keys / "devices" / "device-2")
        threading.Thread(target=device.run, args=(rogue,), daemon=True).start()
        server, client = site.server(), site.client("device-1")
        server.ends(0)
        client.ends(0)

    logged = [outcomes(line)["device-2"] for line in site.rounds() if "device-2" in outcomes(line)]
    assert logged[: len(faults)] == [failure for failure, _ in faults]
    assert "ok" not in logged
    assert read_summary(site.out)["failures"] == len(logged)

    class WithoutDevice2(InProcessGrid):
        def get_node_ids(self):
            return list(super().get_node_ids())[:1]

    alone = site.scenario.model_copy(
        update={"run": site.scenario.run.model_copy(update={"slowdown": 0, "join_timeout_s": 0.01})}
    )
    with RunLoop(alone, tmp_path / "alone") as job:
        job.run(WithoutDevice2(make_client_app(), 2))
    assert (site.out / MODEL).read_bytes() == (tmp_path / "alone" / MODEL).read_bytes()


def test_a_killed_server_and_emulator_resume_the_same_run(tmp_path):
    with Site(tmp_path, lms_settings(2, rounds=120, slowdown=1.0, checkpoint_every_s=0.3)) as site:
        clients = site.clients()
        for client in clients:
            client.says("Will keep trying")  # Clients may start first, and so may the server.
        server = site.server(remote=True)
        server.says("Waiting for the emulator")
        emulator = site.emulator()

        site.next_round(after=10)
        emulator.kill()
        server.says("Waiting for the emulator", times=2)
        site.emulator()
        site.next_round(after=len(site.rounds()) + 10)
        server.kill()
        server.wait()
        assert read_summary(site.out) is None

        server = site.server("--resume", remote=True)
        site.next_round(after=len(site.rounds()) + 5)
        server.terminate()
        server.ends(1, "--resume")
        site.server("--resume", remote=True).ends(0)
        for client in clients:
            client.ends(0, "The run has ended")

    unbroken = simulation.run(
        site.file, overrides={"run.slowdown": 0}, out=tmp_path / "unbroken", report=False
    )
    for name in (ROUNDS, MODEL):
        assert (site.out / name).read_bytes() == (unbroken.folder / name).read_bytes()


def test_a_server_left_alone_saves_and_exits(tmp_path):
    with Site(tmp_path, lms_settings(1, slowdown=1.0, join_timeout_s=3.0, checkpoint_every_s=1e6)) as site:
        (client,), metrics = site.clients(), free_address()
        client.says("Will keep trying")
        server = site.server("--metrics", metrics)
        site.next_round(after=5)
        client.kill()
        server.ends(1, "no device was connected for 3 s")
        for address in (site.address, metrics):
            socket.create_server(split_address(address)).close()
    with RunLoop(site.scenario, site.out, resume=True) as job:
        assert job.strategy.allocation.totals.rounds == len(site.rounds()) > 5


def test_a_client_gives_up_when_told_to(site):
    client = site.client("device-1", "--wait", 1)
    client.ends(1, f"cannot reach {site.address}")
