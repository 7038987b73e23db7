"""The stream, its admission and its frames, with real TLS connections inside this process."""

import threading
import time
from concurrent.futures import Future
from contextlib import suppress

import grpc
import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict
from hypothesis import given
from hypothesis import strategies as st
from services import PATIENCE_S, free_address, wait_until

from joulefl.client import flower_compat as client_side
from joulefl.client.admission import check_server, enrol
from joulefl.client.stream import Device, answer
from joulefl.core.connection import UnreachableError, check_health, dial
from joulefl.core.credentials import Credentials, load_credentials
from joulefl.core.errors import InputError, PayloadError
from joulefl.core.plugins import PluginError
from joulefl.server import flower_compat as server_side
from joulefl.server.security import admission
from joulefl.server.security.provision import provision
from joulefl.server.transport.stream import StreamGrid

NAMES = ("a", "b")


def record(**fields):
    return RecordDict({"r": ConfigRecord(fields)})


def echo(message, context):
    time.sleep(message.content["r"].get("pause_s", 0))
    return Message(message.content, reply_to=message)


class Network:
    def __init__(self, keys, timeout_s=PATIENCE_S, **provisioning):
        provision(keys, NAMES, ["127.0.0.1"], **provisioning)
        self.keys, self.address = keys, free_address()
        self.grid = StreamGrid(self.address, load_credentials(keys / "server"), NAMES, 20, timeout_s)

    def join(self, name, app=echo, token=None):
        """Run a device in a thread. The future ends as it does."""
        ending, device = Future(), Device(self.address, self.keys / "devices" / name, token)

        def run():
            try:
                ending.set_result(device.run(app, wait_s=5))
            except Exception as error:
                ending.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return ending

    def node(self, name, other_than=None):
        def found():
            return [n for n in self.grid.get_node_ids() if self.grid.name_of(n) == name and n != other_than]

        return wait_until(found, name)[0]

    def ask(self, node, timeout=PATIENCE_S, **fields):
        return self.grid.send_and_receive([Message(record(**fields), node, "train")], timeout=timeout)


@pytest.fixture
def network(tmp_path, request):
    network = Network(tmp_path, **getattr(request, "param", {}))
    with network.grid:
        yield network
        network.grid.finish()


def test_each_node_has_its_name_its_reply_and_its_own_round_trip(network):
    endings = [network.join(name) for name in NAMES]
    quick, slow = map(network.node, NAMES)
    messages = [Message(record(pause_s=1.0), slow, "train"), Message(record(x=b"1"), quick, "train")]
    replies = network.grid.send_and_receive(messages, timeout=PATIENCE_S)
    assert [(reply.metadata.src_node_id, dict(reply.content["r"])) for reply in replies] == [
        (slow, {"pause_s": 1.0}),
        (quick, {"x": b"1"}),
    ]
    slow_s, quick_s = (network.grid.take_traffic(node).round_trip_s for node in (slow, quick))
    assert quick_s < slow_s >= 1.0
    assert not network.grid.take_traffic(slow).requests
    network.grid.finish()
    assert [ending.result(PATIENCE_S) for ending in endings] == [None, None]


def test_a_late_reply_is_never_taken_for_the_next(network):
    network.join("a")
    first = network.node("a")
    assert network.ask(first, timeout=0.05, pause_s=0.3) == []
    (reply,) = network.ask(network.node("a", other_than=first), turn=2)
    assert dict(reply.content["r"]) == {"turn": 2}


def test_a_failed_round_is_reported_and_the_device_stays(network):
    network.join("a")
    (reply,) = network.ask(network.node("a"), pause_s=-1.0)
    assert reply.error.reason == "ValueError"
    assert network.ask(network.node("a"))[0].has_content()


@pytest.mark.parametrize("error", [ValueError("secret"), PluginError("task.py:3", "secret")])
@pytest.mark.parametrize("kind", ["train", "query.probe"])
def test_an_errors_text_stays_on_the_device(error, kind, caplog):
    def failing(message, context):
        raise error

    server_side.claim_identity()
    assert b"secret" not in client_side.pack_reply(answer(failing, Message(record(), 7, kind), None))
    assert "secret" in caplog.text


