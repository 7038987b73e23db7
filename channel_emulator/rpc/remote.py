"""The emulator's service, behind the same interface as the one in this process."""

import logging
import time
from itertools import count
from typing import Any

import grpc

from joulefl.channel_emulator.rpc import emulator_pb2 as pb
from joulefl.channel_emulator.rpc import wire
from joulefl.core.connection import UnreachableError, dial, probe, split_address
from joulefl.core.credentials import EMULATOR, Credentials
from joulefl.core.errors import InputError, JouleflError
from joulefl.core.records import Bill, Channel, Work
from joulefl.core.scenario import Scenario

log = logging.getLogger(__name__)

#: Failures that may pass, so that the call is worth repeating.
_TRANSIENT = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
)


class RemoteEmulator:
    """The `Emulator` at an address. It is stateless, so a call is repeated for up to `run.join_timeout_s`."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        self._address, self._credentials = address, credentials
        split_address(address)  # Refuses a malformed one.
        self._channel = dial(address, credentials)
        self._scenario: Scenario | None = None
        self._described = pb.Scenario()

    def channel(self, scenario: Scenario, round_number: int, time_s: float) -> Channel:
        request = pb.ChannelRequest(scenario=self._describe(scenario), round=round_number, time_s=time_s)
        return wire.channel_from(pb.Channel.FromString(self._call("GetChannel", request, scenario)))

    def charge(self, scenario: Scenario, work: Work) -> Bill:
        request = pb.ChargeRequest(scenario=self._describe(scenario), work=wire.record_fields(work))
        return wire.record_from(Bill, pb.Bill.FromString(self._call("Charge", request, scenario)))

    def close(self) -> None:
        self._channel.close()

    def _describe(self, scenario: Scenario) -> pb.Scenario:
        if scenario is not self._scenario:
            settings = scenario.model_dump_json(exclude_none=True)
            self._described = pb.Scenario(settings_json=settings, trace_sha256=wire.trace_sha256(scenario))
            self._scenario = scenario
        return self._described

    def _call(self, method: str, request: Any, scenario: Scenario) -> bytes:
        call = self._channel.unary_unary(f"/{wire.SERVICE}/{method}")
        timeout_s, began_s = scenario.run.join_timeout_s, time.monotonic()
        attempt_s = min(timeout_s or 60, 60)
        for attempt in count():
            try:  # The first try fails at once, so that we can say why. gRPC then waits for the emulator.
                return bytes(call(request.SerializeToString(), attempt_s, wait_for_ready=attempt > 0))
            except grpc.RpcError as error:
                code, reason = error.code(), error.details()
            if code == grpc.StatusCode.INVALID_ARGUMENT:
                raise InputError(f"the emulator at {self._address} refused this run: {reason}")
            try:
                probe(self._address, self._credentials, EMULATOR)
            except UnreachableError as error:
                reason = str(error)
            if code not in _TRANSIENT:
                raise JouleflError(f"the emulator at {self._address} failed: {reason}")
            if timeout_s and time.monotonic() - began_s > timeout_s:
                break
            if not attempt:
                log.warning("Waiting for the emulator: %s", reason)
        raise JouleflError(f"no emulator for {timeout_s:g} s (run.join_timeout_s): {reason}")
