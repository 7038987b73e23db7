"""What is learned, and from which data."""

from typing import Annotated, Literal

from pydantic import Field

from joulefl.core.settings.base import Count, FilePath, Folded, ImportPath, Positive, Section
from joulefl.core.settings.lms import Lms


class TaskSettings(Section):
    """The learning task."""

    dataset: Annotated[Literal["mnist-sample", "mnist", "fashion-mnist", "cifar10", "lms"], Folded] = (
        "mnist-sample"
    )
    """The built-in task. mnist-sample ships in the package; lms draws its data as it goes."""
    data_dir: FilePath | None = None
    """Where the data is: a folder of the four idx files, or torchvision's download folder."""
    factory: ImportPath | None = None
    """Your own task, as file.py:function or module:function. It replaces dataset."""
    classes: tuple[Annotated[int, Field(ge=0, le=9)], ...] = ()
    """Use only these classes of a built-in dataset; the model gets one output for each."""
    partition: Annotated[Literal["iid", "dirichlet", "shards", "unequal"], Folded] = "iid"
    """How the training data is split among the devices."""
    dirichlet_alpha: Positive = 0.3
    """For dirichlet: the smaller, the fewer classes each device holds."""
    shards_per_device: Count = 2
    """For shards: slices of the label-sorted data that each device gets."""
    size_sigma: Annotated[float, Field(gt=0, le=10)] = 1.0
    """For unequal: the spread of the logarithm of the devices' sizes."""
    local_steps: Annotated[int, Field(ge=1, le=100_000)] = 1
    """SGD steps that a device takes, each on one batch, before it uploads."""
    local_learning_rate: Positive = 0.01
    """The step size of those local steps."""
    blend_norms: bool = True
    """On batches of under 8 samples, BatchNorm blends their statistics with its running ones."""
    lms: Lms = Field(default_factory=Lms)
