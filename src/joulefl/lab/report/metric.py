"""How a task's test metric is named and written."""

from dataclasses import dataclass
from typing import Self

from joulefl.core.scenario import Scenario


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str
    scale: float
    """From the logged value to `unit`."""
    target: float

    @classmethod
    def of(cls, scenario: Scenario) -> Self:
        if scenario.task.factory:
            return cls("test metric", "", 1, scenario.targets.accuracy)
        if scenario.task.dataset == "lms":
            return cls("MSD", " dB", 1, scenario.targets.msd_db)
        return cls("test accuracy", "%", 100, scenario.targets.accuracy)

    @property
    def title(self) -> str:
        return self.name[0].upper() + self.name[1:]

    @property
    def label(self) -> str:
        return f"{self.title} ({self.unit.strip()})" if self.unit else self.title

    def text(self, value: float | None) -> str:
        return "–" if value is None else f"{value * self.scale:.4g}{self.unit}"
