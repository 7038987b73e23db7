"""Decide which simulated devices train in one pass, as a cohort. That changes the speed, never a result."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from joulefl.core.messages import ModelRequest, Reply, TrainRequest
from joulefl.lab.cohort_worker import CohortWorker

#: Fewer devices than the first do not repay the set-up. More than the second no longer fit the cache.
_LEAST_DEVICES, _MOST_DEVICES = 8, 34


class Cohorts:
    """Torch may round a stack of products differently from each alone, depending on their shapes.

    So the second time that a shape comes up, its devices train both ways. It trains as a cohort from then on
    only if every result was the same to the bit.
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

    def answer(self, worker: CohortWorker, requests: Mapping[int, Any]) -> Mapping[int, Reply]:
        """Return the replies to one of those parts."""
        with suppress(Exception):  # Not every task can be mapped. A true mistake shows again below.
            if len(requests) > 1 and self._is_proved(worker, requests):
                return worker.train_together(requests)
        return {
            device: (worker.train if isinstance(request, TrainRequest) else worker.test)(device, request)
            for device, request in requests.items()
        }

    def _is_proved(self, worker: CohortWorker, requests: Mapping[int, TrainRequest]) -> bool:
        first = next(iter(requests.values()))
        shape = len(requests), first.batch, first.steps > 1
        if shape not in self._is_same:
            self._is_same[shape] = None
        elif self._is_same[shape] is None:
            self._is_same[shape] = False  # It stays so if the trial raises.
            self._is_same[shape] = worker.is_same_together(requests)
        return bool(self._is_same[shape])
