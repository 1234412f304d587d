"""Tests of the bfloat16 and int8 vector encodings."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from opl.trainers.core.serialization import pack_bfloat16, pack_int8, unpack_bfloat16, unpack_int8

INT8_GROUP_SIZE = 64


@settings(derandomize=True, max_examples=50)
@given(arrays(np.float32, st.integers(0, 20), elements=st.floats(-(2.0**100), 2.0**100, width=32)))
def test_bfloat16_preserves_eight_significant_bits(values):
    restored = unpack_bfloat16(pack_bfloat16(values), len(values))
    np.testing.assert_allclose(restored, values, rtol=2**-8, atol=1e-37)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 300), st.integers(-25, 25), st.integers(0, 99))
def test_int8_error_is_at_most_half_a_quantisation_step_per_group(size, exponent, seed):
    values = (np.random.default_rng(seed).normal(size=size) * 10.0**exponent).astype(np.float32)
    errors = np.abs(unpack_int8(pack_int8(values), size) - values)
    for start in range(0, size, INT8_GROUP_SIZE):
        group = slice(start, start + INT8_GROUP_SIZE)
        assert errors[group].max() <= np.abs(values[group]).max() / 250
