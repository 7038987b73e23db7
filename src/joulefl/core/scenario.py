"""The scenario: every setting of a run, validated once."""

from typing import Any, Self

import tomli_w
from pydantic import Field, model_validator

from joulefl.core.settings.base import Section
from joulefl.core.settings.changes import Change
from joulefl.core.settings.channel import ChannelSettings, Ris
from joulefl.core.settings.codec import CodecSettings
from joulefl.core.settings.devices import Devices, Server
from joulefl.core.settings.learning import Evaluation, Optimizer
from joulefl.core.settings.network import Network
from joulefl.core.settings.policy import PolicySettings
from joulefl.core.settings.run import Run, Targets
from joulefl.core.settings.task import TaskSettings

#: Settings that change no round's result, and so may differ when a run is resumed.
_OPERATIONAL: dict[str, Any] = {
    "run": {"rounds", "stop_at_target", "reply_timeout_s", "join_timeout_s", "checkpoint_every_s"}
    | {"slowdown", "device"},
    "task": {"data_dir"},
    "evaluation": {"device"},
}


class Scenario(Section):
    """Every setting of a run. `joulefl.core.loader.load_scenario` makes one from a file or a preset."""

    run: Run = Field(default_factory=Run)
    targets: Targets = Field(default_factory=Targets)
    task: TaskSettings = Field(default_factory=TaskSettings)
    policy: PolicySettings = Field(default_factory=PolicySettings)
    codec: CodecSettings = Field(default_factory=CodecSettings)
    devices: Devices = Field(default_factory=Devices)
    server: Server = Field(default_factory=Server)
    optimizer: Optimizer = Field(default_factory=Optimizer)
    evaluation: Evaluation = Field(default_factory=Evaluation)
    channel: ChannelSettings = Field(default_factory=ChannelSettings)
    ris: Ris = Field(default_factory=Ris)
    network: Network = Field(default_factory=Network)
    changes: tuple[Change, ...] = ()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        classes = self.task.classes
        if len(classes) == 1 or len(set(classes)) != len(classes):
            raise ValueError("task.classes needs two or more different classes")
        for change in self.changes:
            new = change.classes
            if new is not None and not len(new) == len(set(new)) == len(classes):
                raise ValueError(
                    f"the change at round {change.round} needs as many classes as task.classes, each once"
                )
        accuracies = [self.targets.accuracy, *(c.accuracy for c in self.changes if c.accuracy is not None)]
        if self.task.factory is None and not all(0 < accuracy <= 1 for accuracy in accuracies):
            raise ValueError("targets.accuracy is a fraction above 0 and at most 1: write 0.9 for 90%")
        return self

    def changed(self, name: str, round_number: int, default: Any) -> Any:
        """Return the value of a field of `changes` that is in force in a round."""
        due = [c for c in self.changes if c.round <= round_number and getattr(c, name) is not None]
        return getattr(max(due, key=lambda change: change.round), name) if due else default

    def to_toml(self) -> str:
        """Return every setting as a file that repeats the run."""
        return tomli_w.dumps(self.model_dump(exclude_none=True))

    def identity(self) -> dict[str, Any]:
        """Return the settings that decide a run's results."""
        return self.model_dump(mode="json", exclude=_OPERATIONAL)
