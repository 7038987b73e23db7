"""How the server steps the model. Every policy gets the same."""

import math
from typing import Annotated, Literal

from pydantic import Field

from joulefl.core.settings.base import Folded, NonNegative, Positive, Section

Decay = Annotated[float, Field(ge=0, lt=1)]
_MUON_RATE, _OTHER_RATE = 0.0125, 0.0018


class Optimizer(Section):
    """The server's optimizer."""

    name: Annotated[
        Literal["muon", "adam", "sgd", "momentum", "adagrad", "fedavg", "fedadam", "scaffold"], Folded
    ] = "muon"
    """muon, which orthogonalises each layer's step and sizes it by itself; one of torch's optimizers; fedavg,
    which takes the mean of the devices' local models; Flower's fedadam; or scaffold, which steps
    learning_rate times as far as fedavg and corrects the local steps."""
    learning_rate: Positive | None = None
    """The step size. Under muon it is the most that a layer of 1,000 inputs takes, in Adam's units. When
    unset, 0.0125 under muon and 0.0018 otherwise."""
    momentum: Decay = 0.6
    """The first decay factor of muon and Adam, or SGD's momentum."""
    second_moment: Decay = 0.99
    """Their second decay factor."""
    tau: Positive = 1e-3
    """For fedadam: what is added to the root of the second moment."""
    warmup_steps: Annotated[int, Field(ge=0)] = 3
    """The step size grows linearly over this many steps."""
    decay_steps: NonNegative = 60.0
    """The step size is divided by sqrt(1 + step / decay_steps). 0 keeps it constant."""
    freeze_norms_after: Annotated[int, Field(ge=0)] = 20
    """Under muon, where devices hold unlike data, BatchNorm trains with its running statistics after this
    many steps, as it is scored. 0 never does."""
    reference_samples: Annotated[int, Field(ge=0)] = 0
    """Under adam and adagrad, learning_rate is that of a round of this many samples, and grows with their
    square root. 0 gives every round the same."""
    shaped: bool = False
    """Under adam, adagrad and momentum, shape each layer's gradient and step as muon does."""
    average: Decay = 0.995
    """The model that is scored is a running average of the weights, over about the last quarter of the
    run. Its decay never exceeds this. 0 turns it off."""
    combine: Annotated[Literal["mean", "equal", "sum"], Folded] = "mean"
    """Step along the gradients' mean, weighted by the policy or equally, or their sum as in the papers."""
    robust: bool = True
    """Scale down a reply that is far larger than the other devices', and name a device that keeps sending
    such. It guards against faults, not against attackers."""

    @property
    def rate(self) -> float:
        return self.learning_rate or (_MUON_RATE if self.name == "muon" else _OTHER_RATE)

    def sends_change(self, local_steps: float) -> bool:
        """Return whether a device replies with the change that its steps made, and not with a gradient."""
        return self.name == "muon" and local_steps > 1

    def schedule(self, steps: int, local_steps: int | None = None) -> float:
        """Return the share of the step size after so many steps. Local ones count toward the warm-up."""
        warmup = min(1, ((steps if local_steps is None else local_steps) + 1) / max(self.warmup_steps, 1))
        return warmup / math.sqrt(1 + steps / self.decay_steps) if self.decay_steps else warmup
