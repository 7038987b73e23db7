"""joulefl's codec inside a Flower app of your own: a mod for the client, and a wrapper for the strategy.

    client = ClientApp(mods=[compress_updates(bits=2)])
    strategy = Decompressing(FedAvg())

What is coded is each array's change from the one of the same name that the server sent. Arrays of one
dimension or none go as they are: they are small, and BatchNorm's variances among them must stay positive.
"""

import logging
import zlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from joulefl.core import rng
from joulefl.core.codecs.standalone import decode, encode
from joulefl.core.errors import PayloadError

log = logging.getLogger(__name__)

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
        for record, arrays in sent.items():
            if _outline(arrays) != _outline(trained.get(record, {})) or not (names := _coded(arrays)):
                continue
            after = _flat(trained[record], names)
            change = after - _flat(arrays, names)
            if np.isfinite(change).all():
                seed = rng.key(context.node_id, "update", zlib.crc32(after.data))
                payloads[record] = encode(change, bits, seed, codec)
                content[record] = ArrayRecord({k: a for k, a in trained[record].items() if k not in names})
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
        before = sent.get(record, {})
        names, change = _coded(before), decode(payload)  # type: ignore[arg-type]
        ends = np.cumsum([0, *(np.prod(before[name].shape) for name in names)])
        if not names or len(change) != ends[-1] or plain.get(record, {}).keys() != before.keys() - set(names):
            raise PayloadError("its arrays are not those that it was sent")
        arrays = plain.get(record, {})
        for name, part in zip(names, np.split(change, ends[1:-1]), strict=True):
            old = before[name].numpy()
            arrays[name] = Array((old + part.reshape(old.shape)).astype(old.dtype))
        content[record] = ArrayRecord({name: arrays[name] for name in before})


def _arrays(content: RecordDict) -> Arrays:
    return {record: dict(arrays) for record, arrays in content.array_records.items()}


def _outline(arrays: dict[str, Array]) -> dict[str, tuple[str, tuple[int, ...]]]:
    return {name: (array.dtype, tuple(array.shape)) for name, array in arrays.items()}


def _coded(arrays: dict[str, Array]) -> list[str]:
    """Return the names of the arrays to code, in an order that does not depend on the transport."""
    return sorted(
        name for name, array in arrays.items() if array.dtype.startswith("float") and len(array.shape) > 1
    )


def _flat(arrays: dict[str, Array], names: list[str]) -> np.ndarray:
    return np.concatenate([arrays[name].numpy().ravel() for name in names])
