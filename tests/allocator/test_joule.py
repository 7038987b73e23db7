"""The joule policy, against the real emulator and ledger and a formula for learning."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scipy.integrate import quad
from scipy.optimize import minimize_scalar
from small_runs import LMS, run

from joulefl.allocator.deadline import slow_to_deadline
from joulefl.allocator.joule import forecast, worth
from joulefl.allocator.joule.plans import Ladders, LineUp, Plans
from joulefl.allocator.joule.policy import Joule
from joulefl.core.loader import load_scenario
from joulefl.core.records import Feedback, Observation, Survey
from joulefl.lab.rehearsal import cnn_problem, power_law, rehearse

UNEVEN = np.array([9000, 900, 800, 700, 400, 400, 300, 200, 100])
USUAL = worth.traits(worth.start())


def problem_of(overrides=None, preset="headline", **facts):
    return replace(cnn_problem(load_scenario(preset, overrides)), **facts)


def steps_of(overrides=None, curve=None, preset="headline", rounds=60, alter=lambda seen: seen, **facts):
    problem = problem_of({"run.rounds": rounds} | (overrides or {}), preset, **facts)
    return list(rehearse(problem, curve or power_law(300), alter))


def until_target(needed, overrides=None, preset="headline"):
    """Return the seconds and joules that `needed` effective samples take."""
    energy_j = 0.0
    for step in rehearse(problem_of(overrides, preset), power_law(needed)):
        energy_j += step.record.energy_j
        if step.samples >= needed:
            return step.record.time_s, energy_j
    raise AssertionError("never reached")


def power_w(steps):
    return sum(step.record.energy_j for step in steps) / sum(step.record.latency_s for step in steps)


def observe(problem, gain):
    count = len(problem.fleet)
    return Observation(
        1, 0.0, problem.scenario.targets, np.ones(count, bool), np.resize(gain, count), np.zeros(count)
    )


def plans_of(problem, seen, places, survey=False):
    """Return the plans at `places` on the ladders, which take the devices in the fleet's order."""
    count = len(problem.fleet)
    line = LineUp(np.arange(count), np.full(count, 1 / count), np.zeros(count), *np.ones((2, count)))
    return Plans(problem, seen, Ladders(problem), line, np.array(places), survey)


# What a plan costs.


def test_the_clock_rule_matches_a_numerical_minimiser():
    problem = problem_of({"devices.count": 3, "devices.kappa": [1e-27, 2e-27, 0.5e-27]})
    seen, devices, batch, ones = (
        observe(problem, [1e-11, 1e-12, 5e-12]),
        np.arange(3),
        np.array([1, 2, 3]),
        np.ones(3),
    )
    plan = slow_to_deadline(problem, seen, devices, batch, ones, 33e6 * ones, ones, 0.05)
    upload_s, cycles, kappa = problem.payload_bits(ones) / plan.rate_bps, 1e7 * batch, problem.fleet.kappa

    def energy_j(server_s):
        return np.sum(kappa * cycles**3 / (0.05 - server_s - upload_s) ** 2) + 1e-27 * 3e6**3 / server_s**2

    least_j = minimize_scalar(energy_j, bounds=(1e-3, 0.02), method="bounded", options={"xatol": 1e-9}).fun
    assert np.sum(kappa * cycles * plan.freq_hz**2) + 1e-27 * 3e6 * plan.server_freq_hz**2 == pytest.approx(
        least_j, rel=2e-3
    )
    assert cycles / plan.freq_hz + upload_s + 3e6 / plan.server_freq_hz == pytest.approx(0.05)


def test_a_plan_shares_its_time_with_the_server_as_a_numerical_minimiser_does():
    problem = problem_of({"devices.count": 3, "devices.kappa": [1e-27, 2e-27, 0.5e-27]})
    plans = plans_of(problem, observe(problem, 1e-11), [(2, 1, 0, 5, 0)])  # 3 devices, batches of 2, 1 bit
    stretched, upload_s = (
        plans.stretched(np.array([[0.05]])),
        problem.payload_bits(1.0) / plans.rate_bps[0, 0],
    )

    def energy_j(server_s):
        return 3.5e-27 * 2e7**3 / (0.05 - server_s - upload_s) ** 2 + 1e-27 * 3e6**3 / server_s**2

    least_j = minimize_scalar(energy_j, bounds=(1e-3, 0.02), method="bounded", options={"xatol": 1e-9}).fun
    assert stretched.device_j.sum() + stretched.shared_j.item() == pytest.approx(
        least_j + 3 * 0.015 * upload_s
    )


