"""Tests of summaries, and of solving, evaluating and calibrating a head from one."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.evaluation import (
    EvaluationMetrics,
    compute_label_metrics,
    simulate_label_metrics,
)
from opl.trainers.core.model import Head
from opl.trainers.core.summary import (
    MAX_FULL_SCATTER_WIDTH,
    Summary,
    SummaryAccumulator,
    merge_summaries,
    solve_head,
)

LABELS = ("a", "b")


def create_gaussian_features(sample_count, width, seed=0):
    """Return unit-variance features by label, with means that are a distance of 2 apart."""
    noise = np.random.default_rng(seed).normal(size=(2, sample_count, width))
    return {"a": noise[0] + 5, "b": noise[1] + 5 + 2 / width**0.5}


def summarise_features(features_by_label):
    width = next(iter(features_by_label.values())).shape[1]
    accumulator = SummaryAccumulator(width)
    for label, features in features_by_label.items():
        accumulator.add_samples(label, features.astype(np.float32))
    return accumulator.build_summary()


def evaluate_head(head, features_by_label):
    return EvaluationMetrics(
        {
            label: compute_label_metrics(head, label, features)
            for label, features in features_by_label.items()
        }
    )


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.integers(1, 59), unique=True, max_size=5))
def test_merged_summary_is_independent_of_partition(split_indices):
    features_by_label = create_gaussian_features(60, 4)
    summaries = [
        summarise_features({label: part})
        for label, features in features_by_label.items()
        for part in np.split(features, sorted(split_indices))
    ]
    received = [Summary.from_bytes(summary.counts, summary.to_bytes(), 4) for summary in summaries]
    merged = merge_summaries(received, 4)
    expected_means = [features.mean(0) for features in features_by_label.values()]
    np.testing.assert_allclose(merged.means, expected_means, atol=1e-5)
    covariances = [np.cov(features.T) for features in features_by_label.values()]
    np.testing.assert_allclose(merged.compute_covariance(), np.mean(covariances, axis=0), atol=1e-4)


@pytest.mark.parametrize("width", [8, MAX_FULL_SCATTER_WIDTH + 1])
def test_solved_head_is_near_optimal_and_simulation_predicts_its_score(width):
    summary = summarise_features(create_gaussian_features(5000, width))
    head = solve_head(summary, LABELS)
    measured = evaluate_head(head, create_gaussian_features(2000, width, seed=1))
    assert np.mean(list(measured.accuracies.values())) > 0.8  # the Bayes accuracy is 0.841
    simulated = EvaluationMetrics(simulate_label_metrics(head, summary, LABELS))
    assert simulated.compute_score(LABELS) == pytest.approx(
        measured.compute_score(LABELS), abs=0.08
    )


def test_dominant_noise_direction_does_not_mask_the_labels():
    """The labels differ along a direction whose variance is small beside the total."""

    def create_features(sample_count, seed):
        rng = np.random.default_rng(seed)
        deviations = np.r_[30.0, 3.0, 3.0, 3.0, np.full(60, 0.1)]
        noise = rng.normal(size=(2, sample_count, 64)) * deviations
        return {"a": noise[0], "b": noise[1] + np.r_[0, 4, 0, 0, np.full(60, 0.3)]}

    head = solve_head(summarise_features(create_features(20, seed=0)), LABELS)
    assert min(evaluate_head(head, create_features(500, seed=1)).accuracies.values()) > 0.95


@pytest.mark.parametrize("scale", [0.0, 1e-3, 1e12])
def test_shrinkage_is_independent_of_feature_scale(scale):
    features_by_label = create_gaussian_features(20, 8)
    scaled = {label: scale * features for label, features in features_by_label.items()}
    head = solve_head(summarise_features(scaled), LABELS)
    expected = solve_head(summarise_features(features_by_label), LABELS).weight * bool(scale)
    np.testing.assert_allclose(head.weight * scale, expected, atol=1e-3)
    assert np.isfinite(head.bias).all()


def test_calibration_corrects_overconfidence():
    summary = summarise_features(create_gaussian_features(5000, 8))
    solved = solve_head(summary, LABELS)
    overconfident = Head(LABELS, 8 * solved.weight, 8 * solved.bias)
    metrics = evaluate_head(overconfident, create_gaussian_features(2000, 8, seed=1))
    calibrated = metrics.calibrate_head(overconfident)
    np.testing.assert_allclose(calibrated.weight, solved.weight, rtol=1e-5)


def test_summary_of_wrong_width_is_rejected():
    summary = summarise_features(create_gaussian_features(20, 4))
    with pytest.raises(InvalidInputError, match=r"shape \(15,\), got float32 of shape \(10,\)"):
        Summary.from_bytes(summary.counts, summary.to_bytes(), 5)
