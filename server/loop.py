"""A run with a folder, the same for every runtime: play rounds, log and checkpoint them."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from flwr.serverapp import Grid

from joulefl.core.records import Emulator
from joulefl.core.scenario import Scenario
from joulefl.core.settings.run import Targets
from joulefl.server.callbacks.base import Callback, Status
from joulefl.server.runs.folder import RunFolder
from joulefl.server.runs.record import Summary
from joulefl.server.runs.totals import summarize
from joulefl.server.strategy import JouleStrategy, NoDevicesError


class RunLoop:
    """One run. Making it checks all input; entering it takes the folder and restores the checkpoint."""

    def __init__(
        self,
        scenario: Scenario,
        out: Path | None,
        resume: bool = False,
        emulator: Emulator | None = None,
    ) -> None:
        self._folder = RunFolder(out, scenario, resume) if out else None
        self.strategy = JouleStrategy(scenario, emulator)

    def __enter__(self) -> Self:
        if self._folder and (states := self._folder.open()):
            self.strategy.restore(states)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._folder:
            self._folder.close()

    def run(self, grid: Grid, callbacks: Sequence[Callback] = ()) -> Summary:
        """Play the rounds that are left, write the folder, and return the summary."""
        strategy, settings = self.strategy, self.strategy.scenario.run
        if self._folder and not strategy.finished(settings.rounds):
            self._folder.mark_unfinished()
        saved_at = self._checkpoint()
        for callback in callbacks:
            self._retarget(callback.start(self._status()))
        try:
            for record in strategy.play(grid, settings.rounds):
                if self._folder:
                    self._folder.append(record)
                if time.monotonic() - saved_at >= settings.checkpoint_every_s:
                    saved_at = self._checkpoint()
                for callback in callbacks:
                    self._retarget(callback.after_round(self._status(), record))
        except NoDevicesError:
            self._checkpoint()
            raise
        self._checkpoint()
        summary = self._summarize(grid)
        if self._folder:
            model = strategy.model
            self._folder.finish(summary, strategy.trainer.export(model.scored_values(), model.steps))
        for callback in callbacks:
            callback.end(self._status(), summary)
        return summary

    def _checkpoint(self) -> float:
        if self._folder:
            self._folder.checkpoint(self.strategy.state())
        return time.monotonic()

    def _status(self) -> Status:
        strategy, now = self.strategy, self.strategy.allocation
        return Status(strategy.scenario, now.metric, now.targets, now.totals, strategy.roster.connected())

    def _retarget(self, targets: Targets | None) -> None:
        if targets:
            self.strategy.allocation.targets = targets

    def _summarize(self, grid: Grid) -> Summary:
        strategy, now = self.strategy, self.strategy.allocation
        if not strategy.trainer.server_has_data:
            strategy.wait_for_devices(grid, 1)
        final = strategy.evaluation.test(
            grid, strategy.model.scored_values(), now.totals.rounds, now.targets, True
        )
        if final and now.metric.meets(final.value, now.targets):
            now.totals.mark_reached()
        return summarize(
            now.totals, strategy.scenario, now.targets, now.metric, final.value if final else None
        )
