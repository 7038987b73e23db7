"""One run in one process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import to_builtins

from joulefl.core.errors import InputError
from joulefl.core.loader import load_scenario
from joulefl.core.scenario import Scenario
from joulefl.lab.grid_threads import simulated_devices
from joulefl.server.callbacks.base import Callback, Status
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


class _Keep(Callback):
    def __init__(self) -> None:
        self.lines: list[Round] = []

    def after_round(self, status: Status, record: Round) -> None:
        self.lines.append(record)


def run(
    scenario: str | Path | Scenario = "mnist",
    *,
    overrides: Mapping[str, Any] | None = None,
    seed: int | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    callbacks: Sequence[Callback] = (),
    report: bool = True,
) -> Result:
    """Run a scenario, given as a TOML file or a preset.

    Args:
        overrides: Settings by dotted key, such as ``{"devices.count": 20}``.
        seed: In the place of the scenario's `run.seed`, which is 0 unless set.
        out: The run folder to write. With None, nothing is written.
        resume: Continue from the checkpoint in `out`.
        callbacks: Called before, during and after the run.
        report: Whether the folder gets its `report.html`.
    """
    if overrides or seed is not None or not isinstance(scenario, Scenario):
        scenario = load_scenario(scenario, overrides, seed)
    if resume and out is None:
        raise InputError("resume needs the run folder, as out")
    if scenario.network.real:
        raise InputError("network.real needs real devices: use `joulefl server` and `joulefl client`")
    folder, keep = None if out is None else Path(out).absolute(), _Keep()
    with (
        RunLoop(scenario, folder, resume) as job,
        simulated_devices(job.strategy.scenario, job.strategy.trainer, job.strategy.downlink.find) as grid,
    ):
        summary = job.run(grid, callbacks if folder else [*callbacks, keep])
        if folder and report:
            from joulefl.lab.report import write_report

            write_report(folder)
    return Result(summary, folder, keep.lines)
