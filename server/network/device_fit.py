"""What the server has learned of one real device: its link, its processor and its Wi-Fi signal."""

from collections.abc import Mapping
from dataclasses import dataclass

from joulefl.server.network.time_fit import TimeFit

#: A change of signal this large often moves Wi-Fi to another modulation, so the link is measured anew.
SIGNAL_SHIFT_DB = 8.0
#: The probes in a series: one for each unknown of a link.
PROBES = 3
_FIRST_DELAY_S, _FIRST_RATE_BPS = 0.03, 1e6
_LINK_JITTER_S, _COMPUTE_JITTER_S = 0.005, 0.002


@dataclass(frozen=True)
class Exchange:
    """One message and its reply, as timed on both sides."""

    round_trip_s: float
    busy_s: float
    """The part of it that the device took to answer."""
    compute_s: float
    """The part of that which went into the gradient and its encoding."""
    downlink_bits: float
    uplink_bits: float
    samples: int
    freq_hz: float
    signal_dbm: float | None

    @classmethod
    def of(
        cls,
        round_trip_s: float,
        readings: Mapping[str, float],
        bits: tuple[float, float],
        samples: int,
        freq_hz: float,
    ) -> "Exchange":
        """`bits` went down and up. A device's own times count only as far as the server's clock allows."""
        busy_s = min(max(readings.get("busy_s", 0.0), 0.0), round_trip_s)
        compute_s = min(max(readings.get("compute_s", 0.0), 0.0), busy_s)
        return cls(round_trip_s, busy_s, compute_s, *bits, samples, freq_hz, readings.get("signal_dbm"))

    @property
    def transit_s(self) -> float:
        return self.round_trip_s - self.busy_s

    @property
    def link_amounts(self) -> tuple[float, float, float]:
        return 1.0, self.downlink_bits, self.uplink_bits

    @property
    def compute_amounts(self) -> tuple[float, float]:
        return 1 / self.freq_hz, self.samples / self.freq_hz


class DeviceFit:
    """Two models, learned online from exchanges:

    transit = delay + downlink bits / downlink rate + uplink bits / uplink rate
    compute = (fixed cycles + samples · cycles per sample) / the clock that was asked for

    A board that is throttled, or busy with something else, thus shows as one that needs more cycles.
    """

    def __init__(self, fixed_cycles: float, cycles_per_sample: float) -> None:
        """The arguments are first guesses."""
        bit_s = 1 / _FIRST_RATE_BPS
        self.link = TimeFit((_FIRST_DELAY_S, bit_s, bit_s), (1.5, 2.0, 2.0), _LINK_JITTER_S)
        self.compute = TimeFit(
            (fixed_cycles + cycles_per_sample, cycles_per_sample), (1.5, 1.5), _COMPUTE_JITTER_S
        )
        self.worked_round = self.probed_round = 0
        self.is_new = True
        self.slowdown: float | None = None
        """Set when the link seems to have changed: how many times longer than expected it took."""
        self._signal_dbm: float | None = None

    @property
    def delay_s(self) -> float:
        """There and back."""
        return float(self.link.costs[0])

    @property
    def downlink_bps(self) -> float:
        return float(1 / self.link.costs[1])

    @property
    def uplink_bps(self) -> float:
        return float(1 / self.link.costs[2])

    def after_round(self, round_number: int, exchange: Exchange, matters_s: float) -> None:
        """Learn from a round. A surprise of `matters_s` or more, or a shifted signal, sets `slowdown`."""
        self.worked_round = round_number
        self.compute.update(exchange.compute_amounts, exchange.compute_s)
        expected_s = self.link.predict(exchange.link_amounts)
        surprised = self.link.update(exchange.link_amounts, exchange.transit_s)
        shifted = self._hear(exchange.signal_dbm)
        if shifted or (surprised and abs(exchange.transit_s - expected_s) >= matters_s):
            self.slowdown = exchange.transit_s / expected_s

    def after_probes(self, round_number: int, exchanges: list[Exchange], overrule: bool) -> None:
        """Learn from a series of probes, unless it broke off. With `overrule`, from that series alone."""
        self.probed_round, self.is_new, self.slowdown = round_number, False, None
        if len(exchanges) < PROBES:
            return
        self._signal_dbm = exchanges[-1].signal_dbm
        if trials := [exchange for exchange in exchanges if exchange.samples]:
            self.compute.restart([t.compute_amounts for t in trials], [t.compute_s for t in trials])
        if overrule:
            self.link.restart([e.link_amounts for e in exchanges], [e.transit_s for e in exchanges])
        else:
            for exchange in exchanges:
                self.link.update(exchange.link_amounts, exchange.transit_s)

    def _hear(self, signal_dbm: float | None) -> bool:
        """Return whether the signal has shifted since the link was last probed."""
        if signal_dbm is None or self._signal_dbm is None:
            return False
        return abs(signal_dbm - self._signal_dbm) >= SIGNAL_SHIFT_DB
