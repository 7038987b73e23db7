"""Collect the replies to requests that carry a model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar, cast

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid

from joulefl.core.deltas import WHOLE
from joulefl.core.errors import PayloadError
from joulefl.core.messages import ModelRequest, Reply
from joulefl.core.records import Exchange, Floats
from joulefl.server.downlink import Transfer
from joulefl.server.network.base import Network, Readings
from joulefl.server.roster import Roster
from joulefl.server.transport.exchange import SimulatedGrid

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

    def downlink_bits(self, exchange: Exchange, network: Network) -> Floats:
        """Return what went down to each device, with any whole model. A modelled device never needs one."""
        resent = np.isin(exchange.plan.devices, self.resent) if self.resent and network.is_real else 0
        whole_bits = WHOLE * network.problem.codec.weights + network.problem.header_bits
        return exchange.downlink_bits + resent * whole_bits

    def collect(
        self,
        grid: Grid,
        roster: Roster,
        sent: Mapping[int, tuple[ModelRequest, Transfer]],
        timeout_s: float,
        messages: Iterable[Message] | None = None,
    ) -> "Replies[Kind]":
        """Send requests and read the replies; or read the `messages` that another sender has got for them.

        A device that has lost its copy of the model is sent the whole model.
        """
        requests = {device: request for device, (request, _) in sent.items()}
        if messages is None:
            self._ask(grid, roster, requests, timeout_s)
        else:
            self._read(roster, requests, messages)
        self.resent = sorted(device for device, reply in self.good.items() if reply.status == "stale")
        again = {}
        for device in self.resent:
            del self.good[device]
            again[device] = requests[device].model_copy(
                update={"delta": b""} | sent[device][1].whole().fields
            )
        self._ask(grid, roster, again, timeout_s)
        self.failures = {
            device: self.failures.get(device, "timeout") for device in sent if device not in self.good
        }
        for device in self.reasons.keys() & roster.nodes.keys():
            roster.forget(device)  # It may have restarted and lost the scenario.
        return self

    def _ask(
        self, grid: Grid, roster: Roster, requests: Mapping[int, ModelRequest], timeout_s: float
    ) -> None:
        if isinstance(grid, SimulatedGrid):
            self.good |= cast(Mapping[int, Kind], grid.answer(requests))
        elif requests:
            messages = [roster.message(device, request) for device, request in requests.items()]
            self._read(roster, requests, grid.send_and_receive(messages, timeout=timeout_s))

    def _read(
        self, roster: Roster, requests: Mapping[int, ModelRequest], messages: Iterable[Message]
    ) -> None:
        for device, message in roster.senders(messages):
            if device not in requests:
                continue
            if message.has_error():
                self.failures[device], self.reasons[device] = "error", message.error.reason or ""
                continue
            try:
                reply = self.kind.read(message.content)
            except PayloadError:
                self.failures[device] = "malformed"
            else:
                if reply.round == requests[device].round:
                    self.good[device] = reply
