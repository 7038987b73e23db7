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


def play(mods, wrap, scale=1):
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
        arrays = {
            k: Array((a + scale * random.normal(size=a.shape)).astype(a.dtype)) for k, a in START.items()
        }
        metrics = MetricRecord({"num-examples": 1})
        return Message(RecordDict({"arrays": ArrayRecord(arrays), "metrics": metrics}), reply_to=message)

    claim_identity()
    strategy, grid = wrap(FedAvg()), InProcessGrid(client, 4)
    arrays = ArrayRecord({name: Array(array) for name, array in START.items()})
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
