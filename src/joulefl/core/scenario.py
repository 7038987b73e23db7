"""The scenario: every setting of a run, validated once."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import Field, PrivateAttr, model_validator

from joulefl.core.settings.base import Section
from joulefl.core.settings.changes import Change
from joulefl.core.settings.channel import ChannelSettings, Ris
from joulefl.core.settings.codec import CodecSettings
from joulefl.core.settings.devices import Devices, Server
from joulefl.core.settings.evaluation import Evaluation
from joulefl.core.settings.network import Network
from joulefl.core.settings.optimizer import Optimizer
from joulefl.core.settings.policy import PolicySettings
from joulefl.core.settings.run import Run, Targets
from joulefl.core.settings.task import TaskSettings
from joulefl.core.tables import Table, differing, flatten

#: The format of a run's folder, and so of the scenario in it.
FORMAT = 2

#: Settings whose value may be a path, and those whose value may be an import path.
PATH_KEYS = ("task.data_dir", "task.start_from", "channel.trace", "devices.profile", "devices.harvest_w")
IMPORT_KEYS = ("task.factory", "policy.name", "codec.name", "channel.model")

#: Settings that change no round's result, and so may differ when a run is resumed.
OPERATIONAL = frozenset(
    [f"run.{name}" for name in ("rounds", "stop_at_target", "reply_timeout_s", "join_timeout_s")]
    + ["run.checkpoint_every_s", "run.slowdown", "run.device", "evaluation.device"]
    + ["task.data_dir", "task.accept_changes", "devices.excused"]
)


@dataclass(frozen=True)
class Origin:
    """Where a scenario's settings came from. It plays no part in comparing scenarios."""

    preset: str = field(default="", compare=False)
    profiles: tuple[str, ...] = field(default=(), compare=False)
    """The built-in ones that `devices.profile` named."""
    chosen: frozenset[str] = field(default=frozenset(), compare=False)
    """The keys that the user set, in files of their own or as overrides."""
    loaded: Table | None = field(default=None, compare=False, repr=False)
    """Every setting as it was loaded, which shows what a copy has changed since."""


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
    _origin: Origin = PrivateAttr(Origin())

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
        accuracies = [c.accuracy for c in self.changes if c.accuracy is not None]
        accuracies += [] if self.targets.best else [self.targets.accuracy]
        if self.task.factory is None and not all(0 < accuracy <= 1 for accuracy in accuracies):
            raise ValueError("targets.accuracy is a fraction above 0 and at most 1: write 0.9 for 90%")
        return self

    def changed(self, name: str, round_number: int, default: Any) -> Any:
        """Return the value of a field of `changes` that is in force in a round."""
        due = [c for c in self.changes if c.round <= round_number and getattr(c, name) is not None]
        return getattr(max(due, key=lambda change: change.round), name) if due else default

    def edited(self, section: str, **settings: Any) -> Self:
        """Return a copy with some settings of one section replaced. They are not validated."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=settings)})

    def settings(self) -> Table:
        """Return every setting by its dotted key, with None for those that are unset."""
        changes = [change.model_dump(mode="json", exclude_none=True) for change in self.changes]
        return flatten(self.model_dump(mode="json") | {"changes": changes})

    @property
    def origin(self) -> Origin:
        """What a program sets by a constructor or by `model_copy` counts as chosen too."""
        known = self._origin
        if known.loaded is None:
            return Origin(chosen=frozenset(flatten(self.model_dump(exclude_unset=True))))
        return replace(known, chosen=known.chosen | differing(known.loaded, self.settings()))

    def with_origin(self, origin: Origin) -> Self:
        copy = self.model_copy()
        copy._origin = replace(origin, loaded=self.settings())
        return copy

    def files(self) -> dict[str, str]:
        """Return the settings that name a file or a folder. That of an import path keeps its ``:name``."""
        settings = self.settings()
        return {
            key: value
            for key in (*PATH_KEYS, *IMPORT_KEYS)
            if isinstance(value := settings.get(key), str) and (key in PATH_KEYS or ".py:" in value)
        }

    def to_toml(self, folder: Path | None = None) -> str:
        """Return every setting as a file that repeats the run. In `folder`, it can move with its files."""
        origin = self.origin
        own = {
            "format": FORMAT,
            "preset": origin.preset,
            "profiles": origin.profiles,
            "chosen": sorted(origin.chosen),
        }
        if folder and (files := self.files()):
            with suppress(ValueError):  # On Windows, a file is on another drive.
                own["relative"] = {
                    key: Path(os.path.relpath(path, folder)).as_posix() for key, path in files.items()
                }
        return tomli_w.dumps({"origin": own} | self.model_dump(exclude_none=True))

    def identity(self) -> Table:
        """Return the settings that decide a run's results."""
        return {key: value for key, value in self.settings().items() if key not in OPERATIONAL}
