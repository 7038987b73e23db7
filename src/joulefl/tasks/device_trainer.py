"""A task whose data stays on the devices, which then validate and test too."""

import logging
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import numpy as np

from joulefl.core import rng
from joulefl.core.errors import InputError
from joulefl.core.plugins import PluginError
from joulefl.core.records import Score, Vector
from joulefl.core.scenario import Scenario
from joulefl.tasks.additivity import is_mean
from joulefl.tasks.base import HeldOut, UnreadableDataError
from joulefl.tasks.batches import Part
from joulefl.tasks.digests import data_identity
from joulefl.tasks.factory import seeded
from joulefl.tasks.hold_out import Holdings, hold_out
from joulefl.tasks.task import Task
from joulefl.tasks.torch_trainer import TorchTrainer

log = logging.getLogger(__name__)

#: A folder is looked at again after this long, or after this many times what the last look took.
_LOOK_EVERY_S, _IDLE_PER_LOOK = 5.0, 100
#: The metric is checked on some test samples of each device, or in a large simulation of the first ones.
_CHECKED_SAMPLES, _CHECKED_DEVICES = 16, 100

_NOT_A_MEAN = (
    "the metric is not a mean over samples, so the devices' scores do not add up to the true one. "
    'Pass a torchmetrics Metric, as in metric=torchmetrics.F1Score("binary") or R2Score(); '
    "or set mean_over_devices=True"
)
_STATE_DOES_NOT_MERGE = (
    "the metric's states do not merge across devices. "
    'Give each add_state a dist_reduce_fx such as "sum"; or set mean_over_devices=True'
)


@dataclass
class _Device:
    holdings: Holdings
    stamp: int
    """Changes whenever a file in its folder does."""
    next_look_s: float


