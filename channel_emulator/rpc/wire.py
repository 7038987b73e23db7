"""The emulator's records as the messages of `emulator.proto`, and back. Every number keeps all its bits."""

import hashlib
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from joulefl.channel_emulator.rpc import emulator_pb2 as pb
from joulefl.core.records import Bill, Channel, Decision, Links, Work
from joulefl.core.scenario import Scenario

SERVICE = pb.DESCRIPTOR.services_by_name["Emulator"].full_name
#: Fields of a `Decision` whose cost is in the cycles and seconds of its `Work` already.
_NOT_BILLED = ("steps", "downlink_bits", "survey")

Record = TypeVar("Record", Bill, Decision, Work)


def trace_sha256(scenario: Scenario) -> bytes:
    """Return the digest of the scenario's trace, or nothing if this machine has no such file."""
    trace = scenario.channel.trace
    if trace is None or not Path(trace).is_file():
        return b""
    with Path(trace).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def record_fields(record: Any) -> dict[str, Any]:
    """Return a `Bill`, a `Work` or a `Decision` as the arguments of the message of the same name."""
    return {
        name: record_fields(value) if is_dataclass(value) else np.asarray(value).tolist()
        for name, value in vars(record).items()
        if name not in _NOT_BILLED
    }


def record_from(kind: type[Record], message: Any) -> Record:
    """The inverse of `record_fields`. Raises ValueError if the lists differ in length."""
    values = {
        field.name: getattr(message, field.name) for field in fields(kind) if field.name not in _NOT_BILLED
    }
    for name, value in values.items():
        if isinstance(value, pb.Decision):
            values[name] = record_from(Decision, value)
        elif not isinstance(value, int | float):
            values[name] = np.array(value[:], np.int64 if name in ("devices", "batch") else np.float64)
    lists = [value.devices if isinstance(value, Decision) else value for value in values.values()]
    if len({len(each) for each in lists if isinstance(each, np.ndarray)}) > 1:
        raise ValueError(f"the lists of a {kind.__name__} must all have one entry for each chosen device")
    return kind(**values)


def channel_message(channel: Channel) -> pb.Channel:
    def message(links: Links) -> pb.Links:
        cascade = None if links.cascade is None else np.asarray(links.cascade, "<c16").tobytes()
        return pb.Links(direct=np.asarray(links.direct, "<c16").tobytes(), cascade=cascade)

    estimate = None if channel.estimate is channel.actual else message(channel.estimate)
    return pb.Channel(online=channel.online.tolist(), actual=message(channel.actual), estimate=estimate)


def channel_from(message: pb.Channel) -> Channel:
    def links(part: pb.Links) -> Links:
        direct = np.frombuffer(part.direct, "<c16").copy()
        if not part.HasField("cascade"):
            return Links(direct)
        return Links(direct, np.frombuffer(part.cascade, "<c16").reshape(len(direct), -1).copy())

    actual = links(message.actual)
    estimate = links(message.estimate) if message.HasField("estimate") else actual
    return Channel(np.array(message.online[:], bool), actual, estimate)
