"""Bring the checkpoint, log and summary of format 1 to today's format as they are read.

`joulefl.core.stored_scenario` does the same for the scenario.
"""

from joulefl.core.records import State
from joulefl.core.stored_scenario import from_format_1
from joulefl.core.tables import flatten


def upgraded_states(states: dict[str, State]) -> dict[str, State]:
    """Return a checkpoint's states as they are stored today."""
    own = states["folder"]
    if own["format"] > 1:
        return states
    return states | {
        "folder": {"format": 1, "scenario": from_format_1(flatten(own["scenario"]))},
        "log": {
            "bytes": own["log_bytes"],
            "round": states["totals"]["rounds"],
            "tail": "\n" * bool(own["log_bytes"]),
        },
    }
