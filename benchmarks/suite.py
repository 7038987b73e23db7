"""The whole bill to the target on the five real tasks, for joule and its tuned rivals: docs/results.md.

Finished runs and trials are kept in --out, so the command can be stopped and started again. Empty that folder
after changing the code. The rivals' settings come from suite_tuned.json, which --tune improves on.
"""

import argparse
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from common import FIRST_REPORTED_SEED, TUNED, Settings, reported_seeds
from suite_report import CEILING, CODEC, FIXED, JOULE, STOCK, Results, plot, print_searches, print_tables

from joulefl.core.loader import load_scenario
from joulefl.core.scenario import Scenario
from joulefl.lab.batch import run_many
from joulefl.lab.centralised import train_centrally
from joulefl.lab.tune import NoTrialReached, tune

#: A reported run is given up at this many times the joules that tuning found for stock Flower, or for itself.
GIVE_UP = 4
#: A search's first trials are given up at this many times the seconds of the best stock Flower so far.
PATIENCE = 1.5


@dataclass(frozen=True)
class Case:
    tuning_seeds: int
    central_steps: int = 0
    rows: tuple[str, ...] = (STOCK, CODEC, FIXED)


#: By preset. A task whose runs are long is tuned on fewer seeds.
CASES = {
    "fashion": Case(1, 6000),
    "activity": Case(1, 4000),
    "speech": Case(1, 1000),
    "air": Case(5, 3000),
    "text": Case(1, 3000),
    "air-slow": Case(2, rows=(CODEC,)),
    "text-slow": Case(1, rows=(CODEC,)),
}
#: The policies that compete for each row, and the trials that each gets.
TRIALS = {
    STOCK: {"fedavg": 12, "fedadam": 14, "fedprox": 4},
    CODEC: {"fedavg": 8, "fedadam": 8},
    FIXED: {"fixed": 16},
}


def settings_of(case: str, policy: str, options: argparse.Namespace) -> Settings:
    """Return what is held. FedAvg and its kin heed no limit, so they may take ten times as long."""
    task = case.removesuffix("-slow")
    folder = options.fashion if task == "fashion" else options.data and options.data / task
    settings: Settings = {"policy.name": policy} | ({"task.data_dir": folder} if folder else {})
    if policy == "fixed":  # On the shelf it races, whatever its deadline.
        return settings | {"policy.plan.deadline_share": 1.0}
    if policy != "joule":
        targets = load_scenario(case).targets
        settings |= {"targets.within_s": 10 * targets.within_s, "targets.latency_s": 10 * targets.latency_s}
    return settings


def search(
    case: str,
    row: str,
    policy: str,
    trials: int,
    options: argparse.Namespace,
    guesses: Sequence[Settings] = (),
) -> None:
    """Tune one policy for a row, starting from the best settings known, and keep what it finds."""
    tuned, held = json.loads(TUNED.read_text()), settings_of(case, policy, options)
    rows, folder = tuned.setdefault(case, {}), options.out / "tuning" / case / f"{row}-{policy}"
    known = [rows.get(name, {}).get(policy, {}).get("settings") for name in (row, STOCK)]
    within_s = load_scenario(case, held).targets.within_s
    times_s = [PATIENCE * found["time_s"] for found in _reached(rows.get(STOCK, {})).values()]
    try:
        best = asdict(
            tune(
                case,
                policy,
                trials,
                folder,
                overrides=held,
                seeds=range(CASES[case].tuning_seeds),
                codec=row == CODEC,
                guesses=guesses or [next(filter(None, known), {})],
                patience=min(times_s, default=within_s) / within_s,
            )
        )
    except NoTrialReached:
        best = {"trials": trials}
    rows.setdefault(row, {})[policy] = best
    TUNED.write_text(json.dumps(tuned, indent=1, sort_keys=True) + "\n")


def _reached(searches: dict[str, Settings]) -> dict[str, Settings]:
    return {policy: found for policy, found in searches.items() if "settings" in found}


def digest(scenario: Scenario) -> str:
    """Return the part of a folder's name that keeps runs of other settings apart."""
    return sha256(json.dumps(scenario.identity(), sort_keys=True).encode()).hexdigest()[:8]


def measure(case: str, row: str, seeds: int, options: argparse.Namespace) -> list[dict[str, Any]]:
    """Return a row's summaries on fresh seeds. A rival is the policy that did best in tuning."""
    tuned, policy, settings = json.loads(TUNED.read_text())[case], "joule", {}
    if row != JOULE:
        policy, best = min(_reached(tuned[row]).items(), key=lambda found: found[1]["energy_j"])
        settings = best["settings"]
    if policy not in ("joule", "fixed"):
        settings = settings | {"targets.energy_j": GIVE_UP * best["energy_j"]}
    runs = []
    for seed in reported_seeds(seeds):
        scenario = load_scenario(case, settings_of(case, policy, options) | settings, seed)
        runs.append((scenario, options.out / "runs" / case / f"{row}-{seed}-{digest(scenario)}"))
    return run_many(runs, jobs=options.jobs)


def ceiling(case: str, options: argparse.Namespace) -> dict[str, Any]:
    path, steps = options.out / "centralised" / f"{case}.json", CASES[case].central_steps
    if not path.exists():
        scenario = load_scenario(case, settings_of(case, "joule", options), FIRST_REPORTED_SEED)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(train_centrally(scenario, steps))))
    return json.loads(path.read_text())


def parse_options(
    arguments: Sequence[str] | None = None, description: str | None = __doc__
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}; by default all"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/suite"))
    parser.add_argument("--data", type=Path, help="holds a folder for each task; by default they download")
    parser.add_argument("--fashion", type=Path, help="the folder of Fashion-MNIST's four files")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--tune", action="store_true", help="search for the rivals' settings first")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--plot", type=Path, help="draw the table to this file")
    options = parser.parse_args(arguments)
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}")
    return options


def main() -> None:
    options = parse_options()
    logging.getLogger("joulefl.lab.tune").addHandler(logging.StreamHandler())
    logging.getLogger("joulefl.lab.tune").setLevel(logging.INFO)
    results: Results = {}
    for case in options.cases:
        for row in CASES[case].rows if options.tune else ():
            for policy, trials in TRIALS[row].items():
                search(case, row, policy, trials, options)
        results[case] = {
            row: measure(case, row, options.seeds, options) for row in (*CASES[case].rows, JOULE)
        }
        if CASES[case].central_steps:
            results[case][CEILING] = [ceiling(case, options)]
    print_tables(results)
    tuned = json.loads(TUNED.read_text())
    print_searches({case: tuned[case] for case in results})
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
