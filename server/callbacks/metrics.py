"""A run as Prometheus metrics. docs/monitoring.md lists them."""

import math
import threading
from collections.abc import Iterable
from typing import Self

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Metric,
    ProcessCollector,
    Summary,
    disable_created_metrics,
    start_http_server,
)

from joulefl.core.connection import split_address
from joulefl.core.errors import InputError
from joulefl.core.metric import MSD
from joulefl.server.callbacks.base import Callback, Status
from joulefl.server.runs import record as records
from joulefl.server.runs.record import DeviceWork, Round

#: The first devices and queues, up to these numbers, get series of their own.
MAX_DEVICES, MAX_QUEUES = 100, 32
#: The label under which counters add up the remaining devices. No device's name has a bracket.
OTHERS = "(others)"
FAILURES = ("timeout", "error", "malformed", "non-finite", "outage")


def energy_by_component(record: Round) -> dict[str, float]:
    """Split a round's `energy_j`."""
    devices_j = sum(device.energy_j for device in record.devices)
    compute_j = sum(device.compute_energy_j for device in record.devices)
    return {
        "compute": compute_j,
        "radio": max(devices_j - compute_j, 0.0),
        "server": record.server.energy_j,
        "idle": record.idle_energy_j,
        "ris": record.ris_energy_j,
    }


