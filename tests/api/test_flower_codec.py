"""The codec inside someone else's Flower app, beside the same app without it."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import serde
from flwr.serverapp.strategy import FedAvg

import joulefl
from joulefl.flower import Decompressing, compress_updates
from joulefl.lab.grid import InProcessGrid
from joulefl.server.flower_compat import claim_identity

START = {
    "w": np.full((100, 80), 50, "f4"),
    "variance": np.ones(9, "f4"),
    "counts": np.ones((2, 2), int),
    "a": np.zeros((4, 5)),
}


def play(mods, wrap, scale=1, start=START, frozen=None):
    """Return one round's mean arrays, and the bytes that a reply took on the wire."""
    sizes = []

    def wire(message, context, call_next):
        reply = call_next(message, context)
        proto = serde.recorddict_to_proto(reply.content)
        sizes.append(proto.ByteSize())
        reply.content = serde.recorddict_from_proto(proto)
        return reply

    client = ClientApp(mods=[wire, *mods])

    @client.train()
    def train(message, context):
        random = np.random.default_rng(context.node_id)
        arrays = {}
        for name, old in start.items():
            new = (old + scale * random.normal(size=old.shape)).astype(old.dtype)
            arrays[name] = Array(np.where((frozen or {}).get(name, False), old, new))
        metrics = MetricRecord({"num-examples": 1})
        return Message(RecordDict({"arrays": ArrayRecord(arrays), "metrics": metrics}), reply_to=message)

    claim_identity()
    strategy, grid = wrap(FedAvg()), InProcessGrid(client, 4)
    arrays = ArrayRecord({name: Array(array) for name, array in start.items()})
    replies = grid.send_and_receive(strategy.configure_train(1, arrays, ConfigRecord(), grid))
    mean, _ = strategy.aggregate_train(1, replies)
    return {name: array.numpy() for name, array in (mean or {}).items()}, max(sizes)


def test_changes_are_coded_with_independent_errors_and_small_arrays_are_exact():
    (exact, whole_bytes), (coded, sent_bytes) = (
        play([], lambda s: s),
        play([compress_updates(4)], Decompressing),
    )
    assert sent_bytes < whole_bytes / 8 + 800
    assert list(coded) == list(START)
    assert np.mean((coded["w"] - exact["w"]) ** 2) < 0.012 / 4  # A Gaussian's error at 4 bits, over 4 nodes.
    assert coded["a"] == pytest.approx(exact["a"], abs=0.3)
    for name in ("variance", "counts"):
        assert coded[name] == pytest.approx(exact[name], abs=1e-6)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("codec", ["entropy", "uniform"])
def test_what_did_not_change_arrives_exactly_and_costs_next_to_nothing(codec):
    pruned, causal = np.random.default_rng(0).random((100, 80)) < 0.5, np.tri(64, dtype=bool)
    constant = {
        "backbone": np.random.default_rng(1).normal(size=(200, 200)).astype("f4"),
        "mask": np.where(causal, 0, -np.inf).astype("f4"),
        "positions": np.arange(5000),
    }
    start = constant | {"w": np.where(pruned, 0, START["w"]), "learned bias": constant["mask"]}
    frozen = dict.fromkeys(constant, True) | {"w": pruned}
    exact, _ = play([], lambda s: s, start=start, frozen=frozen)
    coded, sent_bytes = play([compress_updates(4, codec)], Decompressing, start=start, frozen=frozen)
    assert list(coded) == list(start) and sent_bytes < (8000 + 64 * 64) / 2 + 150
    assert all(np.array_equal(coded[name], exact[name]) for name in constant)
    assert not coded["w"][pruned].any()
    for name in ("w", "learned bias"):
        assert coded[name] == pytest.approx(exact[name], abs=0.7)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_plain_and_diverged_clients_pass_through():
    assert play([], Decompressing)[0]["w"] == pytest.approx(play([], lambda s: s)[0]["w"])
    assert np.isnan(play([compress_updates()], Decompressing, scale=np.nan)[0]["w"]).all()


@pytest.mark.parametrize("payload", [b"damaged", joulefl.encode([1.0]), 7])
def test_a_bad_payload_drops_the_reply(payload, caplog):
    def damage(message, context, call_next):
        reply = call_next(message, context)
        reply.content["joulefl.changes"]["arrays"] = payload
        return reply

    assert play([damage, compress_updates()], Decompressing)[0] == {}
    assert "Dropped the reply" in caplog.text
