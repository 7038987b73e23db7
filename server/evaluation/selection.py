"""Choose the best model by validation, although not every device scores every model."""

import numpy as np

from joulefl.core.records import State
from joulefl.server.evaluation.scoring import Candidate, Scoring
from joulefl.server.guard import Guard


class Selection:
    """Two models are compared on the devices that scored both, apart from those whose replies are faulty."""

    def __init__(self, scoring: Scoring, guard: Guard, sign: int) -> None:
        self._scoring, self._guard, self._sign = scoring, guard, sign
        self.kept: Candidate | None = None
        self._covered: Candidate | None = None
        """The best earlier model that every device has scored."""

    def trusted(self, candidate: Candidate) -> set[int]:
        return candidate.validations.keys() - set(np.flatnonzero(self._guard.suspects).tolist())

    def _gain(self, new: Candidate, old: Candidate) -> float | None:
        both = self.trusted(new) & old.validations.keys()
        after, before = (self._scoring.validation(each, both) for each in (new, old))
        return None if after is None or before is None else self._sign * (after - before)

    def offer(self, candidate: Candidate, by_merit: bool) -> float | None:
        """Keep a model: `by_merit` only if it is better, and otherwise always.

        Return the gain in the kept model's score, if that is known.
        """
        kept, replaces = self.kept, bool(candidate.validation or candidate.tests)
        gain = self._gain(candidate, kept) if kept else None
        if by_merit and kept and kept.validation and not self._scoring.lacking(kept):
            self._covered = self._better(kept)
        if by_merit and kept and kept.validation:
            new_devices = self.trusted(candidate) - kept.validations.keys()
            if len(new_devices) <= len(kept.validations.keys() - candidate.validations.keys()):
                replaces = gain is not None and gain >= 0
        if replaces:
            self.kept = candidate
        if gain is not None and self._covered is kept and not self._scoring.lacking(candidate):
            self._covered = None  # `kept` is at least as good, and as well covered.
        return gain and gain * replaces

    def settle(self) -> None:
        """Training without some devices may have suited the others at their cost. The last test shows it."""
        self.kept = self.kept and self._better(self.kept)

    def _better(self, candidate: Candidate) -> Candidate:
        covered = self._covered
        return covered if covered and (self._gain(candidate, covered) or 0) < 0 else candidate

    def state(self) -> dict[str, State]:
        candidates = {"kept": self.kept, "covered": self._covered}
        return {name: candidate.state() for name, candidate in candidates.items() if candidate}

    def restore(self, states: dict[str, State]) -> None:
        self.kept, self._covered = (
            Candidate.restored(states[name]) if name in states else None for name in ("kept", "covered")
        )
