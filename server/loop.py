"""The round loop, the same for every runtime: wait for devices, play rounds, log and checkpoint them."""

import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from flwr.serverapp import Grid

from joulefl.core.errors import JouleflError
from joulefl.core.records import Emulator
from joulefl.core.scenario import Scenario
from joulefl.server.callbacks.base import Hook, Line, Summary
from joulefl.server.runs.folder import RunFolder
from joulefl.server.runs.totals import summarize
from joulefl.server.strategy import JouleStrategy

log = logging.getLogger(__name__)

_POLL_S = 0.05


class NoDevicesError(JouleflError):
    """No device was connected for `run.join_timeout_s`. It is raised between rounds."""


class Job:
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

    def run(self, grid: Grid, hooks: Sequence[Hook] = ()) -> Summary:
        """Play the rounds that are left, write the folder, and return the summary."""
        strategy, settings = self.strategy, self.strategy.scenario.run
        if self._folder and not _finished(strategy, settings.rounds):
            self._folder.mark_unfinished()
        saved_at = self._checkpoint()
        for hook in hooks:
            hook.start(strategy)
        try:
            for line in run_rounds(strategy, grid, settings.rounds):
                if self._folder:
                    self._folder.append(line)
                if time.monotonic() - saved_at >= settings.checkpoint_every_s:
                    saved_at = self._checkpoint()
                for hook in hooks:
                    hook.after_round(strategy, line)
        except NoDevicesError:
            self._checkpoint()
            raise
        self._checkpoint()
        summary = self._summarize(grid)
        if self._folder:
            model = strategy.model
            self._folder.finish(summary, strategy.trainer.export(model.scored_values(), model.steps))
        for hook in hooks:
            hook.end(strategy, summary)
        return summary

    def _checkpoint(self) -> float:
        if self._folder:
            self._folder.checkpoint(self.strategy.state())
        return time.monotonic()

    def _summarize(self, grid: Grid) -> Summary:
        strategy = self.strategy
        if not strategy.trainer.server_has_data:
            _wait_for_devices(strategy, grid, 1)
        final = strategy.referee.test(grid, strategy.totals.rounds, strategy.targets, final=True)
        if strategy.referee.meets(final, strategy.targets):
            strategy.totals.mark_reached()
        name, value = strategy.trainer.metric_name, final.value if final else None
        return summarize(strategy.totals, strategy.problem, strategy.targets, name, value)


def run_rounds(strategy: JouleStrategy, grid: Grid, last_round: int) -> Iterator[Line]:
    """Yield each round's line, until `last_round` or, with `run.stop_at_target`, the target."""
    scenario, wanted = strategy.scenario, strategy.scenario.devices.count
    while not _finished(strategy, last_round):
        _wait_for_devices(strategy, grid, wanted)
        wanted, began = 1, time.monotonic()
        line = strategy.play_round(grid)
        yield line
        if (pause_s := began + scenario.run.slowdown * line["latency_s"] - time.monotonic()) > 0:
            time.sleep(pause_s)


def _finished(strategy: JouleStrategy, last_round: int) -> bool:
    totals = strategy.totals
    return totals.rounds >= last_round or (strategy.scenario.run.stop_at_target and totals.reached)


def _wait_for_devices(strategy: JouleStrategy, grid: Grid, wanted: int) -> None:
    """Return once `wanted` devices are connected; after `run.join_timeout_s`, any at all will do."""
    settings = strategy.scenario.run
    # At the start, devices load their data before they answer. Later, one newcomer must not stall the rest.
    timeout_s = settings.reply_timeout_s if wanted == 1 and strategy.roster.nodes else settings.join_timeout_s
    deadline = time.monotonic() + settings.join_timeout_s
    while (connected := strategy.admit(grid, timeout_s)) < wanted:
        if time.monotonic() < deadline:
            time.sleep(_POLL_S)
        elif connected:
            log.warning("Going on with %d of %d devices; the others may join at any time", connected, wanted)
            return
        else:
            raise NoDevicesError(
                f"no device was connected for {settings.join_timeout_s:g} s (run.join_timeout_s). "
                "The run is saved: continue it with --resume"
            )
