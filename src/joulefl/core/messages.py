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

_from_json = BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)
_Key = Annotated[str, Field(max_length=64)]
_Whole = Annotated[int, Field(ge=0, lt=2**53)]
#: Numbers that a device reads off its own hardware.
Readings = Annotated[dict[_Key, FiniteFloat], Field(max_length=64), _from_json, PlainSerializer(json.dumps)]
#: What a device says of its hardware when it joins.
Hardware = Annotated[dict[_Key, Any], Field(max_length=64), _from_json, PlainSerializer(json.dumps)]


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

    def record(self) -> dict[str, Any]:
        """Return what is sent. Defaults stay behind, since Flower takes longer over a key than we do."""
        return self.model_dump(exclude_defaults=True)


class Setup(Fields):
    """Server to device, as a query: join this run."""

    scenario: str
    """As JSON."""
    name: str
    """The name that the device has proved, or empty if the transport proves none."""
    signature: str
    """`Layout.signature` of the server's model."""


class Hello(Fields):
    """The reply to `Setup`."""

    name: _Key
    signature: Annotated[str, Field(max_length=200)]
    samples: _Whole
    hardware: Hardware = Field(default_factory=dict)


class TrainRequest(Fields):
    """Server to device: one round's work, and the model to do it on."""

    round: Annotated[int, Field(ge=1)]
    batch: Batch
    bits: Annotated[float, Field(gt=0, le=32)]
    freq_hz: Annotated[FiniteFloat, Field(gt=0)]
    validation_samples: _Whole = 0
    """Fresh samples to score as well."""
    version: _Whole
    """The optimizer steps that the model has taken."""
    weights: bytes
    """The weights as float32, or empty if `deltas` bring the device's copy up to date."""
    deltas: list[bytes] = Field(default_factory=list)
    """The compressed changes of the last steps, oldest first."""
    checksum: int = 0
    """CRC-32 of the weights after those changes."""
    buffers: bytes = b""


class TrainReply(Fields):
    """The reply to `TrainRequest`."""

    round: int
    status: Literal["ok", "non-finite", "stale"] = "ok"
    """"stale" asks for the whole model: the device lacks the version that the deltas start from."""
    gradient: bytes = b""
    buffers: bytes = b""
    loss_rms: float = 0.0
    metric: float = 0.0
    """On the fresh samples if any were asked for, else on the first training batch."""
    readings: Readings = Field(default_factory=dict)


class TestRequest(Fields):
    """Server to device, when all data stays on the devices: score this model on your held-out samples."""

    round: _Whole
    samples: Annotated[int, Field(ge=1)]
    values: bytes


class TestReply(Fields):
    """The reply to `TestRequest`."""

    round: int
    metric: FiniteFloat
    samples: _Whole


def to_bytes(vector: Vector) -> bytes:
    """Return a vector as little-endian float32."""
    return vector.astype("<f4", copy=False).tobytes()


def to_vector(data: bytes, length: int) -> Vector:
    """Return a read-only view of `length` float32 values, or raise `PayloadError`."""
    if len(data) != 4 * length:
        raise PayloadError(f"expected {length} float32 values, got {len(data)} bytes")
    return np.frombuffer(data, dtype="<f4")