class DeviceTrainer(TorchTrainer):
    """Reads a device's data when that device first asks for it, and again once its folder has changed."""

    server_has_data = False

    def __init__(self, scenario: Scenario, task: Task) -> None:
        if scenario.task.partition != "iid":
            raise InputError("task.partition has nothing to split: this task's data stays on the devices")
        super().__init__(scenario, task)
        self._devices: dict[int, _Device] = {}
        self._names, self._is_tried = scenario.devices.all_names, False
        self.mergeable = not self._over_devices
        if self.mergeable and self._states and self._states.holds_samples:
            task.refuse(
                f"{self.metric.name} keeps every output and label, and those may not leave a device. Use its "
                f"binned form, as in {_binned(task.metric)}, or set mean_over_devices=True"
            )

    def training_data(self, device: int, round_number: int) -> Part:
        return self._held_by(device).train

    def _held_out(self, device: int, round_number: int, part: HeldOut, most: int | None) -> Part:
        held = self._held_by(device)
        if part == "test":
            return held.test.draw(rng.generator(0, "test", device), most)
        return held.validation.draw(rng.generator(self._seed, "fresh", device, round_number), most)

    def held_out(self, device: int) -> tuple[int, int]:
        held = self._held_by(device)
        return len(held.validation), len(held.test)

    def _data_identity(self) -> dict[str, str]:
        """A set that is divided already is known by its first device's part, where that can be read."""
        if self._task.federated_data:
            with suppress(InputError), self._task.blame("the dataset"):
                held = self._read(0)
                return {"data": data_identity(held.train.data, held.test.data)}
        return {}

    def any_samples(self) -> Part:
        """Return the training data of the first device here that has some, without trying the task on it."""
        error = InputError("no device has samples")
        for device in range(len(self._names)):
            try:
                if len(samples := self._read(device).train):
                    return samples
            except InputError as failure:
                error = failure
        raise error

    def validate(self, values: Vector, round_number: int, most: int | None = None) -> None:
        return None

    def test(self, values: Vector, round_number: int, target: float | None) -> Score:
        return Score(math.nan, 0)

    def _held_by(self, device: int) -> Holdings:
        known, began_s = self._devices.get(device), monotonic()
        if known and began_s < known.next_look_s:
            return known.holdings
        if known is None:
            stamp = self._stamp(device)
            known = _Device(self._read(device), stamp, 0.0)
            if not len(known.holdings.train):
                log.warning("%s has no samples, so it will not train", self._names[device])
        else:
            self._read_again(device, known)
        now_s = monotonic()
        known.next_look_s = now_s + max(_LOOK_EVERY_S, _IDLE_PER_LOOK * (now_s - began_s))
        samples = max(known.holdings.train, known.holdings.test, key=len)
        if len(samples) and not self._is_tried:
            self._try_on_device(samples)
        if device not in self._devices and len(self._devices) < _CHECKED_DEVICES:
            self._check_metric(known.holdings.test)
        self._devices[device] = known
        return known.holdings

    def _read_again(self, device: int, known: _Device) -> None:
        """While its files are unreadable or empty, as when half written, a device keeps the data it had."""
        try:
            if (stamp := self._stamp(device)) != known.stamp:
                known.stamp = stamp
                if len((holdings := self._read(device)).train):
                    known.holdings = holdings
        except InputError as error:
            log.warning("%s goes on with the data that it had. %s", self._names[device], error)

    def _try_on_device(self, samples: Part) -> None:
        self._try(samples)
        if self._states and self.mergeable:  # So that a metric which cannot read the outputs fails now.
            with self._scoring(self._initial):
                self._states.tally([self._outputs(samples[:2])], 2)
        if self.mergeable and self._found.merges is False:
            reason = _STATE_DOES_NOT_MERGE if self._states else _NOT_A_MEAN
            try:
                self._score(self._initial, samples[:256])
            except PluginError as error:  # It may be a plain mistake, or need classes that the device lacks.
                raise PluginError(
                    error.public, f"{error.args[1]}\nIf that is no mistake, {reason}"
                ) from error
            self._task.refuse(reason, "metric")
        self._is_tried = True

    def _check_metric(self, test: Part) -> None:
        """A metric that skips missing labels looks like a mean on a device that has none."""
        if len(test) > 1 and self.mergeable and not self._states:
            samples = test.draw(np.random.default_rng(0), _CHECKED_SAMPLES)
            with self._scoring(self._initial):
                batch = self._outputs(samples)
            if (
                is_mean(self._task.metric, self._found.scoring_axes, batch, len(samples), relabel=False)
                is False
            ):
                self._task.refuse(_NOT_A_MEAN, "metric")

    def _read(self, device: int) -> Holdings:
        """What is held out is the same for every seed, like a published test set."""
        task, key = self._task, rng.key(0, "device data", device)
        name = "federated_data" if task.federated_data else "device_data"
        argument = device if task.federated_data else self._folder(device)
        try:
            with seeded(key), task.blame(f"{name}, given {argument},"):
                found = getattr(task, name)(argument)
                datasets = found if isinstance(found, tuple) and len(found) == 2 else (found,)
                parts = [Part(data, np.arange(task.size(data, f"what {name} returns"))) for data in datasets]
                return hold_out(parts, self._scenario.task.hold_out, key)
        except PluginError as error:
            raise UnreadableDataError(*error.args) from error

    def _stamp(self, device: int) -> int:
        if self._task.federated_data:
            return 0
        stamp = 0
        for folder, _, names in os.walk(self._folder(device)):
            for name in names:
                with suppress(OSError):
                    status = Path(folder, name).stat()
                    stamp ^= hash((folder, name, status.st_size, status.st_mtime_ns))
        return stamp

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
        if self._devices.keys() - {device} or any((root / name).is_dir() for name in self._names):
            raise InputError(f"task.data_dir: {root} has no folder {own.name} for the device of that name")
        return root


def _binned(metric: object) -> str:
    name = type(metric).__name__ if hasattr(metric, "thresholds") else "BinaryAUROC"
    return f"{name}(thresholds=200)"
