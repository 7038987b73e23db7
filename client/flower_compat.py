"""The client side's only imports of Flower's private or deprecated parts."""

import time
from collections.abc import Iterator
from typing import Any, Literal

import grpc
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common import serde
from flwr.proto import message_pb2, transport_pb2
from flwr.proto.transport_pb2 import ClientMessage, ServerMessage

from joulefl.core.attachments import attach, detach
from joulefl.core.errors import PayloadError

#: The answer to the server's ping.
PONG: bytes = ClientMessage(get_properties_res=ClientMessage.GetPropertiesRes()).SerializeToString()


def open_stream(channel: grpc.Channel, frames: Iterator[bytes]) -> Any:
    """Open Flower's bidirectional stream and send `frames`. The call iterates over the server's frames."""
    service = transport_pb2.DESCRIPTOR.services_by_name["FlowerService"].full_name
    return channel.stream_stream(f"/{service}/Join")(frames)


def unpack_instruction(frame: bytes) -> Message | Literal["ping", "farewell"]:
    """Return what a server's frame holds. A `Message` is a `FitIns`'s first tensor, then its large values."""
    try:
        outer = ServerMessage.FromString(frame)
        if outer.HasField("get_properties_ins"):
            return "ping"
        if outer.HasField("reconnect_ins"):
            return "farewell"
        tensor, *large = outer.fit_ins.parameters.tensors
        instruction = serde.message_from_proto(message_pb2.Message.FromString(tensor))
        attach(instruction.content.config_records, outer.fit_ins.parameters.tensor_type, large)
    except Exception as error:  # Flower's deserializers do not say what they raise.
        raise PayloadError(
            "the server sent something that is not a message: install the same joulefl"
        ) from error
    instruction.metadata.created_at = time.time()  # A device's clock may be years from the server's.
    return instruction


def pack_reply(reply: Message) -> bytes:
    """Return a reply as a frame of the stream. The server would ignore its metadata, so that stays here."""
    frame, large = ClientMessage(), list[bytes]()
    if reply.has_error():
        body = message_pb2.Message(error=serde.error_to_proto(reply.error))
    else:
        emptied, frame.fit_res.parameters.tensor_type, large = detach(reply.content.config_records)
        content = RecordDict(
            {**reply.content, **{name: ConfigRecord(each) for name, each in emptied.items()}}
        )
        body = message_pb2.Message(content=serde.recorddict_to_proto(content))
    frame.fit_res.parameters.tensors.extend([body.SerializeToString(), *large])
    return frame.SerializeToString()
