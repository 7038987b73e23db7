"""Open the model of a run."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from joulefl.core.errors import InputError
from joulefl.core.files import user_path
from joulefl.core.records import Layout
from joulefl.core.scenario import Scenario
from joulefl.server.runs.folder import read_scenario
from joulefl.server.runs.stored_weights import read_tensors, read_values, require_parts
from joulefl.tasks.base import Tensors
from joulefl.tasks.digests import model_identity
from joulefl.tasks.factory import code_identity, load_task
from joulefl.tasks.flat_module import require_same_shapes, stored_tensors
from joulefl.tasks.task import Task
from joulefl.tasks.torch_trainer import build_model

_ACCEPTING = "pass accept_changes=True in Python, or --accept-changes in a command"


@dataclass(frozen=True)
class StoredModel:
    module: nn.Module
    scenario: Scenario
    """The run's, with the caller's task and data."""
    task: Task | None
    """None for LMS."""


def load_model(
    run_dir: str | Path,
    task: str | None = None,
    accept_changes: bool = False,
    data_dir: str | Path | None = None,
) -> nn.Module:
    """Return the weights that were scored, as a module in eval mode. The run need not have finished.

    A run of your own task needs `task`, as "file.py:name": code that a run folder names is never run. A task
    whose code or model differs from the run's is refused, unless `accept_changes`. `data_dir` is for a
    factory that needs its data, if that has moved.

    The built-in CNN takes N×C×H×W floats in [0, 1], and LMS gives a linear layer.
    """
    return open_model(user_path(run_dir), task, accept_changes, data_dir).module


def open_model(
    folder: Path, factory: str | None, accept_changes: bool, data_dir: str | Path | None
) -> StoredModel:
    """As `load_model`, but also return the task."""
    scenario, tensors = read_scenario(folder), read_tensors(folder)
    stored = scenario.task
    if stored.factory and not factory:
        raise InputError(
            f"{folder} trained a task of its own, {Path(stored.factory).name!r:.100}. Name your copy of it: "
            'task="file.py:name" in Python, or --task in a command'
        )
    if not factory and stored.dataset == "lms":
        return StoredModel(_lms_layer(folder, tensors, stored.lms.weights), scenario, None)
    if data_dir is None and stored.data_dir and Path(stored.data_dir).is_dir():
        data_dir = stored.data_dir
    settings = stored.model_copy(
        update={"factory": factory, "data_dir": data_dir and str(user_path(data_dir))}
    )
    try:
        task = load_task(settings)
    except InputError:
        if factory:
            raise
        task = load_task(settings.model_copy(update={"data_dir": None}))  # A built-in model needs no data.
    model = build_model(task, scenario.run.seed)
    if not accept_changes:
        identity = {"code": code_identity(settings)} | model_identity(model.module)
        try:
            require_parts(folder, identity, ["code", "model"], "the task", finished=bool(tensors))
        except InputError as error:
            raise InputError(str(error).replace("set task.accept_changes", _ACCEPTING)) from None
    _fill(model.module, tensors or model.export(*read_values(folder, model.layout)), folder)
    return StoredModel(model.module.eval(), scenario.model_copy(update={"task": settings}), task)


def _lms_layer(folder: Path, tensors: Tensors | None, weights: int) -> nn.Module:
    tensors = tensors or {"weights": read_values(folder, Layout({"weights": (weights,)}))[0]}
    layer = nn.utils.skip_init(nn.Linear, weights, 1, bias=False)
    # The run's vector "weights" is the one row of the layer's "weight".
    _fill(layer, {name.removesuffix("s"): tensor[None] for name, tensor in tensors.items()}, folder)
    return layer.eval()


def _fill(module: nn.Module, tensors: Tensors, folder: Path) -> None:
    """Load the tensors, each into memory of its own, as in a module that was never flat."""
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data = tensor.data.clone()
    own = stored_tensors(module)
    try:
        require_same_shapes(own, tensors)
    except ValueError as error:
        raise InputError(f"{folder} holds another model: {error}") from None
    loaded = {name: torch.tensor(array) for name, array in tensors.items()}
    loaded |= {name: torch.view_as_complex(loaded[name]) for name in own if own[name].is_complex()}
    loaded |= {name: loaded[name].to_sparse() for name in own if own[name].is_sparse}
    state = module.state_dict()  # Updated in place, since it carries the versions of the layers.
    state.update(loaded)
    module.load_state_dict(state)
