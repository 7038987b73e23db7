"""Codecs turn a gradient into bytes and back, without bias. See docs/codecs.md for the wire formats."""

from joulefl.core.codecs.base import Codec
from joulefl.core.codecs.entropy import EntropyCodec
from joulefl.core.codecs.float32 import Float32Codec
from joulefl.core.codecs.uniform import UniformCodec
from joulefl.core.errors import InputError
from joulefl.core.plugins import load_object
from joulefl.core.settings.codec import CodecSettings

__all__ = ["CODECS", "Codec", "make_codec"]

CODECS: dict[str, type[Codec]] = {"entropy": EntropyCodec, "uniform": UniformCodec, "none": Float32Codec}


def make_codec(settings: CodecSettings, sizes: tuple[int, ...]) -> Codec:
    """Return the codec that the settings name, for vectors made of tensors of these `sizes`."""
    kind = CODECS.get(settings.name) or load_object(settings.name)
    if not (isinstance(kind, type) and issubclass(kind, Codec)):
        raise InputError(f"codec.name: {settings.name} is not a subclass of joulefl.core.codecs.Codec")
    return kind(settings, tuple(sizes))
