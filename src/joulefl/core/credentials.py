"""A folder of credentials: the authority that it trusts, its own certificate, and its key."""

from dataclasses import dataclass, field
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes

from joulefl.core.errors import InputError
from joulefl.core.files import write_atomically

AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE = "ca.pem", "cert.pem", "key.pem"
#: The names of the holders that are not devices. No device's name has a space.
SERVER, EMULATOR, TOKEN = "joulefl server", "joulefl emulator", "joulefl enrolment"

_PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class Credentials:
    """The PEM text of a folder's three files, and the name that they prove."""

    folder: Path
    name: str
    authority: bytes = field(repr=False)
    certificate: bytes = field(repr=False)
    key: bytes = field(repr=False)


def load_credentials(folder: Path, holder: str | None = None) -> Credentials:
    """Read a folder that `joulefl provision` wrote, and check that its files belong together.

    `holder` is whose they must be: `SERVER`, `EMULATOR`, `TOKEN`, or "device" for any device.
    """
    try:
        pems = [(folder / file).read_bytes() for file in (AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE)]
    except OSError as error:
        raise InputError(
            f"{error.filename}: {error.strerror}. Credentials are a folder that `joulefl provision` "
            "writes: DIR/server, DIR/emulator, DIR/enrolment or DIR/devices/NAME"
        ) from None
    try:
        authority, certificate = map(x509.load_pem_x509_certificate, pems[:2])
        certificate.verify_directly_issued_by(authority)
        key = serialization.load_pem_private_key(pems[2], None)
        intact = key.public_key() == certificate.public_key()
    except (ValueError, TypeError, InvalidSignature):
        intact = False
    if not intact:
        raise InputError(
            f"{folder}: these credentials are damaged, or their files come from different folders. "
            "Copy the folder again"
        )
    name = name_in(certificate)
    if holder not in (None, name if " " in name else "device"):
        raise InputError(f"{folder}: these are the credentials of {name}, not of a {holder}")
    # Written anew, since gRPC cannot read a file that an editor has given a byte-order mark.
    return Credentials(
        folder, name, authority.public_bytes(_PEM), certificate.public_bytes(_PEM), _key_pem(key)
    )


def save_credentials(folder: Path, authority: bytes, certificate: bytes, key: bytes) -> None:
    """Write a folder of credentials that only its owner can read."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder / CERTIFICATE_FILE).unlink(missing_ok=True)  # Written last: a folder that has it is whole.
    for file, content in ((AUTHORITY_FILE, authority), (KEY_FILE, key), (CERTIFICATE_FILE, certificate)):
        write_private(folder / file, content)


def write_private(path: Path, content: bytes) -> None:
    """Replace a file in one step with one that only its owner can read."""
    write_atomically(path, content, mode=0o600)


def new_key() -> tuple[ec.EllipticCurvePrivateKey, bytes]:
    """Return a new P-256 key, and its PEM text."""
    key = ec.generate_private_key(ec.SECP256R1())
    return key, _key_pem(key)


def name_in(certificate: x509.Certificate) -> str:
    """Return the name of a certificate's holder."""
    return "".join(
        str(part.value) for part in certificate.subject.get_attributes_for_oid(x509.OID_COMMON_NAME)
    )


def _key_pem(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