@pytest.mark.parametrize("survey", [False, True])
@pytest.mark.parametrize("preset", ["headline", "mnist", "mixed-fleet", "shelf"])
def test_the_ledger_charges_each_plan_what_it_was_priced_at(preset, survey):
    problem = problem_of(preset=preset, optimizer_cycles=1e6, shaping_cycles=2e6)
    seen, rungs = next(rehearse(problem, power_law(300))).observation, Ladders(problem).rungs
    plans = plans_of(
        problem, seen, np.random.default_rng(0).integers([*map(len, rungs)], size=(8, 5)), survey
    )
    stretched = plans.stretched(plans.shortest_s * np.array([[1.0], [1.7]]))
    for at in np.ndindex(2, 8):
        bill = problem.bill(seen, plans.decision(stretched, *at))
        assert stretched.latency_s[at] == pytest.approx(bill.latency_s)
        worked_j = stretched.device_j[at].sum() + stretched.shared_j[at]
        assert worked_j == pytest.approx(bill.energy_j - bill.idle_energy_j)


@pytest.mark.parametrize(("preset", "cycles"), [("shelf", 3e4), ("shelf", 3e6), ("shelf-slow", 3e5)])
def test_the_search_comes_within_a_tenth_of_brute_force(preset, cycles):
    settings = {"devices.count": 6, "targets.accuracy": "best", "targets.latency_s": 1e3, "run.rounds": 10}
    problem = problem_of(settings, preset, cycles_per_sample=np.full(6, cycles), shaping_cycles=2e6)
    step, ladders = list(rehearse(problem, power_law(1e9)))[-1], Ladders(problem)

    def joules_a_sample(places):
        plans = plans_of(problem, step.observation, places)
        fastest = plans.stretched(plans.shortest_s[None])
        energy_j = fastest.device_j.sum(axis=2) + fastest.shared_j + problem.idle_power_w * fastest.latency_s
        return (energy_j / plans.worth(USUAL)).min()

    everything = list(itertools.product(*(range(len(rungs)) for rungs in ladders.rungs)))
    assert joules_a_sample([step.state["place"]]) < 1.1 * joules_a_sample(everything)


def test_what_the_user_sets_is_left_alone():
    for step in steps_of({"task.local_steps": 3, "codec.downlink_bits": 4}, preset="shelf", rounds=4):
        assert (set(step.decision.steps), set(step.decision.downlink_bits)) == ({3}, {4})


@pytest.mark.parametrize("policy", ["joule", "fixed", "oort", "fedavg"])
def test_clocks_stay_on_a_devices_own_steps(policy):
    steps_hz = [0.6e9, 0.75e9, 1e9, 1.5e9]
    for step in steps_of({"policy.name": policy, "devices.freq_steps_hz": [steps_hz]}, rounds=10):
        assert set(step.decision.freq_hz) <= set(steps_hz)


# What a plan is worth.


def gradients(random, devices, batch, noise_scale, difference, size=64):
    """Return two batches' gradients from each device, around a mean whose squared norm is 1."""
    own = 1 + math.sqrt(difference) * random.normal(size=(devices, 1, size))
    return (own + math.sqrt(noise_scale / batch) * random.normal(size=(devices, 2, size))) / math.sqrt(size)


def surveyed(noise_scale, difference):
    random, state, ones = np.random.default_rng(0), worth.start(), np.ones(8)
    for _ in range(20):
        surveys = [Survey(own, 0.1) for own in gradients(random, 8, 64, noise_scale, difference)]
        feedback = Feedback(1.0, 1.0, ones > 0, ones, surveys=dict(enumerate(surveys)))
        state = worth.update(64 * ones, ones, False, feedback, state)
    return state | {"rounds": 0}


def test_a_survey_estimates_each_part_of_the_gradient_without_bias():
    random = np.random.default_rng(0)
    parts = np.array(
        [worth.gradient_parts(gradients(random, 3, 8, 40, 2), np.full(3, 8)) for _ in range(500)]
    )
    assert (abs(parts.mean(axis=0) - [1, 2, 40]) < 4 * stats.sem(parts)).all()