class _Series:
    """The metrics of one run. Counters start at 0 with the process; `run_*` gauges survive a resume."""

    def __init__(self, status: Status) -> None:
        self.registry, self.status = CollectorRegistry(), status
        scenario, gauge, counter = status.scenario, self._gauge, self._counter

        info = gauge("run_info", "The policy and the codec.", "policy", "codec")
        info.labels(scenario.policy.name, scenario.codec.name).set(1)
        self.finished = gauge("run_finished", "1 once the run has ended and its folder is written.")
        gauge("run_reached", "1 once the target was met.").set_function(lambda: self.status.totals.reached)
        gauge("run_rounds", "Rounds of the whole run.").set_function(lambda: self.status.totals.rounds)
        gauge("run_time_seconds", "Modelled time of the whole run.").set_function(
            lambda: self.status.totals.time_s
        )
        gauge("run_energy_joules", "Modelled energy of the whole run.").set_function(
            lambda: self.status.totals.energy_j
        )
        self._progress = gauge(
            "last_progress_timestamp_seconds", "When the server started or last ended a round."
        )
        self._progress.set_to_current_time()

        self._rounds = counter("rounds", "Rounds played.")
        self._time = counter("modelled_seconds", "Modelled time. Divide joules by it to get watts.")
        self._energy = counter("energy_joules", "Modelled energy, without validation.", "component")
        self._validation = counter("validation_energy_joules", "Modelled energy of the policy's estimates.")
        self._power = gauge("power_watts", "The last round's joules over its modelled seconds.", "component")
        self._queue = gauge("queue_backlog", "The policy's virtual queues.", "queue")
        self._latency = gauge("round_latency_seconds", "The last round's length.")
        self._latencies = Summary(
            "joulefl_latency_seconds", "Rounds in which a device worked.", registry=self.registry
        )
        self._limit = gauge("latency_limit_seconds", "The limit on the mean latency.")
        self._server_clock = gauge("server_clock_hertz", "The server's clock in the last round.")
        self._failures = counter("failures", "Gradients that were dropped.", "reason")
        for reason in FAILURES:
            self._failures.labels(reason)

        name, unit = ("msd", "decibels") if status.metric == MSD else ("accuracy", "ratio")
        self._metric = gauge(f"{name}_{unit}", "The task's metric when it was last measured.", "data")
        self._target = gauge(f"{name}_target_{unit}", "The metric's target.")
        self._target.set(status.metric.target(status.targets) or math.nan)
        self._limit.set(status.targets.latency_s)

        self._chosen = counter("device_rounds", "Rounds in which the device was chosen.", "device")
        self._gradients = counter("device_gradients", "Its gradients that reached the model.", "device")
        self._device_energy = counter(
            "device_energy_joules", "Its energy, modelled or measured.", "device", "source"
        )
        self._bytes = counter("device_transferred_bytes", "Its payloads.", "device", "direction")
        self._gain = gauge("device_gain_ratio", "Its channel's power gain when it last worked.", "device")
        self._decided = {
            key: gauge(f"device_{name}", f"{what} in the last round, or 0 if it was not chosen.", "device")
            for key, name, what in (
                ("bits", "bitwidth", "Its bits a weight"),
                ("batch", "batch_samples", "Its batch"),
                ("freq_hz", "clock_hertz", "Its clock"),
            )
        }
        names = scenario.devices.all_names
        self._named = dict.fromkeys(names[:MAX_DEVICES])
        connected = gauge("device_connected", "1 while the device is connected.", "device")
        for index, device in enumerate(self._named):
            connected.labels(device).set_function(lambda i=index: self.status.connected[i])  # type: ignore[misc]
        for device in [*self._named, OTHERS][: len(names)]:
            self._chosen.labels(device)
            self._gradients.labels(device)
            self._device_energy.labels(device, "modelled")

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, namespace="joulefl", registry=self.registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, namespace="joulefl", registry=self.registry)

    def add_round(self, record: Round) -> None:
        latency_s = record.latency_s
        self._progress.set_to_current_time()
        self._rounds.inc()
        self._time.inc(latency_s)
        self._validation.inc(record.validation_energy_j)
        for component, energy_j in energy_by_component(record).items():
            self._energy.labels(component).inc(energy_j)
            self._power.labels(component).set(energy_j / latency_s if latency_s else 0.0)
        for queue, backlog in list(record.queues.items())[:MAX_QUEUES]:
            self._queue.labels(queue).set(backlog or 0.0)
        self._latency.set(latency_s)
        if record.devices:
            self._latencies.observe(latency_s)
        self._limit.set(record.latency_limit_s)
        self._server_clock.set(record.server.freq_hz)
        self._target.set(math.nan if record.target is None else record.target)
        self.set_metric("test", record.score)
        self.set_metric("validation", record.estimate)

        worked = {device.name: device for device in record.devices}
        for key, gauge in self._decided.items():
            for name in self._named:
                gauge.labels(name).set(getattr(worked[name], key) if name in worked else 0)
        for device in record.devices:
            self._add_work(device)

    def set_metric(self, data: str, value: float | None) -> None:
        if value is not None:
            self._metric.labels(data).set(value)

    def _add_work(self, device: DeviceWork) -> None:
        name = device.name if device.name in self._named else OTHERS
        if name != OTHERS:
            self._gain.labels(name).set(device.gain)
        self._chosen.labels(name).inc()
        if device.failure:
            self._failures.labels(device.failure).inc()
        else:
            self._gradients.labels(name).inc()
        self._bytes.labels(name, "up").inc(device.payload_bits / 8)
        self._bytes.labels(name, "down").inc(device.downlink_bits / 8)
        self._device_energy.labels(name, "modelled").inc(device.energy_j)
        if (measured_j := (device.measured or {}).get("energy_j", -1.0)) >= 0:
            self._device_energy.labels(name, "measured").inc(measured_j)


class Metrics(Callback):
    """Serves a run's metrics at ``http://address/metrics``, from now until it is closed."""

    def __init__(self, address: str) -> None:
        host, port = split_address(address)
        disable_created_metrics()
        self._series: _Series | None = None
        self._lock = threading.Lock()  # A scrape sees whole rounds, so that joules over seconds is exact.
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        try:
            self._server, _ = start_http_server(port, host, registry)
        except OSError as error:
            raise InputError(f"cannot serve metrics on {address}: {error.strerror}") from None

    def collect(self) -> Iterable[Metric]:
        """Answer a scrape."""
        with self._lock:
            return list(self._series.registry.collect()) if self._series else []

    def start(self, status: Status) -> None:
        self._series = _Series(status)

    def after_round(self, status: Status, record: Round) -> None:
        assert self._series is not None
        with self._lock:
            self._series.status = status
            self._series.add_round(record)

    def end(self, status: Status, summary: records.Summary) -> None:
        assert self._series is not None
        self._series.set_metric("test", summary[status.metric.summary_key])
        self._series.finished.set(1)

    def close(self) -> None:
        """Free the port."""
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
