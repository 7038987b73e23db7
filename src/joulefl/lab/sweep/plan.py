"""What a comparison or a sweep is to run. Making a plan checks every scenario in it, and writes nothing."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from joulefl.core.errors import InputError
from joulefl.core.loader import load_scenario, parse_value
from joulefl.core.scenario import FORMAT, Scenario
from joulefl.core.stored_scenario import from_format_1
from joulefl.core.tables import flatten, nested

MAX_VARIANTS = 2_000
MAX_RUNS = 100_000
MANIFEST = "experiment.json"
POLICY = "policy.name"

_FOLDER_CHARACTERS = r"A-Za-z0-9_.,=+\-"
#: The settings that say how a problem is solved, by their beginnings. Any other one changes the problem.
_METHOD = (
    "policy.",
    "optimizer.",
    "codec.",
    "task.local_",
    "task.proximal_mu",
    "task.blend_norms",
    "evaluation.source",
    "evaluation.every_rounds",
    "evaluation.validation_samples",
)


def changes_the_problem(key: str) -> bool:
    """Return whether rows that differ in this setting solve different problems, or are billed differently."""
    return key.startswith("codec.charge_") or not key.startswith(_METHOD)


class Variant(BaseModel):
    """One point of the grid. Its runs are at ``<folder>/<seed>/``."""

    folder: Annotated[str, Field(pattern=rf"^[A-Za-z0-9_][{_FOLDER_CHARACTERS}]*$")]
    settings: dict[str, str]
    """The value of each varied key, as text."""
    codec: str


class Manifest(BaseModel):
    """The content of `experiment.json`: which runs the folder's table and report are about."""

    format: Annotated[int, Field(ge=1, le=FORMAT)] = FORMAT
    source: str
    overrides: dict[str, str]
    labels: dict[str, str] = Field(default_factory=dict)
    """What the tables and plots call a policy, or another varied value."""
    seeds: list[int]
    variants: Annotated[list[Variant], Field(min_length=1)]
    scenario: Scenario
    """Of the first variant and seed."""

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, values: Any) -> Any:
        if (
            isinstance(values, dict)
            and values.get("format") == 1
            and isinstance(values.get("scenario"), dict)
        ):
            return values | {"scenario": nested(from_format_1(flatten(values["scenario"])))}
        return values

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate_json((folder / MANIFEST).read_bytes())
        except ValidationError as error:
            raise InputError(f"{folder / MANIFEST} is damaged: {error.errors()[0]['msg']}") from None


@dataclass(frozen=True)
class Plan:
    manifest: Manifest
    scenarios: list[Scenario]
    """Of each variant, with the first seed."""

    def runs(self, out: Path) -> list[tuple[Scenario, Path]]:
        """Return every run, seed by seed: a sweep that is stopped early has covered its whole grid."""
        return [
            (scenario.edited("run", seed=seed), out / variant.folder / str(seed))
            for seed in self.manifest.seeds
            for variant, scenario in zip(self.manifest.variants, self.scenarios, strict=True)
        ]


def parse_values(text: str) -> list[Any]:
    """Return the values of ``a,b,c``. Each is a TOML value or a bare word."""
    values = parse_value(f"[{text}]")
    return (
        values
        if isinstance(values, list)
        else [parse_value(part) for part in text.split(",") if part.strip()]
    )


def parse_grid(policies: Iterable[str], assignments: Iterable[str]) -> dict[str, list[Any]]:
    """Return the grid of the options ``--policies a,b`` and ``--vary key=a,b,c``."""
    names = ",".join(policies)
    grid: dict[str, list[Any]] = {}
    for assignment in [f"{POLICY}={names}", *assignments] if names else assignments:
        key, equals, values = assignment.partition("=")
        if not equals:
            raise InputError(f"--vary {assignment}: write it as key=a,b,c, such as devices.count=5,10,20")
        if _spelled(key) in grid:
            raise InputError(f"{key} is varied twice: give all its values at once")
        grid[_spelled(key)] = parse_values(values)
    return grid


def parse_labels(assignments: Iterable[str]) -> dict[str, str]:
    """Return the labels of the options ``--label name=text``."""
    parts = [assignment.partition("=") for assignment in assignments]
    return {name.strip(): text for name, _, text in parts}


