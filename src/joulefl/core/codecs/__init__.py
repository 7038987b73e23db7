"""Codecs turn a gradient into bytes and back. See docs/policies.md for the wire formats."""

from joulefl.core.codecs.base import Codec
from joulefl.core.codecs.entropy import EntropyCodec
from joulefl.core.codecs.float32 import Float32Codec
from joulefl.core.codecs.plugin import PluginCodec
from joulefl.core.codecs.top_k import TopKCodec
from joulefl.core.codecs.uniform import UniformCodec
from joulefl.core.settings.codec import CodecSettings

__all__ = ["CODECS", "Codec", "make_codec"]

CODECS: dict[str, type[Codec]] = {
    "entropy": EntropyCodec,
    "uniform": UniformCodec,
    "top-k": TopKCodec,
    "none": Float32Codec,
}


def make_codec(settings: CodecSettings, sizes: tuple[int, ...]) -> Codec:
    """Return the codec that the settings name, for vectors made of tensors of these `sizes`."""
    return CODECS.get(settings.name, PluginCodec)(settings, tuple(sizes))
