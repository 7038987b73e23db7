"""The part of Flower's `Grid` that our own runtimes leave out."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from flwr.serverapp import Grid

from joulefl.core.messages import ModelRequest, Reply


@dataclass
class Traffic:
    """What crossed one node's link. The bytes are those inside TLS."""

    requests: int = 0
    replies: int = 0
    sent_bytes: int = 0
    received_bytes: int = 0
    round_trip_s: float = 0.0
    """From sending each answered request until its reply was in, summed."""

    @property
    def is_answered(self) -> bool:
        return 0 < self.replies == self.requests


class ExchangeGrid(Grid):
    """A grid that only lists its nodes and exchanges messages with them: all that a strategy needs."""

    def _unsupported(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("this grid offers only get_node_ids and send_and_receive")

    set_run = create_message = push_messages = pull_messages = _unsupported
    run = property(_unsupported)


class SimulatedGrid(ExchangeGrid):
    """A grid whose devices share this process. A small gradient takes less time than its Flower messages."""

    @abstractmethod
    def answer(self, requests: Mapping[int, ModelRequest]) -> Mapping[int, Reply]:
        """Return each device's reply to its request, with no message around either."""


class DirectGrid(ExchangeGrid):
    """A grid that holds each node's connection itself, and so knows who it is and how long it takes."""

    @abstractmethod
    def name_of(self, node_id: int) -> str:
        """Return the name that a node proved, for a node of the latest `get_node_ids`."""

    @abstractmethod
    def take_traffic(self, node_id: int) -> Traffic:
        """Return a node's traffic since this was last called for it."""

    @abstractmethod
    def dismiss(self, node_id: int, reason: str) -> None:
        """Send an idle node away for good. Its client prints the reason and exits."""

    def revoked(self) -> set[str]:
        """Return the names that the user has shut out."""
        return set()
