"""Short runs of bytes through zstd, each behind its length."""

import threading

import zstandard

from joulefl.core.errors import PayloadError


class _Contexts(threading.local):
    """Making a context costs as much as using it, and two threads cannot share one."""

    def __init__(self) -> None:
        least_search = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7, write_content_size=True
        )
        self.huffman = zstandard.ZstdCompressor(compression_params=least_search)
        self.repeats = zstandard.ZstdCompressor(level=1)
        self.reader = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def compress(data: memoryview, most: int, repeats: bool = False) -> bytes:
    """Huffman-code at most `most` bytes. With `repeats`, also search them for repeated stretches."""
    compressor = _contexts.repeats if repeats else _contexts.huffman
    coded = compressor.compress(data).removeprefix(zstandard.FRAME_HEADER) if len(data) else b""
    return len(coded).to_bytes(_prefix_bytes(most), "little") + coded


def decompress(payload: bytes, offset: int, most: int) -> tuple[bytes, int]:
    """Return the bytes that `compress` coded at `offset`, and where their code ends."""
    start = offset + _prefix_bytes(most)
    end = start + int.from_bytes(payload[offset:start], "little")
    if end > len(payload):
        raise PayloadError("the payload is cut short")
    if end == start:
        return b"", end
    frame = zstandard.FRAME_HEADER + payload[start:end]
    try:
        if not 0 < zstandard.frame_content_size(frame) <= most:
            raise PayloadError("the payload holds too many values")
        return _contexts.reader.decompress(frame), end
    except zstandard.ZstdError as error:
        raise PayloadError("the payload is damaged") from error


def _prefix_bytes(most: int) -> int:
    return 1 if most < 200 else 2 if most < 65_000 else 3 if most < 16_000_000 else 4
