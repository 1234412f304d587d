"""Clipping for a server's differential privacy, and the requests that a node declines."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opl.daemon.federation.differential_privacy import clip_update, reject_unknown_privacy_requests
from opl.daemon.federation.round_config import RoundConfig
from opl.protocol.errors import InvalidInputError

SHAPES = {"weight": (40, 25), "bias": (40,), "scale": ()}


def flatten_arrays(arrays):
    return np.concatenate([np.ravel(arrays[name]).astype(float) for name in SHAPES])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.floats(-5, 2), st.floats(-6, 2))
def test_update_keeps_its_direction_within_the_bound(seed, norm_exponent, step_exponent):
    rng, clipping_norm = np.random.default_rng(seed), 10**norm_exponent
    server = {name: rng.normal(size=shape) for name, shape in SHAPES.items()}  # float64
    received = {name: np.asarray(array, np.float32) for name, array in server.items()}
    trained = {
        name: np.asarray(array + 10**step_exponent * rng.normal(size=array.shape), np.float32)
        for name, array in received.items()
    }
    arrays, was_clipped = clip_update(
        {**trained, "counter": np.array(7)}, received, SHAPES, clipping_norm
    )
    delta = flatten_arrays(trained) - flatten_arrays(server)
    clipped_delta = flatten_arrays(arrays) - flatten_arrays(server)
    assert np.linalg.norm(clipped_delta) <= clipping_norm
    expected = delta * min(1, clipping_norm / np.linalg.norm(delta))
    assert np.linalg.norm(clipped_delta - expected) < 2e-5 * clipping_norm + 1e-5
    assert was_clipped == (not np.array_equal(clipped_delta, delta))
    assert arrays["counter"] == 7 and arrays["weight"].dtype == np.float32


def test_bound_below_rounding_error_is_declined():
    weights = {"weight": np.ones(100, np.float32)}
    with pytest.raises(InvalidInputError, match="float32 rounding error"):
        clip_update(weights, weights, weights, 1e-7)


@pytest.mark.parametrize("value", [0, -1.0, "<binary or not finite>", [1.0]])
def test_invalid_clipping_norm_is_declined(value):
    with pytest.raises(InvalidInputError, match="clipping_norm"):
        RoundConfig.from_flower_config({"clipping_norm": value})


@pytest.mark.parametrize(
    "key", ["clipping-norm", "noiseMultiplier", "useDP", "target_epsilon", "max_grad_norm"]
)
def test_unknown_privacy_key_is_declined_unless_it_is_off(key):
    with pytest.raises(InvalidInputError, match=key):
        reject_unknown_privacy_requests({key: 1.0}, ["config"])
    reject_unknown_privacy_requests({key: 0, "clipping_norm": 1.0, "endpoint": "a"}, ["config"])


def test_secure_aggregation_is_declined_by_its_record_name():
    with pytest.raises(InvalidInputError, match="secaggplus_configs"):
        reject_unknown_privacy_requests({"stage": "unmask"}, ["secaggplus_configs"])
