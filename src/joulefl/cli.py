"""The `joulefl` command."""

import errno
import logging
import sys

import typer

from joulefl.commands import devices, experiments, figures, runs, services, tune
from joulefl.core.errors import JouleflError

app = typer.Typer(
    help="Federated learning that reaches an accuracy target in time, on the least energy.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for group in (runs, experiments, tune, figures, services, devices):
    app.add_typer(group.app)


def main() -> None:
    """Run a command. Exit status: 0 done, 2 bad input, 1 failed while running."""
    handler = logging.StreamHandler()
    logging.getLogger("joulefl").addHandler(handler)
    logging.getLogger("joulefl").setLevel(logging.INFO)
    try:
        app(prog_name="joulefl")
    except JouleflError as error:
        print(f"joulefl: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        print(f"joulefl: {_explain(error)}", file=sys.stderr)
        sys.exit(1)


def _explain(error: OSError) -> str:
    """Say what failed. For a full disk, say how to go on: a command notes the options that it then needs."""
    text = f"{error.filename}: {error.strerror}" if error.filename and error.strerror else str(error)
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        return text
    return " ".join([f"{text}. Make room, then repeat the command", *getattr(error, "__notes__", ())])
