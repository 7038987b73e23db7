"""Read a scenario from a file or a preset, apply overrides, and explain what is wrong with it."""

import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from joulefl.core.errors import InputError
from joulefl.core.files import SLASH_ADVICE, read_toml, user_path
from joulefl.core.scenario import IMPORT_KEYS, PATH_KEYS, Origin, Scenario
from joulefl.core.settings.base import Section, as_list, folded
from joulefl.core.settings.changes import Change
from joulefl.core.settings.defaults import dependent_defaults
from joulefl.core.settings.profile import PROFILES, overruled_by
from joulefl.core.stored_scenario import is_stored, upgraded
from joulefl.core.tables import Table, differing, flatten, nested

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.toml"))}
MAX_FILE_BYTES = 10_000_000
_EXPECTED_SAMPLES = "policy.expected_samples"

#: What a setting that must match a pattern should be, in words.
_PATTERNS = {
    "names": "a name has at most 63 letters (a to z), digits, dots, dashes or underscores, "
    "and starts with a letter or a digit",
    "device": "choose cpu, cuda, cuda:N or mps",
}


@dataclass(frozen=True)
class _Layers:
    """A preset, the files that extend it and the overrides, each on top of the last."""

    values: Table = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)
    defaulted: frozenset[str] = frozenset()
    """If the lowest layer is a resolved scenario: the keys in it that nobody stated."""

    def under(self, upper: Table, preset: str = "") -> "_Layers":
        """Return these layers with `upper` on top: a user's settings, or those of the named `preset`.

        Values that were only defaults go if `upper` brings other defaults, and so do those that a profile in
        `upper` replaces.
        """
        stated = {key: value for key, value in self.values.items() if key not in self.defaulted}
        stale = differing(dependent_defaults(stated), dependent_defaults(stated | upper))
        if "devices.names" in upper:
            stale.add("devices.count")
        gone, origin = self.defaulted & stale, self.origin
        if (profile := upper.get("devices.profile")) is not None:
            gone |= {key for key in self.defaulted if key.startswith("devices.") and key != "devices.count"}
            gone |= {f"devices.{name}" for name in overruled_by(profile)}
            names = [folded(str(name)) for name in as_list(profile)]
            origin = replace(origin, profiles=tuple(name for name in names if name in PROFILES))
        chosen = origin.chosen - gone if preset else (origin.chosen - gone).union(upper)
        return _Layers(
            {key: value for key, value in self.values.items() if key not in gone} | upper,
            replace(origin, preset=preset or origin.preset, chosen=chosen),
            self.defaulted - gone - upper.keys(),
        )


def load_scenario(
    source: str | Path | Scenario = "mnist",
    overrides: Mapping[str, Any] | None = None,
    seed: int | None = None,
) -> Scenario:
    """Return the scenario of a TOML file or a preset, with `overrides` ({dotted key: value}) and `seed`.

    On a `Scenario`, or on the file that a run stored, overrides act as they would have on its source:

    >>> load_scenario(load_scenario("mnist"), {"policy.name": "fedavg"}).optimizer.name
    'fedavg'
    """
    if isinstance(source, Scenario):
        layers, source = _resolved(source.settings(), source.origin), "scenario"
    else:
        layers = _read_layers(source)
    layers = layers.under(flatten(overrides or {}) | ({} if seed is None else {"run.seed": seed}))
    settings = dependent_defaults(layers.values) | layers.values
    dataset = folded(settings.get("task.dataset", "mnist-sample"))
    if dataset == "mnist-sample" and settings.get("task.data_dir"):  # The sample needs no folder.
        settings["task.dataset"] = "mnist"
    origin = layers.origin
    if _EXPECTED_SAMPLES not in origin.chosen and (guess := _preset_settings(origin).get(_EXPECTED_SAMPLES)):
        # Presets state it for MNIST, and it holds for no other task.
        is_mnist = dataset in ("mnist", "mnist-sample") and not settings.get("task.factory")
        settings[_EXPECTED_SAMPLES] = guess if is_mnist else None
    scenario = validated(settings, source)
    if len(as_list(settings.get("devices.profile") or ())) > len(origin.profiles):  # A file of the user's.
        supplied = {f"devices.{name}" for name in scenario.devices.model_fields_set} - settings.keys()
        origin = replace(origin, chosen=origin.chosen | supplied)
    return scenario.with_origin(origin)


