"""The server's optimizers and a device's local steps, against torch, exact algebra and known minima."""

import numpy as np
import pytest
import torch

from joulefl.client import survey
from joulefl.client.local_steps import local_muon, local_sgd
from joulefl.core.loader import load_scenario
from joulefl.core.records import Layout
from joulefl.core.shaping import Shaping, trusted_rate
from joulefl.server.model import GlobalModel
from joulefl.server.optimizer import Update

LAYER = Layout({"weight": (8, 20), "bias": (8,)}, kinds={"weight": "linear", "bias": "bias"})
NOTHING = np.zeros(0, np.float32)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def model_of(layout, start, **settings):
    return GlobalModel(load_scenario("mnist", {"optimizer": settings} if settings else {}), layout, start)


class Bowl:
    """A device's session on the loss `unit`·‖w − bottom‖²/2."""

    def __init__(self, weights, bottom, unit=1.0):
        self.weights, self.bottom, self.unit = weights.copy(), bottom, unit
        self.loss = unit * float(np.square(weights - bottom).sum()) / 2

    def gradient(self, batch):
        return np.float32(self.unit) * (self.weights - self.bottom)

    def move(self, change):
        self.weights += change


def descend(layout, start, bottom, rounds, steps=1, unit=1.0, noise=0.0):
    """Return the model after muon's rounds on a bowl, whose bottom each round sees through `noise`."""
    model, shaping, settings = model_of(layout, start), Shaping(layout, start), load_scenario().optimizer
    for number in range(rounds):
        bowl = Bowl(model.weights, bottom + noise * normal(len(start), seed=100 + number), unit)
        reply = bowl.gradient(1)
        if steps > 1:
            reply = local_muon(bowl, reply, 1, steps, shaping, settings, number)
        model.step(Update(reply, NOTHING, 1, steps, bowl.loss))
    return model


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("adam", lambda weights: torch.optim.Adam(weights, lr=0.1, betas=(0.5, 0.99))),
        ("sgd", lambda weights: torch.optim.SGD(weights, lr=0.1)),
        ("momentum", lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.5)),
        ("adagrad", lambda weights: torch.optim.Adagrad(weights, lr=0.1)),
    ],
)
def test_without_its_schedule_each_optimizer_equals_torch(name, make):
    start, *gradients = normal(6, 7)
    plain = {"learning_rate": 0.1, "momentum": 0.5, "warmup_steps": 0, "decay_steps": 0, "average": 0}
    model, weights = model_of(Layout({"w": (7,)}), start, name=name, **plain), torch.tensor(start)
    reference = make([weights])
    for gradient in gradients:
        model.step(Update(gradient, NOTHING, samples=3))
        weights.grad = torch.tensor(gradient)
        reference.step()
    np.testing.assert_allclose(model.scored_values(), weights.numpy(), atol=1e-6)


def test_local_sgd_moves_as_torch_does():
    start, bottom = normal(2, 7)
    task = load_scenario("mnist", {"task.local_learning_rate": 0.1, "task.local_momentum": 0.9}).task
    bowl, weights = Bowl(start, bottom), torch.tensor(start)
    direction = local_sgd(bowl, bowl.gradient(1), 1, 5, task, None)
    reference = torch.optim.SGD([weights], lr=0.1, momentum=0.9)
    for _ in range(5):
        weights.grad = weights - torch.tensor(bottom)
        reference.step()
    np.testing.assert_allclose(start - 0.1 * 5 * direction, weights.numpy(), atol=1e-5)


@pytest.mark.parametrize("shape", [(8, 20), (20, 8)])
def test_orthogonalising_keeps_the_singular_vectors_and_the_norm_and_evens_the_values(shape):
    left, _, right = np.linalg.svd(normal(*shape), full_matrices=False)
    matrix = (left * np.geomspace(1, 0.03, 8)) @ right
    shaping = Shaping(Layout({"w": shape}, kinds={"w": "linear"}), normal(160))
    values = left.T @ shaping.orthogonalise(matrix.flatten()).reshape(shape) @ right.T
    np.testing.assert_allclose(values, np.diag(np.diag(values)), atol=1e-4)
    assert np.linalg.norm(values) == pytest.approx(np.linalg.norm(matrix), rel=1e-4)
    assert np.diag(values).min() > np.diag(values).max() / 2


