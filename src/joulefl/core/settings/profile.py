"""Device profiles: what is known of one board, as a file that `devices.profile` names."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError, model_validator

from joulefl.core.files import read_toml, user_path
from joulefl.core.settings.base import (
    MAX_DEVICES,
    Cycles,
    Frequency,
    Kappa,
    NonNegative,
    PerDevice,
    Section,
    as_list,
    folded,
)

log = logging.getLogger(__name__)

PROFILES = {path.stem: path for path in sorted((Path(__file__).parents[1] / "profiles").glob("*.toml"))}
MAX_FILE_BYTES = 100_000
_CLOCK_KEYS = {"freq_min_hz", "freq_max_hz", "freq_steps_hz"}
_POWER_KEYS = {"kappa", "power_steps_w"}


class Profile(Section):
    """One device. Apart from `board` and `calibrated`, each field is the `Devices` setting of its name."""

    board: str = ""
    calibrated: bool = False
    idle_power_w: NonNegative | None = None
    kappa: Kappa | None = None
    freq_steps_hz: tuple[Frequency, ...] | None = None
    power_steps_w: tuple[NonNegative, ...] | None = None
    cycles_per_sample: Cycles | None = None
    cycles_per_step: NonNegative | None = None
    cycles_per_round: NonNegative | None = None
    encode_cycles_per_weight: NonNegative | None = None
    decode_cycles_per_weight: NonNegative | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.settings():
            raise ValueError("it is empty. Run `joulefl calibrate`, or name a built-in profile")
        if self.power_steps_w is not None:
            if not self.freq_steps_hz or len(self.power_steps_w) != len(self.freq_steps_hz):
                raise ValueError("power_steps_w needs one value for each of freq_steps_hz")
            if self.kappa:
                raise ValueError("give power_steps_w or kappa, not both")
        return self

    def settings(self) -> dict[str, Any]:
        return self.model_dump(exclude={"board", "calibrated"}, exclude_none=True)

    def power_at(self, clocks_hz: Sequence[float]) -> tuple[float, ...]:
        """Return the watts at any clocks. A cycle's energy is interpolated, and held beyond the table.

        >>> Profile(freq_steps_hz=(1e9, 2e9), power_steps_w=(1.0, 4.0)).power_at([0.5e9, 1.5e9])
        (0.5, 2.25)
        """
        import numpy as np  # Most scenarios load, and bad ones are refused, without it.

        steps_hz, watts = np.array(
            sorted(zip(self.freq_steps_hz or (), self.power_steps_w or (), strict=True))
        ).T
        found_w = np.interp(clocks_hz, steps_hz, watts / steps_hz) * clocks_hz
        return tuple(float(f"{each:.10g}") for each in found_w)


def read_profile(source: str | Path) -> Profile:
    """Return a built-in profile or a file's. A ValueError says what is wrong."""
    path = PROFILES.get(folded(str(source))) or user_path(source)
    if not path.is_file():
        raise ValueError(f"profile {source}: no such file. The built-in profiles are {', '.join(PROFILES)}")
    try:
        table = read_toml(path, "profile", MAX_FILE_BYTES)
        return Profile.model_validate({key.lower(): value for key, value in table.items()})
    except ValidationError as error:
        first = error.errors()[0]
        parts = f"profile {source}", *map(str, first["loc"]), first["msg"].removeprefix("Value error, ")
        raise ValueError(": ".join(parts)) from None
    except ValueError as error:
        raise ValueError(f"profile {source}: {error}") from None


def starting_profile(board: str) -> Profile | None:
    """Return the built-in profile of a board, by the name in its device tree."""
    return next((profile for profile in map(read_profile, PROFILES) if board.startswith(profile.board)), None)


def overruled_by(named: object) -> set[str]:
    """Return the settings that profiles replace in a preset or a file that the naming scenario extends."""
    try:
        keys = set().union(*(profile.settings() for profile in _read_all(named).values()))
    except ValueError:
        return set()  # `with_profiles` reports it.
    if keys & _POWER_KEYS:
        keys |= _POWER_KEYS
    if "freq_steps_hz" in keys:
        keys |= {*_CLOCK_KEYS, "power_steps_w"}  # A table belongs to its steps.
    return keys


def with_profiles(settings: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the ``[devices]`` table with its `profile` replaced by the settings that the profiles give.

    A setting in the table wins, and either way to state the power stands for both. Any setting of the clock
    replaces a profile's steps, except that a table of powers keeps those within the range that is set.
    """
    settings = dict(settings)
    named = settings.pop("profile")
    sources, read = _sources(named), _read_all(named)
    profiles = [read[source] for source in sources]
    tables = [profile.settings() for profile in profiles]
    stated = set(settings).union(*(keys for keys in (_CLOCK_KEYS, _POWER_KEYS) if keys & settings.keys()))
    if "power_steps_w" in settings and not settings.get("freq_steps_hz"):
        stated -= {"freq_steps_hz"}
    offered = set().union(*tables)
    if offered <= stated:
        log.warning("devices.profile has no effect: the scenario itself sets everything that it gives.")
    for key in sorted(offered - stated):
        lacking = [source for source, table in zip(sources, tables, strict=True) if key not in table]
        if lacking and defaults[key] is None:
            raise ValueError(
                f"profile {lacking[0]} lacks the {key} of the others: calibrate it, or set {key}"
            )
        default = defaults[key][0] if defaults[key] else ()
        settings[key] = [table.get(key, default) for table in tables]
    if "power_steps_w" in offered - stated and "freq_steps_hz" in stated:
        settings |= _at_the_clocks_set(profiles, settings)
    return settings


def _sources(named: object) -> list[str]:
    return [str(source) for source in as_list(named)]


def _read_all(named: object) -> dict[str, Profile]:
    return {source: read_profile(source) for source in dict.fromkeys(_sources(named))}


def _at_the_clocks_set(profiles: list[Profile], settings: dict[str, Any]) -> dict[str, Any]:
    """Return each device's steps and powers, where the scenario sets clocks and the profiles give tables."""
    bounds: TypeAdapter[tuple[float, ...]] = TypeAdapter(PerDevice[Frequency])
    try:
        lows = bounds.validate_python(settings.get("freq_min_hz", 1e6))
        highs = bounds.validate_python(settings.get("freq_max_hz", 1e12))
        given = TypeAdapter(tuple[tuple[Frequency, ...], ...]).validate_python(
            settings.get("freq_steps_hz", ())
        )
    except ValidationError:
        return {}  # `Devices` reports it, under its key.
    columns: list[Sequence[Any]] = [profiles, lows, highs, given or [()]]
    steps_hz, powers_w = [], []
    for device in range(min(math.lcm(*map(len, columns)), MAX_DEVICES)):
        profile, low, high, own = (column[device % len(column)] for column in columns)
        if profile.power_steps_w and not own:
            within = [step for step in profile.freq_steps_hz if low <= step <= high]
            own = within or [min(max(low, max(profile.freq_steps_hz)), high)]
        steps_hz.append(own)
        powers_w.append(profile.power_at(own) if profile.power_steps_w else ())
    return {"freq_steps_hz": steps_hz, "power_steps_w": powers_w}