def validated(settings: Table, source: str | Path) -> Scenario:
    """Return the scenario of exactly these settings, or say what is wrong with those of `source`."""
    try:
        return Scenario.model_validate(nested(settings))
    except ValidationError as error:
        raise InputError(f"{source}: {_explain(error.errors()[0])}") from None


def _resolved(values: Table, origin: Origin) -> _Layers:
    """Return the layer of a scenario in which every default is filled in already."""
    stated = origin.chosen.union(_preset_settings(origin))
    return _Layers(values, origin, frozenset(values.keys() - stated))


def _preset_settings(origin: Origin) -> Table:
    return read_settings(origin.preset) if origin.preset in PRESETS else {}


def _stored(settings: Table, source: str | Path, folder: Path) -> _Layers:
    """Return the layer of a run's `scenario.toml`, in which a setting that is left out stays unset."""
    values, origin = upgraded(settings, source)
    for key in (*PATH_KEYS, *IMPORT_KEYS):
        if (relative := settings.get(f"origin.relative.{key}")) and key in values:
            beside = os.path.normpath(folder / str(relative))
            if _is_moved(str(values[key]), beside):
                values[key] = beside
    plain, brought = Scenario().settings(), dependent_defaults(values)
    values = {key: None for key in brought if plain[key] is None} | values
    if "origin.format" in settings:  # Someone may have edited it.
        edited = differing(values, plain | brought | _preset_settings(origin)) & values.keys()
        origin = replace(origin, chosen=origin.chosen | edited)
    return _resolved(values, origin)


def _is_moved(path: str, beside: str) -> bool:
    """Tell whether a file is gone from its `path`, and lies where it did as seen from the run's folder."""
    old, new = (Path(re.sub(r"(?<=\.py):\w+$", "", text)) for text in (path, beside))
    return Path(path).name == Path(beside).name and not old.exists() and new.exists()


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
    for name, info in section.model_fields.items():
        inner = Change if name == "changes" else info.annotation
        if isinstance(inner, type) and issubclass(inner, Section):
            yield from setting_keys(inner, f"{prefix}{name}.")
        else:
            yield prefix + name


def read_settings(source: str | Path) -> Table:
    """Return a file's settings on top of those that it `extends`."""
    return _read_layers(source).values


def _read_layers(source: str | Path, folder: Path = Path(), children: tuple[Path, ...] = ()) -> _Layers:
    preset = source.lower() if isinstance(source, str) and source.lower() in PRESETS else ""
    path = (PRESETS[preset] if preset else folder / source).resolve()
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
    if parent is not None:
        return _read_layers(str(parent), path.parent, (*children, path)).under(settings, preset)
    return (
        _stored(settings, source, path.parent) if is_stored(settings) else _Layers().under(settings, preset)
    )


def _anchored(key: str, folder: Path, value: Any) -> Any:
    """Start a path at the file that names it. In an override, it starts at the working folder."""
    if not isinstance(value, str) or not (key in PATH_KEYS or (key in IMPORT_KEYS and ".py:" in value)):
        return value
    if key == "devices.harvest_w" and isinstance(parse_value(value), int | float):
        return parse_value(value)  # A number in quotes.
    path = folder / user_path(value)
    if re.search(r"[\b\t\n\f\r]", value) or (os.sep == "/" and "\\" in value and not path.exists()):
        # TOML reads the \t of "logs\trace.csv" as a tab.
        raise InputError(f"{key} = {value!r:.120}: {SLASH_ADVICE}")
    return value if key == "devices.profile" and not path.exists() else str(path)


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
    if error["type"] == "string_pattern_mismatch":
        message = _PATTERNS.get(key.rpartition(".")[2], message)
    if isinstance(value, dict):
        return f"{key}: {message}" if key else message
    return f"{key} = {value!r:.80}: {message}"
