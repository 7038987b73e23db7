from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Scenario(_message.Message):
    __slots__ = ("settings_json", "trace_sha256")
    SETTINGS_JSON_FIELD_NUMBER: _ClassVar[int]
    TRACE_SHA256_FIELD_NUMBER: _ClassVar[int]
    settings_json: str
    trace_sha256: bytes
    def __init__(self, settings_json: _Optional[str] = ..., trace_sha256: _Optional[bytes] = ...) -> None: ...

class ChannelRequest(_message.Message):
    __slots__ = ("scenario", "round", "time_s")
    SCENARIO_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    TIME_S_FIELD_NUMBER: _ClassVar[int]
    scenario: Scenario
    round: int
    time_s: float
    def __init__(self, scenario: _Optional[_Union[Scenario, _Mapping]] = ..., round: _Optional[int] = ..., time_s: _Optional[float] = ...) -> None: ...

class Links(_message.Message):
    __slots__ = ("direct", "cascade")
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    CASCADE_FIELD_NUMBER: _ClassVar[int]
    direct: bytes
    cascade: bytes
    def __init__(self, direct: _Optional[bytes] = ..., cascade: _Optional[bytes] = ...) -> None: ...

class Channel(_message.Message):
    __slots__ = ("online", "actual", "estimate")
    ONLINE_FIELD_NUMBER: _ClassVar[int]
    ACTUAL_FIELD_NUMBER: _ClassVar[int]
    ESTIMATE_FIELD_NUMBER: _ClassVar[int]
    online: _containers.RepeatedScalarFieldContainer[bool]
    actual: Links
    estimate: Links
    def __init__(self, online: _Optional[_Iterable[bool]] = ..., actual: _Optional[_Union[Links, _Mapping]] = ..., estimate: _Optional[_Union[Links, _Mapping]] = ...) -> None: ...

class Decision(_message.Message):
    __slots__ = ("devices", "bits", "batch", "freq_hz", "bandwidth_hz", "rate_bps", "weight", "server_freq_hz")
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    BITS_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    FREQ_HZ_FIELD_NUMBER: _ClassVar[int]
    BANDWIDTH_HZ_FIELD_NUMBER: _ClassVar[int]
    RATE_BPS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    SERVER_FREQ_HZ_FIELD_NUMBER: _ClassVar[int]
    devices: _containers.RepeatedScalarFieldContainer[int]
    bits: _containers.RepeatedScalarFieldContainer[float]
    batch: _containers.RepeatedScalarFieldContainer[int]
    freq_hz: _containers.RepeatedScalarFieldContainer[float]
    bandwidth_hz: _containers.RepeatedScalarFieldContainer[float]
    rate_bps: _containers.RepeatedScalarFieldContainer[float]
    weight: _containers.RepeatedScalarFieldContainer[float]
    server_freq_hz: float
    def __init__(self, devices: _Optional[_Iterable[int]] = ..., bits: _Optional[_Iterable[float]] = ..., batch: _Optional[_Iterable[int]] = ..., freq_hz: _Optional[_Iterable[float]] = ..., bandwidth_hz: _Optional[_Iterable[float]] = ..., rate_bps: _Optional[_Iterable[float]] = ..., weight: _Optional[_Iterable[float]] = ..., server_freq_hz: _Optional[float] = ...) -> None: ...

class Work(_message.Message):
    __slots__ = ("decision", "gain", "cycles", "payload_bits", "downlink_s", "server_cycles", "ris_elements_on", "latency_limit_s", "round_trip_s", "sharing")
    DECISION_FIELD_NUMBER: _ClassVar[int]
    GAIN_FIELD_NUMBER: _ClassVar[int]
    CYCLES_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BITS_FIELD_NUMBER: _ClassVar[int]
    DOWNLINK_S_FIELD_NUMBER: _ClassVar[int]
    SERVER_CYCLES_FIELD_NUMBER: _ClassVar[int]
    RIS_ELEMENTS_ON_FIELD_NUMBER: _ClassVar[int]
    LATENCY_LIMIT_S_FIELD_NUMBER: _ClassVar[int]
    ROUND_TRIP_S_FIELD_NUMBER: _ClassVar[int]
    SHARING_FIELD_NUMBER: _ClassVar[int]
    decision: Decision
    gain: _containers.RepeatedScalarFieldContainer[float]
    cycles: _containers.RepeatedScalarFieldContainer[float]
    payload_bits: _containers.RepeatedScalarFieldContainer[float]
    downlink_s: _containers.RepeatedScalarFieldContainer[float]
    server_cycles: float
    ris_elements_on: int
    latency_limit_s: float
    round_trip_s: _containers.RepeatedScalarFieldContainer[float]
    sharing: float
    def __init__(self, decision: _Optional[_Union[Decision, _Mapping]] = ..., gain: _Optional[_Iterable[float]] = ..., cycles: _Optional[_Iterable[float]] = ..., payload_bits: _Optional[_Iterable[float]] = ..., downlink_s: _Optional[_Iterable[float]] = ..., server_cycles: _Optional[float] = ..., ris_elements_on: _Optional[int] = ..., latency_limit_s: _Optional[float] = ..., round_trip_s: _Optional[_Iterable[float]] = ..., sharing: _Optional[float] = ...) -> None: ...

class ChargeRequest(_message.Message):
    __slots__ = ("scenario", "work")
    SCENARIO_FIELD_NUMBER: _ClassVar[int]
    WORK_FIELD_NUMBER: _ClassVar[int]
    scenario: Scenario
    work: Work
    def __init__(self, scenario: _Optional[_Union[Scenario, _Mapping]] = ..., work: _Optional[_Union[Work, _Mapping]] = ...) -> None: ...

class Bill(_message.Message):
    __slots__ = ("latency_s", "tx_power_w", "compute_energy_j", "uplink_energy_j", "downlink_energy_j", "access_point_energy_j", "server_energy_j", "idle_energy_j", "ris_energy_j")
    LATENCY_S_FIELD_NUMBER: _ClassVar[int]
    TX_POWER_W_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_ENERGY_J_FIELD_NUMBER: _ClassVar[int]
    UPLINK_ENERGY_J_FIELD_NUMBER: _ClassVar[int]
    DOWNLINK_ENERGY_J_FIELD_NUMBER: _ClassVar[int]
    ACCESS_POINT_ENERGY_J_FIELD_NUMBER: _ClassVar[int]
    SERVER_ENERGY_J_FIELD_NUMBER: _ClassVar[int]
    IDLE_ENERGY_J_FIELD_NUMBER: _ClassVar[int]
    RIS_ENERGY_J_FIELD_NUMBER: _ClassVar[int]
    latency_s: float
    tx_power_w: _containers.RepeatedScalarFieldContainer[float]
    compute_energy_j: _containers.RepeatedScalarFieldContainer[float]
    uplink_energy_j: _containers.RepeatedScalarFieldContainer[float]
    downlink_energy_j: _containers.RepeatedScalarFieldContainer[float]
    access_point_energy_j: float
    server_energy_j: float
    idle_energy_j: float
    ris_energy_j: float
    def __init__(self, latency_s: _Optional[float] = ..., tx_power_w: _Optional[_Iterable[float]] = ..., compute_energy_j: _Optional[_Iterable[float]] = ..., uplink_energy_j: _Optional[_Iterable[float]] = ..., downlink_energy_j: _Optional[_Iterable[float]] = ..., access_point_energy_j: _Optional[float] = ..., server_energy_j: _Optional[float] = ..., idle_energy_j: _Optional[float] = ..., ris_energy_j: _Optional[float] = ...) -> None: ...
