"""Call a task's factory, and keep the chance in its code repeatable."""

import inspect
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from joulefl.core.errors import InputError
from joulefl.core.files import user_path
from joulefl.core.identity import code_digest, digest
from joulefl.core.plugins import blame, defined_at, load_object
from joulefl.core.settings.task import TaskSettings
from joulefl.tasks.images import DATASETS
from joulefl.tasks.task import Task

#: The factory of each `task.dataset`. One with a parameter `dataset` is given that name.
BUILT_IN = dict.fromkeys(DATASETS, "joulefl.tasks.images:image_task") | {
    name: f"joulefl.tasks.suite.{name}:make_task" for name in ("fashion", "activity", "speech", "air", "text")
}
#: NumPy takes far longer to make a generator, or to copy its state, than to swap one in.
_spare_generators: list[np.random.MT19937] = []


def load_task(settings: TaskSettings) -> Task:
    """Return the factory's task. A factory is given `task.data_dir` and `task.classes` if it takes them.

    Whatever it draws is the same for every seed and in every process, as a data set on disk would be.
    """
    path = settings.factory or BUILT_IN[settings.dataset]
    with seeded(1):
        factory = load_object(path)
    where = defined_at(factory, path)
    if not callable(factory):
        raise InputError(f"{where}: task.factory should name a function that returns a joulefl.Task")
    parameters = inspect.signature(factory).parameters
    arguments: dict[str, Any] = {"classes": settings.classes} if settings.classes else {}
    if arguments.keys() - parameters.keys():
        raise InputError(f"{where}: task.classes is set, but the task's factory takes no classes")
    if not settings.factory and "dataset" in parameters:
        arguments["dataset"] = settings.dataset
    if (parameter := parameters.get("data_dir")) is not None:
        if settings.data_dir:
            arguments["data_dir"] = Path(settings.data_dir)
        elif parameter.default is parameter.empty:
            raise InputError(f"{where}: this takes data_dir: set task.data_dir, or --data-dir on a device")
    with seeded(0), blame("the task's factory", where):
        task = factory(**arguments)
    if not isinstance(task, Task):
        raise InputError(f"{where}: the factory should return a joulefl.Task, not {type(task).__name__}")
    return task


def code_identity(settings: TaskSettings) -> str:
    """Return the digest of a task's code, once `load_task` has imported it. That of joulefl goes by name."""
    source, _, name = (path := settings.factory or BUILT_IN[settings.dataset]).rpartition(":")
    if source.endswith(".py"):
        file = user_path(Path(source)).resolve()
        return code_digest(file, name, file.parent)
    package, module_file = source.partition(".")[0], getattr(sys.modules[source], "__file__", None)
    if package == "joulefl" or module_file is None:
        return digest(path)
    file = Path(module_file).resolve()
    root = file.parents[source.count(".") + (file.stem == "__init__")]
    return code_digest(file, name, root, package if root.name.endswith("-packages") else "")


@contextmanager
def seeded(key: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python, which dropout and augmentation draw from."""
    states = torch.get_rng_state(), get_bit_generator(), random.getstate()
    set_bit_generator(own := _spare_generators.pop() if _spare_generators else np.random.MT19937())
    torch.default_generator.manual_seed(key)
    np.random.seed(key % 2**32)  # noqa: NPY002
    random.seed(key)
    if device and device.type != "cpu":
        torch.manual_seed(key)  # Slower: it seeds every accelerator too.
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        set_bit_generator(states[1])
        random.setstate(states[2])
        _spare_generators.append(own)


@contextmanager
def without_chance() -> Iterator[None]:
    """Raise `RuntimeError` after a body that drew from those generators."""

    def draws() -> tuple[float, ...]:
        return torch.rand(1).item(), np.random.random(), random.random()  # noqa: NPY002

    with seeded(0):
        first = draws()
    with seeded(0):
        yield
        if draws() != first:
            raise RuntimeError("the task draws random numbers")