def test_with_exact_gradients_a_round_is_worth_what_mccandlish_says():
    for batch in (1, 30, 1e4):
        everyone = np.full(4, 0.25), np.full(4, batch), 1, np.full(4, 32.0), 32.0, 4
        assert USUAL.worth(*everyone) == pytest.approx(1 / (1 / USUAL.noise_scale + 1 / (4 * batch)))


def plan_for(state):
    problem = problem_of({"targets.accuracy": "best"}, "shelf", cycles_per_sample=np.full(9, 1e5))
    policy, seen = Joule(problem), next(rehearse(problem, power_law(300))).observation
    return policy.decide(seen, policy.start() | state)


def test_noisier_gradients_get_larger_batches():
    assert plan_for(surveyed(1000, 0.1)).batch.mean() > 1.9 * plan_for(surveyed(5, 0.1)).batch.mean()


def test_alike_devices_take_local_steps_and_unlike_ones_take_one_step_together():
    alike, unlike = plan_for(surveyed(50, 0.1)), plan_for(surveyed(50, 20))
    assert alike.most_steps >= 4
    assert unlike.most_steps == 1
    assert len(unlike.devices) >= max(len(alike.devices), 3)


# Whose turn it is.


def absent(seen):
    """The first device is online for 10 rounds in 20."""
    return replace(seen, online=seen.online & ((np.arange(9) > 0) | (seen.round % 20 < 10)))


@pytest.mark.parametrize(
    ("preset", "settings", "facts"),
    [
        ("shelf", {}, {"samples": UNEVEN}),
        ("headline", {}, {"samples": UNEVEN}),
        (
            "headline",
            {"devices.kappa": [1e-27, 1e-27, 8e-27], "devices.freq_max_hz": [2.5e9, 2.5e9, 1e9]},
            {},
        ),
        ("headline", {"channel.blockage_db": [12, 0, 0]}, {}),
        ("shelf", {}, {"alter": absent}),
    ],
)
def test_each_sample_counts_alike_whatever_its_device_costs(preset, settings, facts):
    settings = settings | {"targets.accuracy": "best"}
    influence, waits, last = np.zeros(9), [], np.zeros(9)
    for number, step in enumerate(steps_of(settings, preset=preset, rounds=200, **facts), 1):
        influence[step.decision.devices] += (number > 50) * step.decision.weight / step.decision.weight.sum()
        last[step.decision.devices] = number
        waits.append(number - last)
    samples = facts.get("samples", np.ones(9))
    shares = samples / samples.sum()
    np.testing.assert_allclose(influence / 150, shares, rtol=0.05, atol=2 / 150)  # One turn at either end
    assert (np.max(waits, axis=0) * shares < 3).all()  # Nobody is ever owed three whole rounds.


def test_a_device_that_always_fails_is_tried_ever_more_rarely():
    problem = problem_of({"targets.accuracy": "best"}, "shelf")
    policy, seen, turns = Joule(problem), next(rehearse(problem, power_law(300))).observation, np.zeros(9)
    state = policy.start()
    for number in range(1, 151):
        plan = policy.decide(seen := replace(seen, round=number), state)
        state = policy.update(seen, plan, Feedback(0.1, 1.0, plan.devices > 0, plan.bits), state)
        turns[plan.devices] += 1
    assert 2 <= turns[0] < turns[1:].min() / 4


# The pace.


def test_the_forecast_recovers_an_exact_power_law():
    samples = np.log([100, 200, 400, 800])
    belief = forecast.from_curve(np.column_stack([samples, 0.5 - 0.4 * samples]), 0.5 - 0.4 * math.log(5000))
    assert math.exp(belief.mean) == pytest.approx(5000)


@pytest.mark.parametrize("spread", [0.15, 0.4, 0.7])
def test_the_first_pace_is_the_cheapest_that_is_in_time_85_times_in_100(spread):
    """The least ∫ S·pace² over the samples has pace ∝ S^(−1/3), where S is the chance of needing a sample."""
    need = stats.lognorm(spread, scale=1000)
    exact, _ = quad(lambda samples: need.sf(samples) ** (1 / 3), 0, need.ppf(0.85))
    assert forecast.Belief(math.log(1000), spread).to_plan(0) == pytest.approx(exact, rel=0.05)


@pytest.mark.parametrize("policy", ["joule", "fixed", "oort"])
@pytest.mark.parametrize("preset", ["headline", "mixed-fleet"])
def test_mean_latency_ends_within_5_percent_of_its_limit(policy, preset):
    latencies_s = [step.record.latency_s for step in steps_of({"policy.name": policy}, None, preset, 50)]
    assert np.mean(latencies_s) <= 1.05 * 0.05
    assert np.percentile(latencies_s, 95) <= 0.1


