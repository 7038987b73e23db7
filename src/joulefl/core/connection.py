"""gRPC over mutual TLS: listening, dialling, and saying plainly why a connection fails."""

import os

# gRPC reads these once, as it starts. It would log every failed handshake, which `probe` explains better.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# Its own resolver asks DNS alone. The system's also knows mDNS names, such as laptop.local.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import grpc
from cryptography import x509
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from joulefl.core.credentials import CERTIFICATE_FILE, EMULATOR, KEY_FILE, SERVER, Credentials, name_in
from joulefl.core.errors import InputError, JouleflError

#: The largest message that anyone takes from the server or the emulator.
MAX_MESSAGE_BYTES = 2**30
CONNECT_TIMEOUT_S = 10.0
#: The server's two calls beside Flower's stream. Each takes and returns plain bytes.
ADMISSION_SERVICE = "joulefl.Admission"

_PING_EVERY_MS = 10_000
_PORTAL = "Check the port, and that no captive portal or proxy is in the way"
_WRONG_HOST = (62, 64)  # OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH


class UnreachableError(JouleflError):
    """No joulefl service answers at an address. One may later."""


class WrongServiceError(InputError):
    """A joulefl service answers, but not the one that the address and the credentials were meant for."""


def split_address(address: str) -> tuple[str, int]:
    """Return the host and the port of ``HOST:PORT``."""
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.hostname.encode("idna") and parts.port and parts.netloc == address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise InputError(f"{address!r} is not an address: write HOST:PORT, such as localhost:8080 or [::1]:8080")


def listen(
    address: str, credentials: Credentials, *, calls: int, max_request_bytes: int, silence_s: float = 30.0
) -> grpc.Server:
    """Return a server, not yet started, that takes `calls` at once and has the standard health check.

    A peer needs a certificate of our authority, and is dropped once it ignores a ping for `silence_s`.
    """
    host, port = split_address(address)
    options = {
        **_options(max_request_bytes, silence_s),
        "grpc.so_reuseport": 0,  # Or two servers on one port would silently share its devices.
        "grpc.http2.min_ping_interval_without_data_ms": _PING_EVERY_MS // 2,
    }
    server = grpc.server(ThreadPoolExecutor(calls), options=options.items(), maximum_concurrent_rpcs=calls)
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    pair = (credentials.key, credentials.certificate)
    try:
        server.add_secure_port(address, grpc.ssl_server_credentials([pair], credentials.authority, True))
    except RuntimeError:
        raise InputError(
            f"cannot listen on {address}: port {port} is in use, or {host} is not an address of this machine"
        ) from None
    return server


def dial(address: str, credentials: Credentials) -> grpc.Channel:
    """Return a channel that goes straight to `address`, and redials within a second when it is lost."""
    options = {
        **_options(MAX_MESSAGE_BYTES, silence_s=30.0),
        "grpc.enable_http_proxy": 0,
        "grpc.use_local_subchannel_pool": 1,
        "grpc.initial_reconnect_backoff_ms": 100,
        "grpc.max_reconnect_backoff_ms": 1000,
        "grpc.dns_min_time_between_resolutions_ms": 1000,  # A recreated container has a new address.
    }
    secrets = grpc.ssl_channel_credentials(credentials.authority, credentials.key, credentials.certificate)
    return grpc.secure_channel(f"dns:///{address}", secrets, list(options.items()))


def probe(
    address: str, credentials: Credentials, expected: str | None = None, timeout_s: float = CONNECT_TIMEOUT_S
) -> None:
    """Shake hands with `address`, which must prove to be `expected`. gRPC would say only "unavailable".

    Raises `WrongServiceError` or `UnreachableError`. The second also covers whatever answers in the
    service's place, such as a captive portal.
    """
    host, port = split_address(address)
    context = ssl.create_default_context(cadata=credentials.authority.decode())
    context.load_cert_chain(credentials.folder / CERTIFICATE_FILE, credentials.folder / KEY_FILE)
    context.set_alpn_protocols(["h2"])
    try:
        with (
            socket.create_connection((host, port), timeout_s) as plain,
            context.wrap_socket(plain, server_hostname=host) as secure,
        ):
            subject = (secure.getpeercert() or {})["subject"]
    except ssl.SSLCertVerificationError as error:
        if _claimed_name(host, port, timeout_s) not in (SERVER, EMULATOR):
            raise UnreachableError(
                f"{address} shows a certificate that is not joulefl's. {_PORTAL}"
            ) from None
        if error.verify_code in _WRONG_HOST:
            raise WrongServiceError(
                f"the certificate at {address} is for another host, not for {host}. Dial a name that it was "
                f"made for, or run `joulefl provision` again with --host {host} and restart that service"
            ) from None
        raise WrongServiceError(
            f"the credentials in {credentials.folder} do not match the certificate at {address} "
            f"({error.verify_message}). Both must come from the same `joulefl provision` folder"
        ) from None
    except OSError as error:
        if getattr(error, "reason", None) == "WRONG_VERSION_NUMBER":
            raise UnreachableError(f"{address} does not speak TLS. {_PORTAL}") from None
        raise UnreachableError(f"cannot reach {address}: {error.strerror or error}") from None
    if expected and (("commonName", expected),) not in subject:
        raise WrongServiceError(f"{address} is not the {expected}: check the port")


def _claimed_name(host: str, port: int, timeout_s: float) -> str:
    """Return the name in a peer's certificate, unverified. It only chooses which error to raise."""
    try:
        certificate = ssl.get_server_certificate((host, port), timeout=timeout_s)
        return name_in(x509.load_pem_x509_certificate(certificate.encode()))
    except (OSError, ValueError, x509.InvalidVersion):
        return ""


def check_health(address: str, credentials: Credentials) -> None:
    """Raise a `JouleflError` unless the service at `address` says that it is serving."""
    probe(address, credentials)
    with dial(address, credentials) as channel:
        try:
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), CONNECT_TIMEOUT_S)
        except grpc.RpcError as error:
            raise UnreachableError(f"{address} is not serving: {error.details()}") from None


def peer_of(context: grpc.ServicerContext) -> tuple[str, bytes]:
    """Return the name that a caller proved in the TLS handshake, and its certificate."""
    proven = context.auth_context()
    return proven["x509_common_name"][0].decode(), proven["x509_pem_cert"][0]


def _options(max_receive_bytes: int, silence_s: float) -> dict[str, int]:
    silence_ms = min(int(1000 * silence_s), 2**31 - 1)
    return {
        "grpc.max_receive_message_length": max_receive_bytes,
        "grpc.compression_enabled_algorithms_bitset": 1,  # None, so that no message grows once it is in.
        "grpc.keepalive_time_ms": _PING_EVERY_MS,
        "grpc.keepalive_timeout_ms": silence_ms,
        "grpc.http2.ping_timeout_ms": silence_ms,
        "grpc.http2.max_pings_without_data": 0,
    }
