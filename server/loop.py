"""A run with a folder, the same for every runtime: play rounds, log and checkpoint them."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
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
from joulefl.server.runs.folder import RunFolder
from joulefl.server.runs.migration import completed_states
from joulefl.server.runs.record import Summary
from joulefl.server.runs.recorder import Recorder
from joulefl.server.runs.resume import run_identity
from joulefl.server.runs.stored_weights import starting_values
from joulefl.server.strategy import JouleStrategy, NoDevicesError

log = logging.getLogger(__name__)

#: What a summary says of the targets.
_JUDGEMENT = ("target", "reached", "in_time", "time_to_target_s", "energy_to_target_j", "limit")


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
        self._retargeted = False
        with read_once(self._plugins):
            self.strategy = JouleStrategy(folder.scenario if folder else scenario, emulator)
            if folder:
                identity = run_identity(folder.scenario, self.strategy.trainer.identity)
                self._recorder = Recorder(folder, identity, self._state, deployed)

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

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        if self._recorder:
            self._recorder.close(refused=isinstance(error, InputError))

    def _state(self) -> dict[str, State]:
        return self.strategy.state() | {"metric": asdict(self.strategy.allocation.metric)}

    def _restore(self, states: dict[str, State]) -> None:
        """Take up the checkpoint, with the targets that the user has changed since."""
        strategy, then = self.strategy, states["folder"]["scenario"]
        layout, model = strategy.trainer.layout, states["model"]
        if (model["weights"].size, model["buffers"].size) != (layout.weights, layout.buffers):
            raise InputError("the task's model is of another size than the run's, so the run cannot go on")
        strategy.restore(completed_states(states, strategy.state()))
        now = strategy.scenario.settings()
        edits = {
            n: v for n, v in strategy.scenario.targets if now[f"targets.{n}"] != then.get(f"targets.{n}")
        }
        self._retarget(strategy.allocation.targets.model_copy(update=edits))

    def run(self, grid: Grid, callbacks: Sequence[Callback] = ()) -> Summary:
        """Play the rounds that are left, write the folder, and return the summary."""
        for callback in callbacks:
            self._retarget(callback.start(self._status()))
        if (summary := self._stored_result()) is None:
            with read_once(self._plugins):
                summary = self._play(grid, callbacks)
        for callback in callbacks:
            callback.end(self._status(), summary)
        return summary

    def _stored_result(self) -> Summary | None:
        """Return the summary of a run with nothing left to do. Its score and its model stay as they are."""
        strategy, recorder = self.strategy, self._recorder
        if not (recorder and strategy.finished):
            return None
        summary = recorder.stored_result(strategy.allocation.totals.rounds)
        if summary is None and strategy.evaluator.kept is None:
            # Format 1 scored its model after the last round, so that takes one more.
            strategy.evaluator.reopen()
        elif summary and self._retargeted:
            judged = strategy.result()
            summary |= {key: judged[key] for key in _JUDGEMENT}
            recorder.begin()
            recorder.finish(summary, tensors=None)
        return summary

    def _play(self, grid: Grid, callbacks: Sequence[Callback]) -> Summary:
        strategy, recorder = self.strategy, self._recorder
        if recorder:
            recorder.begin()
        try:
            for record in strategy.play(grid):
                if recorder:
                    recorder.add(record, strategy.finished, strategy.inputs)
                for callback in callbacks:
                    targets = callback.after_round(self._status(), record)
                    try:
                        self._retarget(targets)
                    except InputError as error:
                        log.warning("Keeping the targets as they are: %s", error)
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
        return Status(strategy.scenario, now.metric, now.targets, now.totals, strategy.roster.connected)

    def _retarget(self, targets: Targets | None) -> None:
        if targets and targets != (status := self._status()).targets:
            self.strategy.retarget(targets)
            self._retargeted = True
            for name, value in targets.model_dump().items():
                if getattr(targets, name) != getattr(status.targets, name):
                    log.info("targets.%s is %s from round %d on", name, value, status.totals.rounds + 1)
