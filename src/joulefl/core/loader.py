"""Read a scenario from a file or a preset, apply overrides, and explain what is wrong with it."""

import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from joulefl.core.errors import InputError
from joulefl.core.files import SLASH_ADVICE, read_toml, user_path
from joulefl.core.scenario import Scenario
from joulefl.core.settings.base import Section
from joulefl.core.settings.changes import Change
from joulefl.core.settings.network import REAL_DEFAULTS
from joulefl.core.settings.policy import POLICY_DEFAULTS, PolicySettings

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.toml"))}
MAX_FILE_BYTES = 10_000_000

#: Keys whose value may be a path. In a file it starts at that file; in an override, at the working folder.
_PATH_KEYS = ("task.data_dir", "channel.trace", "devices.profile")
_IMPORT_KEYS = ("task.factory", "policy.name", "codec.name", "channel.model")

Table = dict[str, Any]


def load_scenario(
    source: str | Path | Scenario = "mnist",
    overrides: Mapping[str, Any] | None = None,
    seed: int | None = None,
) -> Scenario:
    """Return the scenario of a TOML file or a preset, with `overrides` ({dotted key: value}) and `seed`."""
    if isinstance(source, Scenario):
        settings, source = flatten(source.model_dump(exclude_none=True)), "scenario"
    else:
        settings = read_settings(source)
    settings |= flatten(overrides or {})
    if seed is not None:
        settings["run.seed"] = seed
    try:
        policy = PolicySettings(name=settings.get("policy.name", "joule")).name
    except ValidationError:
        policy = ""  # Reported below, with everything else.
    settings = flatten(POLICY_DEFAULTS.get(policy, {})) | settings
    if settings.get("network.real") is True:
        settings = REAL_DEFAULTS | settings
    if settings.get("task.dataset", "mnist-sample") == "mnist-sample" and settings.get("task.data_dir"):
        settings["task.dataset"] = "mnist"
    try:
        return Scenario.model_validate(_nested(settings))
    except ValidationError as error:
        raise InputError(f"{source}: {_explain(error.errors()[0])}") from None


def parse_value(text: str) -> Any:
    """Return a TOML value, or the text itself if it is a bare word."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return {"true": True, "false": False}.get(text.strip().lower(), text.strip())


def parse_overrides(assignments: Iterable[str]) -> Table:
    """Return the overrides of ``--set key=value`` options."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment}: write it as key=value, such as devices.count=20")
        overrides[key.strip()] = parse_value(value)
    return overrides


def setting_keys(section: type[Section] = Scenario, prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of every setting."""
    for name, field in section.model_fields.items():
        inner = Change if name == "changes" else field.annotation
        if isinstance(inner, type) and issubclass(inner, Section):
            yield from setting_keys(inner, f"{prefix}{name}.")
        else:
            yield prefix + name


def read_settings(source: str | Path, folder: Path = Path(), children: tuple[Path, ...] = ()) -> Table:
    """Return a file's settings on top of those that it `extends`."""
    path = PRESETS.get(source.lower()) if isinstance(source, str) else None
    path = (path or folder / source).resolve()
    if path in children:
        raise InputError(f"{source}: extends itself")
    if not path.is_file():
        raise InputError(f"{source}: no such scenario file or preset. The presets are {', '.join(PRESETS)}")
    if not path.stat().st_size:
        raise InputError(f"{source}: the file is empty. `joulefl init` writes one to start from")
    try:
        table = read_toml(path, "scenario file", MAX_FILE_BYTES)
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None
    settings = flatten(table)
    for key, value in settings.items():
        anchor = partial(_anchored, key, path.parent)
        settings[key] = list(map(anchor, value)) if isinstance(value, list) else anchor(value)
    parent = settings.pop("extends", None)
    return (
        settings if parent is None else read_settings(str(parent), path.parent, (*children, path)) | settings
    )


def _anchored(key: str, folder: Path, value: Any) -> Any:
    if not isinstance(value, str) or not (key in _PATH_KEYS or (key in _IMPORT_KEYS and ".py:" in value)):
        return value
    path = folder / user_path(value)
    if re.search(r"[\b\t\n\f\r]", value) or (os.sep == "/" and "\\" in value and not path.exists()):
        # TOML reads the \t of "logs\trace.csv" as a tab.
        raise InputError(f"{key} = {value!r:.120}: {SLASH_ADVICE}")
    return value if key == "devices.profile" and not path.exists() else str(path)


def flatten(table: Mapping[str, Any], prefix: str = "") -> Table:
    """Flatten nested tables. Keys lose their letter case, except a plug-in's own options."""
    flat: Table = {}
    for name, value in table.items():
        key = f"{prefix}{name}"
        key = key if ".options." in key else key.lower().replace("-", "_")
        new = flatten(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
        if twice := flat.keys() & new.keys():
            raise InputError(f"{min(twice)} is set twice: letter case does not tell keys apart")
        flat |= new
    return flat


def _nested(settings: Table) -> Table:
    root: Table = {}
    for key, value in settings.items():
        *parents, name = key.split(".")
        table = root
        for depth, parent in enumerate(parents, 1):
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise InputError(f"{key}: {'.'.join(parents[:depth])} is a value, not a table")
        table[name] = value
    return root


def _explain(error: ErrorDetails) -> str:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    value = error["input"]
    if error["type"] in ("extra_forbidden", "model_type"):
        typed = next(iter(flatten({key: value})), key)
        keys = list(setting_keys())
        leaf = typed.rpartition(".")[2]
        same_leaf = [known for known in keys if known.endswith(f".{leaf}")]
        children = [known for known in keys if known.startswith(f"{typed}.")]
        nearest = children or get_close_matches(typed, same_leaf or keys, 1, cutoff=0)
        return f"unknown key {typed}. Did you mean {nearest[0]}?"
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if isinstance(value, dict):
        return f"{key}: {message}" if key else message
    return f"{key} = {value!r:.80}: {message}"
