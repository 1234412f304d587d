"""Tests of the banded operations on symmetric matrices."""

import numpy as np
import pytest

from opl.trainers.core.symmetric_matrix import add_outer_products, solve_symmetric, unpack_symmetric


@pytest.mark.parametrize("width", [1, 63, 64, 65, 200])
def test_banded_operations_match_dense_operations(width):
    rng = np.random.default_rng(width)
    # Features as correlated as a trunk's, which makes the matrix ill-conditioned.
    samples = (rng.normal(size=(300, width)) + 5 * rng.normal(size=(300, 1))).astype(np.float32)
    packed = np.zeros(width * (width + 1) // 2)
    add_outer_products(packed, samples[:100])
    add_outer_products(packed, samples[100:])
    scatter = unpack_symmetric(packed, width)
    np.testing.assert_allclose(scatter, samples.T @ samples, rtol=1e-5)

    rows = rng.normal(size=(3, width)).astype(np.float32)
    for matrix in (scatter, -scatter):  # the second has no Cholesky factor
        expected = np.linalg.solve(matrix.astype(float), rows.T).T
        error = np.linalg.norm(solve_symmetric(rows, matrix) - expected)
        assert error < 1e-3 * np.linalg.norm(expected)
