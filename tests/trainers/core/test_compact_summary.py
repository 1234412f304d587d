"""Tests of the low-rank summary encoding for slow links."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.summary import (
    SummaryAccumulator,
    pack_compact_summary,
    select_compact_rank,
    unpack_compact_summary,
)


def create_rank_three_summary(width):
    """Summarise two labels whose features are three latent factors plus a little noise."""
    rng = np.random.default_rng(0)
    accumulator = SummaryAccumulator(width)
    mixing_matrix = rng.normal(size=(3, width))
    for label in "ab":
        features = rng.normal(size=(200, 3)) @ mixing_matrix + 0.1 * rng.normal(size=(200, width))
        accumulator.add_samples(label, features.astype(np.float32))
    return accumulator.build_summary()


def test_low_rank_covariance_survives_round_trip():
    summary = create_rank_three_summary(50)
    restored = unpack_compact_summary(summary.counts, pack_compact_summary(summary, 3), 50, 3)
    np.testing.assert_allclose(restored.means, summary.means, rtol=0.01)
    np.testing.assert_allclose(
        restored.compute_covariance(), summary.compute_covariance(), atol=0.1
    )


@pytest.mark.parametrize(("width", "budget_bytes"), [(50, 400), (50, 3000), (3000, 20_000)])
def test_selected_rank_fits_budget(width, budget_bytes):
    summary = create_rank_three_summary(width)
    rank = select_compact_rank(budget_bytes, 2, width)
    content = pack_compact_summary(summary, rank)
    assert len(content) <= budget_bytes
    assert unpack_compact_summary(summary.counts, content, width, rank).width == width


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.binary(min_size=26, max_size=26) | st.binary(max_size=40))
def test_arbitrary_bytes_give_finite_summary_or_error(content):
    try:
        summary = unpack_compact_summary({"a": 10}, content, 4, 2)
    except InvalidInputError:
        return
    assert np.isfinite(summary.scatter).all()
