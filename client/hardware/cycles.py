"""Measure the cycles of a round on this device, by timing the worker that real rounds use.

The fit is the cost model's own sum:

    cycles = per round + steps · (per step + batch · per sample) + weights · (encoding + decoding)
"""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle

import numpy as np
from scipy.optimize import nnls

from joulefl.client.hardware.instruments import Instruments
from joulefl.client.worker import Worker
from joulefl.core.codecs import make_codec
from joulefl.core.deltas import DeltaCodec, checksum
from joulefl.core.errors import InputError, JouleflError
from joulefl.core.messages import TrainRequest
from joulefl.core.scenario import Scenario

#: A prediction misses if it is off by more than both of these. The device's work is one part of a round.
TOLERANCE, _JITTER_S = 0.3, 5e-4
#: How many batch sizes are timed. Every second one is left out of the fit, to check it.
_BATCHES = 7
_STEPS = (1, 4)
_WIDTHS = (1.0, 2.0, 4.0)
_MIN_REPEATS = 3
#: A real device waits between rounds, and its caches go cold.
_PAUSE_S = 0.005


@dataclass(frozen=True)
class Plan:
    steps: int
    batch: int
    bits: float
    """Bits a weight, up and down."""


@dataclass(frozen=True)
class Timing:
    plan: Plan
    is_fitted: bool
    """False if it was left out of the fit, to check it."""
    predicted_s: float
    measured_s: float

    @property
    def error(self) -> float:
        return self.predicted_s / self.measured_s - 1

    @property
    def misses(self) -> bool:
        return abs(self.predicted_s - self.measured_s) > max(TOLERANCE * self.measured_s, _JITTER_S)


class Bench:
    """A worker, and the pieces of work that a server would give it. It leaves the clock as it finds it."""

    def __init__(self, scenario: Scenario) -> None:
        self._worker = Worker(scenario, None, Instruments())
        trainer = self._worker.trainer
        self.samples = trainer.samples(0)
        if not self.samples:
            raise InputError("there is no training data to time: give this device's with --data-dir")
        self.min_batch = trainer.min_batch
        self.codec = make_codec(scenario.codec, trainer.layout.sizes)
        self.deltas = DeltaCodec(trainer.layout.sizes, scenario.run.seed)
        values, self._rounds = trainer.initial_values(), count(1)
        self._weights = values[: trainer.layout.weights]
        with trainer.training(values, 0, 1, 0) as session:
            self._gradient = session.gradient(max(self.min_batch, 16))
        if not np.isfinite(self._gradient).all():
            raise InputError("the untrained model's gradient on this device's data is not finite")
        self._key = (checksum(self._weights), 1)

    def round(self, plan: Plan) -> Callable[[], object]:
        """Return a job that answers one request: decode the model's change, train, and encode."""
        delta, weights = self._delta(plan.bits)
        request = TrainRequest(
            round=1,
            version=1,
            freq_hz=1.0,
            base=self._key[0],
            delta=delta,
            checksum=checksum(weights),
            batch=plan.batch,
            steps=plan.steps,
            bits=self.codec.nearest_width(plan.bits),
        )

        def answer() -> None:
            reply = self._worker.train(0, request.model_copy(update={"round": next(self._rounds)}))
            if reply.status != "ok":
                raise JouleflError(f"a trial round of {plan.steps} steps came out {reply.status}")

        return answer

    def encoding(self, bits: float) -> Callable[[], object]:
        return partial(self.codec.encode, self._gradient, self.codec.nearest_width(bits), 0)

    def decoding(self, bits: float) -> Callable[[], object]:
        return partial(self.deltas.apply, self._weights, self._delta(bits)[0], self._key)

    def efforts(self, bits: float) -> tuple[float, float]:
        """Return what the cycles of encoding and of decoding a weight at 1 bit are multiplied by."""
        encoding = self.codec.weights * self.codec.encode_effort(self.codec.nearest_width(bits))
        return float(encoding), float(self.deltas.decode_cycles(bits, per_weight=1.0))

    def _delta(self, bits: float) -> tuple[bytes, np.ndarray]:
        """Return a coded change of the model, and the weights after it. A tiny model is sent uncoded."""
        if self.deltas.is_whole(bits):
            return b"", self._weights
        change = self._gradient * np.float32(-1e-3 / (np.abs(self._gradient).max() or 1))
        return self.deltas.encode(self._weights, change, bits, self._key)


