"""Fold a log of any length into what a report shows, in memory that does not grow with the rounds."""

import math
from collections import Counter
from dataclasses import dataclass, field, fields
from functools import reduce
from itertools import groupby
from operator import add
from pathlib import Path

from joulefl.core.cost import make_fleet
from joulefl.core.errors import InputError
from joulefl.core.settings.devices import Devices
from joulefl.server.callbacks.batteries import Batteries
from joulefl.server.runs.folder import ROUNDS, read_rounds
from joulefl.server.runs.record import PARTS, DeviceWork, Round

#: The most points on a curve. A longer run puts several rounds in each.
MAX_SPANS = 500
#: The most rows in the picture of who was chosen. A larger fleet puts several devices in each.
MAX_ROWS = 100


@dataclass(slots=True)
class Usage:
    """One device's sums over its training. `sent_bits` and the fields after it count tests and probes too."""

    row: int
    """Its row in the picture of who was chosen."""
    idle_power_w: float
    uploads: int = 0
    bits: float = 0.0
    batch: int = 0
    steps: int = 0
    freq_hz: float = 0.0
    samples: int = 0
    failures: int = 0
    sent_bits: int = 0
    received_bits: int = 0
    energy_j: float = 0.0
    """Above idle."""
    metered: bool = False
    measured_j: float = 0.0
    modelled_j: float = 0.0
    """The model's charge for what was metered: that work, and idling while the meter ran."""


@dataclass(frozen=True, slots=True)
class Score:
    """One evaluation, and what had been spent by then."""

    time_s: float
    energy_j: float
    value: float
    samples: int | None = None


@dataclass(slots=True)
class Sums:
    """Over the lines of one span. Latencies leave empty rounds out."""

    lines: int = 0
    worked_rounds: int = 0
    duration_s: float = 0.0
    latency_s: float = 0.0
    online: int = 0
    measured_j: float = 0.0
    modelled_j: float = 0.0


@dataclass(slots=True)
class Span:
    """Consecutive rounds that make one point of each curve."""

    last: Round
    uploads: list[float]
    bits: list[float]
    failures: list[float]
    """These three are sums by row of devices."""
    parts_j: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))
    sums: Sums = field(default_factory=Sums)
    latency_min_s: float = math.inf
    latency_max_s: float = -math.inf
    score: Score | None = None
    validation: Score | None = None
    estimate: Score | None = None
    charge_shares: dict[str, float] = field(default_factory=dict)

    def joined(self, later: "Span") -> "Span":
        return Span(
            later.last,
            list(map(add, self.uploads, later.uploads)),
            list(map(add, self.bits, later.bits)),
            list(map(add, self.failures, later.failures)),
            {part: self.parts_j[part] + later.parts_j[part] for part in PARTS},
            Sums(*(getattr(self.sums, f.name) + getattr(later.sums, f.name) for f in fields(Sums))),
            min(self.latency_min_s, later.latency_min_s),
            max(self.latency_max_s, later.latency_max_s),
            later.score or self.score,
            later.validation or self.validation,
            later.estimate or self.estimate,
            later.charge_shares,
        )