@pytest.mark.parametrize("kinds", [{"w": "embedding"}, {"w": "norm"}, {}])
def test_a_tensor_is_not_taken_for_a_layer_by_its_shape(kinds):
    shaping, gradient = Shaping(Layout({"w": (8, 20)}, kinds=kinds), normal(160)), normal(160, seed=1)
    np.testing.assert_array_equal(shaping.orthogonalise(shaping.precondition(gradient.copy())), gradient)


@pytest.mark.parametrize("maps", [{}, {"w": (4, 5)}])
def test_preconditioning_is_positive_definite_so_it_moves_no_minimum(maps):
    shaping = Shaping(Layout({"w": (2, 20)}, kinds={"w": "linear"}, maps=maps), normal(40))
    matrix = np.array([shaping.precondition(row) for row in np.eye(40, dtype=np.float32)])
    assert np.linalg.eigvalsh(matrix + matrix.T).min() > 0.1
    if not maps:
        np.testing.assert_allclose(matrix @ np.ones(40), 20**-0.5, rtol=1e-5)


@pytest.mark.parametrize("slope", [1.0, 1e3, 1e9])
def test_no_step_promises_more_than_one_and_a_half_times_the_loss(slope):
    rate = trusted_rate(0.01, slope, loss=2.0)
    assert 1 / rate == pytest.approx(1 / 0.01 + slope / 3)


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_muon_takes_the_same_path_whatever_the_unit_of_the_loss(unit, steps):
    start, bottom = normal(2, LAYER.weights)
    plain, scaled = (descend(LAYER, start, bottom, 6, steps, each).weights for each in (1.0, unit))
    np.testing.assert_allclose(scaled, plain, atol=1e-3)


@pytest.mark.parametrize("steps", [1, 4])
def test_muon_finds_the_bottom_of_a_noisy_bowl(steps):
    start, bottom = 0.3 * normal(2, LAYER.weights)
    model = descend(LAYER, start, bottom, 200, steps, noise=0.1)
    # The mean of the last 50 rounds' noise is 0.1 / √50 off.
    assert np.std(model.scored_values() - bottom) < 2 * 0.1 / 50**0.5


def test_a_bias_that_starts_far_from_its_optimum_gets_there():
    """Adam's steps have a fixed size, and would take 20,000 rounds."""
    layout = Layout({"bias": (3,)}, kinds={"bias": "bias"})
    model = descend(layout, np.zeros(3, np.float32), np.full(3, 1000, np.float32), 100)
    np.testing.assert_allclose(model.weights, 1000, rtol=0.01)


@pytest.mark.parametrize("steps", [1, 4])
def test_at_the_minimum_muon_stays(steps):
    start = normal(LAYER.weights)
    np.testing.assert_array_equal(descend(LAYER, start, start, 3, steps).scored_values(), start)


def test_a_restored_optimizer_goes_on_as_the_first_does():
    start, bottom, gradient = normal(3, LAYER.weights)
    first, second = descend(LAYER, start, bottom, 5), model_of(LAYER, start)
    second.restore(first.state())
    for model in (first, second):
        model.step(Update(gradient, NOTHING, 1))
    np.testing.assert_array_equal(first.scored_values(), second.scored_values())


def test_sketches_keep_inner_products_on_average():
    shaping, (shared, *own) = Shaping(Layout({"w": (1000,)}), np.ones(1000, np.float32)), normal(3, 1000)
    gradients = [shared + each for each in own]
    pairs = [survey.sketches(gradients, shaping, np.random.default_rng(seed)) for seed in range(200)]
    products = np.array([first @ second for first, second in pairs], float)
    exact = shaping.scale(gradients[0].copy()) @ shaping.scale(gradients[1].copy())
    assert products.mean() == pytest.approx(exact, abs=4 * products.std() / 200**0.5)
