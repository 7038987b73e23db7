"""A Flower `Grid` whose nodes live in this process."""

from collections.abc import Iterable

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from joulefl.server.transport.exchange import ExchangeGrid


class InProcessGrid(ExchangeGrid):
    """Calls one `ClientApp` for every node, each with its own context. A device's exception ends the run."""

    def __init__(self, app: ClientApp, count: int) -> None:
        self._app = app
        self._contexts = {
            index + 2: Context(
                0, index + 2, {"partition-id": index, "num-partitions": count}, RecordDict(), {}
            )
            for index in range(count)  # Flower keeps node ids 0 and 1 for itself.
        }

    def get_node_ids(self) -> Iterable[int]:
        return self._contexts.keys()

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        return [self._app(message, self._contexts[message.metadata.dst_node_id]) for message in messages]
