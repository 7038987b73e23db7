"""The files in deploy/pi and deploy/server, run by systemd's own tools against a made-up root."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import fake_board
import pytest
from checkout import call
from typer.main import get_command

from joulefl.cli import app

FILES = Path(__file__).parents[2] / "deploy" / "pi"
UNIT = (FILES / "joulefl-client.service").read_text()
FOLDERS = {"client": FILES, "server": FILES.parent / "server"}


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
@pytest.mark.parametrize("command", FOLDERS)
def test_systemd_accepts_the_unit(tmp_path, command):
    unit = tmp_path / f"joulefl-{command}.service"
    unit.write_text(
        (FOLDERS[command] / unit.name).read_text().replace("/opt/joulefl/bin/joulefl", "/bin/true")
    )
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert unit.name not in done.stderr


@pytest.mark.parametrize("command", FOLDERS)
def test_a_unit_runs_as_its_own_user_with_options_that_exist_and_outlasts_any_failure(command):
    unit = (FOLDERS[command] / f"joulefl-{command}.service").read_text()
    settings = (FOLDERS[command] / f"{command}.env").read_text()
    start = re.search(rf"\nExecStart=\S+ {command} .*", unit)[0]
    options = {name for option in get_command(app).commands[command].params for name in option.opts}
    assert set(re.findall(r" (--[a-z-]+)", start + settings)) <= options
    assert set(re.findall(r"JOULEFL_\w+", start)) == set(re.findall(r"\n(\w+)=", settings))
    assert "\nUser=joulefl\n" in unit
    assert re.search(r"\nStartLimitIntervalSec=0\n.*\nRestart=(always|on-failure)\n", unit, re.DOTALL)
    assert "RestartPreventExitStatus" not in unit


def test_the_unit_restores_the_governor_and_its_tunables_when_all_its_processes_are_killed(tmp_path):
    policy = fake_board.cpufreq(tmp_path)
    tunables = fake_board.write(policy.parent / "ondemand", up_threshold=50)
    fake_board.write(tmp_path / "run")

    def run(key):
        line = re.search(rf"\n{key}=-\+(.*)", UNIT)[1].replace("$$", "$")
        subprocess.run(
            shlex.split(line.replace("/sys/", "sys/").replace("%t", f"{tmp_path}/run")), cwd=tmp_path
        )

    run("ExecStartPre")
    fake_board.write(policy, scaling_governor="userspace")
    fake_board.write(tunables, up_threshold=80)
    run("ExecStopPost")
    assert (policy / "scaling_governor").read_text() == "ondemand\n"
    assert (tunables / "up_threshold").read_text() == "50\n"


@needs("dtc")
def test_the_overlay_puts_an_ina_with_the_common_shunt_on_the_bus(tmp_path):
    (tmp_path / "board.dts").write_text('/dts-v1/; / { i2c1: bus { status = "disabled"; }; };')
    for source, target in ((tmp_path / "board.dts", "board.dtb"), (FILES / "joulefl-ina.dts", "ina.dtbo")):
        call("dtc", "-@", "-o", target, source, cwd=tmp_path)
    call("fdtoverlay", "-i", "board.dtb", "-o", "both.dtb", "ina.dtbo", cwd=tmp_path)
    node = "/bus/power-monitor@40"
    found = call(
        "fdtget", "both.dtb", "/bus", "status", node, "compatible", node, "shunt-resistor", cwd=tmp_path
    )
    assert found.split() == ["okay", "ti,ina219", "100000"]
