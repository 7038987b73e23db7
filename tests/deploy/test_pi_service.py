"""The files in deploy/pi, run by systemd's own tools against a made-up root."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import fake_board
import pytest
from typer.main import get_command

from joulefl.cli import app

FILES = Path(__file__).parents[2] / "deploy" / "pi"
UNIT = (FILES / "joulefl-client.service").read_text()


def needs(tool):
    return pytest.mark.skipif(not shutil.which(tool), reason=f"needs {tool}")


@needs("systemd-tmpfiles")
@needs("systemd-sysusers")
@pytest.mark.skipif(not shutil.which("id") or os.geteuid(), reason="only root can give files away")
def test_the_rule_grants_the_clock_and_nothing_else(tmp_path):
    policy = fake_board.raspberry_pi(tmp_path)
    fake_board.write(tmp_path / "etc", group="root:x:0:\nvideo:x:44:", passwd="root:x:0:0::/root:/bin/sh")
    before = {path: path.lstat() for path in (tmp_path / "sys").rglob("*")}
    for tool, *options in (["sysusers"], ["tmpfiles", "--create"]):
        subprocess.run(
            [f"systemd-{tool}", f"--root={tmp_path}", *options, FILES / f"joulefl.{tool}.conf"], check=True
        )
    groups = (tmp_path / "etc/group").read_text()
    assert "video:x:44:joulefl" in groups
    changed = {
        path: (now.st_uid, now.st_gid, now.st_mode & 0o777)
        for path, old in before.items()
        if ((now := path.lstat()).st_gid, now.st_mode) != (old.st_gid, old.st_mode)
    }
    granted = (0, int(re.search(r"joulefl:x:(\d+)", groups)[1]), 0o664)
    assert changed == {policy / "scaling_governor": granted, policy / "scaling_setspeed": granted}


@needs("systemd-analyze")
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "joulefl-client.service"
    unit.write_text(UNIT.replace("/opt/joulefl/bin/joulefl", "/bin/true"))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert unit.name not in done.stderr


def test_the_unit_runs_the_client_as_its_own_user_with_options_that_exist():
    assert "\nUser=joulefl\n" in UNIT
    used = re.findall(
        r" (--[a-z-]+)", re.search(r"\nExecStart=.*", UNIT)[0] + (FILES / "client.env").read_text()
    )
    assert set(used) <= {
        name for option in get_command(app).commands["client"].params for name in option.opts
    }


def test_the_unit_restores_the_governor_when_all_its_processes_are_killed(tmp_path):
    policy = fake_board.cpufreq(tmp_path)
    fake_board.write(tmp_path / "run/joulefl")

    def run(key):
        line = re.search(rf"\n{key}=-(.*)", UNIT)[1]
        words = shlex.split(line.replace("/sys/", "sys/").replace("%t", "run"))
        subprocess.run(words, cwd=tmp_path, check=True)

    run("ExecStartPre")
    fake_board.write(policy, scaling_governor="userspace")
    run("ExecStopPost")
    assert (policy / "scaling_governor").read_text() == "ondemand\n"
