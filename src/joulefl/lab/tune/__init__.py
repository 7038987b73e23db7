"""Search a rival's settings for the least whole bill to the target, with Optuna's TPE sampler.

A trial is pruned once it has lost to the best one on the same seeds. The study is a journal of JSON lines.
"""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from joulefl.core import rng
from joulefl.core.errors import InputError, JouleflError
from joulefl.core.files import write_atomically
from joulefl.core.loader import load_scenario
from joulefl.core.scenario import Scenario
from joulefl.core.tables import differing, flatten
from joulefl.lab.tune.pruning import SeedRun, projected_j, run_trial, total_j
from joulefl.lab.tune.space import Space, in_effect, nearest, neighbourhood, search_space
from joulefl.server.runs.folder import locked

log = logging.getLogger(__name__)

BEST, JOURNAL = "best.toml", "trials.jsonl"
_FINISHED = (TrialState.COMPLETE, TrialState.PRUNED)
#: Trials before the sampler starts to model the results. Its default of 10 is a third of a small search.
_RANDOM_TRIALS = 3
#: A few dozen trials cannot cover ten wide ranges. So only one in so many is drawn from the whole space, and
#: the others change this many settings of the best trial.
_GLOBAL_EVERY, _CHANGED_SETTINGS = 5, 3

Settings = Mapping[str, Any]


class NoTrialReached(JouleflError):
    """A search ended with no trial at the target. Its folder holds them all, so it can go on."""


@dataclass(frozen=True)
class Tuned:
    """The best trial of a search. Its joules and seconds are means over the seeds that it was tuned on."""

    settings: dict[str, Any]
    """Those that were searched, by dotted key."""
    energy_j: float
    time_s: float
    trials: int
    """How many the search has finished."""


def tune(
    scenario: str | Path,
    policy: str,
    trials: int,
    out: str | Path,
    *,
    overrides: Settings | None = None,
    seeds: Sequence[int] = range(3),
    codec: bool = False,
    guesses: Sequence[Settings] = ({},),
    patience: float = 10.0,
) -> Tuned:
    """Search until `out` holds so many `trials`, and keep the best as the scenario `out/best.toml`.

    Args:
        overrides: Settings by dotted key. They are held, not searched.
        seeds: The best trial has reached the target on each. Report its cost on others.
        codec: Search the codec too, and its bits up and down.
        guesses: Settings to try first. What a guess leaves out is as in the scenario.
        patience: Until a trial has reached the target, a run gets so many times `targets.within_s`.
    """
    if trials < 1 or not seeds:
        raise InputError("tuning needs at least one trial and one seed")
    held, out = flatten(overrides or {}) | {"policy.name": policy}, Path(out)
    base = load_scenario(scenario, held)
    if base.targets.best:
        raise InputError("tuning finds the least energy to a target: set targets.accuracy to a number")
    space = {key: limits for key, limits in search_space(base, codec).items() if key not in held}
    search = {"scenario": base.identity(), "seeds": list(seeds), "space": sorted(space)}
    with _open_study(out, search) as study:
        starts = [nearest(space, in_effect(base) | dict(guess)) for guess in guesses]
        while len(done := study.get_trials(deepcopy=False, states=_FINISHED)) < trials:
            trial = _ask(study, space, starts, done)
            scenarios = [_scenario(base, trial.params | {"run.stop_at_target": True}, seed) for seed in seeds]
            best = _runs(_best(study))
            _tell(study, trial, run_trial(scenarios, best, patience), best, len(seeds))
            if leader := _best(study):
                write_atomically(out / BEST, _scenario(base, leader.params).to_toml().encode())
        if not (leader := _best(study)):
            raise NoTrialReached(
                f"none of {len(done)} trials reached the target within {patience:g} times targets.within_s. "
                "Repeat the command with more --trials, or ease the target"
            )
    runs = _runs(leader)
    energy_j, time_s = sum(run.energy_j for run in runs), sum(run.time_s for run in runs)
    return Tuned(dict(leader.params), energy_j / len(runs), time_s / len(runs), len(done))


