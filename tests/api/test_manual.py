"""The manual holds together: its links resolve, its generated tables are current, and its example runs."""

import json
import re
import shlex
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from typer.main import get_command
from typer.testing import CliRunner

from joulefl.cli import app
from joulefl.core.describe import record_tables

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])
MARKDOWN = MarkdownIt("commonmark").enable("table")


def tokens(page):
    return MARKDOWN.parse(page.read_text(encoding="utf-8"))


def links(page):
    html = MARKDOWN.render(page.read_text(encoding="utf-8"))
    return [target for target in re.findall(r' (?:href|src)="([^"]+)"', html) if "://" not in target]


def anchors(page):
    """As GitHub spells them."""
    parsed = tokens(page)
    titles = (parsed[at + 1].content for at, token in enumerate(parsed) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_link_and_anchor_resolves(page):
    assert [link for link in links(page) if not resolves(page, link)] == []


def test_the_commands_shown_take_the_options_shown():
    scripts = (token.content for page in PAGES for token in tokens(page) if token.info == "sh")
    calls = re.findall(r"(?:^|bin/|do )joulefl ([a-z]+)([^#\n]*)", "".join(scripts), re.MULTILINE)
    commands = get_command(app).commands
    known = {
        (name, option)
        for name, command in commands.items()
        for parameter in command.params
        for option in parameter.opts
    }
    shown = {(name, option) for name, rest in calls for option in re.findall(r" (--[\w-]+)", rest)}
    assert shown and shown - known == set()
    assert {name for name, _ in calls} - set(commands) == set()


def test_the_readme_leads_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) - linked == set()


def test_the_source_names_only_pages_that_exist():
    folders = ("allocator", "benchmarks", "channel_emulator", "client", "deploy", "examples", "server", "src")
    files = [path for name in folders for path in (ROOT / name).rglob("*") if path.suffix in (".py", ".toml")]
    files += [ROOT / "Makefile", ROOT / "docker-compose.yml"]
    named = {
        (path, page) for path in files for page in re.findall(r"docs/[\w-]+\.md", path.read_text("utf-8"))
    }
    assert named and [pair for pair in named if not (ROOT / pair[1]).exists()] == []


def test_what_a_policy_sees_is_documented_from_the_code():
    tables = record_tables()
    assert "|  |" not in tables, "give every field a docstring"
    page = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    assert page.endswith(tables), "run: python -m joulefl.core.describe docs/extending.md"


def test_the_readmes_own_model_learns_within_its_budget(tmp_path, monkeypatch):
    blocks = [token for token in tokens(ROOT / "README.md") if token.type == "fence"]
    (at,) = (at for at, block in enumerate(blocks) if block.info == "python")
    (tmp_path / "mine.py").write_text(blocks[at].content)
    monkeypatch.chdir(tmp_path)
    _, *arguments = shlex.split(blocks[at + 1].content, comments=True)
    done = CliRunner().invoke(app, arguments)
    assert done.exit_code == 0, done.output
    (path,) = tmp_path.glob("runs/*/summary.json")
    summary = json.loads(path.read_text())
    assert summary["test_accuracy"] > 0.9 and summary["energy_j"] <= 100
