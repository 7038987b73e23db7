"""A folder of runs that a restarted service carries on: resume the newest run, or begin the next."""

import logging
import re
from pathlib import Path

from joulefl.core.errors import InputError
from joulefl.core.scenario import Scenario
from joulefl.server.callbacks.reload import resumed
from joulefl.server.runs.folder import SCENARIO, SUMMARY, RunFolder

log = logging.getLogger(__name__)


def next_run(scenario: Scenario, parent: Path) -> tuple[Scenario, Path, bool]:
    """Return the scenario to run, its folder under `parent`, and whether that is to be resumed.

    Folders are numbered and not dated, since the clock of a machine with no battery may go back.
    """
    runs = {
        int(path.name[4:]): path for path in parent.glob("run-*") if re.fullmatch(r"run-[0-9]+", path.name)
    }
    last = max(runs, default=0)
    if runs and (runs[last] / SCENARIO).is_file() and not (runs[last] / SUMMARY).exists():
        continued = resumed(scenario, runs[last])
        try:
            RunFolder(runs[last], continued, resume=True)
            return continued, runs[last], True
        except InputError as error:
            log.info("Leaving a run unfinished: %s", error)
    return scenario, parent / f"run-{last + 1:04d}", False
