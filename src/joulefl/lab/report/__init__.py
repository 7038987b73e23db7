"""`report.html`: one offline page about a run, a comparison or a sweep."""

from pathlib import Path

from joulefl.core.errors import InputError
from joulefl.lab.report.run import write_run_report
from joulefl.lab.sweep.plan import MANIFEST
from joulefl.server.runs.folder import SCENARIO


def write_report(folder: str | Path) -> Path:
    """Write the report of a folder, finished or not, and return its path."""
    folder = Path(folder)
    if (folder / MANIFEST).is_file():
        from joulefl.lab.report.sweep import write_sweep_report
        from joulefl.lab.sweep.results import read_results

        return write_sweep_report(read_results(folder))
    if (folder / SCENARIO).is_file():
        return write_run_report(folder)
    raise InputError(f"{folder}: not the folder of a run, a comparison or a sweep")
