"""One run in one process."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import to_builtins

from joulefl.core.errors import InputError
from joulefl.core.loader import load_scenario
from joulefl.core.scenario import Scenario
from joulefl.lab.devices import simulated_devices
from joulefl.server.callbacks.base import Callback, Status
from joulefl.server.callbacks.tensorboard import TensorBoard
from joulefl.server.loop import RunLoop
from joulefl.server.runs.folder import read_lines
from joulefl.server.runs.record import Round, Summary


@dataclass
class Result:
    """A finished run."""

    summary: Summary
    """The content of `summary.json`."""
    folder: Path | None
    _kept: list[Round] = field(repr=False)

    @cached_property
    def rounds(self) -> list[dict[str, Any]]:
        """The lines of `rounds.jsonl`. With a folder, they are read on first use."""
        return read_lines(self.folder) if self.folder else to_builtins(self._kept)


class _EachRound(Callback):
    def __init__(self, take: Callable[[Round], object]) -> None:
        self._take = take

    def after_round(self, status: Status, record: Round) -> None:
        self._take(record)


def run(
    scenario: str | Path | Scenario = "mnist",
    *,
    overrides: Mapping[str, Any] | None = None,
    seed: int | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    callbacks: Sequence[Callback] = (),
    on_round: Callable[[dict[str, Any]], object] | None = None,
    tensorboard: str | Path | None = None,
    report: bool = True,
) -> Result:
    """Run a scenario, given as a TOML file or a preset.

    Args:
        overrides: Settings by dotted key, such as ``{"devices.count": 20}``.
        seed: In the place of the scenario's `run.seed`, which is 0 unless set.
        out: The run folder to write. With None, nothing is written.
        resume: Continue from the checkpoint in `out`.
        callbacks: Called before, during and after the run.
        on_round: Gets each round's line of the log, as for an experiment tracker.
        tensorboard: A folder for TensorBoard's event files. This needs the extra of that name.
        report: Whether the folder gets its `report.html`.
    """
    if overrides or seed is not None or not isinstance(scenario, Scenario):
        scenario = load_scenario(scenario, overrides, seed)
    if resume and out is None:
        raise InputError("resume needs the run folder, as out")
    if scenario.network.real:
        raise InputError("network.real needs real devices: use `joulefl server` and `joulefl client`")
    folder, kept, callbacks = None if out is None else Path(out).absolute(), list[Round](), list(callbacks)
    if not folder:
        callbacks.append(_EachRound(kept.append))
    if on_round:
        callbacks.append(_EachRound(lambda record: on_round(to_builtins(record))))
    with ExitStack() as stack:
        if tensorboard:
            callbacks.append(stack.enter_context(TensorBoard(tensorboard)))
        loop = stack.enter_context(RunLoop(scenario, folder, resume))
        strategy = loop.strategy
        with simulated_devices(strategy.scenario, strategy.trainer, strategy.downlink.find) as grid:
            summary = loop.run(grid, callbacks)
        if folder and report:
            from joulefl.lab.report import write_report

            write_report(folder)
    return Result(summary, folder, kept)
