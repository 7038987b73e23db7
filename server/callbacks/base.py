"""How metrics, progress bars and edits of the targets attach to the round loop."""

from collections.abc import Callable
from dataclasses import dataclass

from joulefl.core.metric import Metric
from joulefl.core.records import Bools
from joulefl.core.scenario import Scenario
from joulefl.core.settings.run import Targets
from joulefl.server.runs.record import Round, Summary
from joulefl.server.runs.totals import Totals


@dataclass(frozen=True)
class Status:
    """A run between two rounds."""

    scenario: Scenario
    metric: Metric
    targets: Targets
    """Those in force."""
    totals: Totals
    connected: Callable[[], Bools]
    """Returns, over the fleet, who is connected at that moment. Any thread may call it."""


class Callback:
    """Watches a run, in the loop's own thread. One that returns targets puts them in force."""

    def start(self, status: Status) -> Targets | None:
        """Called before the first round, also of a resumed run."""

    def after_round(self, status: Status, record: Round) -> Targets | None:
        """Called after each round."""

    def end(self, status: Status, summary: Summary) -> None:
        """Called once the run has finished and its folder is written."""
