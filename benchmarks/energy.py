"""Joules to the target, for joule and its tuned rivals: the tables and plot of docs/results.md.

Finished runs are kept in --out, so the command can be stopped and started again. The rivals' settings
come from energy_tuned.json; --tune searches for them again, on other seeds than those reported.
"""

import argparse
import json
from functools import partial
from hashlib import sha256
from pathlib import Path

from energy_cases import CASES, Settings
from energy_report import plot_headline, print_tables
from energy_tuning import FIRST_SEED, Summaries, plan_grid, price, search

from joulefl.core.loader import load_scenario
from joulefl.lab.batch import run_on
from joulefl.lab.workers import Workers, open_workers

#: joule's constants were chosen on seeds below 20 and from 100 up.
FIRST_REPORTED_SEED = 20
TUNED = Path(__file__).with_name("energy_tuned.json")


def run_groups(
    workers: Workers, options: argparse.Namespace, groups: list[tuple[str, Settings, range]]
) -> list[Summaries]:
    """Return the summaries of each (case, settings, seeds)."""
    runs = {}
    for name, settings, seeds in groups:
        case = CASES[name]
        data_dir = options.fashion if "task.dataset" in case.settings else options.mnist
        own = {"evaluation.misses": "skip", "evaluation.device": options.device, "task.data_dir": data_dir}
        if settings.get("policy.name") in ("fixed", "oort", "fedavg"):  # They never look at an estimate.
            own["evaluation.source"] = "training"
        for seed in seeds:
            scenario = load_scenario(case.preset, case.settings | settings | own, seed)
            digest = sha256(json.dumps(scenario.identity(), sort_keys=True).encode()).hexdigest()[:12]
            runs[name, json.dumps(settings), seed] = scenario, options.out / name / f"{digest}-{seed}"
    unique = {folder: (scenario, folder) for scenario, folder in runs.values()}
    done = dict(zip(unique, run_on(workers, list(unique.values())), strict=True))
    return [
        [done[runs[name, json.dumps(settings), seed][1]] for seed in seeds]
        for name, settings, seeds in groups
    ]


def tune(workers: Workers, options: argparse.Namespace) -> dict[str, dict[str, Settings]]:
    """Advance every rival's search together, so that the workers stay busy."""
    searches = {}
    for name in options.cases:
        for policy in CASES[name].rivals:
            grid = plan_grid(CASES[name], policy) if policy in ("fixed", "oort") else []
            plans = [plan for _, plan in sorted(workers.each(partial(price, CASES[name]), grid))]
            searches[name, policy] = search(CASES[name], policy, plans)
    tuned: dict[str, dict[str, Settings]] = {name: {} for name in options.cases}
    wanted = {key: next(one) for key, one in searches.items()}
    while wanted:
        groups = [
            (
                name,
                settings,
                range(FIRST_SEED, FIRST_SEED + max(int(options.tune * CASES[name].tuning_share), 2)),
            )
            for (name, _), candidates in wanted.items()
            for settings in candidates
        ]
        results = iter(run_groups(workers, options, groups))
        for (name, policy), candidates in list(wanted.items()):
            try:
                wanted[name, policy] = searches[name, policy].send([next(results) for _ in candidates])
            except StopIteration as finished:
                tuned[name] |= finished.value
                del wanted[name, policy]
    return tuned


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}; by default all"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/energy"))
    parser.add_argument("--mnist", help="a folder of idx files; by default torchvision downloads them")
    parser.add_argument("--fashion", help="the same for Fashion-MNIST")
    parser.add_argument("--seeds", type=int, default=10, choices=range(1, 81), metavar="N")
    parser.add_argument("--tune", type=int, metavar="SEEDS", help="only tune the rivals, on this many seeds")
    parser.add_argument("--device", help="the torch device that scores the models, such as cuda")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--plot", type=Path, help="draw the headline case to this file")
    options = parser.parse_args()
    with open_workers(10**6, options.jobs) as workers:
        tuned = json.loads(TUNED.read_text())
        if options.tune:
            TUNED.write_text(json.dumps(tuned | tune(workers, options), indent=2, sort_keys=True) + "\n")
            return
        rows = [
            (name, label, settings)
            for name in options.cases
            for label, settings in ({"joule": {}} | tuned.get(name, {}) | CASES[name].variants).items()
        ]
        seeds = range(FIRST_REPORTED_SEED, FIRST_REPORTED_SEED + options.seeds)
        results = run_groups(workers, options, [(name, settings, seeds) for name, _, settings in rows])
    by_case: dict[str, dict[str, Summaries]] = {name: {} for name in options.cases}
    for (name, label, _), summaries in zip(rows, results, strict=True):
        by_case[name][label] = summaries
    (options.out / "summaries.json").write_text(json.dumps(by_case))
    print_tables(by_case)
    if options.plot:
        plot_headline(by_case["headline"], options.plot)


if __name__ == "__main__":
    main()
