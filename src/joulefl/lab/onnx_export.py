"""Write a run's model as ONNX, and check it against torch with onnxruntime."""

import contextlib
import io
import logging
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from joulefl.core.errors import InputError
from joulefl.core.files import write_atomically
from joulefl.lab.stored_model import StoredModel
from joulefl.tasks.base import INPUTS_FILE
from joulefl.tasks.batches import Part, to_numpy
from joulefl.tasks.device_trainer import DeviceTrainer
from joulefl.tasks.input_forms import example_inputs, made_up_inputs
from joulefl.tasks.structure import leaves, mapped

#: The most that an output may differ from torch's, as a share of the largest output.
_TOLERANCE = 1e-3


class _Flattened(nn.Module):
    """Takes and returns plain tensors, in the order in which they lie in the model's own nests."""

    def __init__(self, module: nn.Module, example: Any) -> None:
        super().__init__()
        self.module, self._example = module, [example]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = list(tensors)
        return _tensors(self.module(mapped(lambda _: given.pop(0), self._example[0])))


def export_onnx(stored: StoredModel, folder: Path, out: Path) -> float:
    """Write the file only if it agrees with torch on batches of several sizes. Return the largest difference.

    Every axis whose size differs between those batches is dynamic.
    """
    try:
        import onnxruntime
    except ImportError:
        raise InputError("export needs an extra: in the checkout, pip install '.[export]'") from None

    examples, failures = _examples(stored, folder), []
    with torch.no_grad(), stored.task.blame("the model") if stored.task else contextlib.nullcontext():
        outputs = [stored.module(example) for example in examples]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # torch has two exporters, and each follows some models that the other cannot.
    for dynamo in (True, False):
        try:
            model = _exported(stored.module, examples, outputs, dynamo)
            session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
            difference = max(_difference(session, *pair) for pair in zip(examples, outputs, strict=True))
        except Exception as error:
            failures.append(f"{type(error).__name__}: {' '.join(str(error).split()):.300}")
        else:
            write_atomically(out, model)
            return difference
    raise InputError("torch could not export this model faithfully.\n" + "\n".join(failures))


def _examples(stored: StoredModel, folder: Path) -> list[Any]:
    """Return real inputs if they are at hand, and else made-up ones of the form that the run recorded."""
    task, recorded = stored.task, folder / INPUTS_FILE
    if task is None:
        return [torch.randn(count, stored.scenario.task.lms.weights) for count in (3, 1)]
    try:
        if stored.scenario.task.factory or not recorded.exists():  # A built-in task might download.
            if task.train is None:
                return example_inputs(DeviceTrainer(stored.scenario, task).any_samples(), task.collate)
            with task.blame("the dataset"):
                return example_inputs(Part(task.train, np.arange(len(task.train))), task.collate)
    except InputError as error:
        if not recorded.exists():
            raise InputError(
                f"export needs some inputs: give one device's data with --data-dir. {error}"
            ) from None
    try:
        return made_up_inputs(recorded.read_text())
    except ValueError as error:
        raise InputError(f"{recorded} is damaged: {error}") from None


def _exported(module: nn.Module, examples: list[Any], outputs: list[Any], dynamo: bool) -> bytes:
    inputs, results = _dynamic_axes(examples, "input"), _dynamic_axes(outputs, "output")
    axes: dict[str, Any] = (
        {"dynamic_shapes": (tuple(inputs.values()),), "external_data": False}
        if dynamo
        else {"dynamic_axes": inputs | results}
    )
    with (
        tempfile.TemporaryDirectory() as scratch,
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        path, flat = Path(scratch, "model.onnx"), _Flattened(module, examples[0]).eval()
        names: dict[str, Any] = {"input_names": list(inputs), "output_names": list(results)}
        torch.onnx.export(flat, _tensors(examples[0]), str(path), dynamo=dynamo, **names, **axes)
        return path.read_bytes()


def _dynamic_axes(batches: list[Any], role: str) -> dict[str, dict[int, str]]:
    """Name each tensor, and each of its axes whose size varies. Axes that vary alike share a name.

    The first two of the batches hold 3 samples and 1, which gives away the axis of samples.
    """
    shapes = [[tensor.shape for tensor in _tensors(batch)] for batch in batches]
    found, axis_names = {}, dict[tuple[int, ...], str]()
    for name, seen in zip(_names(batches[0], role), zip(*shapes, strict=True), strict=True):
        varying = {axis: sizes for axis, sizes in enumerate(zip(*seen, strict=False)) if len(set(sizes)) > 1}
        found[name] = {
            axis: axis_names.setdefault(
                sizes, "batch" if sizes[:2] == (3, 1) else f"{role}_length_{len(axis_names)}"
            )
            for axis, sizes in varying.items()
        }
    return found


def _names(batch: Any, role: str) -> list[str]:
    count = len(_tensors(batch))
    if isinstance(batch, Mapping):
        keys = [str(key) for key, value in batch.items() if isinstance(value, Tensor)]
        if len(keys) == count:
            return keys
    return [role] if count == 1 else [f"{role}_{index}" for index in range(count)]


def _difference(session: Any, example: Any, output: Any) -> float:
    given = dict(zip(_names(example, "input"), map(to_numpy, _tensors(example)), strict=True))
    results = session.run(None, {used.name: given[used.name] for used in session.get_inputs()})
    largest = 0.0
    for result, tensor in zip(results, _tensors(output), strict=True):
        expected = to_numpy(tensor).astype(float)
        finite = np.isfinite(expected)
        allowed = _TOLERANCE * np.abs(expected[finite]).max(initial=1e-3)
        np.testing.assert_allclose(result.astype(float), expected, rtol=0, atol=allowed, strict=True)
        largest = max(largest, float(np.abs(result[finite] - expected[finite]).max(initial=0)))
    return largest


def _tensors(nest: Any) -> tuple[Tensor, ...]:
    return tuple(leaf for leaf in leaves(nest) if isinstance(leaf, Tensor))
