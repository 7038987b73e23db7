"""joule on the papers' radio, where energy goes with the cube of the pace: docs/results.md.

`headline` sets it beside `paper`, with the same optimizer and estimate. `air` and `activity` set it beside
`fixed` at a tight and a loose deadline. `fixed` takes the cheapest of a few plans that is in time on every
tuning seed.
"""

import argparse
import statistics
from pathlib import Path

from common import Settings, reported_seeds, summaries

from joulefl.core.loader import load_scenario
from joulefl.lab.outcome import spent, summarise

#: Each task's deadlines in seconds, and the plans for each: devices, batch, local steps, bits each way, and
#: the share of the latency limit that a round takes.
PLANS = {
    "air": {
        1.0: [
            (2, 64, 4, 3, 1.0),
            (2, 64, 4, 3, 0.6),
            (3, 64, 4, 3, 0.8),
            (2, 128, 1, 4, 0.3),
            (2, 64, 8, 3, 1.0),
        ],
        8.0: [(1, 128, 1, 4, 1.0), (2, 64, 1, 4, 1.0), (2, 128, 1, 4, 1.0), (2, 64, 2, 3, 1.0)],
    },
    "activity": {
        3.0: [(2, 32, 1, 4, 0.7), (3, 32, 1, 4, 1.0), (3, 32, 1, 4, 0.8), (4, 32, 1, 4, 1.0)],
        20.0: [(1, 32, 1, 4, 1.0), (2, 32, 1, 4, 1.0), (3, 32, 1, 4, 1.0)],
    },
}
HEADER = """
| Scenario | Policy | Energy (J) | Median (J) | Worst over median | Time (s) | In time |
| --- | --- | --- | --- | --- | --- | --- |"""


def report(scenario: str, policy: str, preset: str, settings: Settings, seeds: int) -> None:
    runs = summaries(preset, settings, reported_seeds(seeds))
    outcome, joules = summarise(runs), [spent(each)[1] for each in runs]
    median = statistics.median(joules)
    cells = outcome.energy_j, f"{median:.3g}", f"{max(joules) / median:.1f}", outcome.time_s
    print(f"| {scenario}", policy, *cells, f"{outcome.in_time} of {seeds} |", sep=" | ", flush=True)


def fixed(devices: int, batch: int, steps: int, bits: int, share: float) -> Settings:
    plan = {"devices": devices, "batch": batch, "bits": bits, "deadline_share": share}
    return {
        "policy.name": "fixed",
        "policy.plan": plan,
        "task.local_steps": steps,
        "codec.downlink_bits": bits,
    }


def against_fixed(task: str, within_s: float, settings: Settings, options: argparse.Namespace) -> None:
    shelf = load_scenario(task)
    settings = settings | {"task.dataset": task, "devices.count": shelf.devices.count}
    settings |= {"targets.accuracy": shelf.targets.accuracy, "targets.within_s": within_s}
    # Every round takes some time, so this ends a trial soon after its deadline.
    cut_short = {"run.rounds": round(4 * within_s / load_scenario("mnist").targets.latency_s)}

    def rank(plan: tuple[int, int, int, int, float]) -> tuple[int, float]:
        outcome = summarise(
            summaries("mnist", settings | fixed(*plan) | cut_short, range(options.tuning_seeds))
        )
        return -outcome.in_time, outcome.energy_j.value or 0.0

    name = f"`{task}` in {within_s:g} s"
    report(name, "`joule`", "mnist", settings, options.seeds)
    plan = min(PLANS[task][within_s], key=rank)
    report(name, f"`fixed` {plan}", "mnist", settings | fixed(*plan), options.seeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["headline", *PLANS])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--tuning-seeds", type=int, default=3)
    parser.add_argument("--data", type=Path, help="a folder with local copies: mnist, air and activity")
    options = parser.parse_args()
    print(HEADER)
    for case in options.cases:
        data = {"task.data_dir": options.data / case.replace("headline", "mnist")} if options.data else {}
        for policy in ("joule", "paper") if case == "headline" else ():
            report("`headline`", f"`{policy}`", case, data | {"policy.name": policy}, options.seeds)
        for within_s in PLANS.get(case, ()):
            against_fixed(case, within_s, data, options)


if __name__ == "__main__":
    main()
