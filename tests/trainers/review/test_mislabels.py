"""The ranking of samples whose label the others contradict."""

import numpy as np
import pytest

from opl.trainers.review.mislabels import rank_contradictions


@pytest.mark.parametrize("counts", [(7, 7, 6), (200, 80, 20)])
def test_changed_labels_come_first_with_their_true_label(counts):
    rng = np.random.default_rng(0)
    targets = np.repeat(np.arange(3), counts)
    features = (rng.normal(size=(3, 200))[targets] + rng.normal(size=(len(targets), 200))).astype(
        np.float32
    )
    assert rank_contradictions(features, targets) == []
    targets[0], targets[-1] = 2, 1
    assert sorted(rank_contradictions(features, targets)) == [(0, 0), (len(targets) - 1, 2)]


def test_label_with_one_sample_is_not_reported():
    targets = np.array([0] * 5 + [1] * 5 + [2])
    assert rank_contradictions(np.eye(3, dtype=np.float32)[targets], targets) == []
