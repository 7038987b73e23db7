"""The joule policy and its rivals, against the real emulator and ledger and a formula for learning."""

import itertools

import numpy as np
import pytest
from scipy.optimize import minimize_scalar

from joulefl.allocator import make_policy
from joulefl.allocator.deadline import slow_to_deadline
from joulefl.allocator.joule import learning_curve, pacing
from joulefl.allocator.joule.plans import cheapest_plans, share_band
from joulefl.core.loader import load_scenario
from joulefl.core.progress import sample_worth, step_worth
from joulefl.core.records import Observation
from joulefl.lab.rehearsal import cnn_problem, power_law, rehearse


def problem_of(overrides=None, preset="headline", seed=0):
    return cnn_problem(load_scenario(preset, overrides, seed))


def steps_of(overrides=None, curve=None, preset="headline", seed=0, rounds=60):
    return list(
        rehearse(
            problem_of({"run.rounds": rounds} | (overrides or {}), preset, seed), curve or power_law(500)
        )
    )


def until_target(needed, overrides=None, preset="headline", seed=0):
    """Return the seconds and joules that `needed` effective samples take."""
    energy_j = 0.0
    for step in rehearse(problem_of(overrides, preset, seed), power_law(needed)):
        energy_j += step.record.energy_j
        if step.samples >= needed:
            return step.record.time_s, energy_j
    raise AssertionError("never reached")


def observe(problem, gain):
    count = len(problem.fleet)
    return Observation(
        1, 0.0, problem.scenario.targets, np.ones(count, bool), np.resize(gain, count), np.zeros(count)
    )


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


def test_each_cheapest_plan_is_unbeaten_by_brute_force():
    settings = {"devices.count": 3, "devices.kappa": [1e-27, 2e-27, 0.7e-27], "devices.freq_max_hz": 1.2e9}
    problem = problem_of(settings | {"codec.name": "none", "server.kappa": 1e-40})
    seen, devices = observe(problem, [1e-7, 3e-8, 1e-8]), np.arange(3)
    plans = cheapest_plans(problem, seen, devices, np.ones(3), np.array([0.05]), np.array([0.0025]), 3, 0.0)
    upload_s = problem.payload_bits(32.0) / problem.max_rate_bps(seen, devices, 100e6 / 3)
    options = []
    for batch in map(np.array, itertools.product(range(7), repeat=3)):
        freq_hz = 1e7 * batch / (0.0475 - upload_s)
        if batch.any() and (freq_hz <= 1.2e9).all():
            energy_j = np.sum(problem.fleet.kappa * 1e7 * batch * freq_hz**2 + 0.015 * upload_s * (batch > 0))
            options.append((step_worth(batch.sum() * sample_worth(32.0)), energy_j))
    feasible = np.isfinite(plans.energy_j[0])
    assert plans.worth[0, feasible].max() == pytest.approx(max(options)[0])
    for worth, energy_j in zip(plans.worth[0, feasible], plans.energy_j[0, feasible], strict=True):
        assert energy_j == pytest.approx(min(j for other, j in options if other >= worth - 1e-9))


def test_the_ledger_charges_the_codec_by_each_uploads_width():
    problem = problem_of({"codec.charge_cycles": True})
    seen, bits, ones = observe(problem, 1e-10), np.array([0.25, 1, 4]), np.ones(3)
    plan = slow_to_deadline(problem, seen, np.arange(3), np.ones(3, int), bits, 3e7 * ones, ones, 0.05)
    work = problem.work(seen, plan, np.array([True, False, True]))
    assert work.cycles == pytest.approx(1e7 + 108_842 * np.array([24, 30, 56]))
    assert work.server_cycles == pytest.approx(2e6 + 108_842 * (5.6 + 23))


def test_the_band_is_shared_almost_as_well_as_by_a_numerical_minimiser():
    problem = problem_of({"devices.count": 2, "channel.bandwidth_hz": 20e6})
    seen, devices, batch, bits = observe(problem, [2e-11, 3e-12]), np.arange(2), np.array([3, 1]), np.ones(2)

    def energy_j(first_hz):
        upload_s = problem.payload_bits(bits) / problem.max_rate_bps(
            seen, devices, np.array([first_hz, 20e6 - first_hz])
        )
        return np.sum(1e-27 * (1e7 * batch) ** 3 / (0.04 - upload_s) ** 2 + 0.015 * upload_s)

    shares_hz = share_band(problem, seen, devices, batch, bits, 0.04)
    least_j = minimize_scalar(energy_j, bounds=(5e6, 18e6), method="bounded").fun
    assert shares_hz.sum() == pytest.approx(20e6)
    assert energy_j(shares_hz[0]) - least_j < 0.1 * (energy_j(10e6) - least_j)


@pytest.mark.parametrize("policy", ["joule", "fixed", "oort"])
@pytest.mark.parametrize("preset", ["headline", "mixed-fleet"])
def test_mean_latency_ends_within_5_percent_of_its_limit(policy, preset):
    latencies_s = [
        step.record.latency_s for step in steps_of({"policy.name": policy}, preset=preset, rounds=50)
    ]
    assert np.mean(latencies_s) == pytest.approx(0.05, rel=0.05)
    assert np.percentile(latencies_s, 95) <= 0.1


@pytest.mark.parametrize(
    ("dataset", "needed", "within_s"),
    [("mnist", 230, 3), ("mnist", 260, 1.5), ("cifar10", 400, 3), ("cifar10", 650, 3), ("cifar10", 2000, 10)],
)
def test_joule_uses_most_of_the_time_allowed_and_no_more(dataset, needed, within_s):
    settings = {"task.dataset": dataset, "targets.within_s": within_s, "evaluation.validation_samples": 1000}
    assert 0.6 * within_s < until_target(needed, settings)[0] <= within_s


