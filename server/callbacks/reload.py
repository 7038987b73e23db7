"""Change a live run's targets by editing its scenario file."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from joulefl.core.errors import InputError
from joulefl.core.loader import load_scenario
from joulefl.core.scenario import Scenario
from joulefl.core.settings.run import Targets
from joulefl.server.callbacks.base import Callback, Status
from joulefl.server.runs.record import Round

log = logging.getLogger(__name__)


class TargetReload(Callback):
    """Reads the scenario again between rounds, at most once in `every_s`, and applies edits of its targets.

    An edit counts once two reads in a row agree: an editor may empty a file before it writes it, and an
    empty scenario is a valid one.
    """

    def __init__(
        self, source: str | Path, overrides: Mapping[str, Any] | None = None, every_s: float = 0.5
    ) -> None:
        self._source, self._overrides, self._every_s = source, overrides, every_s
        self._read_at_s = time.monotonic()
        self._original = load_scenario(source, overrides)
        self._last_read: Scenario | str = self._original
        self._handled: Scenario | str = self._original
        self._targets = self._original.targets
        """The file's, as of the last edit that the run took."""
        self._offered: tuple[Targets, Targets] | None = None
        """What the run was offered after the last round, and the file's targets then."""

    def start(self, status: Status) -> Targets:
        """Drop live edits that were taken back while the run was stopped, but not its past `changes`."""
        scenario = status.scenario
        past = (change for change in scenario.changes if change.round <= status.totals.rounds)
        scheduled = {name for change in past for name in change.model_dump(exclude_none=True)}
        return status.targets.model_copy(update={n: v for n, v in scenario.targets if n not in scheduled})

    def after_round(self, status: Status, record: Round) -> Targets | None:
        # The run may have refused the last offer, for a target that its metric cannot reach.
        if self._offered and status.targets == self._offered[0]:
            self._targets = self._offered[1]
        self._offered = None
        if time.monotonic() - self._read_at_s < self._every_s:
            return None
        self._read_at_s = time.monotonic()
        previous, self._last_read = self._last_read, self._read()
        if self._last_read != previous or previous == self._handled:
            return None
        self._handled = previous
        if isinstance(previous, str):
            log.warning("Keeping the targets as they are: %s", previous)
            return None
        if _with_targets_of(self._original, previous) != self._original:
            log.warning("%s: only edits of [targets] apply to a run in progress", self._source)
        return self._apply(status, previous)

    def _read(self) -> Scenario | str:
        """Return the scenario as it is now, or what is wrong with it."""
        try:
            return load_scenario(self._source, self._overrides)
        except (InputError, OSError) as error:
            return str(error)

    def _apply(self, status: Status, scenario: Scenario) -> Targets:
        edits = {name: value for name, value in scenario.targets if value != getattr(self._targets, name)}
        self._offered = status.targets.model_copy(update=edits), scenario.targets
        return self._offered[0]


def _with_targets_of(donor: Scenario, scenario: Scenario) -> Scenario:
    return scenario.model_copy(update={"targets": donor.targets})
