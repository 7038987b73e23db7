"""Getting admitted: checking a device's credentials with the server, and enrolling for new ones."""

from pathlib import Path

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from joulefl.core.connection import ADMISSION_SERVICE, CONNECT_TIMEOUT_S, UnreachableError, dial, probe
from joulefl.core.credentials import SERVER, TOKEN, Credentials, load_credentials, new_key, save_credentials
from joulefl.core.errors import InputError, JouleflError

_FINAL = (
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.ALREADY_EXISTS,
    grpc.StatusCode.FAILED_PRECONDITION,
)


class StaleCredentialsError(InputError):
    """The server does not know these credentials, though it might enrol their holder anew."""


def check_server(address: str, credentials: Path, timeout_s: float = CONNECT_TIMEOUT_S) -> str:
    """Return the name under which the server would admit a device, without joining or disturbing the run.

    Raises a `JouleflError` that says what is wrong with the route or the credentials.
    """
    return _call("Check", b"", address, load_credentials(credentials, "device"), timeout_s).decode()


def enrol(address: str, token_folder: Path, folder: Path) -> None:
    """Make a key in `folder`, and have the server certify it under a free name. The key is never sent."""
    token = load_credentials(token_folder, TOKEN)
    key, key_pem = new_key()
    request = x509.CertificateSigningRequestBuilder(x509.Name([])).sign(key, hashes.SHA256())
    certificate = _call("Enrol", request.public_bytes(serialization.Encoding.PEM), address, token)
    save_credentials(folder, token.authority, certificate, key_pem)


def explain(error: grpc.RpcError, address: str) -> JouleflError:
    """Return a failed call as an `InputError` if the server refused us, else as an `UnreachableError`."""
    refusal = f"the server at {address} refused this device: {error.details()}"
    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
        return StaleCredentialsError(refusal)
    if error.code() in _FINAL:
        return InputError(refusal)
    return UnreachableError(f"no connection to {address}: {error.details()}")


def _call(
    method: str, request: bytes, address: str, credentials: Credentials, timeout_s: float = CONNECT_TIMEOUT_S
) -> bytes:
    probe(address, credentials, SERVER, timeout_s)
    with dial(address, credentials) as channel:
        try:
            return bytes(channel.unary_unary(f"/{ADMISSION_SERVICE}/{method}")(request, timeout_s))
        except grpc.RpcError as error:
            raise explain(error, address) from None
