"""The `joulefl` command."""

import logging
import sys

import typer

from joulefl.commands import devices, experiments, figures, runs, services
from joulefl.core.errors import JouleflError

app = typer.Typer(
    help="Federated learning that reaches an accuracy target in time, on the least energy.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for group in (runs, experiments, figures, services, devices):
    app.add_typer(group.app)


def main() -> None:
    """Run a command. Exit status: 0 done, 2 bad input, 1 failed while running."""
    handler = logging.StreamHandler()
    logging.getLogger("joulefl").addHandler(handler)
    logging.getLogger("joulefl").setLevel(logging.INFO)
    try:
        app(prog_name="joulefl")
    except (JouleflError, OSError) as error:
        print(f"joulefl: {error}", file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 1))
