"""One run whose devices are other processes."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from joulefl.channel_emulator.rpc.remote import RemoteEmulator
from joulefl.core.credentials import Credentials
from joulefl.core.scenario import Scenario
from joulefl.server.callbacks.base import Callback
from joulefl.server.loop import RunLoop
from joulefl.server.runs.record import Summary
from joulefl.server.runs.recorder import until_there_is_room
from joulefl.server.transport.stream import StreamGrid

log = logging.getLogger(__name__)


def serve(
    scenario: Scenario,
    address: str,
    credentials: Credentials,
    *,
    out: Path,
    resume: bool = False,
    emulator: str | None = None,
    callbacks: Sequence[Callback] = (),
) -> Summary:
    """Run a scenario on the devices that dial `address`, with the emulator at `emulator` or else our own.

    Devices are told to stop only once the run is whole. After anything else they redial, for a resume.
    """
    with ExitStack() as stack:
        remote = stack.enter_context(closing(RemoteEmulator(emulator, credentials))) if emulator else None
        loop = RunLoop(scenario, out, resume, remote, deployed=True)
        scenario = loop.strategy.scenario
        layout, names = loop.strategy.trainer.layout, scenario.devices.all_names
        grid = StreamGrid(
            address, credentials, names, layout.weights + layout.buffers, scenario.run.reply_timeout_s
        )
        with grid, loop:
            log.info("Listening on %s for %d devices. The run folder is %s", address, len(names), out)
            summary = loop.run(grid, callbacks)
            grid.finish()

            from joulefl.lab.report import write_report  # Its libraries need not sit in memory all run.

            until_there_is_room(write_report, out)
    return summary
