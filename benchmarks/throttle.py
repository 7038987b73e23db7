"""A TCP proxy on loopback that gives a link a rate and a delay, and counts its bytes."""

import asyncio
import math
import threading
from collections import Counter, deque
from contextlib import suppress

PACKET_BYTES = 1460
#: A TLS 1.3 record has a header, and an encrypted one ends with its true type and a tag.
_TLS_HEADER_BYTES, _TLS_TRAILER_BYTES, _TLS_ENCRYPTED = 5, 17, 23


class Link:
    """Forwards 127.0.0.1:`port` to 127.0.0.1:`target_port`, with `delay_s` in each direction.

    Like one Wi-Fi channel, it has `rate_bps` for all its connections and both directions together, which take
    turns by the packet. Nothing passes while it is not `plugged`. Both may be changed at any time.
    """

    def __init__(self, target_port: int, rate_bps: float = math.inf, delay_s: float = 0.0) -> None:
        self.target_port, self.rate_bps, self.delay_s, self.plugged = target_port, rate_bps, delay_s, True
        self.bytes: Counter[str] = Counter()
        """All that went "down" and "up"."""
        self.bytes_in_tls: Counter[str] = Counter()
        """The same without TLS's own framing."""
        self._queues: dict[asyncio.StreamWriter, deque[bytes]] = {}
        self._ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)
        self._thread.start()
        self._ready.wait()

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._transmitting.cancel)
        self._thread.join()

    async def _serve(self) -> None:
        self._loop, self._queued = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.port: int = server.sockets[0].getsockname()[1]
        self._transmitting = asyncio.create_task(self._transmit())
        self._ready.set()
        with suppress(asyncio.CancelledError):
            await self._transmitting
        server.close()

    async def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target_port)
            await asyncio.gather(self._read(reader, far_writer, "up"), self._read(far_reader, writer, "down"))
        except (OSError, asyncio.CancelledError):
            writer.close()

    async def _read(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, way: str) -> None:
        unparsed = bytearray()
        with suppress(OSError):
            while chunk := await reader.read(2**16):
                self.bytes[way] += len(chunk)
                unparsed += chunk
                self.bytes_in_tls[way] += _take_records(unparsed)
                self._queue(writer, [chunk[i : i + PACKET_BYTES] for i in range(0, len(chunk), PACKET_BYTES)])
        self._queue(writer, [b""])

    def _queue(self, writer: asyncio.StreamWriter, packets: list[bytes]) -> None:
        self._queues.setdefault(writer, deque()).extend(packets)
        self._queued.set()

    async def _transmit(self) -> None:
        while await self._queued.wait():
            while not self.plugged:
                await asyncio.sleep(0.05)
            sent_s = self._loop.time()
            while self._queues and self.plugged:
                writer = next(iter(self._queues))
                packet = (queue := self._queues.pop(writer)).popleft()
                if queue:
                    self._queues[writer] = queue  # It goes to the back.
                sent_s += max(8 * len(packet) / self.rate_bps, 1e-7)  # Timers of one instant have no order.
                self._loop.call_at(sent_s + self.delay_s, _deliver, writer, packet)
                if (ahead_s := sent_s - self._loop.time()) > 1e-3:
                    await asyncio.sleep(ahead_s - 1e-3)
            if not self._queues:
                self._queued.clear()
                await asyncio.sleep(max(sent_s - self._loop.time(), 0))


def _deliver(writer: asyncio.StreamWriter, packet: bytes) -> None:
    """An empty packet ends the connection."""
    if not packet:
        writer.close()
    elif not writer.is_closing():
        writer.write(packet)


def _take_records(data: bytearray) -> int:
    """Remove the whole TLS records at the start of `data`, and return the bytes encrypted in them."""
    carried = 0
    while len(data) >= _TLS_HEADER_BYTES + (size := int.from_bytes(data[3:_TLS_HEADER_BYTES])):
        carried += (size - _TLS_TRAILER_BYTES) * (data[0] == _TLS_ENCRYPTED)
        del data[: _TLS_HEADER_BYTES + size]
    return carried
