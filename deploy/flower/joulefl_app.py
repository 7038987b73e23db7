"""joulefl's round loop and its device, as the two halves of a Flower app."""

import shlex
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from joulefl.client.app import Local, make_client_app

#: The stock runtime starts a process for each message, and that process loads the task again.
REPLY_TIMEOUT_S = 300

# A task or a codec of your own is named here, as in Local(task="my_task:make").
client = make_client_app(Local())
server = ServerApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    """Run the scenario that the run config names, and write its run folder."""
    # Devices import this file too, and have none of the server's libraries.
    from joulefl.core.loader import load_scenario, parse_overrides
    from joulefl.lab.report import write_report
    from joulefl.server.callbacks.console import describe
    from joulefl.server.loop import RunLoop
    from joulefl.server.runs.folder import default_folder

    source, assignments, out = (str(context.run_config[key]) for key in ("scenario", "set", "out"))
    overrides = {"run.reply_timeout_s": REPLY_TIMEOUT_S} | parse_overrides(shlex.split(assignments))
    scenario = load_scenario(source, overrides)
    resume = bool(context.run_config["resume"])
    folder = Path(out or default_folder(source, scenario, resume)).absolute()
    with RunLoop(scenario, folder, resume) as loop:
        summary = loop.run(grid)
        write_report(folder)
    print(describe(summary, folder))
