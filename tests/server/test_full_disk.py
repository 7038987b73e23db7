"""Each command on a full disk: one message that names the file, nothing damaged, and a way to go on."""

import errno
import logging
import os
import sys

import pytest
from small_runs import LMS, files, run, set_options

from joulefl import cli
from joulefl.server.runs.folder import RunFolder

FULL = os.strerror(errno.ENOSPC)
COMPARE = ("compare", "lms", "--policies=paper", "--seeds=1", "--jobs=1", "--set=run.rounds=3")


@pytest.fixture
def command(monkeypatch, capsys):
    """Return a function that runs a command, and gives its status and its last line on stderr."""
    logger = logging.getLogger("joulefl")
    monkeypatch.setattr(logger, "handlers", [])
    level = logger.level

    def fsync(descriptor):
        raise OSError(errno.ENOSPC, FULL)

    def call(*arguments, full=False):
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
            patch.setattr(sys, "argv", ["joulefl", *map(str, arguments)])
            if full:
                patch.setattr(os, "fsync", fsync)
            cli.main()
        return stop.value.code, capsys.readouterr().err.rstrip().rpartition("\n")[2]

    yield call
    logger.setLevel(level)


def test_a_run_says_how_to_go_on(command, tmp_path):
    arguments = ("run", *set_options(LMS), "--out", tmp_path)
    advice = f"Make room, then repeat the command with --resume --out {tmp_path}"
    assert command(*arguments, full=True) == (1, f"joulefl: {tmp_path / 'scenario.toml'}: {FULL}. {advice}")
    assert command(*arguments, "--resume")[0] == 0


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs /dev/full")
def test_a_log_that_cannot_grow_is_named(tmp_path, monkeypatch):
    log = tmp_path / "rounds.jsonl"

    def append(folder, *line, original=RunFolder.append):
        with open("/dev/full", "wb") as full:  # noqa: PTH123
            os.dup2(full.fileno(), folder._log._file.fileno())
        original(folder, *line)

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "append", append)
        with pytest.raises(OSError, match=FULL) as failure:
            run(LMS, out=tmp_path)
    assert failure.value.filename == str(log)
    assert run(LMS, out=tmp_path, resume=True).summary["rounds"] == LMS["run.rounds"]


@pytest.mark.parametrize("name", ["init", "provision"])
def test_no_stump_of_a_file_is_left(command, tmp_path, name):
    arguments = (name, "lms", "--out", tmp_path / "new")
    status, message = command(*arguments, full=True)
    assert status
    assert FULL in message
    assert str(tmp_path / "new") in message
    assert not files(tmp_path)
    assert command(*arguments)[0] == 0


@pytest.mark.parametrize(
    "error",
    [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried 795240000 bytes")],
)
def test_a_lack_of_memory_gets_a_plain_message(command, tmp_path, error):
    (tmp_path / "big.py").write_text(f"def make(problem):\n    raise {error!r}")
    status, message = command(
        "run", "lms", f"--set=policy.name={tmp_path}/big.py:make", "--out", tmp_path / "run"
    )
    assert (status, message[:22]) == (1, "joulefl: out of memory")


def test_a_comparison_keeps_its_tables(command, tmp_path):
    assert command(*COMPARE, "--out", tmp_path)[0] == 0
    before = files(tmp_path)
    message = f"joulefl: {tmp_path / 'results.csv'}: {FULL}. Make room, then repeat the command"
    assert command("report", tmp_path, full=True) == (1, message)
    assert files(tmp_path) == before
