"""The emulator as a gRPC service. `emulator.proto` documents its calls."""

import json
import logging
import math
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import PureWindowsPath
from typing import Any

import grpc

from joulefl.channel_emulator.local import LocalEmulator
from joulefl.channel_emulator.rpc import emulator_pb2 as pb
from joulefl.channel_emulator.rpc import wire
from joulefl.core.connection import listen, peer_of
from joulefl.core.credentials import SERVER, Credentials
from joulefl.core.errors import InputError
from joulefl.core.records import Work
from joulefl.core.scenario import Scenario

log = logging.getLogger(__name__)

#: Holds the largest scenario file, as JSON, and a round of the largest fleet.
MAX_REQUEST_BYTES = 32 * 2**20


def start_emulator(scenario: Scenario, address: str, credentials: Credentials) -> grpc.Server:
    """Return the running service. Callers send their settings; `scenario` says which files it may open."""
    service = EmulatorService(scenario)
    server = listen(address, credentials, calls=16, max_request_bytes=MAX_REQUEST_BYTES)
    methods = {
        "GetChannel": _guarded(service.get_channel, pb.ChannelRequest),
        "Charge": _guarded(service.charge, pb.ChargeRequest),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(wire.SERVICE, methods)])
    server.start()
    return server


class EmulatorService:
    """Answers requests with a `LocalEmulator`."""

    def __init__(self, own: Scenario) -> None:
        self._own, self._trace_sha256 = own, wire.trace_sha256(own)
        self._emulator = LocalEmulator()
        self._emulator.channel(own, 1, 0.0)  # A bad trace or plug-in is refused now, not in round 1.
        self._lock = threading.Lock()
        self._scenario = lru_cache(maxsize=1)(self._parse)

    def get_channel(self, request: pb.ChannelRequest) -> pb.Channel:
        if request.round < 1 or not 0 <= request.time_s < math.inf:
            raise InputError("rounds count from 1, and time from 0")
        with self._lock:
            scenario = self._scenario(request.scenario.settings_json, request.scenario.trace_sha256)
            return wire.channel_message(self._emulator.channel(scenario, request.round, request.time_s))

    def charge(self, request: pb.ChargeRequest) -> pb.Bill:
        work = wire.record_from(Work, request.work)
        with self._lock:
            scenario = self._scenario(request.scenario.settings_json, request.scenario.trace_sha256)
            if not all(0 <= device < scenario.devices.count for device in request.work.decision.devices):
                raise InputError("a chosen device is not in the fleet")
            return pb.Bill(**wire.record_fields(self._emulator.charge(scenario, work)))

    def _parse(self, settings_json: str, trace_sha256: bytes) -> Scenario:
        """Return the caller's scenario, with our own files in the place of any that it names."""
        settings = json.loads(settings_json)
        devices = settings.get("devices") if isinstance(settings, dict) else None
        if isinstance(devices, dict) and "profile" in devices:  # Validation would read it.
            raise InputError("send the settings that devices.profile supplies, not the profile")
        scenario = Scenario.model_validate(settings)
        theirs, own = scenario.channel, self._own.channel
        files: dict[str, Any] = {}
        if theirs.trace is not None:
            files["trace"] = _own_path("trace", theirs.trace, own.trace)
            if trace_sha256 and trace_sha256 != self._trace_sha256:
                raise InputError("its channel.trace differs from the server's file of that name")
        if ":" in theirs.model:
            files["model"] = _own_path("model", theirs.model, own.model)
            if theirs.options != own.options:  # A plug-in may take one for a path.
                raise InputError("it was started with other channel.options than the server")
        return scenario.edited("channel", **files)


def _own_path(key: str, theirs: str, own: str | None) -> str:
    """Return our path for a caller's. Two machines keep a file in different folders, under one name."""
    name = PureWindowsPath(theirs).name  # Either kind of slash.
    if own is None or PureWindowsPath(own).name != name:
        raise InputError(
            f"it was not started with channel.{key} = {name}, and opens only the files of its own scenario. "
            "Start it with the same scenario as the server"
        )
    return own


def _guarded(method: Callable[[Any], Any], request_type: Any) -> grpc.RpcMethodHandler:
    """Return a call that answers the server alone, and says what is wrong with a request."""

    def handle(request: Any, context: grpc.ServicerContext) -> Any:
        if peer_of(context)[0] != SERVER:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "only the server may call the emulator")
        try:
            return method(request).SerializeToString()
        except ValueError as error:
            log.warning("Refused a request: %.500s", error)
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:500])

    return grpc.unary_unary_rpc_method_handler(handle, request_type.FromString)
