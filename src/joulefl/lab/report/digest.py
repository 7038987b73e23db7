"""Fold a log of any length into what a report shows, in memory that does not grow with the rounds."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np

from joulefl.core.cost import make_fleet
from joulefl.core.errors import InputError
from joulefl.core.settings.devices import Devices
from joulefl.server.runs.folder import read_rounds
from joulefl.server.runs.record import Round

#: The most points on a curve. A longer run puts several rounds in each.
MAX_SPANS = 500
#: The most rows in the picture of who was chosen. A larger fleet puts several devices in each.
MAX_ROWS = 100
COMPONENTS = ("Device processors", "Radios", "Server", "Idle", "RIS")


@dataclass(slots=True)
class Usage:
    """Sums over the uploads of one device, or over those of one span of rounds."""

    uploads: int = 0
    bits: float = 0.0
    batch: float = 0.0
    freq_hz: float = 0.0
    payload_bits: float = 0.0
    compute_energy_j: float = 0.0
    energy_j: float = 0.0
    failures: int = 0
    metered_uploads: int = 0
    measured_j: float = 0.0
    modelled_j: float = 0.0
    """The model's charge for what was metered: those uploads, and idling while the meter ran."""

    def add(self, other: "Usage") -> None:
        for name in self.__slots__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


@dataclass(frozen=True, slots=True)
class Score:
    """One evaluation, and what had been spent by then."""

    time_s: float
    energy_j: float
    value: float
    samples: int | None = None


@dataclass(slots=True)
class Span:
    """Consecutive rounds that make one point of each curve. Latencies leave empty rounds out."""

    last: Round = field(init=False)
    rounds: int = 0
    worked_rounds: int = 0
    duration_s: float = 0.0
    latency_sum_s: float = 0.0
    latency_min_s: float = math.inf
    latency_max_s: float = -math.inf
    online: int = 0
    server_j: float = 0.0
    idle_j: float = 0.0
    ris_j: float = 0.0
    usage: Usage = field(default_factory=Usage)
    score: Score | None = None
    estimate: Score | None = None

    @property
    def components_j(self) -> tuple[float, ...]:
        """The energy of each of `COMPONENTS`."""
        compute_j = self.usage.compute_energy_j
        return compute_j, self.usage.energy_j - compute_j, self.server_j, self.idle_j, self.ris_j


class Digest:
    """A run's curves and totals. `devices` are the scenario's."""

    def __init__(self, log: Path, devices: Devices) -> None:
        names = devices.all_names
        self._idle_power_w = dict(zip(names, make_fleet(devices).idle_power_w.tolist(), strict=True))
        self.spans: list[Span] = []
        self.devices = {name: Usage() for name in names}
        self.failures: Counter[str] = Counter()
        self.energy_j = self.validation_energy_j = 0.0

        count = _count_lines(log)
        self.rounds_per_span = max(1, math.ceil(count / MAX_SPANS))
        self.devices_per_row = math.ceil(len(names) / MAX_ROWS)
        rows = {name: index // self.devices_per_row for index, name in enumerate(names)}
        #: Uploads, the sum of their bits a weight, and failures; each by row of devices and by span.
        cells = np.zeros((3, max(rows.values()) + 1, MAX_SPANS))

        lines = islice(read_rounds(log.parent), count)
        while True:
            span, usages = self._fold(islice(lines, self.rounds_per_span))
            if not span.rounds:
                break
            for name, usage in usages.items():
                if name not in rows:
                    raise InputError(f"{log}: the device {name!r} is not in the scenario beside it")
                span.usage.add(usage)
                self.devices[name].add(usage)
                cells[:, rows[name], len(self.spans)] += usage.uploads, usage.bits, usage.failures
            self.spans.append(span)
        self.cell_uploads, self.cell_bits, self.cell_failures = cells[:, :, : len(self.spans)]

    @property
    def rounds(self) -> int:
        return sum(span.rounds for span in self.spans)

    @property
    def worked_rounds(self) -> int:
        return sum(span.worked_rounds for span in self.spans)

    @property
    def time_s(self) -> float:
        return self.spans[-1].last.time_s if self.spans else 0.0

    @property
    def scores(self) -> list[Score]:
        return [span.score for span in self.spans if span.score]

    def _fold(self, lines: Iterator[Round]) -> tuple[Span, dict[str, Usage]]:
        span = Span()
        usages: dict[str, Usage] = {}
        for line in lines:
            self.energy_j += line.energy_j
            self.validation_energy_j += line.validation_energy_j
            span.last = line
            span.rounds += 1
            span.duration_s += line.latency_s
            span.online += line.online
            span.server_j += line.server.energy_j
            span.idle_j += line.idle_energy_j
            span.ris_j += line.ris_energy_j
            if (value := line.score) is not None:
                span.score = Score(line.time_s, self.energy_j, value, line.test_samples)
            if line.estimate is not None:
                span.estimate = Score(line.time_s, self.energy_j, line.estimate)
            if line.devices:
                span.worked_rounds += 1
                span.latency_sum_s += line.latency_s
                span.latency_min_s = min(span.latency_min_s, line.latency_s)
                span.latency_max_s = max(span.latency_max_s, line.latency_s)
            for device in line.devices:
                usage = usages.get(device.name) or usages.setdefault(device.name, Usage())
                usage.uploads += 1
                usage.bits += device.bits
                usage.batch += device.batch
                usage.freq_hz += device.freq_hz
                usage.payload_bits += device.payload_bits
                usage.compute_energy_j += device.compute_energy_j
                usage.energy_j += device.energy_j
                if device.failure:
                    usage.failures += 1
                    self.failures[device.failure] += 1
                if device.measured and "energy_j" in device.measured:
                    usage.metered_uploads += 1
                    usage.measured_j += device.measured["energy_j"]
                    idle_j = self._idle_power_w.get(device.name, 0.0) * device.measured.get("metered_s", 0.0)
                    usage.modelled_j += device.energy_j + idle_j
            line.devices = []  # A span keeps its last line, but has no more use for these.
        return span, usages


def _count_lines(log: Path) -> int:
    if not log.exists():
        return 0
    with log.open("rb", buffering=1 << 20) as file:
        return sum(1 for _ in file)
