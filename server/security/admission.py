"""Who may join: the server's check of each certificate, and enrolment with the token."""

import logging
import time
from collections.abc import Callable, Sequence

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm

from joulefl.core.connection import ADMISSION_SERVICE, peer_of
from joulefl.core.credentials import TOKEN
from joulefl.server.security.authority import Authority, Entry, fingerprint

log = logging.getLogger(__name__)

#: How long an enrolled device may be away before a newcomer with the token can take its name.
NAME_KEPT_S = 5.0

Refusal = tuple[grpc.StatusCode, str]


class Admission:
    """Holds each caller's certificate against the register and the scenario's names."""

    def __init__(self, authority: Authority, names: Sequence[str], is_connected: Callable[[str], bool]):
        self.authority = authority
        self._is_connected = is_connected
        self._last_seen_s = dict.fromkeys(names, time.monotonic())

    def handler(self) -> grpc.GenericRpcHandler:
        """Return the calls Check (nothing → the caller's name) and Enrol (signing request → certificate)."""
        return grpc.method_handlers_generic_handler(
            ADMISSION_SERVICE,
            {
                "Check": grpc.unary_unary_rpc_method_handler(lambda _, call: self.admit(call)[0].encode()),
                "Enrol": grpc.unary_unary_rpc_method_handler(self._enrol),
            },
        )

    def admit(self, context: grpc.ServicerContext) -> tuple[str, str]:
        """Return the calling device's name and fingerprint, or end its call with the reason."""
        name, certificate = peer_of(context)
        proof = fingerprint(certificate)
        if refusal := self.refusal(name, proof, self.authority.register()):
            log.warning("Refused a connection: %s", refusal[1])
            context.abort(*refusal)
        self.saw(name)
        return name, proof

    def refusal(self, name: str, proof: str, register: dict[str, Entry]) -> Refusal | None:
        """Return why a certificate is not admitted. After UNAUTHENTICATED, enrolling again may help."""
        entry = register.get(name)
        if entry and entry["fingerprint"] is None:
            return grpc.StatusCode.PERMISSION_DENIED, f"the credentials of {name} have been revoked"
        if name not in self._last_seen_s:
            return grpc.StatusCode.UNAUTHENTICATED, f"the server's scenario has no device named {name}"
        if not entry:
            return grpc.StatusCode.UNAUTHENTICATED, f"the server's credentials folder does not list {name}"
        if entry["fingerprint"] != proof:
            return grpc.StatusCode.UNAUTHENTICATED, f"the credentials of {name} were replaced by newer ones"
        return None

    def saw(self, name: str) -> None:
        """Keep a device's name for it for `NAME_KEPT_S` from now."""
        self._last_seen_s[name] = time.monotonic()

    def _enrol(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        token = self.authority.register().get(TOKEN)
        if not token or token["fingerprint"] != fingerprint(peer_of(context)[1]):
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "this is not the current enrolment token")
        try:
            signing_request = x509.load_pem_x509_csr(request)
            key = signing_request.public_key() if signing_request.is_signature_valid else None
        except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
            key = None
        if key is None:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "not a certificate signing request")
        with self.authority.editing() as register:
            name = self._free_name(register)
            if name is None:
                context.abort(grpc.StatusCode.UNAVAILABLE, "every device name in the scenario is taken")
                raise AssertionError("abort does not return")
            certificate = self.authority.sign(name, key)
            register[name] = Entry(fingerprint=fingerprint(certificate), enrolled=True)
            self.saw(name)
        log.info("Enrolled %s", name)
        return certificate

    def _free_name(self, register: dict[str, Entry]) -> str | None:
        """Return a name that nobody has had, or else that of an enrolled device that is gone."""
        cutoff_s = time.monotonic() - NAME_KEPT_S
        unused = (name for name in self._last_seen_s if name not in register)
        abandoned = (
            name
            for name, seen_s in self._last_seen_s.items()
            if register[name]["enrolled"] and seen_s < cutoff_s and not self._is_connected(name)
        )
        return next(unused, None) or next(abandoned, None)
