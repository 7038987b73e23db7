"""Each way to install gives a working product, with no library but those that it declares."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from checkout import ROOT, call, copy_checkout
from packaging.requirements import Requirement
from services import Site


@pytest.fixture(autouse=True)
def only_what_is_installed(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def declared(*lists):
    lines = [line for name in lists for line in (ROOT / f"deploy/requirements/{name}.txt").open()]
    return [Requirement(line.strip()) for line in lines if not line.startswith("#")]


def environment_with(requirements, folder):
    """Make a virtual environment of links to these installed libraries and to what they require."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    waiting, seen = list(requirements), set()
    while waiting:
        wanted = waiting.pop()
        if (key := (wanted.name, frozenset(wanted.extras))) in seen:
            continue
        seen.add(key)
        library = metadata.distribution(wanted.name)
        for top in {file.parts[0] for file in library.files} - {"..", "__pycache__"}:
            if not (site / top).is_symlink():
                (site / top).symlink_to(library.locate_file(top))
        for each in map(Requirement, library.requires or ()):
            if not each.marker or any(each.marker.evaluate({"extra": e}) for e in ("", *wanted.extras)):
                waiting.append(each)
    return folder / "bin"


def install(programs, *arguments):
    pip = [sys.executable, "-m", "pip", "--isolated", "--python", programs / "python"]
    call(*pip, "install", "--disable-pip-version-check", "--no-index", "--no-build-isolation", *arguments)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, which must therefore be whole too."""
    source = copy_checkout(tmp_path_factory.mktemp("source"))
    call(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    return next(source.glob("dist/*.whl"))


@pytest.fixture
def git_url(tmp_path):
    source = copy_checkout(tmp_path / "source")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        call(*git, *step, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_an_install_runs_the_default_job_beside_a_users_server_and_client(origin, request, tmp_path):
    requirements = [*declared("torch", "client", "server"), Requirement("setuptools")]
    programs = environment_with(requirements, tmp_path / "venv")
    install(programs, request.getfixturevalue(origin))
    home = tmp_path / "home"
    home.mkdir()
    for name in ("server.py", "client.py"):
        (home / name).write_text("raise SystemExit('the user\\'s own file was imported')\n")

    command = [programs / "joulefl"] if origin == "wheel" else [programs / "python", "-m", "joulefl"]
    call(*command, "run", cwd=home)

    (folder,) = (home / "runs").iterdir()
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["reached"]
    assert summary["test_accuracy"] >= 0.9
    assert (folder / "report.html").stat().st_size > 10_000
    where = call(programs / "python", "-c", "import joulefl.server as s; print(s.__file__)", cwd=home)
    assert Path(where.strip()).is_relative_to(tmp_path / "venv")


@pytest.mark.slow
def test_the_client_install_works_for_a_server_without_the_servers_libraries(wheel, tmp_path):
    programs = environment_with(declared("torch", "client"), tmp_path / "venv")
    install(programs, "--no-deps", wheel)
    finds = "import importlib.util as u, sys; print([m for m in sys.argv[1:] if u.find_spec(m)])"
    libraries = ["matplotlib", "pandas", "prometheus_client", "torch"]
    assert call(programs / "python", "-c", finds, *libraries).strip() == "['torch']"
    for command in ("doctor", "calibrate"):
        assert command in call(programs / "joulefl", command, "--help")

    settings = {"devices": {"count": 1}, "run": {"rounds": 2, "reply_timeout_s": 120}}
    with Site(tmp_path, settings) as site:
        server = site.server()
        credentials = site.keys / "devices" / site.names[0]
        call(
            programs / "joulefl",
            "client",
            "--server",
            site.address,
            "--credentials",
            credentials,
            timeout=200,
        )
        server.ends(0)
        work = [device for line in site.rounds() for device in line["devices"]]
    assert work
    assert not any("failure" in device for device in work)


def dry_make(folder, *arguments, index_answers):
    """Run make in an environment whose programs only write down their calls. Return its result and those."""
    if not shutil.which("make"):
        pytest.skip("needs make")
    programs, calls = folder / "venv" / "bin", folder / "calls"
    programs.mkdir(parents=True, exist_ok=True)
    for name in ("python", "pip", "joulefl"):
        refusal = "" if index_answers else 'case "$*" in *--index-url*) exit 1; esac'
        (programs / name).write_text(f'#!/bin/sh\necho {name} "$@" >> "{calls}"\n{refusal}\n')
        (programs / name).chmod(0o755)
    make = ["make", f"VENV={programs.parent}", "TORCH_INDEX=file:///cpu", *arguments]
    done = subprocess.run(make, cwd=ROOT, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)
    return done, calls.read_text().splitlines()


@pytest.mark.parametrize("reachable", [True, False])
def test_make_run_installs_once_and_falls_back_to_the_default_index(reachable, tmp_path):
    first, _ = dry_make(tmp_path, "run", "ARGS=lms", index_answers=reachable)
    _, (pip, torch, package, _, *runs) = dry_make(tmp_path, "run", "ARGS=lms", index_answers=reachable)
    assert pip.endswith("--upgrade pip")
    assert torch.endswith("--index-url file:///cpu -r deploy/requirements/torch.txt")
    assert package.endswith("--editable .")
    assert runs == ["joulefl run lms"] * 2
    assert ("default index" in first.stdout) is not reachable


@pytest.mark.parametrize(("index", "reachable"), [("file:///cpu", True), ("file:///cpu", False), ("", True)])
def test_make_client_takes_torch_from_the_index_of_cpu_builds_or_stops(index, reachable, tmp_path):
    done, (pip, *others) = dry_make(tmp_path, "client", f"TORCH_INDEX={index}", index_answers=reachable)
    assert pip.endswith("--upgrade pip")
    assert all(("--index-url file:///cpu" in line) == ("torch.txt" in line) for line in others)
    works = bool(index) and reachable
    assert (done.returncode == 0) == any("client.txt" in line for line in others) == works
    assert works or "No CPU build" in done.stdout


@pytest.mark.parametrize(
    ("machine", "version", "allowed"),
    [
        ("aarch64", "2.4.0", False),
        ("aarch64", "2.10.0+cpu", False),
        ("aarch64", "2.11.0+cpu", True),
        ("x86_64", "2.10.0", True),
    ],
)
def test_builds_of_torch_that_die_on_a_pi_are_excluded_there(machine, version, allowed):
    rules = [each for each in declared("torch") if each.name == "torch"]
    in_force = [
        each for each in rules if not each.marker or each.marker.evaluate({"platform_machine": machine})
    ]
    assert all(version in each.specifier for each in in_force) is allowed


def test_a_checkout_on_windows_keeps_the_line_ends_that_containers_need(tmp_path):
    script = copy_checkout(tmp_path / "source") / "deploy/as-host-user"
    for arguments in (
        ["init"],
        ["add", "deploy"],
        ["checkout-index", "--all", f"--prefix={tmp_path}/windows/"],
    ):
        call("git", "-c", "core.autocrlf=true", *arguments, cwd=tmp_path / "source")
    assert (tmp_path / "windows/deploy/as-host-user").read_bytes() == script.read_bytes()