def test_no_pace_outbids_the_latency_limit():
    steps = steps_of({"policy.expected_samples": 1e6, "targets.latency_s": 0.3}, power_law(1e6), "shelf")
    assert np.mean([step.record.latency_s for step in steps]) <= 1.05 * 0.3


@pytest.mark.parametrize(
    ("guess", "needed", "within_s"),
    [(270, 240, 3), (270, 320, 3), (270, 270, 1.5), (None, 3000, 10), (None, 5000, 15)],
)
def test_joule_uses_most_of_the_time_allowed_and_no_more(guess, needed, within_s):
    settings = {"policy.expected_samples": guess, "targets.within_s": within_s}
    time_s, _ = until_target(needed, settings | {"evaluation.validation_samples": 1000})
    assert 0.6 * within_s < time_s <= within_s


def test_a_presets_first_guess_is_for_its_own_task_alone():
    assert load_scenario("mnist", {"task.dataset": "mnist"}).policy.expected_samples
    for task in ({"task.dataset": "air"}, {"task.factory": "blobs:even"}):
        assert load_scenario("mnist", task).policy.expected_samples is None
        stated = load_scenario("mnist", {"policy.expected_samples": 7})
        assert load_scenario(stated, task).policy.expected_samples == 7


def test_with_idle_power_joule_races_to_the_end():
    time_s, energy_j = until_target(500, preset="pi-fleet")
    assert time_s < 1.5
    for devices, batch in itertools.product((5, 7, 9), (2, 4)):
        plan = {"devices": devices, "batch": batch, "bits": 1.0, "deadline_share": 0.8}
        assert energy_j < 1.25 * until_target(500, {"policy": {"name": "fixed", "plan": plan}}, "pi-fleet")[1]


def test_a_target_that_is_out_of_reach_is_not_chased():
    def stuck(samples, number):
        return min(power_law(100, 0.8)(samples, number), 0.8)

    settings = {
        "policy.expected_samples": None,
        "targets.within_s": 10,
        "evaluation.validation_samples": 1000,
    }
    in_reach = steps_of(settings, power_law(2000), rounds=150)
    assert power_w(steps_of(settings, stuck, rounds=240)) < 3 * power_w(in_reach)


def test_joule_paces_a_target_in_decibels():
    def summary(within_s):
        settings = {"policy.name": "joule", "run.rounds": None, "run.stop_at_target": True}
        return run(LMS, settings | {"targets.msd_db": -20, "targets.within_s": within_s}).summary

    tight, loose = summary(2), summary(8)
    assert tight["in_time"]
    assert loose["in_time"]
    assert loose["energy_j"] < tight["energy_j"] / 4


def test_joule_holds_the_target_cheaply_and_wakes_on_drift():
    curve, at_drift = power_law(300), {}

    def drifting(samples, round_number):
        return curve(samples - (at_drift.setdefault("samples", samples) if round_number >= 200 else 0), 0)

    steps = steps_of({"run.stop_at_target": False}, drifting, rounds=290)
    assert min(step.accuracy for step in steps[80:199]) >= 0.9
    assert power_w(steps[160:199]) < 0.2 * power_w(steps[:50])
    recovered = next(step for step in steps[200:] if step.accuracy >= 0.9)
    assert recovered.record.time_s - steps[199].record.time_s < 3.3


def test_joule_follows_a_raised_target():
    settings = {"run.stop_at_target": False, "targets.accuracy": 0.8, "policy.expected_samples": 130}
    steps = steps_of(settings | {"changes": [{"round": 100, "accuracy": 0.92}]}, power_law(400), rounds=190)
    assert 0.8 <= steps[98].accuracy < 0.92
    assert next(step for step in steps if step.accuracy >= 0.92).record.time_s - steps[98].record.time_s < 3.3


@pytest.mark.parametrize(
    "targets",
    [{"latency_s": 1e-5}, {"latency_s": 100}, {"accuracy": 1.0}, {"within_s": 1e-3}, {"within_s": 1e8}],
)
def test_any_targets_leave_every_number_finite(targets):
    for step in steps_of({"targets": targets}, rounds=40):
        assert len(step.decision.devices)
        assert np.isfinite([step.record.energy_j, step.record.latency_s, *step.record.queues.values()]).all()
