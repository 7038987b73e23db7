"""The certificate authority of one deployment, and its register of who is admitted."""

import ipaddress
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, TypedDict

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.x509.oid import ExtendedKeyUsageOID
from filelock import FileLock

from joulefl.core.credentials import AUTHORITY_FILE, new_key, write_private
from joulefl.core.errors import InputError

AUTHORITY_KEY_FILE, REGISTER_FILE = "ca-key.pem", "admitted.json"

# A Raspberry Pi may boot with any date, so certificates hold for all time, and the register ends them.
_FIRST_DAY, _LAST_DAY = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


class Entry(TypedDict):
    """What the register holds for one name."""

    fingerprint: str | None
    """The SHA-256 of the one certificate that proves the name. None once the name is revoked."""
    enrolled: bool
    """Whether it was given out for the enrolment token, and so may be given out again."""


class Authority:
    """The authority whose key and register are in the server's folder of credentials."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def create(cls, folder: Path) -> "Authority":
        """Make a new authority, with nobody admitted."""
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        key, key_pem = new_key()
        name = _subject(f"joulefl authority {x509.random_serial_number():x}")
        signs_certificates = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
        certificate = (
            _certificate(name, name, key.public_key(), authority=True)
            .add_extension(signs_certificates, critical=True)
            .sign(key, hashes.SHA256())
        )
        write_private(folder / REGISTER_FILE, b"{}")
        write_private(folder / AUTHORITY_KEY_FILE, key_pem)
        write_private(folder / AUTHORITY_FILE, certificate.public_bytes(serialization.Encoding.PEM))
        return cls(folder)

    @property
    def certificate(self) -> bytes:
        return (self.folder / AUTHORITY_FILE).read_bytes()

    def sign(self, name: str, public_key: Any, hosts: Sequence[str] = ()) -> bytes:
        """Return a certificate for `name`. Only one with `hosts` can stand behind a listening port."""
        issuer = x509.load_pem_x509_certificate(self.certificate).subject
        key: Any = serialization.load_pem_private_key((self.folder / AUTHORITY_KEY_FILE).read_bytes(), None)
        builder = _certificate(_subject(name), issuer, public_key, authority=False).add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key()), critical=False
        )
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH]
        if hosts:
            uses.append(ExtendedKeyUsageOID.SERVER_AUTH)
            builder = builder.add_extension(x509.SubjectAlternativeName(map(_host, hosts)), critical=False)
        builder = builder.add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    def register(self) -> dict[str, Entry]:
        """Return the register as it is on disk now."""
        path = self.folder / REGISTER_FILE
        try:
            return _parse_register(path.read_bytes())
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path} is damaged. Restore it, or provision a new folder") from None

    @contextmanager
    def editing(self) -> Iterator[dict[str, Entry]]:
        """Yield the register to be changed, and save it. A running server and `provision` take turns."""
        with FileLock(self.folder / f"{REGISTER_FILE}.lock"):
            register = dict(self.register())
            yield register
            write_private(self.folder / REGISTER_FILE, json.dumps(register, indent=1).encode())


def fingerprint(certificate: bytes) -> str:
    """Return the SHA-256 of a PEM certificate."""
    return x509.load_pem_x509_certificate(certificate).fingerprint(hashes.SHA256()).hex()


@lru_cache(maxsize=1)  # A server reads it several times a round.
def _parse_register(text: bytes) -> dict[str, Entry]:
    entries = json.loads(text).items()
    return {name: Entry(fingerprint=each["fingerprint"], enrolled=each["enrolled"]) for name, each in entries}


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.OID_COMMON_NAME, name)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _certificate(subject: x509.Name, issuer: x509.Name, key: Any, authority: bool) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number(), _FIRST_DAY, _LAST_DAY)
        .add_extension(x509.BasicConstraints(authority, 0 if authority else None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )
