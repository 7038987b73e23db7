"""Messages with fields removed or replaced, sent through the stream's frames to each side."""

import json
import math

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from hypothesis import given
from hypothesis import strategies as st
from msgspec import to_builtins
from services import lms_settings, outcomes

from joulefl.client import flower_compat as client_side
from joulefl.client.app import make_client_app
from joulefl.client.stream import answer
from joulefl.core.loader import load_scenario
from joulefl.core.messages import RECORD
from joulefl.lab.grid import InProcessGrid
from joulefl.server import flower_compat as server_side
from joulefl.server.strategy import JouleStrategy

KINDS = ["train", "query", "evaluate", "query.probe", "train.other"]
_scalars = st.one_of(
    st.sampled_from(
        [0, -1, 2**53 - 1, 2**63 - 1, 1e308, -1e308, math.nan, math.inf, True, b"", "stale", "ok"]
    ),
    st.integers(-5, 300),
    st.floats(),
    st.text(max_size=8),
    st.binary(max_size=100),
)
_readings = st.dictionaries(
    st.sampled_from(["energy_j", "metered_s", "work_energy_j", "freq_hz", "freq_steps_hz", "compute_s"]),
    st.none() | st.floats() | st.sampled_from([1e308, -1.0, 0.0, "x", [], [0.0], [-1e9]]),
).map(json.dumps)


def mutated(message, data):
    """Return the message's content with a field or two changed."""
    fields = dict(message.content[RECORD])
    for name in data.draw(st.lists(st.sampled_from(sorted(fields)), min_size=1, max_size=2, unique=True)):
        old = fields.pop(name)
        values = st.none() | _scalars | st.lists(st.binary(max_size=20), max_size=2)
        if isinstance(old, bytes):
            values = st.binary(min_size=len(old), max_size=len(old)) | values
        if name in ("readings", "hardware"):
            values = _readings | values
        if (value := data.draw(values)) is not None:
            fields[name] = value
    return RecordDict({RECORD: ConfigRecord(fields)})


def scenario_with(**overrides):
    return load_scenario("mnist", lms_settings(2) | overrides)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"codec": {"name": "entropy", "downlink_bits": 8}, "policy": {"name": "joule"}},
        {
            "codec": {"name": "none"},
            "policy": {"name": "oort"},
            "evaluation": {"source": "clients", "every_rounds": 1},
        },
    ],
)
@given(st.data())
def test_one_device_cannot_stop_the_server_or_spoil_its_numbers(overrides, data):
    class Fuzzed(InProcessGrid):
        def send_and_receive(self, messages, *, timeout=None):
            replies = super().send_and_receive(messages)
            if len(replies) == 2 and data.draw(st.booleans()):
                frame = client_side.pack_reply(Message(mutated(replies[1], data), reply_to=messages[1]))
                replies[1] = server_side.unpack_reply(frame, messages[1])
            return replies

    strategy, grid = JouleStrategy(scenario_with(**overrides)), Fuzzed(make_client_app(), 2)
    for _ in range(3):
        assert strategy.admit(grid, 1) >= 1
        line = to_builtins(strategy.play_round(grid))
        json.dumps(line, allow_nan=False)
        assert line["energy_j"] >= 0
    assert np.isfinite(strategy.model.scored_values()).all()


@pytest.mark.parametrize("downlink_bits", [32, 8])
@given(st.data())
def test_a_device_answers_any_instruction_and_still_works_afterwards(downlink_bits, data):
    def model_after(fuzz):
        app = make_client_app()

        def fuzzed(message, context):
            if fuzz and message.metadata.dst_node_id == 2 and data.draw(st.booleans()):
                kind = data.draw(st.sampled_from([message.metadata.message_type] * 4 + KINDS))
                frame = server_side.pack_instruction(Message(mutated(message, data), 2, kind))
                reply = answer(app, client_side.unpack_instruction(frame), context)
                assert client_side.pack_reply(reply)
            return app(message, context)

        strategy = JouleStrategy(scenario_with(codec={"downlink_bits": downlink_bits}))
        grid = InProcessGrid(fuzzed, 2)
        strategy.admit(grid, 1)
        assert [outcomes(to_builtins(strategy.play_round(grid))) for _ in range(3)] == [
            {"device-1": "ok", "device-2": "ok"}
        ] * 3
        return strategy.model.scored_values()

    assert np.array_equal(model_after(fuzz=True), model_after(fuzz=False))
