"""The papers' closed forms against a numerical minimiser, and their searches against brute force."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from paper_bench import observe, problem_of
from scipy.optimize import minimize_scalar
from scipy.special import lambertw

from joulefl.allocator.paper import prices as paper_prices
from joulefl.allocator.paper.forms import best_clock_hz, best_rate_bps
from joulefl.allocator.paper.prices import Choice, Prices
from joulefl.allocator.paper.solvers import exact, greedy, random_search

NOISE = 10 ** (-20.4)
BITS, BATCHES = np.array([2.0, 4.0, 8.0]), np.array([1, 3, 7])
MIXED = {"devices.kappa": [1e-27, 2e-27, 0.5e-27], "devices.rate_min_bps": [1e3, 2e7]}


def powers_of_ten(low, high):
    return st.floats(low, high).map(lambda exponent: 10**exponent)


def minimiser(function, low, high):
    found = minimize_scalar(
        lambda x: np.log(function(np.exp(x))), bounds=np.log([low, high]), options={"xatol": 1e-10}
    )
    return np.exp(found.x)


def link_cost(price, payload, band, gain):
    """(36) with (23), written out from the paper."""
    return lambda rate: price * payload / rate + band * NOISE / gain * (2 ** (rate / band) - 1)


def objective(problem, observation, price, plan, reward):
    """(51) over V, from a plan alone."""
    total = 0.0
    for slot, device in enumerate(plan.devices):
        freq, bits, batch = plan.freq_hz[slot], plan.bits[slot], plan.batch[slot]
        link = link_cost(price, problem.payload_bits(bits), 1e8 / len(plan.devices), observation.gain[device])
        total += (
            link(plan.rate_bps[slot]) + price * batch * 1e7 / freq + problem.fleet.kappa[device] * freq**3
        )
        total -= reward[list(BATCHES).index(batch), list(BITS).index(bits)]
    return total + price * 1e6 * len(plan.devices) / plan.server_freq_hz + 1e-27 * plan.server_freq_hz**3


def rewards(price, q, y):
    return 0.05 * price * (q / (1 + np.exp(4 - BITS)) + y * BATCHES[:, None] * BITS / 56)


def separable(prices, reward):
    joins = np.repeat(-reward[:, None], len(prices.devices), axis=1)
    return lambda _, widths: joins - reward[:, widths].sum(1)[:, None, None]


def value(prices, choice, reward):
    return prices.cost_w(choice) - reward[choice.batch, choice.widths].sum()


@given(powers_of_ten(-3, 4), powers_of_ten(1, 7), powers_of_ten(4, 8), powers_of_ten(-14, -8))
def test_the_lambert_rate_equals_a_numerical_minimiser(price, payload, band, gain):
    expected = minimiser(link_cost(price, payload, band, gain), 1e-3, 60 * band)
    assert best_rate_bps(price, payload, band, gain, NOISE) == pytest.approx(expected, rel=1e-5)


def test_the_printed_rate_42_is_not_the_minimiser():
    price, payload, band, gain = 3.0, 160.0, 3e4, 1e-12
    printed_argument = np.log(2) / band * np.sqrt(price * payload * gain / (2 * NOISE))
    printed = 2 * band / np.log(2) * lambertw(printed_argument).real
    ours, cost = best_rate_bps(price, payload, band, gain, NOISE), link_cost(price, payload, band, gain)
    assert cost(ours) < cost(printed)
    assert ours == pytest.approx(2 * band / np.log(2) * lambertw(printed_argument / 1.177).real, rel=1e-3)


@given(powers_of_ten(-3, 5), powers_of_ten(3, 10), powers_of_ten(-29, -25))
def test_the_quartic_clock_equals_a_numerical_minimiser(price, cycles, kappa):
    expected = minimiser(lambda freq: price * cycles / freq + kappa * freq**3, 1e3, 1e13)
    assert best_clock_hz(price, cycles, kappa) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("price", [1e-9, 1e-2, 3.0, 500.0, 1e6])
def test_clipped_rates_and_clocks_minimise_within_their_ranges(price):
    problem = problem_of()
    observation = observe(problem)
    plan = Prices(problem, observation, price, BITS, BATCHES).decision(Choice([0, 4, 7], [0, 1, 2], 1))
    for device, bits, rate in zip(plan.devices, plan.bits, plan.rate_bps, strict=True):
        band, gain = 1e8 / 3, observation.gain[device]
        most = band * np.log2(1 + 0.015 * gain / (NOISE * band))
        expected = minimiser(link_cost(price, problem.payload_bits(bits), band, gain), 1e3, most)
        assert rate == pytest.approx(expected, rel=1e-4)
    device_hz = minimiser(lambda freq: price * 3e7 / freq + 1e-27 * freq**3, 0.1e9, 2.5e9)
    server_hz = minimiser(lambda freq: price * 3e6 / freq + 1e-27 * freq**3, 0.1e9, 3.3e9)
    assert plan.freq_hz == pytest.approx(device_hz, rel=1e-4)
    assert plan.server_freq_hz == pytest.approx(server_hz, rel=1e-4)


@pytest.mark.parametrize("case", range(12))
def test_the_exact_solver_equals_brute_force(case):
    random = np.random.default_rng(case)
    problem = problem_of(overrides=MIXED | {"devices.count": 4}, seed=case)
    observation, price = observe(problem), 10 ** random.uniform(0, 3.5)
    prices, reward = (
        Prices(problem, observation, price, BITS, BATCHES),
        rewards(price, *random.uniform(0, 2, 2)),
    )
    best = np.inf
    for batch, widths in itertools.product(
        range(3), itertools.product(range(-1, 3), repeat=len(prices.devices))
    ):
        if chosen := [device for device, width in enumerate(widths) if width >= 0]:
            plan = prices.decision(Choice(chosen, [widths[device] for device in chosen], batch))
            most = problem.max_rate_bps(observation, plan.devices, 1e8 / len(chosen))
            if (most > problem.fleet.rate_min_bps[plan.devices]).all():
                best = min(best, objective(problem, observation, price, plan, reward))
    found = prices.decision(exact(prices, reward))
    assert objective(problem, observation, price, found, reward) == pytest.approx(best, rel=1e-9)


@pytest.mark.parametrize("y", [0.0, 1.0, 1.5, 3.0, 10.0, 100.0])
def test_skipping_counts_in_a_large_fleet_changes_nothing(y, monkeypatch):
    problem = problem_of(overrides=MIXED | {"devices.count": 150})
    arguments, reward = (problem, observe(problem), 500.0, BITS, BATCHES), rewards(500.0, 0.3, y)
    monkeypatch.setattr(paper_prices, "_LINKS_AT_ONCE", 900)
    pruned = exact(Prices(*arguments), reward)
    monkeypatch.setattr(paper_prices, "_LINKS_AT_ONCE", 10**9)
    assert pruned == exact(Prices(*arguments), reward)


@pytest.mark.parametrize("seed", range(8))
def test_no_search_beats_the_exact_solver(seed):
    problem, random = problem_of(overrides=MIXED, seed=seed), np.random.default_rng(seed)
    prices, reward = Prices(problem, observe(problem), 400.0, BITS, BATCHES), rewards(400.0, 0.5, 1.2)
    best, learning = value(prices, exact(prices, reward), reward), separable(prices, reward)
    for choice in greedy(prices, learning), random_search(prices, learning, random, 40):
        assert best - 1e-9 <= value(prices, choice, reward) < np.inf


def test_the_greedy_search_starts_afresh_for_each_batch():
    """As printed, it never gets past the first batch size."""
    problem = problem_of()
    prices, reward = Prices(problem, observe(problem), 400.0, BITS, BATCHES), rewards(400.0, 0.0, 3.0)
    choice = greedy(prices, separable(prices, reward))
    assert BATCHES[choice.batch] == 7
    assert value(prices, choice, reward) == pytest.approx(value(prices, exact(prices, reward), reward))


def test_the_greedy_search_prices_the_whole_set_as_it_grows():
    problem = problem_of()
    observation = replace(observe(problem), gain=np.full(9, 1e-9))
    prices, reward = Prices(problem, observation, 400.0, BITS[2:], BATCHES[2:]), np.array([[26.0]])
    totals = [value(prices, Choice(list(range(k)), [0] * k, 0), reward) for k in range(1, 10)]
    count = len(greedy(prices, separable(prices, reward)).devices)
    assert count == np.argmin(totals) + 1 < 9
    # One more device would pay its own way. It is what it costs the others that keeps it out.
    own = prices.links_at(count + 1)[0, 0] + prices.compute_w[0, 0] + np.diff(prices.server_w)[count]
    assert own < 26.0
