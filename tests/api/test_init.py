"""`joulefl init --task`."""

from typer.testing import CliRunner

import joulefl
from joulefl.cli import app


def test_it_writes_a_task_and_a_scenario_that_run_and_never_overwrites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert CliRunner().invoke(app, ["init", "--task", "mine.py"]).exit_code == 0
    assert joulefl.run("scenario.toml", overrides={"run.rounds": 2}).summary["rounds"] == 2
    (tmp_path / "mine.py").write_text("# Edited")
    again = CliRunner().invoke(app, ["init", "--task", "mine.py", "--out", "other.toml"])
    assert isinstance(again.exception, joulefl.InputError)
    assert (tmp_path / "mine.py").read_text() == "# Edited"
