"""Open the model of a finished run."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from joulefl.core.errors import InputError
from joulefl.server.runs.folder import MODEL, read_scenario, read_summary
from joulefl.tasks.factory import load_task


def load_model(run_dir: str | Path) -> nn.Module:
    """Return the weights that were scored, as a module in eval mode.

    The built-in CNN takes N×C×H×W floats in [0, 1], and LMS gives a linear layer. For a task of your own,
    this imports the `task.factory` that the folder's scenario names.
    """
    folder = Path(run_dir)
    task = read_scenario(folder).task
    if read_summary(folder) is None:
        raise InputError(f"{folder} holds an unfinished run: finish it with --resume")
    try:
        tensors = load_file(folder / MODEL)
    except (SafetensorError, OSError):
        raise InputError(f"{folder / MODEL} is missing or damaged: --resume writes it again") from None
    module: nn.Module
    if task.factory is None and task.dataset == "lms":
        tensors = {"weight": tensors["weights"].reshape(1, -1)}
        module = nn.Linear(tensors["weight"].numel(), 1, bias=False)
    else:
        data_dir = task.data_dir if task.data_dir and Path(task.data_dir).is_dir() else None
        module = load_task(task.model_copy(update={"data_dir": data_dir})).model()
    module.load_state_dict(tensors)
    return module.eval()
