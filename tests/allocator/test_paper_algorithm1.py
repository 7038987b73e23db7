"""Algorithm 1: its closed forms against linear algebra and simulation, and its queues on the preset lms."""

import numpy as np
import pytest
from gradients import gradient_of
from paper_bench import drive, problem_of
from safetensors.numpy import load_file
from scipy.linalg import solve_discrete_lyapunov

from joulefl.allocator import make_policy
from joulefl.allocator.paper.curvature import SteadyState, contraction, steady_error
from joulefl.core.errors import InputError
from joulefl.core.loader import load_scenario
from joulefl.core.records import Curvature
from joulefl.lab.simulation import run
from joulefl.tasks.lms import LmsTrainer


def random_curvature(devices=9, weights=5, diagonal=False):
    factors = np.random.default_rng(1).standard_normal((2, devices, weights, 2 * weights))
    hessians, noises = (
        factors @ factors.swapaxes(-1, -2) / (2 * weights) * (np.eye(weights) if diagonal else 1)
    )
    return Curvature(hessians, 1e-3 * noises)


def averages(problem, rounds, skip=0):
    """Return the error in dB at which the plans hold the model, their mean α, and the trace."""
    trace, policy = drive(problem, rounds), make_policy(problem)
    errors, rates = np.transpose([policy.performance(plan.devices, plan.bits) for plan in trace.plans[skip:]])
    return 10 * np.log10(np.average(errors, weights=1 - rates)), rates.mean(), trace


@pytest.mark.parametrize("diagonal", [False, True])
def test_the_closed_forms_equal_the_exact_steady_state_of_a_small_step(diagonal):
    curvature, members, step, quantization = random_curvature(diagonal=diagonal), [7, 0, 3], 1e-5, 2e-3
    hessian = curvature.hessians[members].sum(0)
    noise = curvature.noise_covariances[members].sum(0) / 4 + quantization * np.eye(5)
    transition = np.eye(5) - step * hessian
    covariance = solve_discrete_lyapunov(transition, step**2 * noise)

    deviation, risk = (SteadyState(curvature, excess_risk).of(members) for excess_risk in (False, True))
    assert steady_error(deviation, step, 4, quantization) == pytest.approx(np.trace(covariance), rel=1e-3)
    assert steady_error(risk, step, 4, quantization) == pytest.approx(
        np.trace(hessian @ covariance) / 2, rel=1e-3
    )
    slowest = np.linalg.eigvalsh(transition).max() ** 2
    assert 1 - contraction(deviation, step) == pytest.approx(1 - slowest, rel=1e-3)


@pytest.mark.parametrize(("subtractive", "divisor"), [(True, 12), (False, 4)])
def test_the_quantizers_variance_is_the_codecs_own_for_small_gradients(subtractive, divisor):
    problem = problem_of("lms", {"codec.subtractive": subtractive})
    codec, small = problem.codec, np.full(20, 0.01, np.float32)
    errors = [codec.decode(codec.encode(small, 4.0, seed), 4.0, seed) - small for seed in range(300)]
    assumed = make_policy(problem).quantization_variance[0, 1]
    assert assumed == pytest.approx((25 / 15) ** 2 / divisor)
    assert np.mean(np.square(errors)) == pytest.approx(assumed, rel=0.05)


def test_the_queues_meet_the_three_targets_and_a_stricter_one_takes_more_bits():
    mean_bits = []
    for target in (-20, -30, -40):
        error_db, rate, trace = averages(problem_of("lms", {"targets.msd_db": target}), 500, skip=150)
        assert error_db == pytest.approx(target, abs=0.5)
        assert 1 - rate == pytest.approx(0.01, rel=0.03)
        assert trace.mean_latency_s == pytest.approx(0.02, rel=0.01)
        mean_bits.append(np.concatenate([plan.bits for plan in trace.plans]).mean())
    assert mean_bits == sorted(mean_bits)


