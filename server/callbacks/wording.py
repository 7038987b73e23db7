"""How a run's result is put into words, the same in the terminal and in the report."""

from collections.abc import Mapping, Sequence

from joulefl.server.runs.record import Summary

#: What a reader is told of runs that were stored in format 1.
FORMAT_1 = "Format 1 did not record tests on the devices, so their joules, seconds and bytes are missing."
_MOST_NAMES = 5
_WHY_STOPPED = {
    "target": "it met the target",
    "plateau": "more training no longer improved the model",
    "time": "its time was up",
    "energy": "its energy was spent",
    "rounds": "it came to run.rounds",
}


def three_digits(value: float) -> str:
    """Write a number to its third digit, or as a whole number if it has more.

    >>> three_digits(1234.5), three_digits(0.5)
    ('1,234', '0.500')
    """
    exponent = int(f"{value:.2e}".partition("e")[2])
    return format(value, f",.{max(0, 2 - exponent)}f" if exponent > -5 else ".2e")


def rounds_text(count: int) -> str:
    """Write a count of rounds.

    >>> rounds_text(1), rounds_text(1200)
    ('1 round', '1,200 rounds')
    """
    return f"{count:,} round{'s' * (count != 1)}"


def score_text(score: float | None) -> str:
    return "–" if score is None else f"{score:.4g}"


def final_score(summary: Mapping[str, float | None]) -> float | None:
    """Return the test metric of the model that a run kept, under whichever key its summary has it."""
    return summary.get("test_accuracy", summary.get("msd_db"))


def some_names(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + f" and {more:,} more" * (more > 0)


def main_parts(parts_j: Mapping[str, float]) -> str:
    """Name a bill's parts of 1% or more, the largest first.

    >>> main_parts({"uplink": 1.0, "compute": 3.0, "codec": 0.01, "idle": 0.0})
    'compute 75%, uplink 25%, the rest 0.2%'
    """
    total_j = sum(parts_j.values())
    shares = sorted(((joules / total_j, part) for part, joules in parts_j.items() if joules), reverse=True)
    rest = sum(share for share, _ in shares if share < 0.01)
    named = [f"{part} {share:.0%}" for share, part in shares if share >= 0.01]
    return ", ".join(named + [f"the rest {rest:.1%}"] * (rest >= 0.0005)) or "nothing"


def why_stopped(summary: Summary) -> str:
    return f"The run stopped because {_WHY_STOPPED.get(summary['stopped'], summary['stopped'])}."


def faulty(names: Sequence[str]) -> str:
    return f"Named as faulty, for replies unlike the other devices': {some_names(names)}."


def lacks_devices(summary: Summary) -> bool:
    """Return whether a run's score leaves devices out. Format 1 did not record that."""
    return summary["coverage"] is not None and summary["coverage"] < 1


def warnings_of(summary: Summary) -> list[str]:
    """Return what kept a run from its target, and what makes its figures less than they seem."""
    found = [summary["limit"]] if summary["limit"] else []
    if lacks_devices(summary):
        found.append(f"The score covers only {summary['coverage']:.1%} of the devices.")
    if suspects := [name for name, device in summary["devices"].items() if device.get("suspect")]:
        found.append(faulty(suspects))
    return found + [FORMAT_1] * (summary["format"] == 1)
