"""How progress is measured. Every policy gets the same."""

from typing import Annotated, Literal

from pydantic import Field

from joulefl.core.settings.base import Count, Folded, Section, TorchDevice

_USUAL_PERIOD_ROUNDS = 4


class Evaluation(Section):
    """How progress is measured. Policies see the estimate; only the stopping rule sees the test metric."""

    source: Annotated[Literal["training", "server", "clients"], Folded] = "training"
    """Who estimates the metric: for free, the devices on their training batch before the step; the server
    on validation data; or the chosen devices on theirs."""
    every_rounds: Annotated[int, Field(ge=0)] | None = None
    """Rounds between evaluations. 0 scores the final model alone. When unset it is 4, except that devices
    are asked for a test only when the target is plausibly met, or rarely."""
    validation_samples: Count = 128
    """Samples in each estimate by the server or the clients."""
    test_samples: Count | None = None
    """The most test samples to score, drawn once and the same for every seed. When unset, all of them."""
    misses: Annotated[Literal["measure", "estimate", "skip"], Folded] = "estimate"
    """What to log when a test on the server misses the target: the metric of all test samples; of as many as
    show the miss; or nothing."""
    device: TorchDevice | None = None
    """The torch device that scores the model. When unset, run.device."""

    @property
    def period_rounds(self) -> int:
        return _USUAL_PERIOD_ROUNDS if self.every_rounds is None else self.every_rounds
