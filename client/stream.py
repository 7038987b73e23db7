"""A device on Flower's stream: it answers the server with a `ClientApp`, and redials until the run ends."""

import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path
from queue import SimpleQueue

import grpc
from flwr.app import Context, Error, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp

from joulefl.client import flower_compat
from joulefl.client.admission import StaleCredentialsError, enrol, explain
from joulefl.core.connection import UnreachableError, dial, probe
from joulefl.core.credentials import CERTIFICATE_FILE, SERVER, TOKEN, Credentials, load_credentials
from joulefl.core.errors import JouleflError
from joulefl.core.plugins import PluginError

log = logging.getLogger(__name__)

REDIAL_S = 0.5


class Device:
    """One device, which proves its name with the credentials in `folder`.

    Given the folder of an enrolment `token`, it gets its own whenever it has none that the server knows,
    and keeps a file named "connected" beside them while it is, for a container's health check.
    """

    def __init__(self, address: str, folder: Path, token: Path | None = None) -> None:
        self._address, self._folder, self._token = address, folder, token
        self._credentials: Credentials | None = None
        self._joined = False
        if token is None:
            self._credentials = load_credentials(folder, "device")
            return
        authority = load_credentials(token, TOKEN).authority
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._mark_connected(False)
        if (folder / CERTIFICATE_FILE).exists():
            kept = load_credentials(folder, "device")  # Never write over a folder of another kind.
            self._credentials = kept if kept.authority == authority else None

    def run(self, app: ClientApp, wait_s: float = math.inf) -> None:
        """Work for the server until its run ends. Give up once it has been out of reach for `wait_s`."""
        lost_s, said = time.monotonic(), set[str]()
        while True:
            self._joined = False
            try:
                return self._join(app)
            except StaleCredentialsError:
                if self._token is None:
                    raise
                self._credentials = None
            except UnreachableError as error:
                if self._joined:
                    lost_s, said = time.monotonic(), set()
                if time.monotonic() - lost_s >= wait_s:
                    raise JouleflError(f"{error}. Gave up after {wait_s:g} s") from None
                if str(error) not in said:  # A server that has come up may turn us away for another reason.
                    log.warning("Will keep trying: %s", error)
                    said.add(str(error))
            finally:
                self._mark_connected(False)
            time.sleep(REDIAL_S)

    def _join(self, app: ClientApp) -> None:
        """Serve one connection. It returns only if the run is over."""
        if self._credentials is None and self._token:
            enrol(self._address, self._token, self._folder)
            self._credentials = load_credentials(self._folder)
        assert self._credentials
        probe(self._address, self._credentials, SERVER)
        outbox: SimpleQueue[bytes] = SimpleQueue()
        with dial(self._address, self._credentials) as channel:
            stream = flower_compat.open_stream(channel, iter(outbox.get, b""))
            try:
                if "joulefl-name" in dict(stream.initial_metadata() or ()):
                    self._joined = True
                    self._mark_connected(True)
                    log.info("Joined %s as %s", self._address, self._credentials.name)
                _work(app, stream, outbox)
            except grpc.RpcError as error:
                raise explain(error, self._address) from None
            finally:
                outbox.put(b"")

    def _mark_connected(self, connected: bool) -> None:
        if self._token and connected:
            (self._folder / "connected").touch()
        elif self._token:
            (self._folder / "connected").unlink(missing_ok=True)


def _work(app: ClientApp, frames: Iterator[bytes], outbox: "SimpleQueue[bytes]") -> None:
    """Answer each frame, until the one that ends the run."""
    context = Context(run_id=1, node_id=0, node_config={}, state=RecordDict(), run_config={})
    for frame in frames:
        instruction = flower_compat.unpack_instruction(frame)
        if instruction == "farewell":
            log.info("The run has ended")
            return
        if isinstance(instruction, Message):
            outbox.put(flower_compat.pack_reply(answer(app, instruction, context)))
        else:
            outbox.put(flower_compat.PONG)
    raise UnreachableError("the server closed the connection")


def answer(app: ClientApp, instruction: Message, context: Context) -> Message:
    """Return the app's reply, or why it failed. The server decides whether the device may stay."""
    try:
        return app(instruction, context)
    except Exception as error:
        reason = _public_reason(error)
        # A device that cannot join gets the reason back as its refusal, and prints it then.
        if reason != str(error) or instruction.metadata.message_type != MessageType.QUERY:
            log.error("Could not answer the server: %s", error, exc_info=not isinstance(error, JouleflError))
        return Message(Error(0, reason[:400]), reply_to=instruction)


def _public_reason(error: Exception) -> str:
    """Return what the server may hear of an error. A text that is not ours can quote the device's data."""
    if isinstance(error, PluginError):
        return error.public
    return str(error) if isinstance(error, JouleflError) else type(error).__name__
