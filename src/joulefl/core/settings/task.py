"""What is learned, and from which data."""

from typing import Annotated, Literal

from pydantic import Field

from joulefl.core.settings.base import Count, FilePath, Folded, ImportPath, Positive, Section
from joulefl.core.settings.lms import Lms

Dataset = Literal[
    "mnist-sample", "mnist", "fashion-mnist", "cifar10", "lms", "fashion", "activity", "speech", "air", "text"
]


class TaskSettings(Section):
    """The learning task."""

    dataset: Annotated[Dataset, Folded] = "mnist-sample"
    """The built-in task: mnist-sample, which ships in the package; mnist, fashion-mnist or cifar10 for the
    same CNN; lms, which draws its data as it goes; or the suite's fashion, activity, speech, air or text."""
    data_dir: FilePath | None = None
    """The folder of a built-in task's files or archive, or that your own task is given. For device_data, it
    holds a folder for each device."""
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
    local_steps: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """Steps that a device takes, each on one batch, before it uploads. When unset, 1, or
    joule's choice."""
    local_learning_rate: Positive = 0.01
    """The step size of local steps. muon sizes its own, and ignores this, local_momentum and proximal_mu."""
    local_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The momentum of those local steps, which starts from zero in each round."""
    proximal_mu: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    """FedProx's μ: each local step also pulls toward the round's model, by μ times the distance."""
    blend_norms: bool = True
    """On batches of under 8 samples, BatchNorm blends their statistics with its running ones."""
    hold_out: Annotated[Literal["stable", "shuffled"], Folded] = "stable"
    """How a device picks its validation and test samples: so that none changes sides as its data grows, or as
    exact tenths of a shuffle, for data that never changes."""
    mean_over_devices: bool = False
    """As the Task's field of that name: score by the mean of the devices' own scores."""
    start_from: FilePath | None = None
    """The folder of an earlier run, whose model this one starts from. Only the server reads it."""
    accept_changes: bool = False
    """Go on although the task's code, model or shared data differ from the run's."""
    lms: Lms = Field(default_factory=Lms)
