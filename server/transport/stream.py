"""A Flower `Grid` on the bidirectional stream, whose nodes have all proved their names."""

import itertools
import logging
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import wait
from typing import Self

import grpc
from flwr.app import Message

from joulefl.core.connection import listen
from joulefl.core.credentials import Credentials
from joulefl.server import flower_compat
from joulefl.server.security.admission import Admission
from joulefl.server.security.authority import Authority
from joulefl.server.transport.exchange import DirectGrid, Traffic
from joulefl.server.transport.link import Link

log = logging.getLogger(__name__)

#: How long devices get to hear that the run is over.
_FAREWELL_S = 3.0


def max_reply_bytes(model_values: int) -> int:
    """Return the largest reply that a server takes: the model as float64, and room for a few fields."""
    return min(8 * model_values + 2**20, 2**31 - 1)


class StreamGrid(DirectGrid):
    """Listens for the devices of these `names`. Each connection is a new node, and a name has at most one.

    Use it in a ``with`` block. Devices redial after the block, unless `finish` told them not to.
    """

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        names: Sequence[str],
        model_values: int,
        timeout_s: float,
    ) -> None:
        """`timeout_s` is how long a connected device may stay silent when it is pinged."""
        flower_compat.claim_identity()
        self._timeout_s = timeout_s
        self._links: dict[int, Link] = {}
        self._latest: dict[str, Link] = {}
        self._joining: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._node_ids = itertools.count(2)  # 1 is the server.
        self._finished = False
        self._admission = Admission(Authority(credentials.folder), names, self._is_connected)
        self._register = self._admission.authority.register()
        # gRPC holds a thread for each call: a device's stream, a second one for its name, and short calls.
        self._server = listen(
            address,
            credentials,
            calls=2 * len(names) + 16,
            max_request_bytes=max_reply_bytes(model_values),
            silence_s=timeout_s,
        )
        self._server.add_generic_rpc_handlers(
            [flower_compat.stream_handler(self._join), self._admission.handler()]
        )

    def __enter__(self) -> Self:
        self._server.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.stop(None).wait()

    def get_node_ids(self) -> list[int]:
        self._drop_revoked()
        for node_id, link in list(self._links.items()):
            if link.ended.is_set():
                del self._links[node_id]
        return [link.node_id for link in self._open_links()]

    def name_of(self, node_id: int) -> str:
        return self._links[node_id].name

    def take_traffic(self, node_id: int) -> Traffic:
        link = self._links.get(node_id)
        return link.take_traffic() if link else Traffic()

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        """Return the replies that come within `timeout`, as soon as no other can. The silent are dropped."""
        self._drop_revoked()
        asked = [
            (message, link, link.ask(flower_compat.pack_instruction(message)))
            for message in messages
            if (link := self._links.get(message.metadata.dst_node_id))
        ]
        wait([answer for _, _, answer in asked], timeout and min(timeout, threading.TIMEOUT_MAX))
        self._drop_revoked()
        replies = []
        for message, link, answer in asked:
            if not answer.done():
                log.warning("Dropped %s: no reply within %g s", link.name, timeout)
                link.drop()
            elif (frame := answer.result()) is not None and not self._is_revoked(link):
                replies.append(flower_compat.unpack_reply(frame, message))
        return replies

    def dismiss(self, node_id: int, reason: str) -> None:
        if link := self._links.get(node_id):
            link.dismiss(reason[:500])

    def revoked(self) -> set[str]:
        return {name for name, entry in self._register.items() if entry["fingerprint"] is None}

    def finish(self) -> None:
        """Tell every device, and any that still joins, that the run is over."""
        self._finished = True
        wait([link.ask(flower_compat.FAREWELL) for link in self._open_links()], _FAREWELL_S)

    def _join(self, answers: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        name, proof = self._admission.admit(context)
        if not self._joining[name].acquire(blocking=False):
            context.abort(grpc.StatusCode.UNAVAILABLE, f"another {name} is joining")
        try:
            if self._holder_is_alive(name, proof):
                log.warning("Refused a second %s", name)
                reason = f"a device named {name} is already connected. Give each device its own credentials"
                context.abort(grpc.StatusCode.ALREADY_EXISTS, reason)
            self._admission.admit(context)  # The wait may have been long.
            link = Link(next(self._node_ids), name, proof, context)
            self._links[link.node_id] = self._latest[name] = link
        finally:
            self._joining[name].release()
        log.info("%s connected", name)
        context.add_callback(lambda: self._left(name))
        context.send_initial_metadata([("joulefl-name", name)])
        if self._finished:
            link.ask(flower_compat.FAREWELL)
        yield from link.serve(answers)

    def _left(self, name: str) -> None:
        self._admission.saw(name)
        if not self._finished:
            log.info("%s disconnected", name)

    def _holder_is_alive(self, name: str, proof: str) -> bool:
        """Ping a name's connection, and drop it if it is silent: it may be what a power cut left behind."""
        holder = self._latest.get(name)
        if holder is None:
            return False
        if holder.proof == proof:
            answer = holder.ask(flower_compat.PING)
            if (
                wait([answer], min(self._timeout_s, threading.TIMEOUT_MAX)).done
                and answer.result() is not None
            ):
                return True
        holder.drop()
        return False

    def _open_links(self) -> list[Link]:
        return [link for link in list(self._links.values()) if not link.ended.is_set()]

    def _is_connected(self, name: str) -> bool:
        return name in self._latest and not self._latest[name].ended.is_set()

    def _is_revoked(self, link: Link) -> bool:
        return self._admission.refusal(link.name, link.proof, self._register) is not None

    def _drop_revoked(self) -> None:
        """Drop each device that the register no longer admits. It hears why when it dials again."""
        links = self._open_links()  # First, so that the register is no older than any of them.
        self._register = self._admission.authority.register()
        for link in filter(self._is_revoked, links):
            link.drop()
