"""Algorithm 2 and the baselines as controllers, on the real emulator and a synthetic learning curve."""

from dataclasses import replace

import numpy as np
import pytest
from paper_bench import curve, drive, observe, problem_of

from joulefl.allocator import make_policy
from joulefl.core import cost
from joulefl.core.records import Feedback, Score

CONSTANT_STEPS = {
    f"policy.paper.{key}": value
    for key, value in {
        "v": 2,
        "step_z": 1e3,
        "step_q": 3,
        "step_y": 5,
        "start_z": 900,
        "start_q": 4,
        "start_y": 1,
    }.items()
}


def real_links(observation):
    rates = np.linspace(2e7, 1e8, 9)
    return replace(observation, uplink_bps=rates, delay_s=np.full(9, 0.005), gain=np.ones(9))


def after(policy, state, estimate, latency_s=0.06):
    observation = observe(policy.problem)
    plan = policy.decide(observation, state)
    ones = np.ones(len(plan.devices))
    return policy.update(
        observation, plan, Feedback(latency_s, 1.0, ones > 0, ones, Score(estimate, 256)), state
    )


@pytest.mark.parametrize("seed", [100, 101])
@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("headline", {}),
        ("pi-fleet", {}),
        ("mixed-fleet", {}),
        ("headline", {"policy.paper.solver": "greedy", "targets.rate": 0.2}),
        ("headline", {"codec.name": "entropy", "codec.charge_cycles": True}),
        ("headline", {"targets.latency_s": 0.02}),
        ("headline", {"targets.within_s": 0.1}),
        ("headline", {"channel.bandwidth_hz": 1e7}),
        ("headline", {"devices.freq_steps_hz": [[0.6e9, 1e9, 1.5e9, 2e9]]}),
        ("headline", {"policy.name": "fixed-sb"}),
        ("headline", {"policy.name": "equal-rate"}),
    ],
)
def test_sixty_rounds_keep_the_latency_limit_within_five_percent(preset, overrides, seed):
    problem = problem_of(preset, overrides, seed)
    assert drive(problem, 60).mean_latency_s == pytest.approx(problem.scenario.targets.latency_s, rel=0.05)


def test_real_links_are_used_at_their_own_rates():
    trace = drive(problem_of(), 60, alter=real_links)
    assert trace.mean_latency_s == pytest.approx(0.05, rel=0.05)
    for plan in trace.plans:
        assert plan.rate_bps == pytest.approx(np.linspace(2e7, 1e8, 9)[plan.devices])
    assert sum(8 in plan.devices for plan in trace.plans) > sum(0 in plan.devices for plan in trace.plans)


@pytest.mark.parametrize(("needed", "within_s"), [(280, 3.0), (170, 6.0), (560, 6.0), (1100, 20.0)])
def test_it_arrives_near_the_deadline_even_if_the_first_guess_is_wrong(needed, within_s):
    problems = [problem_of(overrides={"targets.within_s": within_s}, seed=seed) for seed in (100, 101, 102)]
    times_s = [sum(drive(problem, 800, curve(needed), until=0.9).latency_s) for problem in problems]
    assert np.mean(times_s) == pytest.approx(within_s, rel=0.2)


def test_the_effort_is_even_and_the_pace_scales_it():
    halves = np.zeros((2, 2))
    for row, pace in enumerate((1.0, 1.4)):
        for seed in range(100, 104):
            trace = drive(problem_of(overrides={"policy.paper.pace": pace}, seed=seed), 40, curve(500))
            halves[row] += trace.samples.reshape(2, 20).sum(1)
    assert halves[0, 1] == pytest.approx(halves[0, 0], rel=0.25)
    assert halves[1].sum() > 1.25 * halves[0].sum()


def test_constant_steps_give_the_papers_updates():
    policy = make_policy(problem_of(overrides=CONSTANT_STEPS | {"targets.rate": 0.2}))
    first = after(policy, policy.start(), 0.5)
    assert first["Z"] == pytest.approx(900 + 1e3 * (0.06 - 0.05))
    assert first["Q"] == pytest.approx(4 + 3 * (0.9 - 0.5))
    assert first["Y"] == pytest.approx(1 + 5 * 0.4 * (0.2 - 0.0))
    assert after(policy, first, 0.5, latency_s=-10)["Z"] == 0


