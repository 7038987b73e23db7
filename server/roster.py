"""Who is connected. A device is known by its name; Flower's node id changes at each connection."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

import numpy as np
from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from joulefl.core.errors import PayloadError
from joulefl.core.messages import RECORD, Fields, Hello, Setup, TestRequest
from joulefl.core.records import Bools
from joulefl.core.scenario import Scenario
from joulefl.server.transport.exchange import DirectGrid
from joulefl.tasks.base import Trainer

log = logging.getLogger(__name__)

_USUAL_TALLY_BYTES = 256

Reply = TypeVar("Reply", bound=Fields)


def _message(node: int, fields: Fields, kind: str) -> Message:
    return Message(RecordDict({RECORD: ConfigRecord(fields.record())}), dst_node_id=node, message_type=kind)


class Roster:
    """Greets each new node with the scenario, and admits it under a device's name if its model fits.

    On a `DirectGrid`, the name that a node proved overrules its own claim, and a refused node is told why.
    """

    def __init__(self, scenario: Scenario, trainer: Trainer) -> None:
        self._scenario_json = scenario.model_dump_json()
        self._trainer, self._names, self._excused = (
            trainer,
            scenario.devices.all_names,
            {*scenario.devices.excused},
        )
        self.sample_weights = np.ones(len(self._names))
        self.tally_bytes = _USUAL_TALLY_BYTES
        """What is set aside for one state of the metric."""
        self._revoked: set[str] = set()
        self.hellos: dict[int, Hello] = {}
        """What each device said when it last joined."""
        self._indices = {name: index for index, name in enumerate(scenario.devices.all_names)}
        self._devices: dict[int, int] = {}
        self._refused: set[int] = set()
        self.nodes: dict[int, int] = {}
        """The node id of each connected device."""

    def refresh(self, grid: Grid, timeout_s: float) -> dict[int, Hello]:
        """Forget the nodes that left, greet the new ones, and return what each admitted device said."""
        present = set(grid.get_node_ids())
        self._refused &= present
        self._revoked = grid.revoked() if isinstance(grid, DirectGrid) else set()
        for node in self._devices.keys() - present:
            self.forget(self._devices[node])
        name_of = grid.name_of if isinstance(grid, DirectGrid) else lambda node: ""
        proved = {node: name_of(node) for node in present - self._devices.keys() - self._refused}
        setups = [
            _message(
                node,
                Setup(scenario=self._scenario_json, name=name, identity=self._trainer.identity),
                MessageType.QUERY,
            )
            for node, name in sorted(proved.items())
        ]
        joined = {}
        for reply in grid.send_and_receive(setups, timeout=timeout_s) if setups else ():
            node = reply.metadata.src_node_id
            if node in proved:
                try:
                    device, hello = self._check(reply, proved.pop(node))
                except PayloadError as error:
                    log.warning("Refused a device: %.300r", str(error))
                    self._refused.add(node)
                    if isinstance(grid, DirectGrid):
                        grid.dismiss(node, str(error))
                else:
                    self._devices[node], self.nodes[device], joined[device] = device, node, hello
                    self.sample_weights[device] = hello.sample_weight
                    self.tally_bytes = max(self.tally_bytes, hello.tally_bytes)
        self.hellos |= joined
        return joined

    def _check(self, reply: Message, proved_name: str) -> tuple[int, Hello]:
        if reply.has_error():
            raise PayloadError(f"{proved_name or 'it'} could not join: {reply.error.reason}")
        hello = Hello.read(reply.content)
        name = proved_name or hello.name
        if name not in self._indices:
            raise PayloadError(f"the scenario has no device named {name}")
        if self._indices[name] in self.nodes:
            raise PayloadError(f"{name} is connected already")
        if hello.signature != (signature := self._trainer.layout.signature):
            raise PayloadError(f"the model of {name} has {hello.signature}, not {signature}")
        return self._indices[name], hello

    def forget(self, device: int) -> None:
        """Drop a device. If its node is still there, the next `refresh` greets it again."""
        del self._devices[self.nodes.pop(device)]

    def connected(self) -> Bools:
        """Return, over the fleet, who has joined and not left."""
        mask = np.zeros(len(self._indices), dtype=bool)
        mask[list(self.nodes)] = True
        return mask

    def awaited(self) -> list[int]:
        """Return the devices without which the fleet is not whole: all but the excused and the revoked."""
        left_out = self._excused | self._revoked
        return [device for device, name in enumerate(self._names) if name not in left_out]

    def message(self, device: int, fields: Fields, kind: str | None = None) -> Message:
        usual = MessageType.EVALUATE if isinstance(fields, TestRequest) else MessageType.TRAIN
        return _message(self.nodes[device], fields, kind or usual)

    def senders(self, replies: Iterable[Message]) -> Iterator[tuple[int, Message]]:
        """Yield each reply from a known node, with its device."""
        for reply in replies:
            if (device := self._devices.get(reply.metadata.src_node_id)) is not None:
                yield device, reply

    def answers(self, replies: Iterable[Message], kind: type[Reply]) -> Iterator[tuple[int, Reply]]:
        """Yield each well-formed reply of one kind, with its device. Errors and the rest are passed over."""
        for device, message in self.senders(reply for reply in replies if not reply.has_error()):
            with suppress(PayloadError):
                yield device, kind.read(message.content)
