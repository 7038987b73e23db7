"""joulefl's codec inside a Flower app of your own: a mod for the client, and a wrapper for the strategy.

    client = ClientApp(mods=[compress_updates(bits=2)])
    strategy = Decompressing(FedAvg())

What is coded is each array's change from the one of the same name that the server sent. A value that did not
change arrives exactly, and an array that did not change is left out. Other arrays of one dimension or none go
as they are: they are small, and BatchNorm's variances among them must stay positive.
"""

import logging
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, pairwise
from math import prod

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from joulefl.core import rng
from joulefl.core.codecs.standalone import decode, encode
from joulefl.core.errors import PayloadError
from joulefl.core.records import Vector

log = logging.getLogger(__name__)

#: For each record of arrays: a bit for each array that is set if it is coded, then the payload of those.
_RECORD = "joulefl.changes"

Handler = Callable[[Message, Context], Message]
#: Arrays by the name of their record, then by their own.
Arrays = dict[str, dict[str, Array]]


def compress_updates(
    bits: float = 2.0, codec: str = "entropy"
) -> Callable[[Message, Context, Handler], Message]:
    """Return a client mod that sends what training changed, at `bits` a weight. List it first."""
    encode([], bits, codec=codec)  # A bad argument is refused now, not in the first round.

    def mod(message: Message, context: Context, call_next: Handler) -> Message:
        if message.metadata.message_type.partition(".")[0] != MessageType.TRAIN:
            return call_next(message, context)
        sent = _arrays(message.content)
        reply = call_next(message, context)
        if reply.has_error():
            return reply
        trained, payloads = _arrays(reply.content), ConfigRecord()
        content = RecordDict(dict(reply.content))
        for record, before in sent.items():
            after = trained.get(record, {})
            if not before or _outline(before) != _outline(after):
                continue
            names = sorted(before)  # an order that does not depend on the transport
            changed = [name for name in names if after[name].data != before[name].data]
            changes = {name: _change(before[name], after[name]) for name in changed if _codable(after[name])}
            changes = {name: change for name, change in changes.items() if np.isfinite(change).all()}
            vector = np.concatenate([np.empty(0, np.float32), *changes.values()])
            seed = rng.key(context.node_id, "update", zlib.crc32(vector.data))
            coded = np.packbits([name in changes for name in names])
            payloads[record] = coded.tobytes() + encode(vector, bits, seed, codec)
            content[record] = ArrayRecord({name: after[name] for name in changed if name not in changes})
        if payloads:
            content[_RECORD] = payloads
            reply.content = content
        return reply

    return mod


class Decompressing(Strategy):
    """Hands `strategy` the replies of `compress_updates` as whole arrays. Other replies pass unchanged."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        self._sent: dict[int, Arrays] = {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(self.strategy.configure_train(server_round, arrays, config, grid))
        self._sent = {message.metadata.dst_node_id: _arrays(message.content) for message in messages}
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return self.strategy.aggregate_train(server_round, list(self._restored(replies)))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    def summary(self) -> None:
        self.strategy.summary()

    def _restored(self, replies: Iterable[Message]) -> Iterator[Message]:
        for reply in replies:
            node = reply.metadata.src_node_id
            try:
                if reply.has_content() and _RECORD in reply.content:
                    _restore(reply.content, self._sent.get(node, {}))
            except PayloadError as error:
                log.warning("Dropped the reply of node %d: %s", node, error)
            else:
                yield reply


def _restore(content: RecordDict, sent: Arrays) -> None:
    plain = _arrays(content)
    for record, payload in content.pop(_RECORD).items():
        before, arrays = sent.get(record, {}), plain.get(record, {})
        start = (len(before) + 7) // 8
        if not before or not isinstance(payload, bytes):
            raise PayloadError("its arrays are not those that it was sent")
        change = decode(payload[start:])
        coded = np.unpackbits(np.frombuffer(payload, np.uint8, start))
        names = list(compress(sorted(before), coded))
        ends = np.cumsum([0, *(prod(before[name].shape) for name in names)])
        known = arrays.keys() <= before.keys() and all(_codable(before[name]) for name in names)
        if not known or len(change) != ends[-1]:
            raise PayloadError("its arrays are not those that it was sent")
        for name, (first, last) in zip(names, pairwise(ends), strict=True):
            old = before[name].numpy()
            arrays[name] = Array((old + change[first:last].reshape(old.shape)).astype(old.dtype))
        content[record] = ArrayRecord(before | arrays)


def _arrays(content: RecordDict) -> Arrays:
    return {record: dict(arrays) for record, arrays in content.array_records.items()}


def _outline(arrays: dict[str, Array]) -> dict[str, tuple[str, tuple[int, ...]]]:
    return {name: (array.dtype, tuple(array.shape)) for name, array in arrays.items()}


def _codable(array: Array) -> bool:
    return array.dtype.startswith("float") and len(array.shape) > 1


def _change(before: Array, after: Array) -> Vector:
    """Return the flat difference, which is zero where a mask's infinity, or a NaN, stayed as it was."""
    old, new = before.numpy().ravel(), after.numpy().ravel()
    with np.errstate(invalid="ignore", over="ignore"):
        change = (new - old).astype(np.float32, copy=False)
    change[(new == old) | (np.isnan(new) & np.isnan(old))] = 0
    return change
