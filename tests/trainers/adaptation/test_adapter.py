"""Labelled and unlabelled adaptation, on images with a known shift."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opl.protocol.errors import OplError
from opl.trainers.adaptation.adapter import AdaptationOptions, adapt_model
from opl.trainers.adaptation.diagnosis import find_label_permutation
from opl.trainers.adaptation.head_correction import refit_head
from opl.trainers.adaptation.normalisation import recompute_batch_norm_statistics
from opl.trainers.adaptation.subsets import AdaptationContext, SampleSubset
from opl.trainers.adaptation.unlabelled import adapt_unlabelled
from opl.trainers.core.resumable import run_to_completion
from opl.trainers.core.summary import SummaryAccumulator
from opl.trainers.core.weight_vector import UpdateLayout
from tests.distribution_shifts import (
    ENGINE,
    LABEL_PERMUTATION,
    LABELS,
    ShiftedImages,
    apply_feature_shift,
    apply_fog,
    extract_features,
    find_changed_weights,
    get_trained_model,
    measure_accuracy,
)

BLOCK_FOR_SHIFT = {"input": "block1", "feature": "block3"}


def run_adaptation(model, samples, **options):
    return run_to_completion(adapt_model(ENGINE, model, samples, AdaptationOptions(**options)))


def run_unlabelled_adaptation(model, samples):
    return run_to_completion(adapt_unlabelled(ENGINE, model, samples.images, 0))


def attach_label_centres(model):
    """Add the mean features of each label, which every head that opl trains has."""
    accumulator = SummaryAccumulator(model.trunk.architecture.width)
    for label in LABELS:
        accumulator.add_samples(label, extract_features(model, ShiftedImages([label], 0, 20)))
    return replace(model, head=accumulator.build_summary().attach_bounds(model.head))


def get_statistic_names(model):
    return {name for pair in model.trunk.architecture.statistics for name in pair}


def create_haze_transform(opacity):
    return lambda images, label: np.uint8(images * (1 - opacity) + 200 * opacity)


def apply_input_and_feature_shift(images, label):
    if label in ("coat", "dress"):
        images = apply_feature_shift(images, label)
    return apply_fog(images, label)


@pytest.mark.parametrize(
    ("batch_norm", "shift", "expected_shifts"),
    [
        (True, {"transform": apply_fog}, ("input",)),
        (False, {"transform": apply_fog}, ("input",)),
        (True, {"transform": apply_feature_shift}, ("feature",)),
        (False, {"transform": apply_feature_shift}, ("feature",)),
        (True, {"label_mapping": LABEL_PERMUTATION}, ("output",)),
        (True, {"transform": apply_fog, "label_mapping": LABEL_PERMUTATION}, ("input", "output")),
        (True, {"transform": apply_input_and_feature_shift}, ("input", "feature")),
    ],
)
def test_shift_is_classified_and_only_matching_weights_change(batch_norm, shift, expected_shifts):
    model = get_trained_model(batch_norm)
    adapted, outcome = run_adaptation(model, ShiftedImages(**shift))
    assert outcome.shifts == expected_shifts
    assert len(outcome.reasons) == len(expected_shifts)
    assert measure_accuracy(model, **shift) < 0.6
    assert measure_accuracy(adapted, **shift) > 0.78
    assert outcome.accuracy_after > outcome.accuracy_before
    assert set(outcome.blocks) <= {BLOCK_FOR_SHIFT.get(name) for name in expected_shifts}
    allowed_weights = set(UpdateLayout(model, outcome.blocks).shapes)
    if "input" in expected_shifts:
        allowed_weights |= get_statistic_names(model)
    assert find_changed_weights(model, adapted) <= allowed_weights


@pytest.mark.parametrize("batch_norm", [True, False])
@pytest.mark.parametrize("labels", [LABELS, ("coat", "trouser"), ("pullover", "coat", "dress")])
def test_model_is_unchanged_without_shift(batch_norm, labels):
    model = attach_label_centres(get_trained_model(batch_norm))
    for start, count in ((400, 50), (500, 50), (560, 20)):
        adapted, outcome = run_adaptation(model, ShiftedImages(labels, start, count))
        assert not outcome.changed
        assert outcome.reasons[0].startswith("no shift")
        assert outcome.judged == count * len(labels)
        assert not find_changed_weights(get_trained_model(batch_norm), adapted)


def test_mean_feature_shift_replaces_significance_test_for_few_samples():
    model = get_trained_model(batch_norm=False)
    haze = create_haze_transform(0.4)
    samples = ShiftedImages(count=10, transform=haze)
    _, outcome = run_adaptation(model, samples)
    assert not outcome.changed

    adapted, outcome = run_adaptation(attach_label_centres(model), samples)
    assert "input" in outcome.shifts
    accuracy_before = measure_accuracy(model, transform=haze)
    assert measure_accuracy(adapted, transform=haze) > accuracy_before + 0.05


def test_uncorrectable_shift_is_reported_as_changed_data():
    model = attach_label_centres(get_trained_model(batch_norm=False))
    samples = ShiftedImages(count=10, transform=create_haze_transform(0.2))
    _, outcome = run_adaptation(model, samples)
    assert not outcome.changed
    assert "data has changed" in outcome.reasons[0]

    _, outcome = run_adaptation(get_trained_model(), ShiftedImages(), drift_detected=True)
    assert "data has changed" in outcome.reasons[0]


def test_label_imbalance_is_not_a_shift():
    samples = ShiftedImages(count=150)
    rows = np.flatnonzero((samples.targets == 0) | (samples.keys % 15 == 0))
    _, outcome = run_adaptation(get_trained_model(), SampleSubset(samples, rows))
    assert not outcome.changed


def test_label_permutation_is_corrected_exactly_without_training():
    model = get_trained_model()
    adapted, outcome = run_adaptation(model, ShiftedImages(label_mapping=LABEL_PERMUTATION))
    assert outcome.relabelled == LABEL_PERMUTATION
    assert outcome.epochs == 0
    assert measure_accuracy(adapted, label_mapping=LABEL_PERMUTATION) == measure_accuracy(model)


def test_labels_without_samples_stay_in_model():
    present, absent = ("coat", "dress", "pullover"), ("t-shirt", "trouser")
    model = get_trained_model()
    adapted, outcome = run_adaptation(model, ShiftedImages(present, transform=apply_fog))
    assert outcome.changed
    assert adapted.head.labels == LABELS
    accuracy_before = measure_accuracy(model, present, transform=apply_fog)
    assert measure_accuracy(adapted, present, transform=apply_fog) > accuracy_before
    assert measure_accuracy(adapted, absent, transform=apply_fog) > 0.6


def test_blocks_option_skips_diagnosis():
    model = get_trained_model()
    samples = ShiftedImages(transform=apply_feature_shift)
    adapted, outcome = run_adaptation(model, samples, blocks=("block2",), learning_rate=0.01)
    assert outcome.trained
    assert not outcome.shifts
    assert find_changed_weights(model, adapted) == set(UpdateLayout(model, ("block2",)).shapes)


def test_only_candidate_blocks_change():
    model = get_trained_model()
    samples = ShiftedImages(transform=apply_fog)
    adapted, outcome = run_adaptation(model, samples, candidate_blocks=("block3",))
    assert outcome.changed
    assert find_changed_weights(model, adapted) <= set(UpdateLayout(model, ("block3",)).shapes)


def test_unknown_block_is_rejected():
    with pytest.raises(OplError, match="no block stem"):
        run_adaptation(get_trained_model(), ShiftedImages(), blocks=("stem",))


def test_excessive_learning_rate_does_not_reduce_accuracy():
    model = get_trained_model()
    blocks = ("block1", "block2", "block3")
    adapted, _ = run_adaptation(model, ShiftedImages(), blocks=blocks, learning_rate=10)
    assert measure_accuracy(adapted) > measure_accuracy(model) - 0.02


def test_sample_shortage_is_reported():
    unknown_labels = {label: label.upper() for label in LABELS[1:]}
    for samples in (ShiftedImages(count=7), ShiftedImages(label_mapping=unknown_labels)):
        adapted, outcome = run_adaptation(get_trained_model(), samples)
        assert adapted is get_trained_model()
        assert "adaptation needs 40 samples" in outcome.reasons[0]
    assert outcome.reasons[0].endswith(f"got 50 usable samples, all of the label {LABELS[0]}")


def test_identical_samples_give_finite_weights():
    samples = ShiftedImages(transform=lambda images, label: np.zeros_like(images))
    adapted, _ = run_adaptation(get_trained_model(), samples)
    assert all(np.isfinite(value).all() for value in adapted.weights.values())


def test_unlabelled_adaptation_changes_only_statistics():
    model = attach_label_centres(get_trained_model())
    adapted, outcome = run_unlabelled_adaptation(model, ShiftedImages(transform=apply_fog))
    assert outcome.shifts == ("input",)
    accuracy_before = measure_accuracy(model, transform=apply_fog)
    assert measure_accuracy(adapted, transform=apply_fog) > accuracy_before + 0.15
    assert find_changed_weights(model, adapted) == get_statistic_names(model)


def test_unlabelled_adaptation_ignores_label_imbalance():
    model = attach_label_centres(get_trained_model())
    adapted, _ = run_unlabelled_adaptation(model, ShiftedImages(["trouser"]))
    assert adapted is model


def test_unlabelled_adaptation_needs_batch_norm():
    model = get_trained_model(batch_norm=False)
    adapted, _ = run_unlabelled_adaptation(model, ShiftedImages(transform=apply_fog))
    assert adapted is model


def test_unlabelled_adaptation_keeps_statistics_that_head_depends_on():
    # As in a pretrained trunk, the statistics come from other data than the head.
    model = get_trained_model()
    blocks = model.trunk.architecture.block_names
    read_batch = ShiftedImages(transform=apply_fog).read_batch
    rows = np.random.default_rng(0).permutation(250)
    model = run_to_completion(recompute_batch_norm_statistics(model, blocks, read_batch, rows))
    samples = ShiftedImages(start=0, count=200)
    refit = refit_head(model.head, extract_features(model, samples), samples.targets)
    model = replace(model, head=refit.final_head)

    adapted_without_centres, _ = run_unlabelled_adaptation(model, ShiftedImages())
    assert measure_accuracy(adapted_without_centres) < measure_accuracy(model) - 0.2

    model = attach_label_centres(model)
    adapted, outcome = run_unlabelled_adaptation(model, ShiftedImages())
    assert adapted is model
    assert "detecting a shift needs labels" in outcome.reasons[0]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(2, 12).flatmap(lambda label_count: st.permutations(range(label_count))))
def test_any_label_permutation_is_found(permutation):
    label_count = len(permutation)
    targets = np.repeat(range(label_count), 30)
    noise = np.random.default_rng(0).normal(0, 0.3, (len(targets), label_count))
    logits = np.eye(label_count)[permutation][targets] + noise
    assert find_label_permutation(logits, targets).tolist() == permutation


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.integers(5, 600), min_size=5, max_size=5))
def test_training_and_validation_samples_are_disjoint_and_have_every_label(label_counts):
    samples = ShiftedImages(start=0, count=600)
    rows = np.flatnonzero(samples.keys % 600 < np.array(label_counts)[samples.targets])
    context = AdaptationContext.from_samples(ENGINE, SampleSubset(samples, rows), 0, 0)
    assert context.training_samples.labels == context.validation_samples.labels == LABELS
    assert not set(context.training_samples.keys) & set(context.validation_samples.keys)
