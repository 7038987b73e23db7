"""Large values travel beside a Flower message, since its serializer would copy each of them many times."""

import json
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

_LARGE_BYTES = 16_384


def detach(records: Mapping[str, Mapping[str, Any]]) -> tuple[dict[str, dict[str, Any]], str, list[bytes]]:
    """Return the records that held large values, emptied of them; where those were, as JSON; and the values.

    >>> emptied, places, values = detach({"fields": {"round": 3, "weights": bytes(20_000)}})
    >>> emptied, places, len(values[0])
    ({'fields': {'round': 3, 'weights': b''}}, '[["fields", "weights"]]', 20000)
    """
    emptied, large = dict[str, dict[str, Any]](), {}
    for name, record in records.items():
        for key, value in record.items():
            if isinstance(value, bytes) and len(value) > _LARGE_BYTES:
                large[name, key] = value
                emptied.setdefault(name, dict(record))[key] = b""
    return emptied, json.dumps([*large]) if large else "", [*large.values()]


def attach(records: Mapping[str, MutableMapping[str, Any]], places: str, values: Iterable[bytes]) -> None:
    """Undo `detach`."""
    for (name, key), value in zip(json.loads(places) if places else (), values, strict=True):
        records[name][key] = value
