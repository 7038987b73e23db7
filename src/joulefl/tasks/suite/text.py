"""The next letter in Shakespeare's plays. Each of the 24 roles who speak most is a device."""

import re
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

from joulefl.tasks.suite.public_data import Download, Split, accuracy, owner, reading, samples
from joulefl.tasks.task import Task

ROLES, ALPHABET, TEST_SAMPLES_EACH = 24, 65, 16
#: The letters in a sample. The model predicts the one that follows each.
LENGTH = 32
PLAYS = Download(
    "input.txt",
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
    "Tiny Shakespeare, compiled by Andrej Karpathy (the plays are in the public domain)",
)
#: A role's name and a colon on one line, then its lines up to an empty one.
_SPEECH = re.compile(r"^(?P<role>[^\n]+):\n(?P<lines>.+?\n)(?:\n|\Z)", re.MULTILINE | re.DOTALL)


def make_task(data_dir: Path | None = None) -> Task:
    return Task(
        model=LetterModel,
        loss=nn.functional.cross_entropy,
        metric=accuracy,
        federated_data=partial(read_role, data_dir),
        ceiling=1.0,
        thread_safe=True,
    )


class LetterModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(ALPHABET, 16)
        self.gru = nn.GRU(16, 96, batch_first=True)
        self.out = nn.Linear(96, ALPHABET)

    def forward(self, letters: Tensor) -> Tensor:
        """Return scores as `cross_entropy` takes them: [sample, next letter, position]."""
        states, _ = self.gru(self.embed(letters))
        return self.out(states).transpose(1, 2)


@cache
def read_role(data_dir: Path | None, device: int) -> Split:
    """Train on overlapping windows of the first nine tenths of a role, and test on what follows."""
    with reading(path := PLAYS.fetch(data_dir)):
        alphabet, roles = _read_plays(path)
    letters = np.searchsorted(alphabet, list(owner(roles, device, "roles")))
    cut = len(letters) * 9 // 10
    train = sliding_window_view(letters[:cut], LENGTH + 1)[::4]
    test = sliding_window_view(letters[cut:], LENGTH + 1)[:: LENGTH + 1][:TEST_SAMPLES_EACH]
    return samples(train[:, :-1], train[:, 1:]), samples(test[:, :-1], test[:, 1:])


@cache
def _read_plays(path: Path) -> tuple[list[str], list[str]]:
    """Return the alphabet, and all that each role says, from the longest role down."""
    plays, roles = path.read_text(encoding="utf-8"), defaultdict[str, str](str)
    if len(alphabet := sorted(set(plays))) != ALPHABET:
        raise ValueError(f"{len(alphabet)} different letters, not {ALPHABET}")
    for speech in _SPEECH.finditer(plays):
        roles[speech["role"]] += speech["lines"]
    return alphabet, sorted(roles.values(), key=len, reverse=True)[:ROLES]
