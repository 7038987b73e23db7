"""How the server steps and scores the model. Every policy gets the same."""

from typing import Annotated, Literal

from pydantic import Field

from joulefl.core.settings.base import Count, Folded, Fraction, NonNegative, Positive, Section, TorchDevice

Decay = Annotated[float, Field(ge=0, lt=1)]


class Optimizer(Section):
    """The server's optimizer."""

    name: Annotated[Literal["adam", "sgd", "momentum", "adagrad", "fedavg"], Folded] = "adam"
    """One of torch's optimizers; or fedavg, which takes the mean of the devices' local models."""
    learning_rate: Positive = 0.0018
    """The step size."""
    momentum: Decay = 0.5
    """Adam's first decay factor, which falls in rounds of over reference_samples; or SGD's momentum."""
    second_moment: Decay = 0.99
    """Adam's second decay factor."""
    warmup_steps: Annotated[int, Field(ge=0)] = 2
    """The step size grows linearly over this many steps."""
    decay_steps: NonNegative = 60.0
    """The step size is divided by sqrt(1 + step / decay_steps). 0 keeps it constant."""
    fan_in_power: Fraction = 0.5
    """Under adam and adagrad, a layer with n inputs to each unit steps (1000 / n) to this power times as
    far, and at most 5 times. 0 treats all layers alike."""
    centre_filters: bool = True
    """Under adam and adagrad, subtract from the gradient of each wide convolution filter its mean, and
    likewise for each feature map that a dense layer reads."""
    smoothing: Fraction = 0.075
    """Under adam and adagrad, blur the gradient of a dense layer that reads square feature maps, over this
    share of their side. 0 turns it off."""
    whiten: bool = True
    """Under adam and adagrad, even out the singular values of the step of each convolution, and of a dense
    layer that reads feature maps, of up to 128 units."""
    reference_samples: Annotated[int, Field(ge=0)] = 9
    """Under adam and adagrad, learning_rate is that of a round of this many samples, and grows with their
    square root. 0 gives every round the same."""
    average: Decay = 0.98
    """The model that is scored is a running average of the weights with this decay. 0 turns it off."""
    combine: Annotated[Literal["mean", "equal", "sum"], Folded] = "mean"
    """Step along the mean of the gradients, weighted by the policy or equally, or their sum as in (2)."""


class Evaluation(Section):
    """How progress is measured. Policies see the estimate; only the stopping rule sees the test metric."""

    source: Annotated[Literal["server", "clients", "training"], Folded] = "server"
    """Who estimates the metric: the server on validation data; the chosen devices on a fresh batch; or,
    for free, the devices on their training batch before the step."""
    every_rounds: Annotated[int, Field(ge=0)] = 4
    """Rounds between evaluations. 0 scores the final model alone."""
    validation_samples: Count = 128
    """Samples in each estimate by the server or the clients."""
    test_samples: Count = 2000
    """The most test samples to score, drawn once and the same for every seed."""
    misses: Annotated[Literal["measure", "estimate", "skip"], Folded] = "estimate"
    """What to log when a built-in classifier misses the target: its accuracy on all test samples; on as
    many as show the miss; or nothing, which is fastest."""
    device: TorchDevice | None = None
    """The torch device that scores the model. When unset, run.device."""
