"""A scenario as a run stored it, in any format, brought to today's settings."""

import tomllib
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from joulefl.core.errors import InputError
from joulefl.core.scenario import FORMAT, Origin, Scenario
from joulefl.core.tables import Table, differing, flatten


def require_known_format(what: str | Path, number: int) -> None:
    if number > FORMAT:
        raise InputError(f"{what} has format {number}, from a newer joulefl: upgrade to open it")


def is_stored(settings: Table) -> bool:
    """Tell a run's `scenario.toml` from a user's file. Format 1 has no mark, but states every setting."""
    return "origin.format" in settings or settings.keys() >= flatten(_release_1()["defaults"]).keys()


def upgraded(settings: Table, what: str | Path, like: Origin | None = None) -> tuple[Table, Origin]:
    """Return a stored scenario's settings as they are written today, and where they came from.

    Format 1 does not say where. Its preset and profiles are taken to be those of `like`.
    """
    values = {key: value for key, value in settings.items() if not key.startswith("origin.")}
    try:
        if "origin.format" not in settings:
            return from_format_1(values), _origin_in_format_1(values, like or Origin())
        require_known_format(what, settings["origin.format"])
        preset, profiles, chosen = (settings[f"origin.{name}"] for name in ("preset", "profiles", "chosen"))
        return values, Origin(str(preset), tuple(map(str, profiles)), frozenset(map(str, chosen)))
    except (KeyError, TypeError):
        raise InputError(f"{what} is damaged, or is not a scenario that a run stored") from None


def from_format_1(settings: Table) -> Table:
    """Drop the settings that are gone, and give each new one the value that format 1 worked with."""
    old = dict(settings)
    added: Table = {"task.local_momentum": 0.0, "codec.charge_headers": False, "optimizer.robust": False}
    if old.get("task.factory"):
        added |= {"task.hold_out": "shuffled", "task.mean_over_devices": True}
    if old.get("optimizer.name") in ("adam", "adagrad") and old.get("optimizer.fan_in_power"):
        added["optimizer.shaped"] = True
    if old.get("policy.name") == "fedavg":
        old.pop("policy.plan.devices", None)  # It took them all, whatever this said.
    known = Scenario().settings().keys()
    gone = flatten(_release_1()["defaults"]).keys() - known
    return {key: value for key, value in (added | old).items() if key not in gone and value is not None}


def _origin_in_format_1(settings: Table, like: Origin) -> Origin:
    release = _release_1()
    preset = like.preset if like.preset in release["presets"] else ""
    unasked = (
        flatten(release["defaults"])
        | flatten(release["real"] if settings.get("network.real") else {})
        | flatten(release["policies"].get(settings.get("policy.name"), {}))
        | _supplied_by(like.profiles)
        | flatten(release["presets"].get(preset, {}))
    )
    if not settings.get("devices.freq_steps_hz"):  # Any other setting of the clock voided a profile's steps.
        unasked["devices.freq_steps_hz"] = []
    return Origin(preset, like.profiles, frozenset(differing(settings, unasked)))


def _supplied_by(profiles: Sequence[str]) -> Table:
    tables = [table for name in profiles if (table := _release_1()["profiles"].get(name))]
    return {f"devices.{key}": [table[key] for table in tables] for key in (tables[0] if tables else ())}


@cache
def _release_1() -> Table:
    return tomllib.loads((Path(__file__).parent / "data" / "format-1.toml").read_text(encoding="utf-8"))
