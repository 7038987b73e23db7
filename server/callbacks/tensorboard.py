"""A run as TensorBoard's scalars."""

from pathlib import Path
from typing import Any, Self

from msgspec import UNSET

from joulefl.core.errors import InputError
from joulefl.server.callbacks.base import Callback, Status
from joulefl.server.runs.record import Round


class TensorBoard(Callback):
    """Writes event files to a folder, with the round as the step, until it is closed.

    Joules, seconds and bytes are the run's totals so far.
    """

    def __init__(self, folder: str | Path) -> None:
        try:
            from tensorboard.summary import Writer
        except ImportError:
            raise InputError("--tensorboard needs TensorBoard: pip install tensorboard") from None
        self._folder, self._open = Path(folder), Writer
        self._writer: Any = None

    def start(self, status: Status) -> None:
        """Make the folder only now: it may lie in the run folder, which has to be empty until this point."""
        try:
            self._writer = self._open(str(self._folder.absolute()))
        except OSError as error:
            raise InputError(f"cannot write to {self._folder}: {error.strerror}") from None

    def after_round(self, status: Status, record: Round) -> None:
        totals, name = status.totals, status.metric.name
        scalars = {
            f"{name}/test": record.score,
            f"{name}/validation": record.validation,
            f"{name}/estimate": record.estimate,
            "energy_j/total": totals.energy_j,
            **{f"energy_j/{part}": joules for part, joules in totals.parts_j.items() if joules},
            "time_s": totals.time_s,
            "latency_s": record.latency_s,
            "bytes/uplink": totals.uplink_bytes,
            "bytes/downlink": totals.downlink_bytes,
            "devices/online": record.online,
            "devices/chosen": len(record.devices),
            **{f"queues/{queue}": backlog for queue, backlog in record.queues.items()},
        }
        if record.charge_j is not UNSET:
            scalars["charge_j/least"] = min(record.charge_j.values())
        for tag, value in scalars.items():
            if value is not None:
                self._writer.add_scalar(tag, value, record.round)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._writer:
            self._writer.close()