@pytest.mark.parametrize("metric", ["msd", "excess-risk"])
def test_any_curvature_can_be_steered(metric):
    overrides = {"targets.msd_db": -35, "targets.rate": 0.992, "policy.paper.metric": metric}
    error_db, rate, trace = averages(
        problem_of("lms", overrides, curvature=random_curvature()), 400, skip=150
    )
    assert error_db == pytest.approx(-35, abs=0.5)
    assert 1 - rate == pytest.approx(0.008, rel=0.05)
    assert trace.mean_latency_s == pytest.approx(0.02, rel=0.02)


def test_the_rate_queue_is_an_equality():
    """A tight error target would take more devices than the rate allows, if only they made it faster."""
    for wanted in (0.98, 0.995):
        assert 1 - averages(problem_of("lms", {"targets.rate": wanted}), 300, 50)[1] == pytest.approx(
            1 - wanted, rel=0.05
        )


def test_the_printed_step_cannot_meet_the_papers_own_targets():
    policy = make_policy(problem_of("lms", {"optimizer.learning_rate": 0.015}))
    for count in range(1, 10):
        error, rate = policy.performance(np.arange(count), np.full(count, 8.0))
        assert error > 1e-4 and rate <= 0.97 + 1e-12


@pytest.mark.parametrize(
    "overrides", [{"targets.msd_db": -200}, {"targets.rate": 0.01}, {"targets.latency_s": 1e-6}]
)
def test_unreachable_targets_keep_every_number_finite(overrides):
    trace = drive(problem_of("lms", overrides), 150)
    assert all(np.isfinite(value) for state in trace.states for value in state.values())
    assert np.isfinite([trace.latency_s, trace.energy_j]).all()


def test_a_step_that_decays_is_made_up_for_with_more_devices():
    trace = drive(problem_of("lms", {"optimizer.decay_steps": 100}), 350)
    assert np.mean([len(plan.devices) for plan in trace.plans[250:]]) == pytest.approx(3 * 2, rel=0.1)


def test_an_optimizer_without_closed_forms_is_refused():
    with pytest.raises(InputError, match=r"optimizer\.name"):
        make_policy(problem_of("lms", {"optimizer.name": "adam"}))


def test_the_fedavg_form_equals_the_gradient_form_when_nothing_is_quantized(tmp_path):
    plain = {"codec.name": "none", "run.rounds": 40}
    step = load_scenario("lms").optimizer.learning_rate
    fedavg = plain | {
        "optimizer.name": "fedavg",
        "optimizer.learning_rate": 1.0,
        "task.local_learning_rate": step,
    }
    results = [
        run("lms", overrides=o, out=tmp_path / str(i), report=False) for i, o in enumerate((plain, fedavg))
    ]

    trainer, weights = LmsTrainer(load_scenario("lms", plain)), np.zeros(20, np.float32)
    for line in results[0].rounds:
        chosen = [int(device["name"].removeprefix("device-")) - 1 for device in line["devices"]]
        gradients = [gradient_of(trainer, weights, device, line["round"], 1) for device in chosen]
        weights = np.mean(
            [weights - step * len(chosen) * gradient for gradient in gradients], axis=0
        )  # (3), (4)
    assert len({len(line["devices"]) for line in results[0].rounds}) > 1
    for result in results:
        assert load_file(result.folder / "model.safetensors")["weights"] == pytest.approx(weights, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("target", [-20, -30, -40])
def test_lms_settles_within_one_decibel(target):
    results = [
        run("lms", overrides={"targets.msd_db": target, "run.rounds": 2400}, seed=seed) for seed in (100, 101)
    ]
    deviations = [10 ** (line["msd_db"] / 10) for result in results for line in result.rounds[1300:]]
    assert 10 * np.log10(np.mean(deviations)) == pytest.approx(target, abs=1)
    assert results[0].summary["mean_latency_s"] == pytest.approx(0.02, rel=0.01)


@pytest.mark.slow
def test_lms_tracks_an_optimum_that_moves():
    overrides = {"targets.msd_db": -20, "changes": [{"round": 701, "optimum_shift": 1.0}], "run.rounds": 1400}
    deviations = [line["msd_db"] for line in run("lms", overrides=overrides, seed=100).rounds]
    assert deviations[699] < -15 and deviations[700] > -3 and deviations[-1] < -15
