"""Serve a run's metrics to Prometheus."""

import threading
from collections.abc import Iterable
from typing import Self

from prometheus_client import (
    CollectorRegistry,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    start_http_server,
)

from joulefl.core.connection import split_address
from joulefl.core.errors import InputError
from joulefl.server.callbacks.base import Callback, Status
from joulefl.server.callbacks.series import Series
from joulefl.server.runs.record import Round, Summary


class Metrics(Callback):
    """Serves a run's metrics at ``http://address/metrics``, from now until it is closed."""

    def __init__(self, address: str) -> None:
        host, port = split_address(address)
        disable_created_metrics()
        self._series: Series | None = None
        self._lock = threading.Lock()  # A scrape sees whole rounds, so that joules over seconds is exact.
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        try:
            self._server, _ = start_http_server(port, host, registry)
        except OSError as error:
            raise InputError(f"cannot serve metrics on {address}: {error.strerror}") from None

    def collect(self) -> Iterable[Metric]:
        """Answer a scrape."""
        with self._lock:
            return self._series.collect() if self._series else []

    def start(self, status: Status) -> None:
        self._series = Series(status)

    def after_round(self, status: Status, record: Round) -> None:
        assert self._series is not None
        with self._lock:
            self._series.status = status
            self._series.add_round(record)

    def end(self, status: Status, summary: Summary) -> None:
        assert self._series is not None
        with self._lock:
            self._series.finish(summary)

    def close(self) -> None:
        """Free the port."""
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
