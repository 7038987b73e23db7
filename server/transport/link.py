"""One device's open stream."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from queue import SimpleQueue

import grpc

from joulefl.server.transport.exchange import Traffic

#: What gRPC and HTTP/2 put around a message, with its share of the frames that regulate the flow.
_FRAMING_BYTES = 42
#: What opening a connection sends each way: the certificates, and HTTP/2's preamble.
_OPENING_BYTES_DOWN, _OPENING_BYTES_UP = 2130, 875

#: A frame to send, and the future of its answer. The answer is None if the stream ends first.
_Exchange = tuple[bytes, "Future[bytes | None]"]


class Link:
    """Carries frames to a device one at a time, and each one's answer back. Any thread may use it."""

    def __init__(self, node_id: int, name: str, proof: str, context: grpc.ServicerContext) -> None:
        self.node_id, self.name, self.proof = node_id, name, proof
        self._traffic = Traffic(sent_bytes=_OPENING_BYTES_DOWN, received_bytes=_OPENING_BYTES_UP)
        self.ended = threading.Event()
        self._context = context
        self._outbox: SimpleQueue[_Exchange | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._waiting: set[Future[bytes | None]] = set()
        self._dismissal: str | None = None
        if not context.add_callback(self._end):
            self._end()

    def ask(self, frame: bytes) -> "Future[bytes | None]":
        """Queue a frame. The future gets its answer, or None if the stream ends first."""
        answer: Future[bytes | None] = Future()
        with self._lock:
            if self.ended.is_set():
                answer.set_result(None)
            else:
                self._waiting.add(answer)
                self._outbox.put((frame, answer))
        return answer

    def take_traffic(self) -> Traffic:
        """Return what has crossed since the last call."""
        with self._lock:
            traffic, self._traffic = self._traffic, Traffic()
        return traffic

    def drop(self) -> None:
        """Break the stream, so that no late answer can come. The device will dial again."""
        self._end()
        self._context.cancel()

    def dismiss(self, reason: str) -> None:
        """End an idle stream with a reason that tells the device not to dial again."""
        self._dismissal = reason
        self._end()

    def serve(self, answers: Iterator[bytes]) -> Iterator[bytes]:
        """Yield the frames to send, for as long as the stream lasts. gRPC runs this in the call's thread."""
        while exchange := self._outbox.get():
            frame, future = exchange
            with self._lock:
                self._traffic.requests += 1
                self._traffic.sent_bytes += len(frame) + _FRAMING_BYTES
            started_s = time.perf_counter()
            yield frame
            answer = next(answers, None)
            with self._lock:
                if answer is None or future not in self._waiting:
                    break
                self._traffic.round_trip_s += time.perf_counter() - started_s
                self._traffic.replies += 1
                self._traffic.received_bytes += len(answer) + _FRAMING_BYTES
                self._waiting.remove(future)
                future.set_result(answer)
            del exchange, frame, future, answer  # An idle link holds no copy of the model.
        if self._dismissal:
            self._context.abort(grpc.StatusCode.FAILED_PRECONDITION, self._dismissal)

    def _end(self) -> None:
        with self._lock:
            self.ended.set()
            self._outbox.put(None)
            while self._waiting:
                self._waiting.pop().set_result(None)
