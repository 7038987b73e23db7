"""The server side's only imports of Flower's private or deprecated parts."""

from collections.abc import Callable, Iterator

import grpc
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.app.message.message import make_message
from flwr.common import serde
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto import message_pb2, transport_pb2
from flwr.proto.transport_pb2 import ClientMessage, ServerMessage
from flwr.supercore.task_identity import TaskIdentity

from joulefl.core.attachments import attach, detach

#: Asks a client to show that it is alive. Any answer will do.
PING: bytes = ServerMessage(get_properties_ins=ServerMessage.GetPropertiesIns()).SerializeToString()
#: Tells a client that the run is over.
FAREWELL: bytes = ServerMessage(reconnect_ins=ServerMessage.ReconnectIns()).SerializeToString()


def claim_identity() -> None:
    """Let `Message(...)` be built outside a Flower runtime. An identity that a runtime has set is kept."""
    for name, value in (("task_id", 1), ("run_id", 1), ("node_id", SUPERLINK_NODE_ID)):
        try:
            getattr(TaskIdentity, name)
        except RuntimeError:
            setattr(TaskIdentity, name, value)


def stream_handler(
    join: Callable[[Iterator[bytes], grpc.ServicerContext], Iterator[bytes]],
) -> grpc.GenericRpcHandler:
    """Serve Flower's bidirectional stream with `join`. Flower's own servicer cannot tell who is calling."""
    service = transport_pb2.DESCRIPTOR.services_by_name["FlowerService"].full_name
    return grpc.method_handlers_generic_handler(
        service, {"Join": grpc.stream_stream_rpc_method_handler(join)}
    )


def pack_instruction(instruction: Message) -> bytes:
    """Return a frame of the stream, which predates `Message`: it travels as the first tensor of a `FitIns`.

    Its large values follow as tensors of their own, and `tensor_type` says where they belong.
    """
    emptied, places, large = detach(instruction.content.config_records)
    content = RecordDict(
        {**instruction.content, **{name: ConfigRecord(each) for name, each in emptied.items()}}
    )
    frame, body = ServerMessage(), serde.message_to_proto(make_message(instruction.metadata, content))
    frame.fit_ins.parameters.tensors.extend([body.SerializeToString(), *large])
    frame.fit_ins.parameters.tensor_type = places
    return frame.SerializeToString()


def unpack_reply(frame: bytes, instruction: Message) -> Message:
    """Return the reply in a client's frame, with empty content if the frame makes no sense.

    Its metadata comes from `instruction`, so no client can answer for another.
    """
    try:
        parameters = ClientMessage.FromString(frame).fit_res.parameters
        tensor, *large = parameters.tensors
        reply = message_pb2.Message.FromString(tensor)
        if reply.HasField("error"):
            return Message(serde.error_from_proto(reply.error), reply_to=instruction)
        content = serde.recorddict_from_proto(reply.content)
        attach(content.config_records, parameters.tensor_type, large)
        return Message(content, reply_to=instruction)
    except Exception:  # Flower's deserializers do not say what they raise.
        return Message(RecordDict(), reply_to=instruction)