def test_y_grows_when_too_slow_falls_when_too_fast_and_is_zero_above_the_target():
    """α̂ is the gain over the whole window, and the sign is the opposite of the printed (50)."""
    policy = make_policy(problem_of(overrides=CONSTANT_STEPS | {"targets.rate": 0.2}))
    state = policy.start()
    for estimate in np.linspace(0.3, 0.39, 10):
        state = after(policy, state, estimate)
    assert after(policy, state, 0.4)["Y"] - state["Y"] == pytest.approx(5 * 0.5 * (0.2 - 0.1))
    assert after(policy, state, 0.7)["Y"] - state["Y"] == pytest.approx(5 * 0.2 * (0.2 - 0.4))
    assert after(policy, state, 0.91)["Y"] == 0


def test_a_higher_rate_learns_sooner():
    rounds = [
        len(drive(problem_of(overrides={"targets.rate": rate}), 400, until=0.8).plans) for rate in (0.05, 0.2)
    ]
    assert rounds[0] > 1.5 * rounds[1]


def test_it_eases_off_at_the_target_and_works_again_for_a_higher_one():
    changes = [{"round": 161, "accuracy": 0.9}]
    overrides = {"targets.accuracy": 0.8, "changes": changes, "run.stop_at_target": False}
    trace = drive(problem_of(overrides=overrides), 280, curve(800))
    assert 0.8 < trace.accuracy[159] < 0.87
    assert sum(trace.energy_j[120:160]) < 0.05 * sum(trace.energy_j[:40])
    assert all(len(plan.devices) for plan in trace.plans)
    assert trace.accuracy[-1] >= 0.87


def test_an_estimate_that_flatters_does_not_slow_a_run_that_ends_at_its_target():
    flattered, exact = (drive(problem_of("air"), 80, lambda *_, a=a: a) for a in (0.9, 0.6))
    assert flattered.samples[40:].sum() == exact.samples[40:].sum() > 2 * 40


@pytest.mark.parametrize("solver", ["exact", "greedy"])
def test_devices_of_equal_cost_take_turns(solver):
    one_at_a_time = {"policy.paper.solver": solver, "policy.paper.samples_guess": 1}
    trace = drive(problem_of("speech", one_at_a_time), 30, lambda *_: 0.92)
    alone = [plan.devices[0] for plan in trace.plans if len(plan.devices) == 1]
    assert set(alone) == set(range(6))


def test_it_follows_a_new_latency_limit():
    trace = drive(
        problem_of(overrides={"targets.within_s": 9, "changes": [{"round": 41, "latency_s": 0.03}]}), 160
    )
    assert np.mean(trace.latency_s[:40]) == pytest.approx(0.05, rel=0.05)
    assert np.mean(trace.latency_s[40:]) == pytest.approx(0.03, rel=0.05)


@pytest.mark.parametrize(
    "overrides",
    [
        {"targets.accuracy": 1.0},
        {"targets.latency_s": 1e-6},
        {"targets.latency_s": 1e5},
        {"targets.within_s": 1e-3},
        {"targets.rate": 1.0, "policy.paper.v": 1e-30},
        {"codec.name": "none", "channel.bandwidth_hz": 1e4},
        {"policy.name": "fixed-sb", "targets.latency_s": 1e-6},
        {"policy.name": "equal-rate", "targets.latency_s": 1e-6},
    ],
)
def test_unreachable_targets_keep_every_number_finite(overrides):
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        trace = drive(problem_of(overrides=overrides), 150, accuracy_of=lambda *_: 0.1)
    assert np.isfinite([trace.latency_s, trace.energy_j]).all()
    assert all(np.isfinite(value).all() for state in trace.states for value in state.values())


