"""The part of Flower's `Grid` that our own runtimes leave out."""

from abc import abstractmethod
from typing import Any, NoReturn

from flwr.serverapp import Grid


class ExchangeGrid(Grid):
    """A grid that only lists its nodes and exchanges messages with them: all that a strategy needs."""

    def _unsupported(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("this grid offers only get_node_ids and send_and_receive")

    set_run = create_message = push_messages = pull_messages = _unsupported
    run = property(_unsupported)


class DirectGrid(ExchangeGrid):
    """A grid that holds each node's connection itself, and so knows who it is and how long it takes."""

    @abstractmethod
    def name_of(self, node_id: int) -> str:
        """Return the name that a node proved, for a node of the latest `get_node_ids`."""

    @abstractmethod
    def round_trip_s(self, node_id: int) -> float | None:
        """Return the wall-clock time from sending a node's last answered message until the reply was in."""

    @abstractmethod
    def dismiss(self, node_id: int, reason: str) -> None:
        """Send an idle node away for good. Its client prints the reason and exits."""

    def revoked(self) -> set[str]:
        """Return the names that the user has shut out."""
        return set()