def test_a_dismissed_device_says_why_and_does_not_come_back(network):
    ending = network.join("a")
    network.grid.dismiss(network.node("a"), "its model is 3×3")
    assert isinstance(ending.exception(PATIENCE_S), InputError)
    assert "its model is 3×3" in str(ending.exception())


def test_a_duplicate_is_refused_and_a_check_disturbs_nobody(network):
    network.join("a")
    node = network.node("a")
    assert "already connected" in str(network.join("a").exception(PATIENCE_S))
    assert check_server(network.address, network.keys / "devices" / "a") == "a"
    check_health(network.address, load_credentials(network.keys / "server"))
    assert network.grid.get_node_ids() == [node]
    assert len(network.ask(node)) == 1


def test_credentials_that_went_through_a_windows_editor_still_work(network):
    for path in (folder := network.keys / "devices" / "a").iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert check_server(network.address, folder) == "a"


@pytest.mark.parametrize("network", [{"timeout_s": 0.5}], indirect=True)
def test_a_dead_connection_gives_way_to_its_restarted_device(network):
    silent = threading.Event()
    with dial(network.address, load_credentials(network.keys / "devices" / "a")) as channel:
        stream = client_side.open_stream(channel, iter(silent.wait, True))
        dead = network.node("a")
        network.join("a")
        assert len(network.ask(network.node("a", other_than=dead))) == 1
        with pytest.raises(grpc.RpcError):
            list(stream)
        silent.set()


def test_a_device_revoked_in_mid_round_is_not_counted(network):
    def revoked_at_work(message, context):
        provision(network.keys, NAMES, revoke=["a"])
        return echo(message, context)

    ending = network.join("a", revoked_at_work)
    assert network.ask(network.node("a")) == []
    assert "revoked" in str(ending.exception(PATIENCE_S))
    assert network.grid.get_node_ids() == []


def test_nothing_but_a_listed_device_becomes_a_node(network, tmp_path_factory):
    foreign = tmp_path_factory.mktemp("foreign")
    provision(foreign, NAMES)
    provision(network.keys, (*NAMES, "c"))
    provision(network.keys, NAMES, enrol=True)
    replaced, theirs = (load_credentials(keys / "devices" / "a") for keys in (network.keys, foreign))
    provision(network.keys, NAMES, add=["a"])
    trusting = grpc.ssl_channel_credentials(replaced.authority)
    forged = Credentials(foreign, "a", replaced.authority, theirs.certificate, theirs.key)
    ours = [load_credentials(network.keys / folder) for folder in ("emulator", "enrolment", "devices/c")]
    direct = [("grpc.enable_http_proxy", 0)]
    strangers = [
        grpc.insecure_channel(network.address, direct),
        grpc.secure_channel(network.address, trusting, direct),
        dial(network.address, forged),
    ]
    for channel in strangers + [dial(network.address, each) for each in (replaced, *ours)]:
        with channel, pytest.raises(grpc.RpcError) as refusal:
            next(client_side.open_stream(channel, iter(())))
        expected = grpc.StatusCode.UNAVAILABLE if channel in strangers else grpc.StatusCode.UNAUTHENTICATED
        assert refusal.value.code() == expected
    assert network.grid.get_node_ids() == []


@pytest.mark.parametrize("network", [{"enrol": True}], indirect=True)
def test_enrolment_gives_out_only_vacant_names(network, monkeypatch):
    token, homes = network.keys / "enrolment", network.keys / "devices"
    monkeypatch.setattr(admission, "NAME_KEPT_S", PATIENCE_S)
    network.join("first", token=token)
    network.node("a")
    enrol(network.address, token, homes / "second")
    with pytest.raises(UnreachableError, match="taken"):
        enrol(network.address, token, homes / "third")

    monkeypatch.setattr(admission, "NAME_KEPT_S", 0)
    enrol(network.address, token, homes / "third")
    assert check_server(network.address, homes / "third") == "b"
    with pytest.raises(InputError, match="replaced"):
        check_server(network.address, homes / "second")
    network.join("second", token=token)  # It has the token, so it enrols again by itself.
    network.node("b")


@pytest.mark.parametrize("network", [{"enrol": True}], indirect=True)
def test_only_the_current_token_enrols(network):
    token, home = load_credentials(network.keys / "enrolment"), network.keys / "devices" / "x"
    enrol(network.address, token.folder, home)

    def status(credentials):
        with dial(network.address, credentials) as channel, pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary("/joulefl.Admission/Enrol")(b"not a request")
        return refusal.value.code()

    assert status(token) == grpc.StatusCode.INVALID_ARGUMENT
    assert status(load_credentials(home)) == grpc.StatusCode.PERMISSION_DENIED
    provision(network.keys, NAMES, revoke=["a"])
    assert status(token) == grpc.StatusCode.PERMISSION_DENIED, "the revoked device knew that token"


def instruction():
    server_side.claim_identity()
    return Message(record(text="x", number=3, data=b"123", values=[0.5]), 7, "train")


@given(st.lists(st.sampled_from([0, 3, 16_384, 16_385, 70_000]), max_size=4))
def test_values_of_any_size_cross_both_ways_unchanged(sizes):
    server_side.claim_identity()
    fields = {f"field-{index}": bytes([index + 1]) * size for index, size in enumerate(sizes)} | {"number": 3}
    asked = Message(record(**fields), 7, "train")
    arrived = client_side.unpack_instruction(server_side.pack_instruction(asked))
    reply = server_side.unpack_reply(client_side.pack_reply(echo(arrived, None)), asked)
    assert dict(reply.content["r"]) == dict(asked.content["r"]) == fields


def damaged(frame):
    edits = st.lists(st.tuples(st.integers(0, len(frame) - 1), st.integers(0, 255)), max_size=3).map(dict)
    return st.binary() | edits.map(lambda edit: bytes(edit.get(i, byte) for i, byte in enumerate(frame)))


@given(st.data())
def test_any_frame_is_a_reply_from_the_node_that_was_asked(data):
    asked = instruction()
    frame = data.draw(damaged(client_side.pack_reply(echo(asked, None))))
    assert server_side.unpack_reply(frame, asked).metadata.src_node_id == 7


@given(st.data())
def test_any_frame_is_an_instruction_or_a_payload_error(data):
    asked = instruction()
    asked.metadata.created_at = 0.0
    with suppress(PayloadError):
        found = client_side.unpack_instruction(data.draw(damaged(server_side.pack_instruction(asked))))
        assert isinstance(found, Message) or found in ("ping", "farewell")


def test_large_values_arrive_in_their_places_and_the_instruction_is_untouched():
    fields = {"model": b"m" * 100_000, "round": 3, "buffers": b"b" * 50_000, "deltas": [b"d" * 50_000]}
    server_side.claim_identity()
    asked = Message(record(**fields), 7, "train")
    received = client_side.unpack_instruction(server_side.pack_instruction(asked))
    assert list(received.content["r"].items()) == list(asked.content["r"].items()) == list(fields.items())


def test_a_device_whose_clock_is_years_off_can_reply():
    asked = instruction()
    asked.metadata.created_at -= 1e9
    received = client_side.unpack_instruction(server_side.pack_instruction(asked))
    assert echo(received, Context(1, 0, {}, RecordDict(), {})).metadata.ttl > 0


def test_a_waiting_device_says_each_new_reason_once(tmp_path, monkeypatch, caplog):
    provision(tmp_path, ["a"], [])
    reasons = ["refused", "refused", "every name is taken", "refused", "every name is taken"]

    def join(device, app):
        if reasons:
            raise UnreachableError(reasons.pop(0))

    monkeypatch.setattr(Device, "_join", join)
    monkeypatch.setattr("joulefl.client.stream.REDIAL_S", 0)
    caplog.clear()
    Device("127.0.0.1:1", tmp_path / "devices/a").run(None)
    assert caplog.messages == ["Will keep trying: refused", "Will keep trying: every name is taken"]
