"""The shaping of gradients and steps, and BatchNorm on small batches, against closed forms and peers."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import polar
from scipy.ndimage import gaussian_filter

from joulefl.core.records import Layout
from joulefl.core.settings.optimizer import Optimizer
from joulefl.server.shaping import Shaping
from joulefl.tasks.norms import Norms

ON_MAPS = Layout({"convolution": (2, 1, 3, 3), "bias": (2,), "dense": (3, 2 * 20 * 20)})


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def shaped(method, layout, vector, **optimizer):
    result = torch.tensor(vector.ravel())
    getattr(Shaping(Optimizer(**optimizer), layout), method)(result)
    return result.numpy()


def test_a_dense_layer_on_feature_maps_is_centred_then_blurred():
    gradient = normal(ON_MAPS.weights)
    maps = gradient[20:].reshape(6, 20, 20)
    centred = maps - maps.mean(axis=(1, 2), keepdims=True)
    expected = gaussian_filter(centred, 2.0, mode="constant", truncate=6, axes=(1, 2))
    result = shaped("gradient", ON_MAPS, gradient, smoothing=0.1)
    np.testing.assert_allclose(result[20:], expected.ravel(), atol=1e-5)
    np.testing.assert_array_equal(result[:20], gradient[:20])


def test_a_dense_layer_that_follows_no_convolution_is_left_alone():
    layout = Layout({"first": (2, 9), "dense": (3, 2 * 20 * 20)})
    gradient = normal(layout.weights)
    np.testing.assert_array_equal(shaped("gradient", layout, gradient), gradient)
    np.testing.assert_array_equal(shaped("step", layout, gradient, fan_in_power=0), gradient)


def test_a_whitened_step_is_the_polar_factor_at_the_same_norm():
    step = normal(5, 40) * np.float32([[3], [2], [1], [1], [1]])
    expected = polar(step)[0] * np.linalg.norm(step) / np.sqrt(5)
    result = shaped("step", Layout({"w": (5, 8, 5)}), step, fan_in_power=0)
    np.testing.assert_allclose(result, expected.ravel(), atol=5e-3)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 6), st.integers(1, 6), st.integers(-30, 10), st.integers(0, 100))
def test_whitening_keeps_the_norm_and_the_weights_that_had_no_step(units, inputs, exponent, seed):
    step = normal(units, inputs, seed=seed) * np.float32(10.0**exponent)
    step[:, 0] = 0
    result = shaped("step", Layout({"w": (*step.shape, 1)}), step, fan_in_power=0).reshape(step.shape)
    assert np.linalg.norm(result.astype(float)) == pytest.approx(
        np.linalg.norm(step.astype(float)), rel=1e-3, abs=1e-18
    )
    assert not result[:, 0].any()


def norm_layer(blend):
    layer = torch.nn.BatchNorm2d(3)
    layer.running_mean += torch.tensor([0.5, -1.0, 0.0])
    layer.running_var *= torch.tensor([2.0, 0.5, 1.5])
    with torch.no_grad():
        layer.weight *= torch.tensor([1.5, 1.0, -0.5])
        layer.bias += 0.25
    Norms(layer).allow_small_batches(blend)
    return layer


def test_one_sample_is_normalized_as_if_others_had_the_running_statistics():
    layer, image = norm_layer(True), torch.tensor(normal(1, 3, 1, 20) * 3 + 1, requires_grad=True)
    mean, spread = layer.running_mean.clone(), layer.running_var.sqrt()
    others = mean[:, None, None] + spread[:, None, None] * torch.tensor([1.0, -1.0] * 23)  # 2.3 samples
    joined = torch.nn.functional.batch_norm(
        torch.cat([image, others[None]], dim=3), None, None, layer.weight, layer.bias, training=True
    )[..., :20]
    output, pull = layer(image), torch.tensor(normal(1, 3, 1, 20, seed=1))
    torch.testing.assert_close(output, joined)
    wanted = [image, layer.weight, layer.bias]
    torch.testing.assert_close(
        torch.autograd.grad(output, wanted, pull), torch.autograd.grad(joined, wanted, pull)
    )
    torch.testing.assert_close(layer.running_mean, 0.9 * mean + 0.1 * image.mean((0, 2, 3)))
    torch.testing.assert_close(layer.running_var, 0.9 * spread**2 + 0.1 * image.var((0, 2, 3), correction=0))


@pytest.mark.parametrize(("blend", "batch"), [(True, 8), (False, 1)])
def test_a_full_batch_or_no_blending_is_plain_batchnorm(blend, batch):
    layer, images = norm_layer(blend), torch.tensor(normal(batch, 3, 4, 4))
    expected = torch.nn.functional.batch_norm(images, None, None, layer.weight, layer.bias, training=True)
    assert torch.equal(layer(images), expected)
