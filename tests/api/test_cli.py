import json
import re
import subprocess
import sys

import pytest


def joulefl(*arguments, cwd):
    return subprocess.run(
        [sys.executable, "-m", "joulefl", *arguments], cwd=cwd, capture_output=True, text=True, timeout=600
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--set", "devices.cont=3"], "Did you mean devices.count?"),
        (["run", "--set", "devices.count"], "key=value"),
        (["run", "absent.toml"], "no such scenario file or preset"),
        (["run", "--resume"], "no run of this scenario"),
        (["init", "nothing"], "The presets are"),
    ],
)
def test_bad_input_gets_one_line_and_status_2_before_any_work(tmp_path, arguments, message):
    result = joulefl(*arguments, cwd=tmp_path)
    assert result.returncode == 2
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_help_is_plain_text(tmp_path):
    assert " [default: mnist]" in joulefl("run", "--help", cwd=tmp_path).stdout


def test_init_never_overwrites(tmp_path):
    assert joulefl("init", "headline", cwd=tmp_path).returncode == 0
    assert joulefl("init", cwd=tmp_path).returncode == 2
    assert "headline" in (tmp_path / "scenario.toml").read_text(encoding="utf-8")


def test_the_cli_and_the_loader_import_nothing_heavy():
    code = (
        "import sys, joulefl.cli, joulefl.core.loader; print({'numpy', 'torch', 'flwr'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).strip() == "set()"


@pytest.mark.slow
def test_the_default_job_reaches_90_percent(tmp_path):
    result = joulefl("run", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["reached"]
    assert summary["test_accuracy"] >= 0.9
    assert summary["mean_latency_s"] <= 0.05 * 1.05
    assert (folder / "report.html").exists()
    (joules,) = re.findall(r"([\d.]+) J\b", result.stdout)  # One total, and it is the whole bill.
    assert float(joules) == pytest.approx(sum(summary["parts_j"].values()), rel=0.005)
    assert "Reached the target" in result.stdout
