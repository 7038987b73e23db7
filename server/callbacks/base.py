"""How logs, metrics and progress bars attach to the round loop."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from joulefl.server.strategy import JouleStrategy

#: One line of `rounds.jsonl`. docs/run-folder.md lists its keys.
Line = dict[str, Any]
#: The content of `summary.json`.
Summary = dict[str, Any]


class Hook:
    """Watches a run. The loop calls each method in its own thread, between rounds."""

    def start(self, strategy: JouleStrategy) -> None:
        """Called before the first round, also of a resumed run."""

    def after_round(self, strategy: JouleStrategy, line: Line) -> None:
        """Called after each round."""

    def end(self, strategy: JouleStrategy, summary: Summary) -> None:
        """Called once the run has finished and its folder is written."""
