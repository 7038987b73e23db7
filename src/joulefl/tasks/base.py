"""What the server and the devices need from a learning task. Nothing here imports torch."""

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal

from numpy.typing import NDArray

from joulefl.core.errors import PayloadError
from joulefl.core.metric import Metric
from joulefl.core.plugins import PluginError
from joulefl.core.records import Curvature, Layout, Score, Tally, Vector

HeldOut = Literal["validation", "test"]
#: A model's tensors by name, as `model.safetensors` holds them.
Tensors = dict[str, NDArray[Any]]
#: Where a run folder keeps `Trainer.inputs`.
INPUTS_FILE = "inputs.json"
_SUM = struct.Struct("<d")


class UnreadableDataError(PluginError):
    """A device could not read its data. A file may be half written, so a later try may succeed."""


class Session(ABC):
    """One device's training in one round. Its figures can be read once it has taken a gradient."""

    loss: float
    """The mean loss of the first batch."""

    @abstractmethod
    def gradient(self, batch: int) -> Vector:
        """Return the mean gradient of the next batch at the present weights, as a new array."""

    @abstractmethod
    def move(self, change: Vector) -> None:
        """Add to the weights."""

    def freeze_norms(self) -> None:  # noqa: B027 (most tasks have none)
        """Let BatchNorm use its running statistics, and leave them as they are."""

    @abstractmethod
    def buffers(self) -> Vector:
        """Return the buffers as training has left them. Call it before the session ends."""

    @property
    @abstractmethod
    def loss_rms(self) -> float:
        """The root mean square of the samples' losses with `sample_losses`, else of the batches' losses."""

    @property
    @abstractmethod
    def tally(self) -> Tally:
        """The metric's state after the first batch. It is empty unless the trainer is `mergeable`."""


class Cohort(ABC):
    """Several devices' training in step with each other. Each vector has a row for each device."""

    @abstractmethod
    def gradient(self, batch: int) -> Vector:
        """As `Session.gradient`. It raises whatever torch does, if the task cannot be mapped over devices."""

    @abstractmethod
    def move(self, change: Vector) -> None:
        """Add to the weights."""

    @property
    @abstractmethod
    def losses_rms(self) -> list[float]:
        """Each device's `Session.loss_rms`."""

    @property
    @abstractmethod
    def tallies(self) -> list[Tally]:
        """Each device's `Session.tally`."""


class Trainer(ABC):
    """A task in terms of flat vectors. `values` are a model's weights, then its buffers.

    The server and every device each make one from the same scenario; in a simulation they share one.
    Results depend on the arguments and the data alone, never on earlier calls.

    `cycles_per_sample`, `min_batch`, `additive`, `inputs` and `maps` are measured on samples. Where the data
    stays on the devices, that happens as a device reads its own.
    """

    layout: Layout
    cycles_per_sample: float
    """Used where the scenario gives no `devices.cycles_per_sample`."""
    min_batch: int = 1
    """The least batch whose gradient is that of a normal batch."""
    inputs: str = ""
    """The shapes and types of the model's inputs, as JSON, with which it can be exported without data."""
    maps: Mapping[str, tuple[int, int]] = {}
    """The height and width of the feature maps that a linear layer takes flattened, by its weight's name."""
    metric: Metric = Metric()
    mergeable: bool = True
    """Whether the tallies of small batches merge into the metric of all their samples."""
    additive: bool = True
    """Whether the metric is a mean over samples, so that the score of a small batch is unbiased."""
    curvature: Curvature | None = None
    server_has_data: bool = True
    """False if all data stays on the devices, which then also validate and test."""

    @property
    def identity(self) -> dict[str, str]:
        """A digest of each part of the task, for `joulefl.core.identity.require_same_task`."""
        return {"model": self.layout.signature}

    # What a device does.

    @abstractmethod
    def samples(self, device: int) -> int:
        """Return the size of a device's training data, which may grow."""

    def sample_weight(self, device: int) -> float:
        """Return the mean weight of a device's samples in the loss, as class weights or padding make it.

        The server scales the device's gradient by this over the mean of all devices' samples.
        """
        return 1.0

    def held_out(self, device: int) -> tuple[int, int]:
        """Return the sizes of a device's own validation and test data."""
        return 0, 0

    @abstractmethod
    def training(
        self, values: Vector, device: int, round_number: int, model_steps: int, sample_losses: bool = False
    ) -> AbstractContextManager[Session]:
        """Start to train from `values`, a model that has taken `model_steps` steps."""

    def tally(self, values: Vector, device: int, round_number: int, part: HeldOut, most: int | None) -> Tally:
        """Score at most `most` of a device's held-out samples, or all. The round decides which."""
        raise NotImplementedError

    def tally_bytes(self, device: int) -> int:
        """Return about the most that a tally of this device takes, or 0 if it is a mere sum."""
        return 0

    def twins(self, most: int) -> list["Trainer"]:
        """Return at most `most` trainers that give the same results, each in a thread of its own."""
        return []

    def suits_cohort(self, batch: int) -> bool:
        """Return whether several devices may train faster together than in turn."""
        return False

    def cohort(
        self, weights: Vector, devices: Iterable[int], round_number: int
    ) -> AbstractContextManager[Cohort]:
        """Start to train devices from the same weights. The last bits may differ from those of `training`."""
        raise NotImplementedError

    # What the server does.

    def merge(self, tallies: Iterable[Tally]) -> Tally:
        """Return the tally of all their samples together. Raise `PayloadError` if one is not this task's."""
        filled = [tally for tally in tallies if tally.samples]
        if any(tally.samples < 0 or len(tally.state) != _SUM.size for tally in filled):
            raise PayloadError("a tally of this task is a count of samples and one sum")
        total = sum(_SUM.unpack(tally.state)[0] for tally in filled)
        return Tally(sum(tally.samples for tally in filled), _SUM.pack(total))

    def score(self, tally: Tally) -> Score:
        """Return the metric of a tally. It is NaN if there are no samples, or if any of them scored NaN."""
        if not tally.samples:
            return Score(math.nan, 0)
        mean = _SUM.unpack(self.merge([tally]).state)[0] / tally.samples
        return Score(float(f"{mean:.13g}"), tally.samples)  # So that rounding never misses a target.

    @abstractmethod
    def initial_values(self) -> Vector:
        """Return the model before training, which depends on the seed alone."""

    @abstractmethod
    def validate(self, values: Vector, round_number: int, most: int | None = None) -> Score | None:
        """Score `most` of the server's validation samples, or else `evaluation.validation_samples`."""

    @abstractmethod
    def test(self, values: Vector, round_number: int, target: float | None) -> Score | None:
        """Score the test data. Given a `target`, a task may cut a miss short, as `evaluation.misses` says."""

    @abstractmethod
    def export(self, values: Vector, model_steps: int) -> Tensors:
        """Return the tensors of `model.safetensors`."""

    def values_of(self, tensors: Tensors) -> Vector:
        """Undo `export`. Raise `ValueError` if the tensors are those of another model."""
        raise NotImplementedError


def mean_tally(mean: float, samples: int) -> Tally:
    """Return the tally of a metric that is a mean over samples."""
    return Tally(samples, _SUM.pack(mean * samples)) if samples else Tally()
