"""How the server steps the model. Every policy gets the same."""

from typing import Annotated, Literal

from pydantic import Field

from joulefl.core.settings.base import Folded, Fraction, NonNegative, Positive, Section

Decay = Annotated[float, Field(ge=0, lt=1)]


class Optimizer(Section):
    """The server's optimizer."""

    name: Annotated[
        Literal["adam", "sgd", "momentum", "adagrad", "fedavg", "fedadam", "scaffold"], Folded
    ] = "adam"
    """One of torch's optimizers; fedavg, which takes the mean of the devices' local models; Flower's
    fedadam; or scaffold, which steps learning_rate times as far as fedavg and corrects the local steps."""
    learning_rate: Positive = 0.0018
    """The step size."""
    momentum: Decay = 0.5
    """Adam's first decay factor, which falls in rounds of over reference_samples; or SGD's momentum."""
    second_moment: Decay = 0.99
    """Adam's second decay factor."""
    tau: Positive = 1e-3
    """For fedadam: what is added to the root of the second moment."""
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
    robust: bool = True
    """Scale down a reply that is far larger than the other devices', and name a device that keeps sending
    such. It guards against faults, not against attackers."""
