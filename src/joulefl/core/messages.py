"""The fields of each Flower message. They travel as one flat record, named `RECORD`, of plain values."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    PlainSerializer,
    ValidationError,
)

from joulefl.core.errors import PayloadError
from joulefl.core.records import Vector
from joulefl.core.settings.base import Batch

RECORD = "joulefl"
#: What Flower, gRPC and the fields that are not bytes add to a message, on average. TLS is left out.
HEADER_BYTES = 200

_from_json = BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)
_Key = Annotated[str, Field(max_length=64)]
_Whole = Annotated[int, Field(ge=0, lt=2**53)]
#: Numbers that a device reads off its own hardware.
Readings = Annotated[dict[_Key, FiniteFloat], Field(max_length=64), _from_json, PlainSerializer(json.dumps)]
#: What a device says of its hardware when it joins.
Hardware = Annotated[dict[_Key, Any], Field(max_length=64), _from_json, PlainSerializer(json.dumps)]
_Side = Annotated[int, Field(ge=1, le=2**16)]
_Maps = Annotated[
    dict[str, Annotated[tuple[_Side, _Side], Field(strict=False)]], _from_json, PlainSerializer(json.dumps)
]


class Fields(BaseModel):
    """The content of one message, checked on arrival."""

    model_config = ConfigDict(frozen=True, strict=True, defer_build=True)

    @classmethod
    def read(cls, content: Mapping[str, Any]) -> Self:
        """Return the fields of a message's content, or raise `PayloadError`."""
        try:
            return cls.model_validate(dict(content[RECORD].items()))
        except ValidationError as error:
            first = error.errors()[0]
            raise PayloadError(f"{cls.__name__}.{first['loc'][0]}: {first['msg']}") from None
        except (KeyError, RecursionError):
            raise PayloadError(f"not a {cls.__name__} message") from None

    @property
    def payload_bytes(self) -> int:
        return sum(len(value) for value in vars(self).values() if isinstance(value, bytes))

    def record(self) -> dict[str, Any]:
        """Return what is sent. Defaults stay behind, since Flower takes longer over a key than we do."""
        return self.model_dump(exclude_defaults=True)


class Setup(Fields):
    """Server to device, as a query: join this run."""

    scenario: str
    """As JSON."""
    name: str
    """The name that the device has proved, or empty if the transport proves none."""
    identity: Annotated[dict[str, str], _from_json, PlainSerializer(json.dumps)]
    """`Trainer.identity` of the server's task."""


class Hello(Fields):
    """The reply to `Setup`."""

    name: _Key
    signature: Annotated[str, Field(max_length=200)]
    samples: _Whole
    validation_samples: _Whole = 0
    test_samples: _Whole = 0
    """The sizes of what it holds out."""
    sample_weight: Annotated[float, Field(ge=0, le=1e30)] = 1.0
    min_batch: Batch = 1
    tally_bytes: Annotated[int, Field(ge=0, le=2**28)] = 0
    additive: bool = True
    inputs: Annotated[str, Field(max_length=65_536)] = ""
    maps: _Maps = Field(default_factory=dict)
    """These six are the `Trainer`'s, as measured on the device's own samples."""
    saves_model: bool = False
    """Whether it wants the final model."""
    hardware: Hardware = Field(default_factory=dict)


class ModelRequest(Fields):
    """Server to device: what it lacks of a model, and the clock at which to work on it."""

    round: _Whole
    freq_hz: Annotated[FiniteFloat, Field(gt=0)]
    version: _Whole = 0
    """The optimizer steps that the model has taken."""
    weights: bytes = b""
    """As float32. When empty, they are `base` plus `delta`."""
    base: int = 0
    """The CRC-32 of weights that the device holds."""
    delta: bytes = b""
    checksum: int = 0
    """The CRC-32 of the result."""
    buffers: bytes = b""
    """Packed against the initial ones."""
    validation_samples: _Whole = 0
    """How many of its validation samples to score."""


class TrainRequest(ModelRequest):
    """One round's training."""

    batch: Batch
    steps: Annotated[int, Field(ge=1, le=100_000)] = 1
    bits: Annotated[float, Field(gt=0, le=32)]
    correction: bytes = b""
    """For SCAFFOLD, as float32: what to add to each local gradient."""
    sample_losses: bool = False
    survey: bool = False


class TestRequest(ModelRequest):
    """Score this model on the samples that the device holds out."""

    test_samples: _Whole | None = None
    """None for all of them."""
    save: bool = False
    """The model is the run's final one."""


class Reply(Fields):
    """What any reply to a `ModelRequest` holds."""

    round: int
    status: Literal["ok", "non-finite", "stale"] = "ok"
    """"stale" asks for the whole model: the device lacks the weights that the delta starts from."""
    tally: bytes = b""
    tally_samples: _Whole = 0
    """On validation samples if any were asked for, else on the first training batch."""
    readings: Readings = Field(default_factory=dict)


class TrainReply(Reply):
    """The reply to `TrainRequest`."""

    gradient: bytes = b""
    buffers: bytes = b""
    """Packed against those of the request."""
    loss_rms: float = 0.0
    sketches: bytes = b""
    coding_error: Annotated[FiniteFloat, Field(ge=0)] = 0.0
    """These two are a `Survey`, if one was asked for."""
    samples: _Whole = 0
    """The size of the device's own training data, which may grow."""


class DecodedReply(TrainReply):
    """A simulated device's reply, which never becomes a message. The server need not decode it again."""

    estimate: Any
    """What `gradient` decodes to."""


class TestReply(Reply):
    """The reply to `TestRequest`."""

    test_tally: bytes = b""
    test_samples: _Whole = 0


def to_bytes(vector: Vector) -> bytes:
    """Return a vector as little-endian float32."""
    return vector.astype("<f4", copy=False).tobytes()


def to_vector(data: bytes, length: int) -> Vector:
    """Return a read-only view of `length` float32 values, or raise `PayloadError`."""
    if len(data) != 4 * length:
        raise PayloadError(f"expected {length} float32 values, got {len(data)} bytes")
    return np.frombuffer(data, dtype="<f4")
