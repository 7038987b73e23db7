"""A run as Prometheus metrics. docs/monitoring.md lists them."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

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
from joulefl.server.callbacks import base as hooks

if TYPE_CHECKING:
    from joulefl.server.strategy import JouleStrategy

#: The first devices and queues, up to these numbers, get series of their own.
MAX_DEVICES, MAX_QUEUES = 100, 32
#: The label under which counters add up the remaining devices. No device's name has a bracket.
OTHERS = "(others)"
FAILURES = ("timeout", "error", "malformed", "non-finite", "outage")


def energy_by_component(line: hooks.Line) -> dict[str, float]:
    """Split a round's `energy_j`."""
    devices_j = sum(device["energy_j"] for device in line["devices"])
    compute_j = sum(device["compute_energy_j"] for device in line["devices"])
    return {
        "compute": compute_j,
        "radio": max(devices_j - compute_j, 0.0),
        "server": line["server"]["energy_j"],
        "idle": line["idle_energy_j"],
        "ris": line["ris_energy_j"],
    }


class _Series:
    """The metrics of one run. Counters start at 0 with the process; `run_*` gauges survive a resume."""

    def __init__(self, strategy: JouleStrategy) -> None:
        self.registry = CollectorRegistry()
        scenario, gauge, counter = strategy.scenario, self._gauge, self._counter

        info = gauge("run_info", "The policy and the codec.", "policy", "codec")
        info.labels(scenario.policy.name, scenario.codec.name).set(1)
        self.finished = gauge("run_finished", "1 once the run has ended and its folder is written.")
        gauge("run_reached", "1 once the target was met.").set_function(lambda: strategy.totals.reached)
        gauge("run_rounds", "Rounds of the whole run.").set_function(lambda: strategy.totals.rounds)
        gauge("run_time_seconds", "Modelled time of the whole run.").set_function(
            lambda: strategy.totals.time_s
        )
        gauge("run_energy_joules", "Modelled energy of the whole run.").set_function(
            lambda: strategy.totals.energy_j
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

        self._metric_name = strategy.trainer.metric_name
        name, unit = ("msd", "decibels") if self._metric_name == "msd_db" else ("accuracy", "ratio")
        self._metric = gauge(f"{name}_{unit}", "The task's metric when it was last measured.", "data")
        self._target = gauge(f"{name}_target_{unit}", "The metric's target.")
        self._target.set(getattr(strategy.targets, self._metric_name))
        self._limit.set(strategy.targets.latency_s)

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
            connected.labels(device).set_function(lambda i=index: i in strategy.roster.nodes)  # type: ignore[misc]
        for device in [*self._named, OTHERS][: len(names)]:
            self._chosen.labels(device)
            self._gradients.labels(device)
            self._device_energy.labels(device, "modelled")

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, namespace="joulefl", registry=self.registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, namespace="joulefl", registry=self.registry)

    def add_round(self, line: hooks.Line) -> None:
        latency_s = line["latency_s"]
        self._progress.set_to_current_time()
        self._rounds.inc()
        self._time.inc(latency_s)
        self._validation.inc(line["validation_energy_j"])
        for component, energy_j in energy_by_component(line).items():
            self._energy.labels(component).inc(energy_j)
            self._power.labels(component).set(energy_j / latency_s if latency_s else 0.0)
        for queue, backlog in list(line["queues"].items())[:MAX_QUEUES]:
            self._queue.labels(queue).set(backlog)
        self._latency.set(latency_s)
        if line["devices"]:
            self._latencies.observe(latency_s)
        self._limit.set(line["latency_limit_s"])
        self._server_clock.set(line["server"]["freq_hz"])
        self._target.set(line["target"])
        self.set_metric("test", line[self._metric_name])
        self.set_metric("validation", line["estimate"])

        worked = {device["name"]: device for device in line["devices"]}
        for key, gauge in self._decided.items():
            for name in self._named:
                gauge.labels(name).set(worked[name][key] if name in worked else 0)
        for device in line["devices"]:
            self._add_work(device)

    def set_metric(self, data: str, value: float | None) -> None:
        if value is not None:
            self._metric.labels(data).set(value)

    def _add_work(self, device: dict[str, Any]) -> None:
        name = device["name"] if device["name"] in self._named else OTHERS
        if name != OTHERS:
            self._gain.labels(name).set(device["gain"])
        self._chosen.labels(name).inc()
        if "failure" in device:
            self._failures.labels(device["failure"]).inc()
        else:
            self._gradients.labels(name).inc()
        self._bytes.labels(name, "up").inc(device["payload_bits"] / 8)
        self._bytes.labels(name, "down").inc(device["downlink_bits"] / 8)
        self._device_energy.labels(name, "modelled").inc(device["energy_j"])
        if (measured_j := device.get("measured", {}).get("energy_j", -1.0)) >= 0:
            self._device_energy.labels(name, "measured").inc(measured_j)


class Metrics(hooks.Hook):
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

    def start(self, strategy: JouleStrategy) -> None:
        self._series = _Series(strategy)

    def after_round(self, strategy: JouleStrategy, line: hooks.Line) -> None:
        assert self._series is not None
        with self._lock:
            self._series.add_round(line)

    def end(self, strategy: JouleStrategy, summary: hooks.Summary) -> None:
        assert self._series is not None
        self._series.set_metric("test", summary.get("test_accuracy", summary.get("msd_db")))
        self._series.finished.set(1)

    def close(self) -> None:
        """Free the port."""
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