class Digest:
    """The curves and totals of the log in a folder. `devices` are the scenario's.

    Joules and seconds include the rounds that a long log leaves out. All else is of the lines that it holds.
    """

    def __init__(self, folder: Path, devices: Devices) -> None:
        self.devices_per_row = math.ceil(devices.count / MAX_ROWS)
        self._rows = math.ceil(devices.count / self.devices_per_row)
        idle_w = make_fleet(devices).idle_power_w.tolist()
        self.devices = {
            name: Usage(index // self.devices_per_row, idle_w[index])
            for index, name in enumerate(devices.all_names)
        }
        self._batteries = Batteries(devices)
        self.spans: list[Span] = []
        self.rounds_per_span = 1
        self.failures: Counter[str] = Counter()
        self.energy_j = self.waited_s = 0.0
        self.uplink_bytes = self.downlink_bytes = 0
        self.device_scores: dict[str, float | None] = {}
        """Of the last test on the devices."""
        try:
            self._read(folder)
        except KeyError as error:
            raise InputError(
                f"{folder / ROUNDS}: {error} is neither a device of this scenario nor a part of a bill"
            ) from None

    @property
    def rounds(self) -> int:
        return self.spans[-1].last.round if self.spans else 0

    @property
    def time_s(self) -> float:
        return self.spans[-1].last.time_s if self.spans else 0.0

    @property
    def parts_j(self) -> dict[str, float]:
        return {part: sum(span.parts_j[part] for span in self.spans) for part in PARTS}

    @property
    def scores(self) -> list[Score]:
        return [span.score for span in self.spans if span.score]

    def total(self, name: str) -> float:
        """Return one of `Sums` over the whole log."""
        return sum(getattr(span.sums, name) for span in self.spans)

    def _read(self, folder: Path) -> None:
        """The log's length is not known beforehand, so spans double in width whenever they run out."""
        spans, end = self.spans, 0
        for line in read_rounds(folder) if (folder / ROUNDS).exists() else ():
            before_s = spans[-1].last.time_s if spans else 0.0
            if line.round > end or not spans:
                self._close_span()
                while line.round > MAX_SPANS * self.rounds_per_span:
                    self.rounds_per_span *= 2
                    groups = groupby(spans, lambda span: self._end(span.last))
                    spans[:] = [reduce(Span.joined, group) for _, group in groups]
                end = self._end(line)
                if not spans or self._end(spans[-1].last) < end:
                    spans.append(Span(line, [0] * self._rows, [0] * self._rows, [0] * self._rows))
            self._add(spans[-1], line, before_s)
        self._close_span()

    def _end(self, line: Round) -> int:
        """Return the last round of the span that holds this line."""
        return math.ceil(line.round / self.rounds_per_span) * self.rounds_per_span

    def _close_span(self) -> None:
        if self.spans:
            span = self.spans[-1]
            span.charge_shares = self._batteries.shares(span.last.charge_j or {})
            span.last.devices, span.last.others = [], []  # They are summed up already, and take memory.

    def _add(self, span: Span, line: Round, before_s: float) -> None:
        sums, parts_j, latency_s = span.sums, span.parts_j, line.latency_s
        for billed in (line, line.unlogged) if line.unlogged else (line,):
            self.energy_j += billed.energy_j
            for part, energy_j in billed.parts_j.items():
                parts_j[part] += energy_j
        self.waited_s += line.waited_s
        self.uplink_bytes += line.uplink_bytes
        self.downlink_bytes += line.downlink_bytes
        span.last = line
        sums.lines += 1
        sums.duration_s += line.time_s - before_s if line.unlogged else latency_s + line.waited_s
        sums.online += line.online
        if (value := line.score) is not None:
            span.score = Score(line.time_s, self.energy_j, value, line.test_samples)
            self.device_scores = line.device_scores or self.device_scores
        if line.validation is not None:
            span.validation = Score(line.time_s, self.energy_j, line.validation)
        if line.estimate is not None:
            span.estimate = Score(line.time_s, self.energy_j, line.estimate)
        if line.devices:
            sums.worked_rounds += 1
            sums.latency_s += latency_s
            span.latency_min_s = min(span.latency_min_s, latency_s)
            span.latency_max_s = max(span.latency_max_s, latency_s)
            self._add_training(span, line.devices)
            self._add_costs(sums, line.devices)
        for other in line.others:
            self._add_costs(sums, other.devices)

    def _add_training(self, span: Span, devices: list[DeviceWork]) -> None:
        for device in devices:
            usage = self.devices[device.name]
            usage.uploads += 1
            usage.bits += device.bits
            usage.batch += device.batch
            usage.steps += device.steps
            usage.freq_hz += device.freq_hz
            span.uploads[usage.row] += 1
            span.bits[usage.row] += device.bits
            if device.failure:
                usage.failures += 1
                span.failures[usage.row] += 1
                self.failures[device.failure] += 1
            else:
                usage.samples += device.batch * device.steps

    def _add_costs(self, sums: Sums, devices: list[DeviceWork]) -> None:
        for device in devices:
            usage = self.devices[device.name]
            usage.sent_bits += device.payload_bits
            usage.received_bits += device.downlink_bits
            usage.energy_j += device.energy_j
            if measured := device.measured:
                self._batteries.hear(device.name, measured)
                if "energy_j" in measured:
                    modelled_j = device.energy_j + usage.idle_power_w * measured.get("metered_s", 0.0)
                    usage.metered = True
                    for each in (usage, sums):
                        each.measured_j += measured["energy_j"]
                        each.modelled_j += modelled_j
