"""The code in words: the scenario file that `init` writes, and the manual's generated tables."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import tomli_w

from joulefl.core.loader import load_scenario, read_settings
from joulefl.core.records import Decision, Feedback, Observation
from joulefl.core.scenario import Scenario
from joulefl.core.settings.base import Section
from joulefl.core.settings.changes import Change


def _tables(section: Section, prefix: str = "") -> Iterator[tuple[str, Section]]:
    for name, value in section:
        if isinstance(value, Section):
            yield prefix + name, value
            yield from _tables(value, f"{prefix}{name}.")


def _settings(section: type[Section], values: dict[str, Any]) -> Iterator[tuple[str, str | None, str]]:
    """Yield each plain setting's name, its value as TOML (None if unset) and its description."""
    for name, field in section.model_fields.items():
        if not (isinstance(field.annotation, type) and issubclass(field.annotation, Section)):
            value = values.get(name)
            yield name, None if value is None else _toml(value), " ".join((field.description or "").split())


def _toml(value: Any) -> str:
    if isinstance(value, tuple | list):
        single_number = len(value) == 1 and isinstance(value[0], float)
        return _toml(value[0]) if single_number else f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, float) and abs(value) >= 1e5 and float(f"{value:g}") == value:
        return f"{value:g}".replace("e+0", "e").replace("e+", "e")
    return tomli_w.dumps({"v": value}).removeprefix("v = ").strip()


def commented_scenario(preset: str) -> str:
    """Return a scenario file: the preset's own settings are live, and the defaults commented out."""
    scenario, own = load_scenario(preset), read_settings(preset)
    lines = [
        f"# A joulefl scenario, from the preset {preset}.",
        "# To change a default, remove its # and edit it.",
    ]
    for table, section in _tables(scenario):
        lines += ["", f"[{table}]"]
        for name, value, description in _settings(type(section), section.model_dump()):
            lines += textwrap.wrap(description, 110, initial_indent="## ", subsequent_indent="## ")
            live = f"{table}.{name}" in own and value is not None
            lines.append(f"{'' if live else '# '}{name} = {value or '...'}")
    for change in scenario.changes:
        lines += [
            "",
            "[[changes]]",
            *(f"{name} = {_toml(value)}" for name, value in change if value is not None),
        ]
    return "\n".join(lines) + "\n"


def reference_page() -> str:
    """Return the tables of docs/settings.md."""
    tables: list[tuple[str, type[Section], dict[str, Any]]] = [
        (f"[{name}]", type(section), section.model_dump()) for name, section in _tables(Scenario())
    ]
    tables.append(("[[changes]]", Change, {}))
    lines = []
    for title, section, values in tables:
        about = " ".join((section.__doc__ or "").split())
        lines += [f"## `{title}`", "", about, "", "| Key | Default | Meaning |", "| --- | --- | --- |"]
        for name, value, description in _settings(section, values):
            default, meaning = f"`{value}`" if value else "unset", description.replace("|", "\\|")
            lines.append(f"| `{name}` | {default} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


def _fields(record: type) -> Iterator[tuple[str, str, str]]:
    """Yield the name, the type and the docstring of each field of a dataclass."""
    (definition,) = ast.parse(inspect.getsource(record)).body
    for field, after in pairwise([*ast.iter_child_nodes(definition), None]):
        if isinstance(field, ast.AnnAssign):
            meaning = ast.literal_eval(after.value) if isinstance(after, ast.Expr) else ""
            yield ast.unparse(field.target), ast.unparse(field.annotation), " ".join(meaning.split())


def record_tables() -> str:
    """Return the tables that end docs/extending.md: what a policy is told, and what it answers."""
    lines = []
    for record in (Observation, Decision, Feedback):
        lines += [f"### `{record.__name__}`", "", inspect.getdoc(record) or "", ""]
        lines += ["| Field | Type | Meaning |", "| --- | --- | --- |"]
        for name, kind, meaning in _fields(record):
            lines.append(f"| `{name}` | `{kind.replace(' | None', '` or `None')}` | {meaning} |")
        lines.append("")
    return "\n".join(lines)


#: What makes the end of each page, from its first heading on.
GENERATED = {"settings.md": reference_page, "extending.md": record_tables}


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:]):
        tables = GENERATED[page.name]()
        introduction = page.read_text(encoding="utf-8").partition(tables.partition("\n")[0])[0]
        page.write_text(introduction + tables, encoding="utf-8")
