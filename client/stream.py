"""A device on Flower's stream: it answers the server with a `ClientApp`, and redials until the run ends."""

import logging
import math
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from queue import SimpleQueue

import grpc
from flwr.app import Context, Error, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp

from joulefl.client import flower_compat
from joulefl.client.admission import StaleCredentialsError, enrol, explain
from joulefl.core.connection import UnreachableError, WrongServiceError, dial, probe
from joulefl.core.credentials import CERTIFICATE_FILE, SERVER, TOKEN, Credentials, load_credentials
from joulefl.core.errors import InputError, JouleflError
from joulefl.core.plugins import PluginError

log = logging.getLogger(__name__)

REDIAL_S = 0.5
#: The pause before the next try grows to this share of the time that a fault has lasted, up to a limit.
_REDIAL_SHARE, _MAX_REDIAL_S = 0.01, 5.0
#: Loading costs more than dialling, and the server's round waits for it.
_RELOAD_SHARE, _MAX_RELOAD_S = 0.5, 60.0


class LoadingError(JouleflError):
    """The device could not load its task or its data. It may later: a file can be half written."""


class Device:
    """One device, which proves its name with the credentials in `folder`.

    Given the folder of an enrolment `token`, it gets its own whenever it has none that the server knows,
    and keeps a file named "connected" beside them while it is, for a container's health check.
    """

    def __init__(self, address: str, folder: Path, token: Path | None = None) -> None:
        self._address, self._folder, self._token = address, folder, token
        self._credentials: Credentials | None = None
        self._joined = self._has_joined = False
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
        """Work for the server until its run ends. Give up once that has been impossible for `wait_s`."""
        lost_s, said = time.monotonic(), deque[str](maxlen=8)
        while True:
            self._joined, pause_s = False, 0.0
            try:
                return self._join(app)
            except StaleCredentialsError:
                if self._token is None:
                    raise
                self._credentials = None
            except (UnreachableError, WrongServiceError, LoadingError) as error:
                if isinstance(error, WrongServiceError) and not self._has_joined:
                    raise  # A mistake in setting up. Once it has worked, it is the network that is wrong.
                reason, share, most_s = str(error), _REDIAL_SHARE, _MAX_REDIAL_S
                if isinstance(error, LoadingError):
                    share, most_s = _RELOAD_SHARE, _MAX_RELOAD_S
                elif self._joined:
                    lost_s = time.monotonic()
                    said.clear()
                away_s = time.monotonic() - lost_s
                if away_s >= wait_s:
                    raise JouleflError(f"{reason}. Gave up after {wait_s:g} s") from None
                if reason not in said:  # A server that has come up may turn us away for another reason.
                    log.warning("Will keep trying: %s", reason)
                    said.append(reason)
                pause_s = min(share * away_s, most_s, wait_s - away_s)
            finally:
                self._mark_connected(False)
            time.sleep(max(pause_s, REDIAL_S))

    def _join(self, app: ClientApp) -> None:
        """Serve one connection. It returns only if the run is over."""
        if self._credentials is None and self._token:
            enrol(self._address, self._token, self._folder)
            self._credentials = load_credentials(self._folder)
        assert self._credentials
        outbox: SimpleQueue[bytes] = SimpleQueue()
        with dial(self._address, self._credentials) as channel:
            stream = flower_compat.open_stream(channel, iter(outbox.get, b""))
            try:
                if "joulefl-name" in dict(stream.initial_metadata() or ()):
                    self._joined = self._has_joined = True
                    self._mark_connected(True)
                    log.info("Joined %s as %s", self._address, self._credentials.name)
                _work(app, stream, outbox)
            except grpc.RpcError as error:
                if not self._joined:
                    probe(self._address, self._credentials, SERVER)  # It says why, if the route is at fault.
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
    """Return the app's reply, or why it failed. Raise `LoadingError` if joining may succeed later."""
    try:
        return app(instruction, context)
    except Exception as error:
        is_joining = instruction.metadata.message_type == MessageType.QUERY
        if is_joining and (isinstance(error, PluginError) or not isinstance(error, InputError)):
            # Hang up, since the server would take a reply with this error as final.
            raise LoadingError(f"cannot load the task: {str(error) or type(error).__name__}") from error
        # A device that cannot join gets the reason back as its refusal, and prints it then.
        if not is_joining:
            log.error("Could not answer the server: %s", error, exc_info=not isinstance(error, JouleflError))
        return Message(Error(0, _public_reason(error)[:400]), reply_to=instruction)


def _public_reason(error: Exception) -> str:
    """Return what the server may hear of an error. A text that is not ours can quote the device's data."""
    if isinstance(error, PluginError):
        return error.public
    return str(error) if isinstance(error, JouleflError) else type(error).__name__
