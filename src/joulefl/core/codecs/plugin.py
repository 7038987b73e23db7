"""A user's own codec, with its answers checked."""

from inspect import isabstract
from typing import Any

import numpy as np

from joulefl.core.codecs.base import Codec
from joulefl.core.errors import InputError
from joulefl.core.plugins import blame, defined_at, load_object
from joulefl.core.records import Vector
from joulefl.core.settings.codec import CodecSettings

_PASSED_ON = (
    "widths",
    "error_feedback",
    "encode_cycles_per_weight",
    "decode_cycles_per_weight",
    "encode_effort",
    "decode_effort",
)


class PluginCodec(Codec):
    """The class that `codec.name` names."""

    def __init__(self, settings: CodecSettings, sizes: tuple[int, ...]) -> None:
        super().__init__(settings, sizes)
        kind = load_object(settings.name)
        self._where = defined_at(kind, settings.name)
        if not (isinstance(kind, type) and issubclass(kind, Codec)) or isabstract(kind):
            raise InputError(
                f"{self._where}: codec.name should name a subclass of joulefl.core.codecs.Codec that defines "
                "payload_bits, encode and decode"
            )
        with blame("the codec", self._where):
            self._codec = kind(settings, sizes)
        for name in _PASSED_ON:
            setattr(self, name, getattr(self._codec, name))

    def nearest_width(self, bits: float) -> float:
        with blame("the codec's nearest_width", self._where):
            return self._codec.nearest_width(bits)

    def payload_bits(self, bits: Any) -> Any:
        with blame("the codec's payload_bits", self._where):
            return self._codec.payload_bits(bits) + np.zeros(np.shape(bits))

    def encode(self, vector: Vector, bits: float, seed: int) -> bytes:
        with blame("the codec's encode", self._where):
            payload = self._codec.encode(vector, bits, seed)
        if not isinstance(payload, bytes):
            raise InputError(f"{self._where}: encode should return bytes, not {type(payload).__name__}")
        return payload

    def decode(self, payload: bytes, bits: float, seed: int) -> Vector:
        with blame("the codec's decode", self._where):
            vector = np.asarray(self._codec.decode(payload, bits, seed), dtype=np.float32)
        if vector.shape != (self.weights,):
            raise InputError(f"{self._where}: decode should return {self.weights} values, not {vector.shape}")
        return vector