@pytest.mark.parametrize("name", ["paper", "random-joint", "fixed-sb", "equal-rate"])
def test_only_admitted_devices_are_chosen_and_none_exceeds_its_power(name):
    problem = problem_of(overrides={"policy.name": name, "devices.rate_min_bps": 3e7})
    for number, plan in enumerate(drive(problem, 12).plans, 1):
        gain = observe(problem, number).gain[plan.devices]
        assert (plan.rate_bps >= 3e7).all()
        assert (
            cost.tx_power_w(plan.rate_bps, plan.bandwidth_hz, gain, 10**-20.4) <= 0.015 * (1 + 1e-9)
        ).all()
        assert plan.bandwidth_hz == pytest.approx(1e8 / max(len(plan.devices), 1))
    policy = make_policy(problem)
    assert not len(policy.decide(replace(observe(problem), gain=np.zeros(9)), policy.start()).devices)


@pytest.mark.parametrize("name", ["fixed-sb", "equal-rate"])
def test_the_fixed_baselines_take_every_device_that_can_finish(name):
    near = {"policy.name": name, "channel.distance_m": [20] * 8 + [2000], "channel.fading": "none"}
    trace = drive(problem_of(overrides=near), 30)
    assert all(plan.devices.tolist() == list(range(8)) and (plan.bits == 6).all() for plan in trace.plans)
    assert trace.mean_latency_s == pytest.approx(0.05, rel=0.02)


def test_equal_rate_gives_all_one_rate_and_the_clocks_that_were_set():
    fixed = {"policy.paper.fixed_freq_hz": 1e9, "policy.paper.fixed_server_freq_hz": 2e9}
    trace = drive(
        problem_of(overrides=fixed | {"policy.name": "equal-rate", "channel.distance_max_m": 40}), 10
    )
    for plan, latency_s in zip(trace.plans, trace.latency_s, strict=True):
        assert len(set(plan.rate_bps)) == 1 < len(plan.devices)
        assert (set(plan.freq_hz), plan.server_freq_hz, latency_s) == ({1e9}, 2e9, pytest.approx(0.05))


def test_link_cost_falls_with_the_gain_and_is_the_price_of_a_good_link():
    problem = problem_of()
    policy, observation = make_policy(problem), observe(problem)
    state = policy.start() | {"count": 1.0}
    costs = policy.link_cost(observation, np.geomspace(1e-18, 1e-6, 30)[:, None] * np.ones(9), state)
    assert (np.diff(costs, axis=0) < 0).all()
    upload_s = problem.payload_bits(8.0) / cost.capacity_bps(0.015, 1e8, 1e-6, 10**-20.4)
    assert costs[-1] == pytest.approx(0.05 * (state["Z"] * upload_s + 0.015), rel=0.05)


def test_from_the_target_on_q_remembers_every_shortfall():
    """(49) holds the mean of Ĝ at Ḡ only if Q goes on growing for as long as Ĝ falls short."""
    policy = make_policy(problem_of(overrides={"targets.rate": 0.2}))
    state, backlogs = after(policy, policy.start(), 0.95, latency_s=0.05), []
    for _ in range(30):
        state = after(policy, state, 0.85, latency_s=0.05)
        backlogs.append(state["Q"])
    assert np.diff(backlogs) == pytest.approx(backlogs[1] - backlogs[0]) and backlogs[1] > backlogs[0]


def short_of_a_target_once_met(rounds):
    """Meet the target of 0.9 until round 60, then stay 0.03 short of it whatever the policy does."""
    problem = problem_of(overrides={"targets.rate": 0.2, "run.stop_at_target": False})
    return drive(problem, rounds, lambda _, number: 0.99 if number <= 60 else 0.87)


def test_a_lasting_shortfall_does_not_make_q_feed_on_itself():
    """More devices raise Z. A step of Q that followed Z would buy more devices ever faster."""
    states = short_of_a_target_once_met(300).states[80:]
    backlogs, gaps = np.array([(state["Q"], 0.9 - state["history"][-1]) for state in states]).T
    prices = [state["Z"] for state in states]
    assert max(prices) > 10 * min(prices)
    steps = np.diff(backlogs) / gaps[1:]
    assert steps == pytest.approx(steps[0])


def test_a_small_shortfall_wakes_y_and_buys_a_larger_batch():
    batches = [plan.batch.max() for plan in short_of_a_target_once_met(80).plans]
    assert set(batches[40:60]) == {1} and max(batches[60:]) == 7
