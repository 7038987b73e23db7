"""Collect the replies to requests that carry a model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from flwr.app import Message
from flwr.serverapp import Grid

from joulefl.core.errors import PayloadError
from joulefl.core.messages import ModelRequest, Reply
from joulefl.server.downlink import Transfer
from joulefl.server.network.base import Readings
from joulefl.server.roster import Roster

Kind = TypeVar("Kind", bound=Reply)


@dataclass
class Replies(Generic[Kind]):
    """Each device that was asked is in `good` or in `failures`."""

    kind: type[Kind]
    good: dict[int, Kind] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)
    reasons: dict[int, str] = field(default_factory=dict)
    """What the devices that failed with an error said."""
    resent: list[int] = field(default_factory=list)

    @property
    def readings(self) -> Readings:
        return {device: reply.readings for device, reply in self.good.items()}

    def collect(
        self,
        grid: Grid,
        roster: Roster,
        sent: Mapping[int, tuple[ModelRequest, Transfer]],
        messages: Iterable[Message],
        timeout_s: float,
    ) -> "Replies[Kind]":
        """Read the replies to what was `sent`. A device that has lost its copy is sent the whole model."""
        self._read(roster, sent, messages)
        self.resent = sorted(device for device, reply in self.good.items() if reply.status == "stale")
        again = [
            roster.message(
                device, sent[device][0].model_copy(update={"delta": b""} | sent[device][1].whole().fields)
            )
            for device in self.resent
        ]
        self.good = {device: reply for device, reply in self.good.items() if device not in self.resent}
        if again:
            self._read(roster, sent, grid.send_and_receive(again, timeout=timeout_s))
        self.failures = {
            device: self.failures.get(device, "timeout") for device in sent if device not in self.good
        }
        for device in self.reasons.keys() & roster.nodes.keys():
            roster.forget(device)  # It may have restarted and lost the scenario.
        return self

    def _read(
        self, roster: Roster, sent: Mapping[int, tuple[ModelRequest, Transfer]], messages: Iterable[Message]
    ) -> None:
        for device, message in roster.senders(messages):
            if device not in sent:
                continue
            if message.has_error():
                self.failures[device], self.reasons[device] = "error", message.error.reason or ""
                continue
            try:
                reply = self.kind.read(message.content)
            except PayloadError:
                self.failures[device] = "malformed"
            else:
                if reply.round == sent[device][0].round:
                    self.good[device] = reply
