"""The CNN task of the papers' figures."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from joulefl.tasks.cnn import make_cnn
from joulefl.tasks.images import image_task
from joulefl.tasks.task import Task


def make_task(data_dir: Path | None = None, classes: tuple[int, ...] = ()) -> Task:
    """Return the papers' CNN on the sample of MNIST in the package, or on all of it in `data_dir`.

    The papers give no stride. At 2, a sample's gradient takes about 10⁷ operations, which is the journal
    paper's count of cycles. A device sends the sum of its samples' gradients, as in the RIS paper's (2).
    """
    return replace(
        image_task("mnist" if data_dir else "mnist-sample", data_dir, classes),
        model=partial(_strided_cnn, len(classes) or 10),
        loss=partial(nn.functional.cross_entropy, reduction="sum"),
    )


def _strided_cnn(classes: int) -> nn.Module:
    model = make_cnn(side=2, classes=classes)  # Four halvings leave 2 × 2 of the 28 × 28 pixels.
    for layer in model.children():
        if isinstance(layer, nn.Conv2d):
            layer.stride = (2, 2)
    return model