@contextmanager
def _open_study(out: Path, search: dict[str, Any]) -> Iterator[optuna.Study]:
    """Yield the folder's study. One that was begun for another search is refused."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with locked(out, "search"):
        study = _load_study(out / JOURNAL)
        if not study.get_trials(deepcopy=False, states=_FINISHED):
            study.set_user_attr("search", search)
        if keys := differing(flatten(study.user_attrs["search"]), flatten(search)):
            key = min(keys).removeprefix("scenario.")
            raise InputError(f"{out} holds a search that differs in {key}: choose another folder")
        for interrupted in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            study.tell(interrupted.number, state=TrialState.FAIL)
        yield study


def _load_study(journal: Path) -> optuna.Study:
    """A last line that a crash cut short is dropped, since Optuna would append to it."""
    if journal.exists():
        os.truncate(journal, journal.read_bytes().rfind(b"\n") + 1)
    try:
        storage = JournalStorage(JournalFileBackend(str(journal)))
        return optuna.create_study(storage=storage, study_name="tune", load_if_exists=True)
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{journal} is damaged ({error}): choose another folder") from error


def _ask(
    study: optuna.Study, space: Space, starts: list[dict[str, Any]], done: list[FrozenTrial]
) -> optuna.Trial:
    """Begin the next trial: a guess, a change to a few of the best trial's settings, or any point."""
    generator = rng.generator(0, "tune", len(done))
    study.sampler = optuna.samplers.TPESampler(
        n_startup_trials=_RANDOM_TRIALS, seed=int(generator.integers(2**32))
    )
    if untried := [start for start in starts if all(start != trial.params for trial in done)]:
        study.enqueue_trial(untried[0])
    elif (leader := _best(study) or _furthest(done)) and len(done) % _GLOBAL_EVERY:
        kept = generator.permutation(sorted(space))[_CHANGED_SETTINGS:].tolist()
        study.enqueue_trial({key: leader.params[key] for key in kept})
        space = neighbourhood(space, leader.params)
    return study.ask(space)


def _tell(
    study: optuna.Study, trial: optuna.Trial, runs: list[SeedRun], best: list[SeedRun], seeds: int
) -> None:
    """Record a trial. Optuna ranks the stopped ones by their last step, then by the value there."""
    trial.set_user_attr("runs", list(map(asdict, runs)))
    if len(runs) == seeds and runs[-1].reached:
        study.tell(trial, total_j(runs) / seeds)
        outcome = f"{sum(run.energy_j for run in runs) / seeds:.3g} J"
    else:
        if best:
            trial.report(projected_j(runs, best), step=1)
        elif runs[-1].curve:
            trial.report(-runs[-1].curve[-1][1], step=0)
        study.tell(trial, state=TrialState.PRUNED)
        outcome = f"stopped after {runs[-1].energy_j:.3g} J, in run {len(runs)} of {seeds}"
    log.info("Trial %d: %s (%s)", trial.number + 1, outcome, describe(trial.params))


def describe(settings: Settings) -> str:
    return ", ".join(
        f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in sorted(settings.items())
    )


def _best(study: optuna.Study) -> FrozenTrial | None:
    return study.best_trial if study.get_trials(deepcopy=False, states=[TrialState.COMPLETE]) else None


def _furthest(pruned: list[FrozenTrial]) -> FrozenTrial | None:
    """Return the trial that came nearest to the target, while none has reached it."""
    scored = [trial for trial in pruned if 0 in trial.intermediate_values]
    return min(scored, key=lambda trial: trial.intermediate_values[0], default=None)


def _runs(trial: FrozenTrial | None) -> list[SeedRun]:
    return [SeedRun(**run) for run in trial.user_attrs["runs"]] if trial else []


def _scenario(base: Scenario, settings: Settings, seed: int | None = None) -> Scenario:
    lists = {key: [value] for key, value in settings.items() if key == "policy.paper.batches"}
    return load_scenario(base, {**settings, **lists}, seed)
