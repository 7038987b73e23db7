"""A device's work: gradients, scores and, on a real network, the timing of both."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save as model_bytes

from joulefl.client import survey
from joulefl.client.hardware.instruments import Instruments
from joulefl.client.local_steps import local_muon, local_sgd
from joulefl.client.replica import Lookup, Replica
from joulefl.core import rng
from joulefl.core.codecs import make_codec
from joulefl.core.codecs.dither import upload_seed
from joulefl.core.deltas import pack_buffers
from joulefl.core.files import write_atomically
from joulefl.core.messages import (
    Hello,
    ModelRequest,
    TestReply,
    TestRequest,
    TrainReply,
    TrainRequest,
    to_bytes,
    to_vector,
)
from joulefl.core.probes import TRIAL_BITS, ProbeReply, ProbeRequest
from joulefl.core.records import Tally, Vector
from joulefl.core.scenario import Scenario
from joulefl.core.shaping import Shaping
from joulefl.tasks import make_trainer
from joulefl.tasks.base import Session, Trainer

log = logging.getLogger(__name__)

Fields = dict[str, Any]


class Trained(NamedTuple):
    """What a device's training gave, before the codec."""

    gradient: Vector
    loss_rms: float
    tally: Tally
    buffers: bytes = b""
    sketches: bytes = b""


