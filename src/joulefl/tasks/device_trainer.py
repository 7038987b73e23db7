"""A task whose data stays on the devices, which then validate and test too."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from joulefl.core import rng
from joulefl.core.errors import InputError
from joulefl.core.records import Score, Vector
from joulefl.core.scenario import Scenario
from joulefl.tasks.batches import Part
from joulefl.tasks.factory import seeded
from joulefl.tasks.task import Task
from joulefl.tasks.torch_trainer import TorchTrainer

log = logging.getLogger(__name__)

#: A device holds out one sample in this many for validation, and as many for the test.
_HELD_OUT_ONE_IN = 10


@dataclass(frozen=True)
class _Holdings:
    train: Part
    validation: Part
    test: Part


class DeviceTrainer(TorchTrainer):
    """Reads a device's data when that device first asks for it, which the server never does."""

    server_has_data = False

    def __init__(self, scenario: Scenario, task: Task) -> None:
        if scenario.task.partition != "iid":
            raise InputError("task.partition has nothing to split: this task's data stays on the devices")
        self._holdings: dict[int, _Holdings] = {}
        self._names = scenario.devices.all_names
        super().__init__(scenario, task)

    def _training(self, device: int, round_number: int) -> Part:
        return self._held_by(device).train

    def score_on_device(
        self, values: Vector, device: int, round_number: int, samples: int, test: bool
    ) -> Score:
        held = self._held_by(device)
        if not test:
            return self._score(
                values,
                held.validation.draw(rng.generator(self._seed, "fresh", device, round_number), samples),
            )
        score = self._score(values, held.test[:samples])
        return score if math.isfinite(score.value) else Score(0.0, 0)

    def validate(self, values: Vector, round_number: int) -> None:
        return None

    def test(self, values: Vector, round_number: int, target: float | None) -> Score:
        return Score(math.nan, 0)

    def _held_by(self, device: int) -> _Holdings:
        if device not in self._holdings:
            held = self._read(device)
            if len(held.train):
                self._try_once(held.train)
            else:
                log.warning("%s has no samples, so it will not train", self._names[device])
            self._holdings[device] = held
        return self._holdings[device]

    def _read(self, device: int) -> _Holdings:
        """Split a device's data. What is held out is the same for every seed, like a published test set."""
        task, folder, key = self._task, self._folder(device), rng.key(0, "device data", device)
        assert task.device_data is not None
        with seeded(key), task.blame(f"device_data, given {folder},"):
            found = task.device_data(folder)
        datasets = found if isinstance(found, tuple) and len(found) == 2 else (found,)
        order = np.random.default_rng(key)
        own, *given = (
            Part(data, order.permutation(task.size(data, "what device_data returns"))) for data in datasets
        )
        held = max(len(own) // _HELD_OUT_ONE_IN, 1) if len(own) >= 3 else 0
        if given:
            return _Holdings(own[held:], own[:held], given[0])
        return _Holdings(own[2 * held :], own[:held], own[held : 2 * held])

    def _folder(self, device: int) -> Path:
        """Return the folder named after the device. A lone device may use `data_dir` itself."""
        data_dir = self._scenario.task.data_dir
        if data_dir is None:
            raise InputError(
                "the task's data stays on the devices: give each one --data-dir, or in a simulation set "
                "task.data_dir to a folder that holds one folder for each device"
            )
        root, own = Path(data_dir), Path(data_dir, self._names[device])
        if not root.is_dir():
            raise InputError(f"task.data_dir: {root} is not a folder")
        if own.is_dir():
            return own
        if self._holdings or any((root / name).is_dir() for name in self._names):
            raise InputError(f"task.data_dir: {root} has no folder {own.name} for the device of that name")
        return root
