"""Make and revoke a deployment's credentials."""

import ipaddress
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509

from joulefl.core.credentials import (
    AUTHORITY_FILE,
    CERTIFICATE_FILE,
    EMULATOR,
    SERVER,
    TOKEN,
    new_key,
    save_credentials,
)
from joulefl.core.errors import InputError
from joulefl.server.security.authority import Authority, Entry, fingerprint

log = logging.getLogger(__name__)

LOOPBACK = ("localhost", "127.0.0.1", "::1")


def provision(
    folder: Path,
    names: Sequence[str],
    hosts: Sequence[str] = (),
    *,
    enrol: bool = False,
    add: Sequence[str] = (),
    revoke: Sequence[str] = (),
) -> None:
    """Make whatever `folder` lacks for devices of these `names` that dial these `hosts`, and keep the rest.

    With `enrol`, devices get no folders: they enrol with the token. With `add` or `revoke`, only those
    devices change. A revoked name stays revoked until it is added again.
    """
    hosts = [_checked_host(host) for host in hosts]
    authority = Authority(folder / "server")
    exists = (authority.folder / AUTHORITY_FILE).exists()
    if not exists and (revoke or any(folder.glob(f"**/{CERTIFICATE_FILE}"))):
        raise InputError(f"{folder}: the authority is missing, since server/{AUTHORITY_FILE} is not there")
    for name in add:
        if name not in names:
            raise InputError(f"--add {name}: the scenario has no such device. Put it in devices.names first")
    for name in revoke:
        if name not in authority.register():
            raise InputError(f"--revoke {name}: no device of this name has credentials from {folder}")
    if not exists:
        Authority.create(authority.folder)
    _provision_services(authority, folder, hosts)

    with authority.editing() as register:

        def issue(name: str, home: Path) -> None:
            register[name] = Entry(fingerprint=fingerprint(_issue(authority, name, home)), enrolled=False)

        knew_token = any(register[name]["enrolled"] for name in revoke)
        for name in revoke:
            register[name] = Entry(fingerprint=None, enrolled=False)
            log.info("Revoked %s", name)
        missing = () if enrol or revoke else [name for name in names if name not in register]
        for name in (added := add or missing):
            issue(name, folder / "devices" / name)
        if added:
            log.info("Wrote credentials for %d of the devices in %s", len(added), folder / "devices")
        token = folder / "enrolment"
        if knew_token or (enrol and not (TOKEN in register and (token / CERTIFICATE_FILE).exists())):
            issue(TOKEN, token)
            log.info("Wrote a new enrolment token in %s. No earlier one is valid", token)


def _provision_services(authority: Authority, folder: Path, hosts: Sequence[str]) -> None:
    """Issue the server's and the emulator's certificates, unless they already name every host."""
    known: list[str] = []
    if (current := authority.folder / CERTIFICATE_FILE).exists():
        extensions = x509.load_pem_x509_certificate(current.read_bytes()).extensions
        known = [
            str(host.value) for host in extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        ]
    wanted = list(dict.fromkeys([*known, *hosts])) or list(LOOPBACK)
    for name, home in ((EMULATOR, folder / "emulator"), (SERVER, authority.folder)):
        if wanted != known or not (home / CERTIFICATE_FILE).exists():
            _issue(authority, name, home, wanted)
            log.info("Wrote %s, for %s", home, ", ".join(wanted))


def _issue(authority: Authority, name: str, home: Path, hosts: Sequence[str] = ()) -> bytes:
    key, key_pem = new_key()
    certificate = authority.sign(name, key.public_key(), hosts)
    save_credentials(home, authority.certificate, certificate, key_pem)
    return certificate


def _checked_host(host: str) -> str:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        if re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*", host, re.ASCII):
            return host.lower()
    else:
        if not address.is_unspecified:
            return str(address)
    raise InputError(f"--host {host}: give a name or an IP address that devices will dial, with no port")
