"""The emulator's gRPC service against the emulator in this process."""

import json
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from services import free_address

from joulefl.channel_emulator.local import LocalEmulator
from joulefl.channel_emulator.rpc import emulator_pb2 as pb
from joulefl.channel_emulator.rpc import wire
from joulefl.channel_emulator.rpc.remote import RemoteEmulator
from joulefl.channel_emulator.rpc.service import EmulatorService, start_emulator
from joulefl.core.connection import check_health, dial
from joulefl.core.credentials import load_credentials
from joulefl.core.errors import InputError, JouleflError
from joulefl.core.loader import load_scenario
from joulefl.core.records import Decision, Work
from joulefl.server.security.provision import provision


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    provision(folder, ["a"])
    return folder


@contextmanager
def served(keys, scenario):
    address = free_address()
    service = start_emulator(scenario, address, load_credentials(keys / "emulator"))
    try:
        with closing(RemoteEmulator(address, load_credentials(keys / "server"))) as remote:
            yield remote, address
    finally:
        service.stop(None).wait()


def work(*devices):
    each = np.linspace(1, 2, len(devices)) / 3
    plan = Decision(
        np.array(devices, int),
        each,
        np.ones(len(devices), int),
        each * 1e9,
        each * 1e6,
        each * 1e5,
        each,
        1e9,
    )
    return Work(plan, each * 1e-11, each * 1e7, each * 1e3, each * 1e-3, each * 1e-2, 0.5, 2e6, 5, 0.05)


def assert_same(left, right):
    if hasattr(left, "__dataclass_fields__"):
        for name in vars(left):
            assert_same(getattr(left, name), getattr(right, name))
    else:
        np.testing.assert_array_equal(left, right, strict=True)


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("mnist", {}),
        ("mnist-ris", {}),
        ("mixed-fleet", {"channel.estimate_error_db": 2.0}),
        ("shelf", {"targets.accuracy": "best", "channel.online_fraction": 0.7}),
    ],
)
def test_every_bit_equals_the_local_answer_however_often_it_is_asked(keys, preset, overrides):
    scenario, local = load_scenario(preset, overrides, seed=7), LocalEmulator()
    with served(keys, load_scenario("mnist")) as (remote, _):
        for number, time_s in ((1, 0.0), (40, 1.9), (2, 0.1), (40, 1.9)):
            assert_same(remote.channel(scenario, number, time_s), local.channel(scenario, number, time_s))
        for done in (work(0, 2, 3), work(), work(0, 2, 3)):
            assert_same(remote.charge(scenario, done), local.charge(scenario, done))


def test_on_the_shelf_messages_take_the_air_in_turn_and_power_follows_the_table(keys):
    both = np.ones(2)
    plan = Decision(
        np.arange(2), both, np.ones(2, int), np.array([0.6e9, 1.5e9]), both, 1e6 * both, both, 3.3e9
    )
    plan = replace(plan, steps=np.array([4, 4]), downlink_bits=2 * both, survey=True)
    done = Work(plan, 0 * both, 0.6e9 * both, 1e5 * both, 0.2 * both, 0.01 * both, 1.0, 0.33e9, 0, 2.0)
    with served(keys, load_scenario("mnist")) as (remote, _):
        bill = remote.charge(load_scenario("shelf", {"devices.count": 3}), done)
    latency_s = 0.01 + 2 * 0.2 + 1.0 + 2 * 0.1 + 0.1  # Round trip, downloads, slowest work, uploads, server.
    assert bill.latency_s == pytest.approx(latency_s)
    working_j, radios_j, server_j = 1.2 * 1.0 + 3.0 * 0.4, 2 * 0.5 * (0.2 + 0.1), 15 * 0.1
    assert bill.energy_j == pytest.approx(working_j + radios_j + server_j + 3 * 2.7 * latency_s)


def test_it_opens_only_the_files_of_its_own_scenario(keys, tmp_path):
    def with_trace(folder, level_dbm):
        (tmp_path / folder).mkdir()
        (path := tmp_path / folder / "log.csv").write_text(f"time_s,rssi\n0,{level_dbm}\n1,-70\n")
        return load_scenario("mnist", {"channel.trace": path, "devices.count": 1})

    own, same, different = with_trace("here", -60), with_trace("there", -60), with_trace("elsewhere", -80)
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    plugin = load_scenario("mnist", {"channel.model": f"{tmp_path / 'code.py'}:Model"})
    with served(keys, own) as (remote, _):
        assert_same(remote.channel(same, 1, 0.0), LocalEmulator().channel(own, 1, 0.0))
        with pytest.raises(InputError, match="differs"):
            remote.channel(different, 1, 0.0)
        with pytest.raises(InputError, match="only the files of its own"):
            remote.channel(plugin, 1, 0.0)
    assert not (tmp_path / "ran").exists()
    service = EmulatorService(load_scenario("mnist"))
    for settings in ({"channel": {"trace": own.channel.trace}}, {"devices": {"profile": "pi-5"}}):
        with pytest.raises(InputError):
            service.get_channel(pb.ChannelRequest(scenario={"settings_json": json.dumps(settings)}, round=1))


def test_a_device_may_check_its_health_and_nothing_else(keys):
    device = load_credentials(keys / "devices" / "a")
    with served(keys, load_scenario("mnist")) as (_, address), dial(address, device) as channel:
        check_health(address, device)
        with pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary(f"/{wire.SERVICE}/GetChannel")(b"")
    assert refusal.value.code() == grpc.StatusCode.PERMISSION_DENIED


def test_impossible_work_is_refused(keys):
    scenario = load_scenario("mnist")
    with served(keys, scenario) as (remote, _):
        for bad in (work(9), work(-1), replace(work(0, 1), cycles=np.ones(1))):
            with pytest.raises(InputError, match="chosen device"):
                remote.charge(scenario, bad)


def test_a_missing_emulator_is_waited_for_and_then_named(keys):
    address, scenario = free_address(), load_scenario("mnist", {"run.join_timeout_s": 0.3})
    remote = RemoteEmulator(address, load_credentials(keys / "server"))
    with closing(remote), pytest.raises(JouleflError, match=f"no emulator for 0.3 s.*{address}"):
        remote.channel(scenario, 1, 0.0)


_words = st.sampled_from(["devices", "channel", "ris", "count", "model", "trace", "profile", "names"])
_json = st.recursive(
    st.none() | st.integers(-2, 20) | st.text(max_size=4),
    lambda inner: st.dictionaries(_words, inner, max_size=2),
)


@given(st.text() | _json.map(json.dumps))
def test_any_settings_get_a_channel_or_a_refusal(settings_json):
    request = pb.ChannelRequest(scenario={"settings_json": settings_json}, round=1)
    try:
        channel = EmulatorService(load_scenario("mnist")).get_channel(request)
    except ValueError:
        return
    assert len(channel.actual.direct) == 16 * len(channel.online)


def test_the_generated_code_matches_the_proto_file(tmp_path):
    protoc = pytest.importorskip("grpc_tools.protoc")
    from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

    source, out = Path(wire.__file__).parent, tmp_path / "set"
    assert (
        protoc.main(["protoc", f"-Ijoulefl/channel_emulator/rpc={source}", f"-o{out}", pb.DESCRIPTOR.name])
        == 0
    )
    (compiled,) = FileDescriptorSet.FromString(out.read_bytes()).file
    for field in (field for message in compiled.message_type for field in message.field):
        field.ClearField("json_name")
    assert compiled == FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
