"""The Prometheus series of a run. docs/deploy.md lists them."""

import math
from collections.abc import Mapping
from functools import partial
from heapq import nsmallest
from itertools import islice

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Metric, Summary

from joulefl.core.metric import MSD
from joulefl.server.callbacks.base import Status
from joulefl.server.callbacks.batteries import Batteries
from joulefl.server.runs import record as records
from joulefl.server.runs.record import PARTS, DeviceWork, Round

#: The first devices and queues, up to these numbers, get series of their own.
MAX_DEVICES, MAX_QUEUES = 100, 32
#: The label under which counters add up the remaining devices. No device's name has a bracket.
OTHERS = "(others)"
FAILURES = ("timeout", "error", "malformed", "non-finite", "outage")


class Series:
    """The metrics of one run. Counters start at 0 with the process; `run_*` gauges survive a resume."""

    def __init__(self, status: Status) -> None:
        self.registry, self.status = CollectorRegistry(), status
        self.finished = False
        self._run_totals()
        self._rounds_and_bill()
        self._scores()
        self._devices()

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, namespace="joulefl", registry=self.registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, namespace="joulefl", registry=self.registry)

    def _follow(self, gauge: Gauge, total: str, key: str | int | None = None) -> None:
        """Let a gauge read one of the run's totals at each scrape."""

        def read() -> float:
            value = getattr(self.status.totals, total)
            return value if key is None else value[key]

        gauge.set_function(read)

    def _run_totals(self) -> None:
        scenario, gauge = self.status.scenario, self._gauge
        info = gauge("run_info", "The policy and the codec.", "policy", "codec")
        info.labels(scenario.policy.name, scenario.codec.name).set(1)
        gauge("run_finished", "1 once the run's folder is written.").set_function(lambda: self.finished)
        self._stopped = gauge("run_stopped", "1, once the run has ended, for why it did.", "reason")
        self._follow(gauge("run_reached", "1 once the target was met."), "reached")
        self._follow(gauge("run_rounds", "Rounds of the whole run."), "rounds")
        self._follow(gauge("run_time_seconds", "Modelled time of the whole run."), "time_s")
        self._follow(gauge("run_energy_joules", "The whole run's bill, modelled."), "energy_j")
        parts = gauge("run_component_energy_joules", "The parts of that bill.", "component")
        for part in PARTS:
            self._follow(parts.labels(part), "parts_j", part)
        traffic = gauge("run_transferred_bytes", "Payloads of the whole run.", "direction")
        for direction in ("up", "down"):
            self._follow(traffic.labels(direction), f"{direction}link_bytes")

    def _rounds_and_bill(self) -> None:
        gauge, counter = self._gauge, self._counter
        self._progress = gauge(
            "last_progress_timestamp_seconds", "When the server started or last ended a round."
        )
        self._progress.set_to_current_time()
        self._rounds = counter("rounds", "Rounds played.")
        self._time = counter("modelled_seconds", "Modelled time. Divide joules by it to get watts.")
        self._energy = counter("energy_joules", "The whole bill, modelled.", "component")
        self._validation = counter("validation_energy_joules", "The validation component of that bill.")
        self._power = gauge("power_watts", "The last round's joules over its modelled seconds.", "component")
        self._queue = gauge("queue_backlog", "The policy's virtual queues.", "queue")
        self._latency = gauge("round_latency_seconds", "The last round's length.")
        self._latencies = Summary(
            "joulefl_latency_seconds", "Rounds in which a device worked.", registry=self.registry
        )
        self._limit = gauge("latency_limit_seconds", "The limit on the mean latency.")
        self._limit.set(self.status.targets.latency_s)
        self._server_clock = gauge("server_clock_hertz", "The server's clock in the last round.")
        self._failures = counter("failures", "Gradients that were dropped.", "reason")
        for reason in FAILURES:
            self._failures.labels(reason)

    def _scores(self) -> None:
        metric, gauge = self.status.metric, self._gauge
        name, unit = ("msd", "decibels") if metric == MSD else ("accuracy", "ratio")
        self._labels = metric.name, "higher" if metric.higher_is_better else "lower"
        self._score = gauge(
            "score", "The task's metric when it was last measured.", "metric", "better", "data"
        )
        self._score_in_unit = gauge(f"{name}_{unit}", "The same, with the estimate as validation.", "data")
        self._targets = [
            gauge(each, "The metric's target. NaN if the best model is asked for.")
            for each in ("score_target", f"{name}_target_{unit}")
        ]
        self._set_target(metric.target(self.status.targets))
        self._coverage = gauge("test_coverage_ratio", "The share of the fleet that the test score covers.")
        self._coverage.set(math.nan)

    def _devices(self) -> None:
        devices, gauge, counter = self.status.scenario.devices, self._gauge, self._counter
        self._chosen = counter("device_rounds", "Rounds in which the device was chosen.", "device")
        self._gradients = counter("device_gradients", "Its gradients that reached the model.", "device")
        self._device_energy = counter(
            "device_energy_joules", "Its energy, modelled above idle or measured.", "device", "source"
        )
        self._bytes = counter("device_transferred_bytes", "Its payloads.", "device", "direction")
        self._gain = gauge("device_gain_ratio", "Its channel's power gain when it last worked.", "device")
        self._decided = {
            key: gauge(f"device_{name}", f"{what} in the last round, or 0 if it was not chosen.", "device")
            for key, name, what in (
                ("bits", "bitwidth", "Its bits a weight"),
                ("batch", "batch_samples", "Its batch"),
                ("steps", "local_steps", "Its local steps"),
                ("freq_hz", "clock_hertz", "Its clock"),
            )
        }
        self._device_score = gauge("device_score", "The task's metric on its own test data.", "device")
        self._suspect = gauge("device_suspect", "1 while the device is named as faulty.", "device")
        self._batteries, self._charge_j = Batteries(devices), dict[str, float]()
        self._charge = gauge("device_charge_joules", "What is left in its battery.", "device")
        self._charge_share = gauge("device_charge_ratio", "That, over the battery's capacity.", "device")

        self._named = dict.fromkeys(devices.all_names[:MAX_DEVICES])
        #: Who is connected changes between rounds too, so each scrape asks.
        self.connected = np.zeros(devices.count, bool)
        gauge("devices_connected", "How many are connected.").set_function(lambda: self.connected.sum())
        connected = gauge("device_connected", "1 while the device is connected.", "device")
        energy = gauge("run_device_energy_joules", "Its share of the bill, idling included.", "device")
        samples = gauge("run_device_samples", "Its samples whose gradients reached the model.", "device")
        for index, device in enumerate(self._named):
            connected.labels(device).set_function(partial(self._is_connected, index))
            self._follow(energy.labels(device), "device_energy_j", index)
            self._follow(samples.labels(device), "device_samples", index)
        for device in [*self._named, OTHERS][: devices.count]:
            self._chosen.labels(device)
            self._gradients.labels(device)
            self._device_energy.labels(device, "modelled")

    def _is_connected(self, device: int) -> float:
        return float(self.connected[device])

    def add_round(self, record: Round) -> None:
        seconds = record.latency_s + record.waited_s
        self._progress.set_to_current_time()
        self._rounds.inc()
        self._time.inc(seconds)
        self._validation.inc(record.parts_j["validation"])
        for part, energy_j in record.parts_j.items():
            self._energy.labels(part).inc(energy_j)
            self._power.labels(part).set(energy_j / seconds if seconds else 0.0)
        for queue, backlog in islice(record.queues.items(), MAX_QUEUES):
            self._queue.labels(queue).set(backlog or 0.0)
        self._latency.set(record.latency_s)
        if record.devices:
            self._latencies.observe(record.latency_s)
        self._limit.set(record.latency_limit_s)
        self._server_clock.set(record.server.freq_hz)

        self._set_target(record.target)
        self._set_score("test", record.score, "test")
        self._set_score("validation", record.validation)
        self._set_score("estimate", record.estimate, "validation")
        if record.score is not None:
            self._coverage.set(1.0 if record.test_coverage is None else record.test_coverage)
        if record.device_scores:
            _replace(self._device_score, record.device_scores)
        self._add_devices(record)

    def finish(self, summary: records.Summary) -> None:
        """Show the model that the run keeps, which need not be the last one."""
        devices = summary["devices"]
        self._set_score("test", summary[self.status.metric.summary_key], "test")
        self._coverage.set(math.nan if summary["coverage"] is None else summary["coverage"])
        _replace(self._device_score, {name: d["score"] for name, d in devices.items() if "score" in d})
        _replace(self._suspect, {name: 1 for name, device in devices.items() if device.get("suspect")})
        self._stopped.labels(summary["stopped"]).set(1)
        self.finished = True

    def _set_target(self, target: float | None) -> None:
        for gauge in self._targets:
            gauge.set(math.nan if target is None else target)

    def _set_score(self, data: str, value: float | None, data_in_unit: str | None = None) -> None:
        if value is not None:
            self._score.labels(*self._labels, data).set(value)
            if data_in_unit:
                self._score_in_unit.labels(data_in_unit).set(value)

    def _add_devices(self, record: Round) -> None:
        worked = {device.name: device for device in record.devices}
        for key, gauge in self._decided.items():
            for name in self._named:
                gauge.labels(name).set(getattr(worked[name], key) if name in worked else 0)
        for device in record.devices:
            name = self._add_cost(device)
            self._chosen.labels(name).inc()
            (self._failures.labels(device.failure) if device.failure else self._gradients.labels(name)).inc()
        for other in record.others:
            for device in other.devices:
                self._add_cost(device)
        _replace(self._suspect, dict.fromkeys(record.suspects or (), 1))
        self._charge_j = record.charge_j or {}

    def _add_cost(self, device: DeviceWork) -> str:
        """Count work of any purpose, and return the device's label."""
        name = device.name if device.name in self._named else OTHERS
        if name != OTHERS:
            self._gain.labels(name).set(device.gain)
        self._bytes.labels(name, "up").inc(device.payload_bits / 8)
        self._bytes.labels(name, "down").inc(device.downlink_bits / 8)
        self._device_energy.labels(name, "modelled").inc(device.energy_j)
        if device.measured:
            self._batteries.hear(device.name, device.measured)
            if (measured_j := device.measured.get("energy_j", -1.0)) >= 0:
                self._device_energy.labels(name, "measured").inc(measured_j)
        return name

    def collect(self) -> list[Metric]:
        """Bring up to date what is too costly to set in each round, and return every series."""
        self.connected = self.status.connected() & (not self.finished)
        shares = self._batteries.shares(self._charge_j)
        for gauge, charges in ((self._charge, self._charge_j), (self._charge_share, shares)):
            _replace(gauge, dict(nsmallest(MAX_DEVICES, charges.items(), key=lambda item: item[1])))
        return list(self.registry.collect())


def _replace(gauge: Gauge, by_device: Mapping[str, float | None]) -> None:
    """Leave a gauge with these series alone, up to their limit."""
    gauge.clear()
    for name, value in islice(by_device.items(), MAX_DEVICES):
        gauge.labels(name).set(math.nan if value is None else value)
