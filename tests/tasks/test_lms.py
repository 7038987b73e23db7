"""The LMS task against its closed forms."""

import numpy as np
import pytest
from gradients import gradient_of

from joulefl.client.local_steps import local_sgd
from joulefl.core.loader import load_scenario
from joulefl.core.settings.task import TaskSettings
from joulefl.tasks import make_trainer


def lms(**overrides):
    return make_trainer(load_scenario("mnist", {"task.dataset": "lms", **overrides}, seed=3))


@pytest.mark.parametrize("batch", [1, 4])
def test_gradients_have_the_stated_hessian_and_noise(batch):
    trainer, draws = lms(**{"task.lms": {"weights": 3, "input_variance": 2.0}}), 3000
    optimum, offset = trainer.optimum(1).astype(np.float32), np.float32([0.5, 0, -0.25])

    def gradients(values):
        return np.array([gradient_of(trainer, values, 2, t, batch) for t in range(draws)])

    away = gradients(optimum + offset)
    error = away.mean(axis=0) - trainer.curvature.hessians[2] @ offset
    assert np.all(np.abs(error) < 4 * away.std(axis=0) / np.sqrt(draws))
    expected = trainer.curvature.noise_covariances[2] / batch
    # The square of a product of two normals has a relative variance of 8.
    assert np.allclose(np.cov(gradients(optimum).T), expected, atol=4 * np.sqrt(8 / draws) * expected[0, 0])


def test_sgd_settles_at_the_deviation_of_equation_13():
    trainer, step = lms(**{"devices.count": 3}), 0.002
    values, deviations = trainer.initial_values(), []
    for t in range(1, 6000):
        values = values - step * sum(gradient_of(trainer, values, i, t, 1, t) for i in range(3))
        deviations.append(10 ** (trainer.test(values, t, None).value / 10))
    hessian, noise = trainer.curvature.hessians.sum(0), trainer.curvature.noise_covariances.sum(0)
    assert np.mean(deviations[1500:]) == pytest.approx(
        step / 2 * np.trace(np.linalg.solve(hessian, noise)), rel=0.2
    )
    assert (deviations[400] / deviations[0]) ** (1 / 400) == pytest.approx(
        1 - 2 * step * 3, abs=0.002
    )  # (15)


def test_the_optimum_jumps_by_the_given_distance():
    trainer = lms(changes=[{"round": 10, "optimum_shift": 0.1}])
    before = trainer.optimum(9).astype(np.float32)
    assert trainer.test(trainer.initial_values(), 1, None).value == pytest.approx(0, abs=1e-9)
    assert trainer.test(before, 9, None).value < -120
    assert trainer.test(before, 10, None).value == pytest.approx(-20, abs=1e-3)


def test_a_draw_depends_on_its_arguments_alone():
    used, fresh = lms(), lms()
    values = used.initial_values()
    others = [gradient_of(used, values, *draw, 3) for draw in ((1, 5), (0, 6))]
    gradient = gradient_of(used, values, 0, 5, 3, 0)
    assert np.array_equal(gradient, gradient_of(fresh, values, 0, 5, 3, 0))
    assert not any(np.array_equal(gradient, other) for other in others)


def test_local_steps_give_the_mean_gradient_along_their_path():
    steps, rate = 5, 0.2
    trainer = lms()
    task = TaskSettings(local_learning_rate=rate)
    with trainer.training(trainer.initial_values(), 0, 1, 0) as session:
        gradient = local_sgd(session, session.gradient(4000), 4000, steps, task, None)
    expected = -trainer.optimum(1) * (1 - (1 - rate) ** steps) / (rate * steps)
    assert np.linalg.norm(gradient - expected) < 3 * np.sqrt(21 / 4000 / steps)
