"""Settings as one flat table with dotted keys, and back."""

from collections.abc import Mapping
from typing import Any

from joulefl.core.errors import InputError

Table = dict[str, Any]


def flatten(table: Mapping[str, Any], prefix: str = "") -> Table:
    """Flatten nested tables. Keys lose their letter case, except a plug-in's own options.

    >>> flatten({"Devices": {"count": 4}, "policy.options": {"K": 2}})
    {'devices.count': 4, 'policy.options.K': 2}
    """
    flat: Table = {}
    for name, value in table.items():
        key = f"{prefix}{name}"
        key = key if ".options." in key else key.lower().replace("-", "_")
        new = flatten(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
        if twice := flat.keys() & new.keys():
            raise InputError(f"{min(twice)} is set twice: letter case does not tell keys apart")
        flat |= new
    return flat


def nested(settings: Mapping[str, Any]) -> Table:
    """Undo `flatten`."""
    root: Table = {}
    for key, value in settings.items():
        *parents, name = key.split(".")
        table = root
        for depth, parent in enumerate(parents, 1):
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise InputError(f"{key}: {'.'.join(parents[:depth])} is a value, not a table")
        table[name] = value
    return root


def differing(one: Mapping[str, Any], other: Mapping[str, Any]) -> set[str]:
    """Return the keys whose values differ. A key that is absent counts as None."""
    return {key for key in one.keys() | other.keys() if one.get(key) != other.get(key)}