def test_a_curve_that_starts_flat_is_raced_from_early_on():
    """Both curves are 0.45 from their target after 100 samples; the flat one needs six times as many."""

    def samples_after_1_5_s(accuracy, power):
        curve = power_law(100 * np.exp(0.45 / power), accuracy, power)
        settings = {"targets.accuracy": accuracy, "evaluation.validation_samples": 1000}
        return next(step.samples for step in steps_of(settings, curve) if step.record.time_s >= 1.5)

    assert samples_after_1_5_s(0.8, 0.19) > 2 * samples_after_1_5_s(0.9, 0.8)


def test_with_idle_power_joule_races_to_the_end():
    time_s, energy_j = until_target(500, preset="pi-fleet")
    assert time_s < 1.2
    for devices, batch, share in itertools.product((7, 9), (2, 3, 4), (0.45, 0.6, 0.8)):
        plan = {"devices": devices, "batch": batch, "bits": 0.5, "deadline_share": share}
        assert energy_j < 1.02 * until_target(500, {"policy": {"name": "fixed", "plan": plan}}, "pi-fleet")[1]


def power_w(steps):
    return sum(step.record.energy_j for step in steps) / sum(step.record.latency_s for step in steps)


def test_joule_holds_the_target_cheaply_and_wakes_on_drift():
    curve, at_drift = power_law(400), {}

    def drifting(samples, round_number):
        return curve(samples - (at_drift.setdefault("samples", samples) if round_number >= 150 else 0), 0)

    steps = steps_of({"run.stop_at_target": False, "task.dataset": "cifar10"}, drifting, rounds=230)
    assert min(step.accuracy for step in steps[80:149]) >= 0.9
    assert power_w(steps[120:149]) < 0.1 * power_w(steps[:50])
    recovered = next(step for step in steps[150:] if step.accuracy >= 0.9)
    assert recovered.record.time_s - steps[149].record.time_s < 3.3


def test_joule_follows_a_raised_target():
    settings = {
        "run.stop_at_target": False,
        "task.dataset": "cifar10",
        "targets.accuracy": 0.8,
        "changes": [{"round": 100, "accuracy": 0.92}],
    }
    steps = steps_of(settings, rounds=180)
    assert 0.8 <= steps[98].accuracy < 0.9
    assert next(step for step in steps if step.accuracy >= 0.92).record.time_s - steps[98].record.time_s < 3.3


def test_on_uneven_data_no_device_is_starved():
    def least_share(partition):
        settings = {
            "task.partition": partition,
            "targets.within_s": 10,
            "devices.kappa": [1e-27, 1e-27, 4e-27],
        }
        samples = np.zeros(9)
        for step in steps_of(settings, rounds=200):
            samples[step.decision.devices] += step.decision.batch
        return 9 * samples.min() / samples.sum()

    assert least_share("iid") < 0.1
    assert least_share("dirichlet") > 0.4


@pytest.mark.parametrize("policy", ["joule", "fixed", "oort", "fedavg"])
def test_clocks_stay_on_a_devices_own_steps(policy):
    steps_hz = [0.6e9, 0.75e9, 1e9, 1.5e9]
    for step in steps_of({"policy.name": policy, "devices.freq_steps_hz": [steps_hz]}, rounds=10):
        assert set(step.decision.freq_hz) <= set(steps_hz)


@pytest.mark.parametrize(
    "targets",
    [{"latency_s": 1e-5}, {"latency_s": 100}, {"accuracy": 1.0}, {"within_s": 1e-3}, {"within_s": 1e8}],
)
def test_any_targets_leave_every_number_finite(targets):
    for step in steps_of({"targets": targets}, rounds=40):
        assert len(step.decision.devices)
        assert np.isfinite(
            [step.record.energy_j, step.record.latency_s, *(step.state[name] for name in "YZF")]
        ).all()


def test_the_fit_recovers_an_exact_power_law():
    sums = learning_curve.no_points()
    for samples in (100, 200, 400):
        sums = learning_curve.with_point(sums, samples, 0.5 - 0.4 * np.log1p(samples), 1e-8)
    fit = learning_curve.fit(sums, 800)
    assert (fit.log_error, fit.slope) == pytest.approx((0.5 - 0.4 * np.log1p(800), 0.4), rel=1e-4)


def test_the_first_pace_goes_inversely_with_the_time_allowed():
    def pace(within_s):
        problem = problem_of({"targets.within_s": within_s})
        return pacing.samples_per_s(problem, observe(problem, 1e-11), pacing.start(problem.scenario.targets))

    assert pace(100) == pytest.approx(pace(50) / 2, rel=0.01)


def test_fixed_takes_the_best_channels():
    for step in steps_of({"policy.name": "fixed", "policy.plan.devices": 3}, rounds=10):
        assert set(step.decision.devices) == set(np.argsort(step.observation.gain)[-3:])


def test_oort_tries_every_device_then_prefers_those_with_a_high_loss():
    settings = {"policy.name": "oort", "policy.plan.devices": 2, "channel.distance_max_m": 21}
    steps = steps_of(settings, rounds=5)
    assert len({device for step in steps for device in step.decision.devices}) == 9
    problem, state = problem_of(settings), steps[-1].state | {"utility": np.array([9.0, 9.0] + [1.0] * 7)}
    state["last_round"] = np.full(9, 500.0)
    seen = observe(problem, 1e-10)
    picks = [
        make_policy(problem).decide(Observation(**vars(seen) | {"round": 501 + i}), state).devices
        for i in range(50)
    ]
    assert np.isin(picks, [0, 1]).mean() > 0.7
