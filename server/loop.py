"""A run with a folder, the same for every runtime: play rounds, log and checkpoint them."""

import logging
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Self

from flwr.serverapp import Grid

from joulefl.core.errors import InputError
from joulefl.core.plugins import read_once
from joulefl.core.records import Emulator, State
from joulefl.core.scenario import Scenario
from joulefl.core.settings.run import Targets
from joulefl.server.callbacks.base import Callback, Status
from joulefl.server.runs.earlier import starting_values
from joulefl.server.runs.folder import RunFolder
from joulefl.server.runs.record import Summary
from joulefl.server.runs.recorder import Recorder
from joulefl.server.runs.resume import run_identity
from joulefl.server.strategy import JouleStrategy, NoDevicesError

log = logging.getLogger(__name__)


class RunLoop:
    """One run. Making it checks all input; entering it takes the folder and restores the checkpoint.

    A resumed run goes on under its stored settings: they are `strategy.scenario`. One that is `deployed`
    waits out a full disk.
    """

    def __init__(
        self,
        scenario: Scenario,
        out: Path | None,
        resume: bool = False,
        emulator: Emulator | None = None,
        deployed: bool = False,
    ) -> None:
        folder = RunFolder(out, scenario, resume) if out else None
        self._plugins: dict[Path, ModuleType] = {}
        self._recorder: Recorder | None = None
        with read_once(self._plugins):
            self.strategy = JouleStrategy(folder.scenario if folder else scenario, emulator)
            if folder:
                identity = run_identity(folder.scenario, self.strategy.trainer.identity)
                self._recorder = Recorder(folder, identity, self.strategy.state, deployed)

    def __enter__(self) -> Self:
        try:
            if self._recorder and (states := self._recorder.open()):
                self._restore(states)
            else:
                self.strategy.model.start_from(starting_values(self.strategy.scenario, self.strategy.trainer))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        if self._recorder:
            self._recorder.close()

    def _restore(self, states: dict[str, State]) -> None:
        """Take up the checkpoint, with the targets that the user has changed since."""
        strategy, then = self.strategy, states["folder"]["scenario"]
        layout, model = strategy.trainer.layout, states["model"]
        if (model["weights"].size, model["buffers"].size) != (layout.weights, layout.buffers):
            raise InputError("the task's model is of another size than the run's, so the run cannot go on")
        strategy.restore(states)
        now = strategy.scenario.settings()
        edits = {
            n: v for n, v in strategy.scenario.targets if now[f"targets.{n}"] != then.get(f"targets.{n}")
        }
        self._retarget(strategy.allocation.targets.model_copy(update=edits))

    def run(self, grid: Grid, callbacks: Sequence[Callback] = ()) -> Summary:
        """Play the rounds that are left, write the folder, and return the summary."""
        strategy, recorder = self.strategy, self._recorder
        for callback in callbacks:
            self._retarget(callback.start(self._status()))
        finished = strategy.finished
        summary = recorder.stored_result(strategy.allocation.totals.rounds) if recorder and finished else None
        if summary is None:
            with read_once(self._plugins):
                summary = self._play(grid, callbacks)
        for callback in callbacks:
            callback.end(self._status(), summary)
        return summary

    def _play(self, grid: Grid, callbacks: Sequence[Callback]) -> Summary:
        strategy, recorder = self.strategy, self._recorder
        if recorder:
            recorder.begin()
        try:
            for record in strategy.play(grid):
                if recorder:
                    recorder.add(record)
                for callback in callbacks:
                    self._retarget(callback.after_round(self._status(), record))
        except NoDevicesError:
            if recorder:
                recorder.checkpoint()
            raise
        summary = strategy.result()
        if recorder:
            recorder.finish(summary, strategy.tensors())
        return summary

    def _status(self) -> Status:
        strategy, now = self.strategy, self.strategy.allocation
        return Status(strategy.scenario, now.metric, now.targets, now.totals, strategy.roster.connected())

    def _retarget(self, targets: Targets | None) -> None:
        if targets and targets != (status := self._status()).targets:
            for name, value in targets.model_dump().items():
                if getattr(targets, name) != getattr(status.targets, name):
                    log.info("targets.%s is %s from round %d on", name, value, status.totals.rounds + 1)
            self.strategy.retarget(targets)
