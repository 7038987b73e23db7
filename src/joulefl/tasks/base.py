"""What the server and the devices need from a learning task. Nothing here imports torch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from joulefl.core.metric import Metric
from joulefl.core.records import Curvature, Layout, Score, Vector


@dataclass(frozen=True)
class Update:
    """What a device's samples say about a model."""

    gradient: Vector
    """The mean gradient over its samples; after local steps, the mean of the steps' gradients."""
    buffers: Vector
    loss_rms: float
    metric: float
    """On the first batch, before any step. It may be NaN unless `evaluation.source` is "training"."""


class Trainer(ABC):
    """A task in terms of flat vectors. `values` are a model's weights, then its buffers.

    The server and every device each make one from the same scenario; in a simulation they share one.
    Results depend on the arguments alone, never on earlier calls.
    """

    layout: Layout
    cycles_per_sample: float
    """Used where the scenario gives no `devices.cycles_per_sample`."""
    metric: Metric = Metric()
    curvature: Curvature | None = None
    server_has_data: bool = True
    """False if all data stays on the devices, which then also validate and test."""

    thread_safe: bool = False
    """Whether several trainers of this task may work at once in one process, with the same results."""

    @property
    def metric_name(self) -> str:
        return self.metric.key

    @property
    def ceiling(self) -> float | None:
        return self.metric.ceiling

    # What a device does.

    @abstractmethod
    def samples(self, device: int) -> int:
        """Return the size of a device's training data."""

    @abstractmethod
    def train(self, values: Vector, device: int, round_number: int, batch: int, model_steps: int) -> Update:
        """Take `task.local_steps` batches from the device's data. The model has taken `model_steps` steps."""

    @abstractmethod
    def score_on_device(
        self, values: Vector, device: int, round_number: int, samples: int, test: bool
    ) -> Score:
        """Score at most `samples` of a device's fresh samples, or with `test` of its held-out ones."""

    # What the server does.

    @abstractmethod
    def initial_values(self) -> Vector:
        """Return the model before training, which depends on the seed alone."""

    @abstractmethod
    def validate(self, values: Vector, round_number: int) -> Score | None:
        """Score `evaluation.validation_samples` of the server's validation data, if the task has any."""

    @abstractmethod
    def test(self, values: Vector, round_number: int, target: float | None) -> Score | None:
        """Score the test data. Given a `target`, a task may cut a miss short, as `evaluation.misses` says."""

    @abstractmethod
    def export(self, values: Vector, model_steps: int) -> dict[str, NDArray[Any]]:
        """Return the tensors of `model.safetensors`."""
