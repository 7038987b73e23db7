"""The defaults that depend on other settings."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidationError

from joulefl.core.settings.base import Section
from joulefl.core.settings.network import REAL_DEFAULTS, Network
from joulefl.core.settings.policy import POLICY_DEFAULTS, PolicySettings
from joulefl.core.settings.run import NO_DEADLINE_S, Targets
from joulefl.core.settings.task import TaskSettings
from joulefl.core.tables import Table, flatten

#: A setting, its section, and the defaults that its value brings. A row sees what the earlier ones bring, and
#: beats them. Whatever a preset or the user states beats them all.
_RULES: tuple[tuple[str, type[Section], Callable[[Any], Mapping[str, Any]]], ...] = (
    ("network.real", Network, lambda real: REAL_DEFAULTS if real else {}),
    ("policy.name", PolicySettings, lambda name: POLICY_DEFAULTS.get(name, {})),
    ("task.factory", TaskSettings, lambda factory: {"targets.accuracy": "best"} if factory else {}),
    (
        "targets.accuracy",
        Targets,
        lambda goal: {"targets.within_s": NO_DEADLINE_S} if goal == math.inf else {},
    ),
)


def dependent_defaults(settings: Table) -> Table:
    """Return the defaults that these settings bring, however they are spelled.

    >>> dependent_defaults({"policy.name": "Paper"})["codec.name"]
    'uniform'
    """
    defaults: Table = {}
    for key, section, brings in _RULES:
        name, known = key.rpartition(".")[2], defaults | settings
        try:
            value = getattr(section.model_validate({name: known[key]} if key in known else {}), name)
        except ValidationError:
            continue  # The loader reports it.
        defaults |= flatten(brings(value))
    return defaults
