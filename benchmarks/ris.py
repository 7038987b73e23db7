"""The RIS searches on the preset mnist-ris: their processor time, and the modelled energy that they save.

Nothing is trained. The policy `fixed` gives all nine devices the same work under every search, so the
ledger's joules compare like with like.
"""

import time
from dataclasses import replace

import numpy as np

from joulefl.allocator import make_policy, ris
from joulefl.channel_emulator.local import LocalEmulator
from joulefl.core.loader import load_scenario
from joulefl.core.records import Observation
from joulefl.lab.rehearsal import cnn_problem

SEEDS, ROUNDS = range(10), range(1, 21)
SEARCHES = {"none": {"ris.count": 0}, "greedy": {"ris.search": "greedy"}, "descent": {}}


def rounds(overrides, seed):
    """Yield the policy, what it observes once the surface is set, and the seconds that the search took."""
    scenario, emulator = load_scenario("mnist-ris", overrides, seed), LocalEmulator()
    count = scenario.devices.count
    policy = make_policy(replace(cnn_problem(scenario), samples=np.full(count, 500)))
    state = policy.start()
    for number in ROUNDS:
        channel = emulator.channel(scenario, number, 0.0)
        links = channel.estimate
        seen = Observation(number, 0.0, scenario.targets, channel.online, links.gain(), np.zeros(count))
        started = time.process_time()
        reflection = ris.configure(policy, seen, links, state) if scenario.ris.count else None
        search_s = time.process_time() - started
        yield policy, replace(seen, gain=links.gain(reflection)), search_s


def round_energy_j(policy, seen):
    count = len(seen.gain)
    plan = policy.plan_for(seen, np.arange(count), np.ones(count), policy.start())
    return policy.problem.bill(seen, plan).energy_j


def link_cost(policy, seen):
    return policy.link_cost(seen, seen.gain, policy.start()).sum()


def print_savings():
    print("| Mean of a round | No surface | `greedy` | `descent` | Saved on `greedy` (range over seeds) |")
    print("| --- | --- | --- | --- | --- |")
    for label, overrides, measure in [
        ("`fixed` at 1 bit, mJ", {"policy.name": "fixed"}, round_energy_j),
        ("`fixed` at 4 bits, mJ", {"policy.name": "fixed", "policy.plan.bits": 4}, round_energy_j),
        ("`paper`: its price of the nine links, time included, mJ", {"policy.name": "paper"}, link_cost),
    ]:
        means = {
            name: np.array([np.mean([measure(*r[:2]) for r in rounds(overrides | own, s)]) for s in SEEDS])
            for name, own in SEARCHES.items()
        }
        saved = 1 - means["descent"] / means["greedy"]
        overall = 1 - means["descent"].mean() / means["greedy"].mean()
        cells = " | ".join(f"{1e3 * values.mean():.4g}" for values in means.values())
        print(f"| {label} | {cells} | {overall:.1%} ({saved.min():.1%} to {saved.max():.1%}) |")


def print_times():
    print("\n| Search | Median, ms | 95th percentile, ms |\n| --- | --- | --- |")
    for label, overrides in [
        ("`greedy`, 256 elements", SEARCHES["greedy"]),
        ("`descent`, 256 elements, `joule`", {}),
        ("`descent`, 256 elements, `paper`", {"policy.name": "paper"}),
        ("`descent`, 256 elements of 3 bits, `joule`", {"ris.phase_bits": 3}),
        ("`descent`, 2,560 elements, `joule`", {"ris.elements": 2560}),
    ]:
        times_ms = [1e3 * search_s for seed in SEEDS[:3] for _, _, search_s in rounds(overrides, seed)]
        print(f"| {label} | {np.median(times_ms):.1f} | {np.quantile(times_ms, 0.95):.1f} |")


if __name__ == "__main__":
    print_savings()
    print_times()
