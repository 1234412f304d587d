"""Partitions a data set into a server's pool and the five contexts that a device sees in order."""

from dataclasses import dataclass

import numpy as np

from benchmarks.enrichment_data import CORRUPTIONS, NOISE_SPECTRA, DatasetFeatures
from opl.trainers.core.model import Array

CONTEXT_COUNT = 5
_SHOT_COUNT = 5  # the device's training samples of each label in each context
_TUNING_IMAGE_COUNT = 800
_TUNING_TAKE_COUNT = 20


@dataclass(frozen=True)
class ContextRows:
    """The row indices of one context in a `DatasetFeatures`."""

    train_rows: Array
    test_rows: Array


@dataclass(frozen=True)
class ContextSequence:
    """The rows of the server's pool, and the device's contexts in order."""

    pool_rows: Array
    contexts: list[ContextRows]


def partition_contexts(
    kind: str, dataset: DatasetFeatures, seed: int, *, has_new_labels: bool, is_tuning: bool
) -> ContextSequence:
    """Draw a sequence of contexts.

    With `has_new_labels` each label occurs in one context, and otherwise in all. With `is_tuning`
    the test samples are disjoint from those of the reported results.
    """
    rng = np.random.default_rng([seed, is_tuning])
    pool_mask, train_masks, test_masks = _SPLITTERS[kind](dataset, rng, is_tuning)
    labels = rng.permutation(np.unique(dataset.labels))
    if has_new_labels:
        labels_by_context = np.array_split(labels, CONTEXT_COUNT)
    else:
        labels_by_context = [labels] * CONTEXT_COUNT

    train_rows_by_context = [
        np.concatenate(
            [_draw_shots(kind, mask & (dataset.labels == label), rng) for label in context_labels]
        )
        for mask, context_labels in zip(train_masks, labels_by_context, strict=True)
    ]
    is_unseen = ~_compute_seen_mask(kind, dataset, np.concatenate(train_rows_by_context))
    test_rows_by_context = [
        np.flatnonzero(mask & is_unseen & np.isin(dataset.labels, context_labels))
        for mask, context_labels in zip(test_masks, labels_by_context, strict=True)
    ]
    contexts = list(map(ContextRows, train_rows_by_context, test_rows_by_context))
    return ContextSequence(np.flatnonzero(pool_mask), contexts)


def _draw_shots(kind, candidate_mask, rng):
    rows = np.flatnonzero(candidate_mask)
    if kind == "series":  # a device records consecutive windows
        start = rng.integers(len(rows) - _SHOT_COUNT + 1)
        return rows[start : start + _SHOT_COUNT]
    return rng.choice(rows, _SHOT_COUNT, replace=False)


def _compute_seen_mask(kind, dataset, train_rows):
    """Return which rows have the same original sample as one of `train_rows`, or overlap one."""
    _, group_indices = np.unique(dataset.groups, return_inverse=True)
    _, label_indices = np.unique(dataset.labels, return_inverse=True)
    # One original sample has the same ID in every condition.
    original_ids = (100 * group_indices + label_indices) * 100_000 + dataset.source_indices
    offsets = (-1, 0, 1) if kind == "series" else (0,)
    return np.isin(original_ids, [original_ids[train_rows] + offset for offset in offsets])


def _split_by_corruption(dataset, rng, is_tuning):
    is_tuning_image = dataset.source_indices < _TUNING_IMAGE_COUNT
    device_mask = (dataset.groups == "test") & (is_tuning_image == is_tuning)
    corruptions = rng.choice(list(CORRUPTIONS), CONTEXT_COUNT, replace=False)
    masks = [device_mask & (dataset.conditions == corruption) for corruption in corruptions]
    return dataset.groups == "train", masks, masks


def _split_by_subject(dataset, rng, is_tuning):
    subjects = np.unique(dataset.groups)
    candidates = subjects[(subjects % 3 == 0) == is_tuning]
    device_subjects = rng.choice(candidates, CONTEXT_COUNT, replace=False)
    other_subjects = np.setdiff1d(subjects, device_subjects)
    pool_subjects = rng.choice(other_subjects, len(subjects) // 2, replace=False)
    masks = [dataset.groups == subject for subject in device_subjects]
    return np.isin(dataset.groups, pool_subjects), masks, masks


def _split_by_speaker_and_noise(dataset, rng, is_tuning):
    pool_speakers, device_speakers = np.split(rng.permutation(np.unique(dataset.groups)), 2)
    noises = rng.permutation(list(NOISE_SPECTRA))
    device_mask = (dataset.source_indices < _TUNING_TAKE_COUNT) == is_tuning
    masks = [
        device_mask & (dataset.groups == speaker) & (dataset.conditions == noise)
        for speaker, noise in zip(np.resize(device_speakers, CONTEXT_COUNT), noises, strict=True)
    ]
    return np.isin(dataset.groups, pool_speakers), masks, masks


def _split_by_language(dataset, rng, is_tuning):
    train_split, test_split = ("test", "dev") if is_tuning else ("dev", "test")
    languages = rng.choice(np.unique(dataset.conditions), CONTEXT_COUNT, replace=False)
    masks = [dataset.conditions == language for language in languages]
    train_masks = [mask & (dataset.groups == train_split) for mask in masks]
    test_masks = [mask & (dataset.groups == test_split) for mask in masks]
    return dataset.groups == "train", train_masks, test_masks


# Each returns the pool's row mask, and the masks of each context's training and test candidates.
_SPLITTERS = {
    "image": _split_by_corruption,
    "series": _split_by_subject,
    "audio": _split_by_speaker_and_noise,
    "text": _split_by_language,
}
