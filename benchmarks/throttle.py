"""A TCP proxy on loopback that gives a link a rate and a delay, and counts its bytes."""

import asyncio
import threading
from contextlib import suppress


class Link:
    """Forwards 127.0.0.1:`port` to 127.0.0.1:`target_port`. Each direction has the full rate and delay.

    `rate_bps` may be changed at any time. `bytes` counts both directions, with TLS and gRPC's framing.
    """

    def __init__(self, target_port: int, rate_bps: float, delay_s: float) -> None:
        self.target_port = target_port
        self.rate_bps = rate_bps
        self.delay_s = delay_s
        self.bytes = 0
        self._ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)
        self._thread.start()
        self._ready.wait()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()

    async def _serve(self) -> None:
        self._loop, self._closed = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.port: int = server.sockets[0].getsockname()[1]
        self._ready.set()
        await self._closed.wait()
        server.close()

    async def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target_port)
            await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))
        writer.close()

    async def _pump(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Queue each chunk behind the earlier ones at the link's rate, and deliver it one delay later."""
        sent_s = 0.0
        with suppress(OSError):
            while chunk := await reader.read(4096):
                self.bytes += len(chunk)
                sent_s = max(sent_s, self._loop.time()) + 8 * len(chunk) / self.rate_bps
                self._loop.call_at(sent_s + self.delay_s, _deliver, writer, chunk)
        self._loop.call_at(max(sent_s, self._loop.time()) + self.delay_s + 1e-3, writer.close)


def _deliver(writer: asyncio.StreamWriter, chunk: bytes) -> None:
    if not writer.is_closing():
        writer.write(chunk)
