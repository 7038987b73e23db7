"""A folder of runs that a restarted service carries on: resume the newest run, or begin the next."""

import logging
import re
from pathlib import Path

from joulefl.core.scenario import Scenario
from joulefl.server.runs.checkpoints import DamagedRunError
from joulefl.server.runs.folder import SCENARIO, RunFolder, is_finished
from joulefl.server.runs.resume import OtherRunError, run_identity
from joulefl.tasks import make_trainer

log = logging.getLogger(__name__)


def next_run(scenario: Scenario, parent: Path) -> tuple[Path, bool]:
    """Return the folder under `parent` to run in, and whether it is to be resumed.

    Folders are numbered and not dated, since the clock of a machine with no battery may go back.
    """
    runs = {
        int(path.name[4:]): path for path in parent.glob("run-*") if re.fullmatch(r"run-[0-9]+", path.name)
    }
    last = max(runs, default=0)
    if runs and (runs[last] / SCENARIO).is_file() and not is_finished(runs[last]):
        try:
            folder = RunFolder(runs[last], scenario, resume=True)
            identity = run_identity(folder.scenario, make_trainer(folder.scenario).identity)
            folder.stored_states(identity, arrays=False)
            return runs[last], True
        except (OtherRunError, DamagedRunError) as error:
            log.warning("Leaving a run unfinished: %s", error)
    return parent / f"run-{last + 1:04d}", False
