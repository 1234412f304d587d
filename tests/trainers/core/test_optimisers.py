"""Tests of the optimisers, and of the flat weight vectors that they update."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opl.trainers.core.optimisers import Adam, Sgd
from opl.trainers.core.weight_vector import WeightLayout

WEIGHT_COUNT = 60_001  # several chunks, and a short last one


def create_gradients(step_count):
    return np.random.default_rng(0).normal(size=(step_count, WEIGHT_COUNT)).astype(np.float32)


def apply_gradients(optimiser, gradients, initial_weights=None):
    """Return the weights after one step per gradient, starting by default from ones."""
    if initial_weights is None:
        initial_weights = np.ones(WEIGHT_COUNT, np.float32)
    weights = initial_weights.copy()
    for gradient in gradients:
        optimiser.step(weights, gradient)
    return weights


def test_sgd_applies_momentum():
    gradients = create_gradients(2)
    expected = 1 - 0.1 * gradients[0] - 0.1 * (0.5 * gradients[0] + gradients[1])
    actual = apply_gradients(Sgd(0.1, momentum=0.5), gradients)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_adam_matches_published_algorithm():
    gradients = create_gradients(5)
    expected = np.ones(WEIGHT_COUNT)
    mean = square = 0
    for step, gradient in enumerate(gradients.astype(np.float64), 1):
        mean = 0.9 * mean + 0.1 * gradient
        square = 0.999 * square + 0.001 * gradient**2
        expected -= 0.01 * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    np.testing.assert_allclose(apply_gradients(Adam(0.01), gradients), expected, atol=1e-6)


@pytest.mark.parametrize("optimiser_class", [Sgd, Adam])
@pytest.mark.parametrize("checkpoint_step", [0, 3])
def test_restored_state_resumes_exactly(optimiser_class, checkpoint_step):
    gradients_before, gradients_after = np.split(create_gradients(6), [checkpoint_step])
    original = optimiser_class(0.01)
    weights = apply_gradients(original, gradients_before)
    state = original.get_state()
    expected = apply_gradients(original, gradients_after, weights)
    for value in state.values():
        value.flags.writeable = False  # as when read from a file
    resumed = optimiser_class(0.01)
    resumed.set_state(state)
    np.testing.assert_array_equal(apply_gradients(resumed, gradients_after, weights), expected)


@pytest.mark.parametrize("optimiser_class", [Sgd, Adam])
def test_step_uses_current_learning_rate_and_does_not_modify_gradient(optimiser_class):
    optimiser = optimiser_class(0.1)
    gradients = create_gradients(2)
    weights = apply_gradients(optimiser, gradients)
    optimiser.learning_rate = 0.0
    np.testing.assert_array_equal(apply_gradients(optimiser, gradients, weights), weights)
    np.testing.assert_array_equal(gradients, create_gradients(2))


@settings(max_examples=50, derandomize=True, database=None, deadline=None)
@given(st.lists(st.lists(st.integers(0, 4), max_size=3), max_size=5))
def test_layout_views_share_memory_with_flattened_weights(shapes):
    rng = np.random.default_rng(0)
    weights = {
        f"w{index}": np.asarray(rng.random(shape), np.float32) for index, shape in enumerate(shapes)
    }
    layout = WeightLayout({name: value.shape for name, value in weights.items()})
    flat = layout.flatten_weights(dict(reversed(weights.items())))
    views = layout.create_views(flat)
    flat += 1
    assert flat.shape == (layout.size,)
    assert list(views) == list(weights)
    for name, value in weights.items():
        np.testing.assert_array_equal(views[name], value + np.float32(1), strict=True)


def test_importing_optimisers_and_layouts_does_not_load_onnx():
    script = (
        "import sys, opl.trainers.core.weight_vector, opl.trainers.core.optimisers; "
        "print(*sys.modules)"
    )
    module_names = subprocess.check_output([sys.executable, "-c", script])
    assert b"opl.trainers.core.optimisers" in module_names
    assert b"onnx" not in module_names
