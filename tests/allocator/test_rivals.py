"""Whom the rivals choose, and at which clocks, against the real emulator and ledger."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.optimize import brentq

from joulefl.allocator import make_policy
from joulefl.allocator.rivals import oort
from joulefl.allocator.rivals.fixed import turn_shares
from joulefl.allocator.rivals.planned import ALIKE
from joulefl.core.loader import load_scenario
from joulefl.lab.rehearsal import cnn_problem, power_law, rehearse

RIVALS = ("fixed", "oort", "fedavg", "fedadam", "fedprox", "scaffold")
UNEVEN = np.array([9000, 900, 800, 700, 400, 400, 300, 200, 100])


def problem_of(policy, devices=None, preset="shelf", rounds=10, settings=None, **facts):
    plan = {"policy.plan.devices": devices} if devices else {}
    overrides = {"policy.name": policy, "devices.count": 9, "run.rounds": rounds} | plan | (settings or {})
    return replace(cnn_problem(load_scenario(preset, overrides)), **facts)


def steps_of(*arguments, **options):
    return list(rehearse(problem_of(*arguments, **options), power_law(1e9)))


def turns(steps):
    return np.bincount(np.concatenate([step.decision.devices for step in steps]), minlength=9)


@pytest.mark.parametrize("policy", RIVALS)
def test_no_rival_goes_below_the_tasks_least_batch(policy):
    (step,) = steps_of(policy, rounds=1, settings={"policy.plan.batch": 1}, min_batch=8)
    assert set(step.decision.batch) == {8}


@pytest.mark.parametrize("policy", RIVALS[2:])
def test_fedavg_and_its_kin_take_everyone_in_float32_at_full_clock(policy):
    (step,) = steps_of(policy, rounds=1, samples=UNEVEN)
    problem = problem_of(policy)
    assert set(step.decision.bits) == {problem.scenario.codec.downlink_bits} == {32}
    np.testing.assert_equal(step.decision.freq_hz, problem.fleet.freq_max_hz)
    np.testing.assert_equal(step.decision.weight, UNEVEN)


def test_fedavg_draws_its_devices_evenly():
    steps = steps_of("fedavg", 3, rounds=300, samples=UNEVEN)
    assert {len(step.decision.devices) for step in steps} == {3}
    assert stats.chisquare(turns(steps)).pvalue > 0.01


@given(st.lists(st.integers(1, 10**6), min_size=2, max_size=30), st.data())
def test_turn_shares_solve_their_equation(samples, data):
    samples, count = np.array(samples), data.draw(st.integers(1, len(samples) - 1))
    scale = brentq(lambda scale: np.minimum(scale * samples, 1).sum() - count, 0, 1, xtol=1e-20)
    np.testing.assert_allclose(turn_shares(samples, count), np.minimum(scale * samples, 1), rtol=1e-6)


@pytest.mark.parametrize("preset", ["shelf", "shelf-slow"])
def test_on_alike_links_fixed_counts_every_sample_alike(preset):
    float32 = {"codec.name": "none", "policy.plan.deadline_share": 0.01}  # No upload fits the deadline.
    steps = steps_of("fixed", 3, preset, rounds=200, settings=float32, samples=UNEVEN)
    influence = np.zeros(9)
    for step in steps:
        influence[step.decision.devices] += step.decision.weight / step.decision.weight.sum()
    # The smallest device is due 10.5 turns, and is never a whole turn off.
    np.testing.assert_allclose(influence / 200, UNEVEN / UNEVEN.sum(), rtol=0.1)
    assert len({tuple(step.decision.devices) for step in steps}) > 15


def test_on_unlike_links_fixed_takes_the_best():
    problem = problem_of("fixed", 3, "headline", rounds=30)
    for step in rehearse(problem, power_law(500)):
        rate_bps = problem.max_rate_bps(step.observation, np.arange(9), 100e6 / 3)
        assert rate_bps[step.decision.devices].min() >= ALIKE * np.sort(rate_bps)[-3]


@pytest.mark.parametrize("policy", ["fixed", "oort"])
def test_clocks_fill_the_round_unless_idling_costs_more(policy):
    slowed, raced = (steps_of(policy, 3, preset, rounds=1)[0] for preset in ("headline", "shelf"))
    assert slowed.record.latency_s == pytest.approx(0.05)
    assert raced.decision.freq_hz.min() >= 1.5e9
    assert raced.decision.server_freq_hz == pytest.approx(3.3e9)


def test_oort_tries_every_device_then_prefers_those_with_a_high_loss():
    steps = steps_of("oort", 2, rounds=15)
    assert turns(steps).all()
    policy, seen = make_policy(problem_of("oort", 2)), steps[-1].observation
    state = steps[-1].state | {"utility": np.array([9.0, 9.0] + [1.0] * 7), "last_round": np.full(9, 500.0)}
    picks = [policy.decide(replace(seen, round=501 + index), state).devices for index in range(50)]
    assert np.isin(picks, [0, 1]).mean() > 0.7


def test_oorts_utility_counts_the_samples_that_a_device_trained_on():
    settings = {"policy.plan.batch": 100, "task.local_steps": 5}
    (step,) = steps_of("oort", 9, rounds=1, settings=settings, samples=UNEVEN)  # Each loss is 1.
    np.testing.assert_equal(step.state["utility"], np.minimum(UNEVEN, 500))


def test_oort_invites_more_than_it_needs_and_keeps_the_quickest():
    (step,) = steps_of("oort", 7, rounds=1, cycles_per_sample=1e6 * np.array([1, 9, 2, 3, 8, 4, 5, 6, 7]))
    assert step.decision.devices.tolist() == [0, 2, 3, 5, 6, 7, 8]
    assert step.state["last_round"].all()


def test_oorts_preferred_duration_counts_devices_that_are_offline():
    problem = problem_of("oort", 1, cycles_per_sample=np.array([1e6] * 7 + [1e8, 3e8]))
    policy, seen = make_policy(problem), steps_of("oort", rounds=1)[0].observation
    slow = replace(seen, online=np.arange(9) >= 7)
    state = policy.start() | {"percentile": 60.0}
    picks = [policy.decide(replace(slow, round=index), state).devices for index in range(1, 100)]
    # Both are stragglers of the fleet, so the odds are about 8 to 1. Between the two alone, neither is.
    assert np.mean(np.equal(picks, 7)) > 0.75


def test_oort_keeps_ten_candidates_a_place_however_low_they_score():
    score = 0.1 ** np.arange(50.0)
    assert oort.shortlist(score, places=2).tolist() == list(range(21))
    assert len(oort.shortlist(np.ones(50), places=2)) == 50
