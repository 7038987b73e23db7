"""Keep a device's log small, however long a fault lasts."""

import logging
import time
from collections.abc import Callable

#: Each kind of line may come this many times in a row, and earns one more in each `REFILL_S`.
BURST = 10
REFILL_S = 3600.0


class RateLimit(logging.Filter):
    """A token bucket for each logging call in the source. A line that passes counts those left out."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._now = now
        self._buckets: dict[tuple[str, int], tuple[float, float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        call, now_s = (record.pathname, record.lineno), self._now()
        tokens, last_s, left_out = self._buckets.get(call, (BURST, now_s, 0))
        tokens = min(tokens + (now_s - last_s) / REFILL_S, BURST)
        if tokens < 1:
            self._buckets[call] = (tokens, now_s, left_out + 1)
            return False
        self._buckets[call] = (tokens - 1, now_s, 0)
        if left_out:
            record.msg = f"{record.msg} ({left_out} lines like this were left out)"
        return True


def limit_log() -> None:
    """Put the limit on everything that this process logs through joulefl's handlers."""
    for handler in logging.getLogger("joulefl").handlers:
        handler.addFilter(RateLimit())