def measure_cycles(
    bench: Bench, freq_hz: float, max_batch: int, seconds: float
) -> tuple[dict[str, float], list[Timing]]:
    """Return the cycles of a profile, for a device that runs at `freq_hz`, and how well they predict."""
    fitted, unseen = _plans(bench, max_batch)
    plans, is_coded = [*fitted, *unseen], not bench.deltas.is_whole(1.0)
    codings = [*map(bench.encoding, _WIDTHS), *(map(bench.decoding, _WIDTHS) if is_coded else ())]
    times_s = time_jobs([*map(bench.round, plans), *codings], seconds)
    rounds_s, codings_s = times_s[: len(plans)], times_s[len(plans) :].reshape(-1, len(_WIDTHS))

    weight_s = np.zeros(2)  # To encode and to decode one weight at 1 bit.
    efforts = np.array([bench.efforts(bits) for bits in _WIDTHS]).T
    weight_s[: len(codings_s)] = (codings_s / efforts[: len(codings_s)]).mean(axis=1)
    codec_s = np.array([bench.efforts(plan.bits) for plan in plans]) @ weight_s
    amounts = np.array([(1, plan.steps, plan.steps * plan.batch) for plan in plans])
    # Dividing by the times makes it the relative errors that are least.
    seen = slice(len(fitted))
    work_s = nnls(amounts[seen] / rounds_s[seen, None], 1 - codec_s[seen] / rounds_s[seen])[0]

    per_round, per_step, per_sample = (round(each_s * freq_hz) for each_s in work_s.tolist())
    cycles = {
        "cycles_per_sample": max(per_sample, 1),
        "cycles_per_step": per_step,
        "cycles_per_round": per_round,
        "encode_cycles_per_weight": round(float(weight_s[0]) * freq_hz, 2),
        "decode_cycles_per_weight": round(float(weight_s[1]) * freq_hz, 2),
    }
    pairs = zip(plans, (amounts @ work_s + codec_s).tolist(), rounds_s.tolist(), strict=True)
    return cycles, [Timing(plan, plan in fitted, *both_s) for plan, *both_s in pairs]


def _plans(bench: Bench, max_batch: int) -> tuple[list[Plan], list[Plan]]:
    """Return the rounds to fit, and those between them that check the fit."""
    top = max(min(max_batch, bench.samples), 2 * bench.min_batch)
    batches = np.geomspace(max(top // 16, bench.min_batch), top, _BATCHES).round().astype(int).tolist()
    fitted = [Plan(steps, batch, _WIDTHS[1]) for steps in _STEPS for batch in dict.fromkeys(batches[::2])]
    unseen = [Plan(2, batch, bits) for batch, bits in zip(batches[1::2], cycle(_WIDTHS[::2]))]
    return fitted, unseen


def time_jobs(jobs: Sequence[Callable[[], object]], seconds: float) -> np.ndarray:
    """Return each job's median time. They take turns, so that a busy spell of the machine hits all alike."""
    times_s: list[list[float]] = [[] for _ in jobs]
    end_s, random = time.perf_counter() + seconds, np.random.default_rng(0)
    while len(times_s[0]) <= _MIN_REPEATS or time.perf_counter() < end_s:
        for index in random.permutation(len(jobs)):  # What ran before decides what the caches hold.
            time.sleep(_PAUSE_S)
            began_s = time.perf_counter()
            jobs[index]()
            times_s[index].append(time.perf_counter() - began_s)
    return np.array([statistics.median(own_s[1:]) for own_s in times_s])  # The first turn warms torch up.