class Worker:
    """The data, model and codec of one scenario, loaded once. The devices of a simulation share one."""

    def __init__(
        self,
        scenario: Scenario,
        trainer: Trainer | None,
        instruments: Instruments,
        lookup: Lookup | None = None,
        save_model: Path | None = None,
    ) -> None:
        self.scenario = scenario
        self.trainer = trainer or make_trainer(scenario)
        self.names = scenario.devices.all_names
        self.indices = {name: index for index, name in enumerate(self.names)}
        self._instruments, self._save_model = instruments, save_model
        self._codec = make_codec(scenario.codec, self.trainer.layout.sizes)
        self._replica = Replica(self.trainer, scenario.run.seed, lookup)
        self._residuals: dict[int, Vector] = {}
        """For a codec with error feedback: what each device's payloads have missed so far."""
        self._is_warm, self._scores_batches = False, scenario.evaluation.source == "training"

    def hello(self, name: str) -> Hello:
        trainer, device, hardware = self.trainer, self.indices[name], self._instruments.describe()
        samples, (validation_samples, test_samples) = trainer.samples(device), trainer.held_out(device)
        if self.scenario.network.real and samples and not self._is_warm:
            self._trial_s(device, trainer.min_batch, steps=2)  # A first gradient takes many times longer.
            self._is_warm = True
        measured: dict[str, Any] = {}
        if not trainer.server_has_data:  # The server has no sample to measure these on.
            hardware["cycles_per_sample"] = trainer.cycles_per_sample
            measured = {"additive": trainer.additive, "inputs": trainer.inputs, "maps": dict(trainer.maps)}
        return Hello(
            name=name,
            signature=trainer.layout.signature,
            samples=samples,
            validation_samples=validation_samples,
            test_samples=test_samples,
            sample_weight=float(trainer.sample_weight(device)),
            min_batch=trainer.min_batch,
            tally_bytes=trainer.tally_bytes(device),
            saves_model=self._save_model is not None,
            hardware=hardware,
            **measured,
        )

    def train(self, device: int, request: TrainRequest) -> TrainReply:
        return TrainReply(**self._timed(self._train, device, request))

    def test(self, device: int, request: TestRequest) -> TestReply:
        return TestReply(**self._timed(self._test, device, request))

    def _timed(
        self, work: Callable[[Vector, int, Any], Fields], device: int, request: ModelRequest
    ) -> Fields:
        """Return the fields of the reply to a request, with the board's readings."""
        began_s = time.perf_counter()
        with self._instruments.working(request.freq_hz) as readings:
            values = self._replica.values(device, request)
            fields = {"status": "stale"} if values is None else work(values, device, request)
            compute_s = time.perf_counter() - began_s
            if values is not None and request.validation_samples:
                # The same samples choose the best model each time; an estimate takes fresh ones.
                key = request.round if isinstance(request, TrainRequest) else 0
                tally = self.trainer.tally(values, device, key, "validation", request.validation_samples)
                fields |= {"tally": tally.state, "tally_samples": tally.samples}
        if self.scenario.network.real:
            readings |= self._timings(began_s, compute_s)
        return fields | {"round": request.round, "readings": readings}

    def _train(self, values: Vector, device: int, request: TrainRequest) -> Fields:
        return self._upload(device, request, self._trained(values, device, request))

    def _trained(self, values: Vector, device: int, request: TrainRequest) -> Trained:
        trainer, weights = self.trainer, self.trainer.layout.weights
        batch, sketches = max(request.batch, trainer.min_batch), b""
        with trainer.training(
            values, device, request.round, request.version, request.sample_losses
        ) as session:
            if self._freezes_norms(request.version):
                session.freeze_norms()
            gradient = session.gradient(batch)
            if request.survey:
                sketches = self._survey(gradient, session.gradient(batch), request.round)
            gradient = self._steps(session, gradient, batch, request)
            buffers = pack_buffers(session.buffers(), values[weights:])
        tally = session.tally if self._scores_batches else Tally()
        return Trained(gradient, float(session.loss_rms), tally, buffers, sketches)

    def _upload(self, device: int, request: TrainRequest, trained: Trained, decoded: bool = False) -> Fields:
        """Return the fields of the reply, or of a `DecodedReply`."""
        if not np.isfinite(trained.gradient).all():
            return {"status": "non-finite"}
        return self._encode(trained.gradient, device, request, decoded) | {
            "loss_rms": trained.loss_rms,
            "tally": trained.tally.state,
            "tally_samples": trained.tally.samples,
            "buffers": trained.buffers,
            "sketches": trained.sketches,
            "samples": 0 if self.trainer.server_has_data else self.trainer.samples(device),
        }

    def _survey(self, first: Vector, second: Vector, round_number: int) -> bytes:
        """Return the sketches of two gradients, and leave their mean in `first`."""
        draws = rng.generator(self.scenario.run.seed, "sketch", round_number)
        sketches = survey.sketches([first, second], self._shaping, draws)
        first += second
        first /= 2
        return to_bytes(sketches)

    def _steps(self, session: Session, first: Vector, batch: int, request: TrainRequest) -> Vector:
        optimizer, steps = self.scenario.optimizer, request.steps
        with np.errstate(all="ignore"):  # A result that is not finite is reported as that.
            if optimizer.sends_change(steps):
                return local_muon(session, first, batch, steps, self._shaping, optimizer, request.version)
            correction = to_vector(request.correction, len(first)) if request.correction else None
            return local_sgd(session, first, batch, steps, self.scenario.task, correction)

    @cached_property
    def _shaping(self) -> Shaping:
        trainer = self.trainer
        return Shaping(replace(trainer.layout, maps=dict(trainer.maps)), trainer.initial_values())

    def _freezes_norms(self, version: int) -> bool:
        """A batch's statistics are one device's, so training with them minimises another loss than is scored.

        They speed up the first steps all the same. A model that takes batches of one blends them already.
        """
        optimizer, trainer = self.scenario.optimizer, self.trainer
        unlike = self.scenario.task.partition != "iid" or not trainer.server_has_data
        is_time = 0 < optimizer.freeze_norms_after <= version
        return optimizer.name == "muon" and unlike and is_time and trainer.min_batch > 1

    def _encode(self, gradient: Vector, device: int, request: TrainRequest, decoded: bool) -> Fields:
        codec, seed = self._codec, upload_seed(self.scenario.run.seed, device, request.round)
        if not (codec.error_feedback or request.survey or decoded):
            return {"gradient": codec.encode(gradient, request.bits, seed)}
        if codec.error_feedback:
            gradient = gradient + self._residuals.get(device, np.float32(0))
        payload, estimate = codec.encode_with_estimate(gradient, request.bits, seed)
        if codec.error_feedback:
            self._residuals[device] = gradient - estimate
        error = survey.coding_error(gradient, estimate, self._shaping) if request.survey else 0.0
        return {"gradient": payload, "coding_error": error} | ({"estimate": estimate} if decoded else {})

    def _test(self, values: Vector, device: int, request: TestRequest) -> Fields:
        if request.save and self._save_model:
            self._save_model.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._save_model, model_bytes(self.trainer.export(values, request.version)))
            log.info("The final model is in %s", self._save_model)
        if request.test_samples == 0:
            return {}
        tally = self.trainer.tally(values, device, 0, "test", request.test_samples)
        return {"test_tally": tally.state, "test_samples": tally.samples}

    def probe(self, device: int, request: ProbeRequest) -> ProbeReply:
        """Time a gradient of the untrained model, if one is asked for. Nothing of it leaves the device."""
        began_s, compute_s = time.perf_counter(), 0.0
        with self._instruments.working(request.freq_hz) as readings:
            if request.batch:
                compute_s = self._trial_s(device, request.batch, request.steps)
        readings |= self._timings(began_s, compute_s)
        return ProbeReply(padding=bytes(request.reply_bytes), readings=readings)

    def _trial_s(self, device: int, batch: int, steps: int) -> float:
        began_s, bits = time.perf_counter(), self._codec.nearest_width(TRIAL_BITS)
        request = TrainRequest(round=1, freq_hz=1.0, batch=batch, steps=steps, bits=bits)
        with self.trainer.training(self.trainer.initial_values(), device, 1, 0) as session:
            gradient = self._steps(session, session.gradient(batch), batch, request)
        if np.isfinite(gradient).all():
            self._codec.encode(gradient, bits, 0)
        return time.perf_counter() - began_s

    def _timings(self, began_s: float, compute_s: float) -> dict[str, float]:
        """Return the readings of a real network. The server takes `busy_s` off the round trip."""
        signal_dbm = self._instruments.signal_dbm()
        signal = {} if signal_dbm is None else {"signal_dbm": signal_dbm}
        return signal | {"compute_s": compute_s, "busy_s": time.perf_counter() - began_s}
