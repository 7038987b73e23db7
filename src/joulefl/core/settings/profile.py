"""Device profiles: what is known of one board, as a file that `devices.profile` names."""

import logging
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from joulefl.core.files import read_toml, user_path
from joulefl.core.settings.base import Cycles, Frequency, Kappa, NonNegative, Section

log = logging.getLogger(__name__)

PROFILES = {path.stem: path for path in sorted((Path(__file__).parents[1] / "profiles").glob("*.toml"))}
MAX_FILE_BYTES = 100_000
_CLOCK_KEYS = {"freq_min_hz", "freq_max_hz", "freq_steps_hz"}


class Profile(Section):
    """One device. Apart from `board` and `calibrated`, each field is the `Devices` setting of its name."""

    board: str = ""
    calibrated: bool = False
    idle_power_w: NonNegative | None = None
    kappa: Kappa | None = None
    freq_steps_hz: tuple[Frequency, ...] | None = None
    cycles_per_sample: Cycles | None = None
    cycles_per_step: NonNegative | None = None
    encode_cycles_per_weight: NonNegative | None = None


def read_profile(source: str | Path) -> Profile:
    """Return a built-in profile or a file's. A ValueError says what is wrong."""
    path = PROFILES.get(str(source).strip().lower().replace("_", "-")) or user_path(source)
    if not path.is_file():
        raise ValueError(f"profile {source}: no such file. The built-in profiles are {', '.join(PROFILES)}")
    try:
        table = read_toml(path, "profile", MAX_FILE_BYTES)
        return Profile.model_validate({key.lower(): value for key, value in table.items()})
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(": ".join(map(str, (f"profile {source}", *first["loc"], first["msg"])))) from None
    except ValueError as error:
        raise ValueError(f"profile {source}: {error}") from None


def starting_profile(board: str) -> Profile:
    """Return the built-in profile of a board, by the name in its device tree, or an empty one."""
    known = map(read_profile, PROFILES)
    return next((profile for profile in known if board.startswith(profile.board)), Profile())


def with_profiles(settings: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the ``[devices]`` table with its `profile` replaced by the settings that the profiles give.

    A setting in the table wins. Any setting of the clock stands for all of them.
    """
    settings = dict(settings)
    named = settings.pop("profile")
    sources = [str(source) for source in (named if isinstance(named, list | tuple) else [named])]
    read = {source: read_profile(source) for source in dict.fromkeys(sources)}
    tables = [
        read[source].model_dump(exclude={"board", "calibrated"}, exclude_none=True) for source in sources
    ]
    taken = settings.keys() | (_CLOCK_KEYS if _CLOCK_KEYS & settings.keys() else set())
    offered = set().union(*tables)
    if offered <= taken:
        log.warning("devices.profile has no effect: the scenario itself sets everything that it gives.")
    for key in sorted(offered - taken):
        lacking = [source for source, table in zip(sources, tables, strict=True) if key not in table]
        if lacking and defaults[key] is None:
            raise ValueError(
                f"profile {lacking[0]} lacks the {key} of the others: calibrate it, or set {key}"
            )
        default = defaults[key][0] if defaults[key] else ()
        settings[key] = [table.get(key, default) for table in tables]
    return settings
