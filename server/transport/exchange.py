"""The part of Flower's `Grid` that our own runtimes leave out."""

from typing import Any, NoReturn

from flwr.serverapp import Grid


class ExchangeGrid(Grid):
    """A grid that only lists its nodes and exchanges messages with them: all that a strategy needs."""

    def _unsupported(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("this grid offers only get_node_ids and send_and_receive")

    set_run = create_message = push_messages = pull_messages = _unsupported
    run = property(_unsupported)
