"""The `joulefl` command."""

import gc
import logging
import sys

import typer

from joulefl.commands import devices, experiments, export, figures, runs, services, tune
from joulefl.core.errors import JouleflError
from joulefl.core.files import is_full_disk
from joulefl.core.plugins import is_out_of_memory

_OUT_OF_MEMORY = (
    "out of memory. A run holds up to thirty copies of the model: "
    "try a smaller one, fewer devices, or a machine with more memory"
)

# Otherwise typer escapes "[default: ...]" for rich, although our help is plain text.
typer.core.HAS_RICH = False

app = typer.Typer(
    help="Federated learning that reaches an accuracy target in time, on the least energy.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for group in (runs, export, experiments, tune, figures, services, devices):
    app.add_typer(group.app)


def main() -> None:
    """Run a command. Exit status: 0 done, 2 bad input, 1 failed while running."""
    gc.set_threshold(700, 10, 100)  # Fewer full collections, which slow the import of torch.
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
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        print(f"joulefl: {_OUT_OF_MEMORY}", file=sys.stderr)
        sys.exit(1)


def _explain(error: OSError) -> str:
    """Say what failed. For a full disk, say how to go on: a command notes the options that it then needs."""
    text = f"{error.filename}: {error.strerror}" if error.filename and error.strerror else str(error)
    if not is_full_disk(error):
        return text
    return " ".join([f"{text}. Make room, then repeat the command", *getattr(error, "__notes__", ())])
