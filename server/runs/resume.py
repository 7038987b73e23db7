"""Whether a command continues a stored run: the user's settings, and the content of its files."""

import hashlib
import math
from collections.abc import Mapping
from pathlib import Path

from joulefl.core.errors import InputError
from joulefl.core.identity import code_digest, digest, require_same_task
from joulefl.core.loader import validated
from joulefl.core.scenario import IMPORT_KEYS, OPERATIONAL, PATH_KEYS, Scenario
from joulefl.core.settings.defaults import dependent_defaults
from joulefl.core.tables import Table, differing

#: Settings that name code or data. They always come from the caller, never from a folder.
_FILE_KEYS = (*IMPORT_KEYS, *PATH_KEYS)
#: The parts of an identity that describe the data on simulated devices, which may grow where it is.
_OWN_DATA, _OWN_DATA_PLACE = "devices' own data", "place of the devices' data"
_MOST_FILES, _MOST_FILE_BYTES = 1000, 1 << 24


class OtherRunError(InputError):
    """A folder holds a run of another scenario or task."""


def continued(stored: Scenario, asked: Scenario, folder: Path, same_targets: bool = False) -> Scenario:
    """Return the stored scenario, with the caller's files, limits and targets.

    Only what the user sets, or set then, is compared: a new value of a default or a preset is no conflict.
    """
    old, new, was, now = stored.settings(), asked.settings(), stored.origin, asked.origin
    changed = differing(old, new)
    same_start = (was.preset, was.profiles) == (now.preset, now.profiles)
    meant = changed & {*was.chosen, *now.chosen, *_FILE_KEYS, "task.dataset"} if same_start else changed
    for key in sorted(meant & differing(_comparable(old), _comparable(new))):
        if same_targets or not key.startswith("targets."):
            raise _conflict(folder, key, old, new)
    edited = old | {key: new.get(key) for key in meant}
    # An edit may bring other defaults: a target of "best" lifts the deadline.
    following = differing(dependent_defaults(old), dependent_defaults(edited))
    return validated(edited | {key: new[key] for key in following}, folder).with_origin(now)


def require_own_checkpoint(then: Table, scenario: Scenario, folder: Path) -> None:
    """Refuse a checkpoint that was written under other settings than the folder's."""
    now = scenario.settings()
    for key in sorted(differing(_comparable(then), _comparable(now)) & then.keys() & now.keys()):
        if not key.startswith("targets."):
            raise _conflict(folder, key, then, now)


def _comparable(settings: Table) -> Table:
    """Leave out what changes no result, and where a file lies: it is known by its content."""
    table = {key: value for key, value in settings.items() if key not in OPERATIONAL}
    for key in ("task.factory", *PATH_KEYS):
        if isinstance(table.get(key), str):
            table[key] = "a file"
    for key in IMPORT_KEYS:
        if ".py:" in str(table.get(key)):
            table[key] = f".py:{table[key].rpartition(':')[2]}"
    if table.get("task.factory"):
        table["task.dataset"] = None
    return table


def _conflict(folder: Path, key: str, old: Table, new: Table) -> OtherRunError:
    was, now = ("unset" if table.get(key) is None else table[key] for table in (old, new))
    return OtherRunError(f"{folder} holds a run of another scenario: its {key} is {was}, not {now}")


def run_identity(scenario: Scenario, task: Mapping[str, str]) -> dict[str, str]:
    """Return a task's identity, with a digest of each other file that the scenario names."""
    settings, parts = scenario.settings(), dict(task)
    for key in IMPORT_KEYS:
        source, _, name = (settings[key] or "").rpartition(":")
        if key != "task.factory" and source.endswith(".py"):
            file = Path(source).resolve()
            parts[f"{key.partition('.')[0]}'s code"] = code_digest(file, name, file.parent)
    file_within = {"channel.trace": "", "devices.harvest_w": "", "task.start_from": "model.safetensors"}
    for key, name in file_within.items():
        if isinstance(settings[key], str) and (file := Path(settings[key], name)).is_file():
            with file.open("rb") as content:
                parts[key] = hashlib.file_digest(content, "sha256").hexdigest()[:16]
    return parts | ({} if "data" in task else _own_data(scenario))


def _own_data(scenario: Scenario) -> dict[str, str]:
    """Digest the name and size of each file in the devices' folders, and the content of a sample of them."""
    if not scenario.task.data_dir:
        return {}
    root = Path(scenario.task.data_dir)
    found = (path for name in scenario.devices.all_names for path in sorted((root / name).rglob("[!.]*")))
    files = [path for path in found if path.is_file()]
    if not files:
        return {}
    content = hashlib.sha256(
        repr([(f.relative_to(root).as_posix(), f.stat().st_size) for f in files]).encode()
    )
    for path in files[:: math.ceil(len(files) / _MOST_FILES)]:
        with path.open("rb") as file:
            content.update(file.read(_MOST_FILE_BYTES))
    project = Path((scenario.task.factory or "").rpartition(":")[0]).absolute().parent
    place = root.relative_to(project) if root.is_relative_to(project) else root
    return {_OWN_DATA: content.hexdigest()[:16], _OWN_DATA_PLACE: digest(place.as_posix())}


def require_same_content(
    stored: Mapping[str, str], found: Mapping[str, str], folder: Path, may_grow: bool = True
) -> None:
    """Refuse another task, plug-in or trace. The devices' data `may_grow` where it lies in the project."""
    in_place = may_grow and stored.get(_OWN_DATA_PLACE) == found.get(_OWN_DATA_PLACE)
    ignored = {_OWN_DATA_PLACE, _OWN_DATA} if in_place else {_OWN_DATA_PLACE}
    try:
        require_same_task(
            {k: v for k, v in stored.items() if k not in ignored}, found, f"{folder}: this task"
        )
    except InputError as error:
        raise OtherRunError(str(error)) from None
