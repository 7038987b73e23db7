"""A device's work: gradients, scores and, on a real network, the timing of both."""

import time
from typing import Any

import numpy as np

from joulefl.client.hardware.instruments import Instruments
from joulefl.client.replica import Replica
from joulefl.core import rng
from joulefl.core.codecs import make_codec
from joulefl.core.messages import TestReply, TestRequest, TrainReply, TrainRequest, to_bytes, to_vector
from joulefl.core.probes import ProbeReply, ProbeRequest
from joulefl.core.scenario import Scenario
from joulefl.tasks import make_trainer
from joulefl.tasks.base import Trainer


class Worker:
    """The data, model and codec of one scenario, loaded once. The devices of a simulation share one."""

    def __init__(self, scenario: Scenario, trainer: Trainer | None, instruments: Instruments) -> None:
        self.scenario = scenario
        self.trainer = trainer or make_trainer(scenario)
        self.indices = {name: index for index, name in enumerate(scenario.devices.all_names)}
        self._instruments = instruments
        self._codec = make_codec(scenario.codec, self.trainer.layout.sizes)
        self._replica = Replica(scenario, self.trainer)
        self._is_warm = False

    def train(self, device: int, request: TrainRequest) -> TrainReply:
        began_s = time.perf_counter()
        with self._instruments.working(request.freq_hz) as readings:
            fields, compute_s = self._work(device, request)
        if self.scenario.network.real:
            readings |= self._timings(began_s, compute_s)
        return TrainReply(round=request.round, readings=readings, **fields)

    def _work(self, device: int, request: TrainRequest) -> tuple[dict[str, Any], float]:
        """Return the reply's fields, and the time of the part that is done in every round."""
        began_s = time.perf_counter()
        values = self._replica.values(request)
        if values is None:
            return {"status": "stale"}, 0.0
        update = self.trainer.train(values, device, request.round, request.batch, request.version)
        if not np.isfinite(update.gradient).all():
            return {"status": "non-finite"}, 0.0
        seed = rng.key(self.scenario.run.seed, "dither", device, request.round)
        fields = {
            "gradient": self._codec.encode(update.gradient, request.bits, seed),
            "buffers": to_bytes(update.buffers),
            "loss_rms": float(update.loss_rms),
        }
        compute_s, metric = time.perf_counter() - began_s, update.metric
        if samples := request.validation_samples:
            metric = self.trainer.score_on_device(values, device, request.round, samples, test=False).value
        return fields | {"metric": float(metric)}, compute_s

    def test(self, device: int, request: TestRequest) -> TestReply:
        layout = self.trainer.layout
        values = to_vector(request.values, layout.weights + layout.buffers)
        score = self.trainer.score_on_device(values, device, request.round, request.samples, test=True)
        return TestReply(round=request.round, metric=score.value, samples=score.samples)

    def probe(self, device: int, request: ProbeRequest) -> ProbeReply:
        """Time a gradient of the untrained model, if one is asked for. Nothing of it leaves the device."""
        began_s, compute_s = time.perf_counter(), 0.0
        if request.batch:
            self._instruments.set_clock(request.freq_hz)
            if not self._is_warm:  # torch takes many times longer over its first gradient.
                self._trial_s(device, request.batch)
                self._is_warm = True
            compute_s = self._trial_s(device, request.batch)
        return ProbeReply(padding=bytes(request.reply_bytes), readings=self._timings(began_s, compute_s))

    def _trial_s(self, device: int, batch: int) -> float:
        began_s = time.perf_counter()
        gradient = self.trainer.train(self.trainer.initial_values(), device, 1, batch, 0).gradient
        if np.isfinite(gradient).all():
            self._codec.encode(gradient, self._codec.nearest_width(1.0), 0)
        return time.perf_counter() - began_s

    def _timings(self, began_s: float, compute_s: float) -> dict[str, float]:
        """Return the readings of a real network. The server takes `busy_s` off the round trip."""
        signal_dbm = self._instruments.signal_dbm()
        signal = {} if signal_dbm is None else {"signal_dbm": signal_dbm}
        return signal | {"compute_s": compute_s, "busy_s": time.perf_counter() - began_s}
