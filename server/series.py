"""A folder of runs that a restarted service carries on: resume the newest run, or begin the next."""

import logging
import re
from pathlib import Path

from joulefl.core.scenario import Scenario
from joulefl.server.folder import SCENARIO, SUMMARY, read_scenario
from joulefl.server.reload import resumed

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
        if continued.identity() == read_scenario(runs[last]).identity():
            return continued, runs[last], True
        log.info("Leaving %s unfinished, since it is a run of another scenario", runs[last])
    return scenario, parent / f"run-{last + 1:04d}", False
