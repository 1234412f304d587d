"""Drift detection against a stored reference."""

import numpy as np
import pytest

from opl.trainers.adaptation.drift import DriftReference, compute_sample_fingerprints
from opl.trainers.core.serialization import unpack_arrays
from tests.distribution_shifts import (
    LABEL_PERMUTATION,
    ShiftedImages,
    apply_feature_shift,
    apply_fog,
    extract_features,
    get_trained_model,
)


def create_reference(samples):
    """Return a reference for `samples` that has been serialised and read back."""
    model = get_trained_model()
    features = extract_features(model, samples)
    means = np.array([features[samples.targets == target].mean(0) for target in range(5)])
    counts = np.float32(np.bincount(samples.targets))
    reference = DriftReference(model.head, compute_sample_fingerprints(samples), counts, means)
    return DriftReference.from_bytes(reference.to_bytes(), means.shape[1])


def compute_score(reference, samples):
    return reference.compute_drift_score(samples, extract_features(get_trained_model(), samples))


@pytest.mark.parametrize("reference_count", [10, 100])
def test_drift_score_exceeds_one_only_for_shifted_samples(reference_count):
    reference = create_reference(ShiftedImages(start=400, count=reference_count))
    for start in range(500, 600, 20):
        assert compute_score(reference, ShiftedImages(start=start, count=8)) < 1
    for shift in (
        {"transform": apply_fog},
        {"transform": apply_feature_shift},
        {"label_mapping": LABEL_PERMUTATION},
    ):
        assert compute_score(reference, ShiftedImages(start=500, count=8, **shift)) > 1


def test_relabelled_sample_is_new():
    samples = ShiftedImages(count=2)
    reference = create_reference(samples)
    assert not reference.compute_new_sample_mask(samples).any()
    samples.targets[3] = 0
    assert np.flatnonzero(reference.compute_new_sample_mask(samples)).tolist() == [3]


def test_stored_array_names_are_stable():
    content = create_reference(ShiftedImages(count=2)).to_bytes()
    assert unpack_arrays(content).keys() == {"head", "marks", "counts", "means"}
