"""Decide which simulated devices train in one pass, as a cohort. That changes the speed, never a result."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from joulefl.client.worker import Worker
from joulefl.core.messages import ModelRequest, Reply, TrainRequest

#: Fewer devices than the first do not repay the set-up. More than the second no longer fit the cache.
_LEAST_DEVICES, _MOST_DEVICES = 8, 34


class Cohorts:
    """Torch may round a stack of products differently from each alone, depending on their shapes.

    So the second time that a shape comes up, its devices train both ways. It trains as a cohort from then on
    only if every reply was the same to the bit.
    """

    def __init__(self, suits: Callable[[TrainRequest], bool]) -> None:
        self._suits = suits
        self._is_same: dict[tuple[int, int, bool], bool | None] = {}
        """By the count of devices, the batch, and whether they move. None for a shape seen only once."""

    def divide(self, requests: Mapping[int, ModelRequest]) -> Iterator[Mapping[int, ModelRequest]]:
        """Yield the requests in parts: cohorts, and single devices."""
        alike = defaultdict[tuple[int, int, int] | None, list[int]](list)
        for device, request in requests.items():
            if isinstance(request, TrainRequest) and self._suits(request):
                alike[request.checksum, request.batch, request.steps].append(device)
            else:
                alike[None].append(device)
        for work, devices in alike.items():
            together = work and len(devices) >= _LEAST_DEVICES
            parts = math.ceil(len(devices) / _MOST_DEVICES) if together else len(devices)
            for part in range(parts):
                yield {device: requests[device] for device in devices[part::parts]}

    def answer(self, worker: Worker, requests: Mapping[int, Any]) -> Mapping[int, Reply]:
        """Return the replies to one of those parts."""
        if len(requests) == 1:
            return _in_turn(worker, requests)
        first = next(iter(requests.values()))
        shape = len(requests), first.batch, first.steps > 1
        if self._is_same.get(shape) and (replies := _together(worker, requests)):
            return replies
        in_turn = _in_turn(worker, requests)
        if shape not in self._is_same:
            self._is_same[shape] = None
        elif self._is_same[shape] is not False:
            self._is_same[shape] = _together(worker, requests) == in_turn
        return in_turn


def _in_turn(worker: Worker, requests: Mapping[int, Any]) -> dict[int, Reply]:
    return {
        device: (worker.train if isinstance(request, TrainRequest) else worker.test)(device, request)
        for device, request in requests.items()
    }


def _together(worker: Worker, requests: Mapping[int, TrainRequest]) -> Mapping[int, Reply] | None:
    """Return None if the task cannot be mapped over devices. A true mistake then shows as they take turns."""
    with suppress(Exception):
        return worker.train_together(requests)
    return None
