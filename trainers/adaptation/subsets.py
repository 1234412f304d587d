"""Sample subsets for adaptation: folds, subsampling, and feature extraction."""

from dataclasses import dataclass

import numpy as np

from opl.trainers.core.model import Array, Trunk
from opl.trainers.core.resumable import Resumable
from opl.trainers.data.samples import Samples, group_rows_by_label
from opl.trainers.engines.interface import Engine
from opl.trainers.inference import iter_feature_batches

FOLD_COUNT = 5
_VALIDATION_FOLD = FOLD_COUNT - 1
_MAX_DIAGNOSIS_SAMPLES = 1000  # exceeded only to give each label `FOLD_COUNT` samples


class SampleSubset:
    """The `rows` of `samples`, with only the labels that occur in them. Implements `Samples`."""

    def __init__(self, samples: Samples, rows: Array) -> None:
        label_indices, targets = np.unique(samples.targets[rows], return_inverse=True)
        self.labels = tuple(samples.labels[index] for index in label_indices)
        self.targets: Array = targets
        self.keys: Array = samples.keys[rows]
        self.rows = rows
        self._samples = samples

    def read_batch(self, rows: Array) -> Array:
        return self._samples.read_batch(self.rows[rows])


@dataclass(frozen=True)
class AdaptationContext:
    """The inputs shared by all stages of one adaptation. Each subset has every label."""

    engine: Engine
    diagnosis_samples: SampleSubset
    validation_samples: SampleSubset  # the last fold of `diagnosis_samples`
    training_samples: SampleSubset  # disjoint from `validation_samples`
    memory_bytes: int
    seed: int

    @classmethod
    def from_samples(
        cls, engine: Engine, samples: Samples, memory_bytes: int, seed: int
    ) -> "AdaptationContext":
        max_per_label = max(FOLD_COUNT, _MAX_DIAGNOSIS_SAMPLES // len(samples.labels))
        groups = group_rows_by_label(samples).values()
        diagnosis_rows = np.concatenate([subsample_evenly(rows, max_per_label) for rows in groups])
        diagnosis_samples = SampleSubset(samples, diagnosis_rows)
        is_validation = assign_folds(diagnosis_samples.targets) == _VALIDATION_FOLD
        is_training = assign_folds(samples.targets) != _VALIDATION_FOLD
        is_training[diagnosis_rows[is_validation]] = False
        return cls(
            engine=engine,
            diagnosis_samples=diagnosis_samples,
            validation_samples=SampleSubset(diagnosis_samples, np.flatnonzero(is_validation)),
            training_samples=SampleSubset(samples, np.flatnonzero(is_training)),
            memory_bytes=memory_bytes,
            seed=seed,
        )


def assign_folds(targets: Array) -> Array:
    """Return the fold of each sample.

    Folds are contiguous within each label, so a burst of similar samples mostly stays in one.
    """
    folds = np.empty(len(targets), np.int64)
    for target in np.unique(targets):
        rows = np.flatnonzero(targets == target)
        folds[rows] = np.arange(len(rows)) * FOLD_COUNT // len(rows)
    return folds


def subsample_evenly(rows: Array, max_count: int) -> Array:
    """Return at most `max_count` evenly spaced elements of `rows`, in order."""
    indices = np.linspace(0, len(rows), min(max_count, len(rows)), endpoint=False, dtype=int)
    selected_rows: Array = rows[indices]
    return selected_rows


def interleave_rows(*row_groups: Array) -> Array:
    """Merge `row_groups` with each spread evenly, so that every fold has a part of each group."""
    positions = np.concatenate([np.linspace(0, 1, len(group)) for group in row_groups])
    rows: Array = np.concatenate(row_groups)[np.argsort(positions, kind="stable")]
    return rows


def extract_sample_features(engine: Engine, trunk: Trunk, samples: Samples) -> Resumable[Array]:
    extractor = engine.create_extractor(trunk)
    recipe = trunk.architecture.recipe
    rows = np.arange(len(samples.targets))
    batches: list[Array] = []
    for batch in iter_feature_batches(extractor, recipe, samples.read_batch, rows):
        yield len(batches) * recipe.inference_batch_size / len(rows)
        batches.append(batch)
    features: Array = np.concatenate(batches)
    return features
