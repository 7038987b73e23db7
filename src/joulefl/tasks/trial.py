"""Try a user's task on one small batch: find its mistakes before the run, and count its work."""

import warnings
from contextlib import nullcontext

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from joulefl.tasks.batches import Part, moved
from joulefl.tasks.flat_module import FlatModule
from joulefl.tasks.task import Task

#: The rate at which the papers' CNN takes the journal paper's 10⁷ cycles a sample.
FLOPS_PER_CYCLE = 14.0
_BATCH = 3


def try_task(task: Task, model: FlatModule, samples: Part) -> float:
    """Return the cycles of one sample's gradient, from the operations in its products and convolutions."""
    with task.blame("the dataset"):
        inputs, targets = samples[np.arange(_BATCH) % len(samples)].fetch(task.collate, model.flat.device)
    counter = FlopCounterMode(display=False)
    # The counter cannot see into the fused kernels of attention and recurrent layers.
    with (
        torch.enable_grad(),
        warnings.catch_warnings(action="ignore"),
        torch.backends.mkldnn.flags(enabled=False),
        sdpa_kernel(SDPBackend.MATH),
        nullcontext() if task.cycles_per_sample else counter,  # Counting loads much of torch.
    ):
        # torch only warns when N×1 outputs meet N targets, and then learns their mean.
        warnings.filterwarnings("error", "Using a target size")
        with task.blame("the model"):
            outputs = model.module(inputs)
        with task.blame("the loss"):
            loss = task.loss(outputs, targets)
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad):
            task.refuse(
                "loss should return one number, as a tensor with a gradient: the batch's mean", "loss"
            )
        with task.blame("the loss's gradient"):
            loss.backward()
        model.module.zero_grad()
        with task.blame("the metric"):
            metric = task.metric(moved(outputs, "cpu"), moved(targets, "cpu"))
    try:
        float(metric)
    except (TypeError, ValueError, RuntimeError):
        task.refuse("metric should return one number for the whole batch", "metric")
    # Whatever the layers are, every weight's gradient has to be written.
    return task.cycles_per_sample or max(
        counter.get_total_flops() / _BATCH / FLOPS_PER_CYCLE, model.layout.weights
    )
