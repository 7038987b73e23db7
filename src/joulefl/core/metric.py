"""What a task is scored by."""

from dataclasses import dataclass

from joulefl.core.settings.run import Targets


@dataclass(frozen=True)
class Metric:
    """A score's name and direction.

    >>> error = Metric("MeanSquaredError", higher_is_better=False, ceiling=0.0)
    >>> error.meets(0.1, Targets(accuracy=0.2)), error.meets(0.3, Targets(accuracy=0.2))
    (True, False)
    """

    name: str = "accuracy"
    """As it is shown to the user."""
    higher_is_better: bool = True
    ceiling: float | None = None
    """The score of a perfect model, if it is known."""
    key: str = "accuracy"
    """The setting under [targets] that holds its target, which is also its key in the log."""

    @property
    def sign(self) -> int:
        """Multiply a score by this, and higher is better."""
        return 1 if self.higher_is_better else -1

    @property
    def summary_key(self) -> str:
        return "test_accuracy" if self.key == "accuracy" else self.key

    def target(self, targets: Targets) -> float | None:
        """Return None if the best model is asked for."""
        return None if targets.best else getattr(targets, self.key)

    def meets(self, score: float, targets: Targets) -> bool:
        target = self.target(targets)
        return target is not None and self.sign * score >= self.sign * target


#: The mean-square deviation from a strongly convex task's optimum, in decibels.
MSD = Metric("msd_db", higher_is_better=False, key="msd_db")