def make_plan(
    source: str | Path,
    grid: Mapping[str, Sequence[Any]],
    overrides: Mapping[str, Any],
    seeds: Sequence[int],
    labels: Mapping[str, str] | None = None,
) -> Plan:
    """Return the plan of every combination of the grid's values, on every seed."""
    grid, overrides = {_spelled(key): values for key, values in grid.items()}, flatten(overrides)
    _check(grid, overrides, seeds)
    variants, scenarios = [], []
    seen: dict[str, str] = {}
    for values in product(*grid.values()):
        # Loaded anew each time, so that each policy brings its own defaults.
        point = dict(zip(grid, values, strict=True))
        settings = {key: _text(value) for key, value in point.items()}
        method = _method_of(point.pop(POLICY)) if settings.get(POLICY, "").endswith(".toml") else {}
        scenario = load_scenario(source, method | overrides | point, seeds[0])
        if POLICY in point and ":" not in scenario.policy.name:
            settings[POLICY] = scenario.policy.name
        variant = Variant(folder=_folder_name(settings), settings=settings, codec=scenario.codec.name)
        if (resolved := scenario.model_dump_json()) in seen:
            raise InputError(f"{seen[resolved]} and {variant.folder} are the same scenario: name it once")
        seen[resolved] = variant.folder
        variants.append(variant)
        scenarios.append(scenario)
    for seed in (min(seeds), max(seeds)):  # Refuses a seed that is out of range.
        load_scenario(scenarios[0], seed=seed)
    manifest = Manifest(
        source=str(source),
        overrides={key: _text(value) for key, value in overrides.items()},
        labels=_labels(labels or {}, variants),
        seeds=list(seeds),
        variants=variants,
        scenario=scenarios[0],
    )
    return Plan(manifest, scenarios)


def _method_of(file: str | Path) -> dict[str, Any]:
    """Return how a scenario, such as a tuned one, solves its problem."""
    return {
        key: value for key, value in load_scenario(file).settings().items() if not changes_the_problem(key)
    }


def _check(grid: Mapping[str, Sequence[Any]], overrides: Mapping[str, Any], seeds: Sequence[int]) -> None:
    if not grid:
        raise InputError("nothing to compare: give --policies a,b or --vary key=a,b,c")
    if "run.seed" in grid or "run.seed" in overrides:
        raise InputError("run.seed: choose the seeds with --seeds and --first-seed")
    for key, values in grid.items():
        if isinstance(values, str) or not len(values):
            raise InputError(f"{key} needs a list of one or more values")
        if key in overrides:
            raise InputError(f"{key} is both varied and set: choose one")
    count = math.prod(map(len, grid.values()))
    if count > MAX_VARIANTS:
        raise InputError(f"the grid has {count:,} points; the limit is {MAX_VARIANTS:,}")
    if len(seeds[: MAX_RUNS + 1]) * count > MAX_RUNS:  # `len` overflows on a huge range.
        raise InputError(f"too many seeds: the limit is {MAX_RUNS:,} runs in all")
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError("give one or more seeds, each once")


def _labels(labels: Mapping[str, str], variants: Sequence[Variant]) -> dict[str, str]:
    """Return the labels by the values as the variants spell them."""
    values = dict.fromkeys(value for variant in variants for value in variant.settings.values())
    found = {}
    for name, text in labels.items():
        value = name if name in values else name.lower()
        if value not in values or not text.strip():
            raise InputError(f"--label {name}: write it as NAME=TEXT, for one of {', '.join(values)}")
        found[value] = " ".join(text.split())
    shown = {tuple(found.get(value, value) for value in variant.settings.values()) for variant in variants}
    if len(shown) < len(variants):
        raise InputError("--label: two rows would have the same name")
    return found


def _spelled(key: str) -> str:
    """Spell a key as the loader does."""
    return next(iter(flatten({key.strip(): None})))


def _text(value: Any) -> str:
    return (
        str(value) if isinstance(value, str | Path) else json.dumps(value, default=str, separators=(",", ":"))
    )


def _folder_name(settings: Mapping[str, str]) -> str:
    """Return ``paper`` or ``paper,devices.count=20``. Where that is no safe name, a hash keeps it unique."""
    name = ",".join(value if key == POLICY else f"{key}={value}" for key, value in settings.items())
    safe = re.sub(f"[^{_FOLDER_CHARACTERS}]", "_", name)[-100:].lstrip(".,=+-")
    if safe == name == name.lower():
        return name
    return f"{safe}-{blake2b(name.encode(errors='replace'), digest_size=4).hexdigest()}"
