"""Read the model of an earlier run, finished or not."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import load_file

from joulefl.core.errors import InputError
from joulefl.core.files import user_path
from joulefl.core.identity import require_same_task
from joulefl.core.records import Layout, Vector
from joulefl.core.scenario import Scenario
from joulefl.server.runs.folder import model_path, read_identity, read_scenario, read_scored_values
from joulefl.tasks.base import Tensors, Trainer


def starting_values(scenario: Scenario, trainer: Trainer) -> Vector:
    """Return the model that a run starts from: that of `task.start_from`, or else the untrained one.

    The earlier run's code and data may differ, but not its layers or its frozen weights.
    """
    if scenario.task.start_from is None:
        return trainer.initial_values()
    folder = user_path(scenario.task.start_from)
    read_scenario(folder)  # It explains a folder that holds no run.
    tensors = read_tensors(folder)
    if not scenario.task.accept_changes:
        what = "the task that is to go on from task.start_from"
        require_parts(folder, trainer.identity, ["model"], what, finished=bool(tensors))
    try:
        return trainer.values_of(tensors) if tensors else read_values(folder, trainer.layout)[0]
    except ValueError as error:
        raise InputError(f"task.start_from: {error}") from None


def require_parts(
    folder: Path, identity: dict[str, str], parts: list[str], what: str, finished: bool
) -> None:
    """Refuse a task that differs from the run's in any of `parts`.

    An unfinished run has only a checkpoint, which lacks the frozen weights, so those must be the same too.
    """
    stored, parts = read_identity(folder), parts if finished else [*parts, "weights"]
    require_same_task({part: stored[part] for part in parts if part in stored}, identity, what)


def read_tensors(folder: Path) -> Tensors | None:
    """Return the model of a finished run, or None if the run has not finished."""
    if (path := model_path(folder)) is None:
        return None
    try:
        return load_file(path)
    except (SafetensorError, OSError, TypeError):
        raise InputError(f"{path} is missing or damaged: --resume writes it again") from None


def read_values(folder: Path, layout: Layout) -> tuple[Vector, int]:
    """Return the model in a run's checkpoint, and the steps that it has taken."""
    values, steps = read_scored_values(folder)
    if len(values) != layout.weights + layout.buffers:
        raise InputError(
            f"{folder} holds a model of {len(values):,} values, but the task's has {layout.signature}"
        )
    return values, steps
