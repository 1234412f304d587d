"""Seeded input, feature and output shifts of the source models' training distributions."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.adapt_sources import compute_source_mask, list_subclasses_by_class
from benchmarks.datasets import load_splits
from benchmarks.enrichment_data import CORRUPTIONS, apply_corruption
from opl.trainers.core.model import Array

TARGET_SAMPLE_COUNT = 400  # labelled samples to adapt on, including those for early stopping
TEST_SAMPLE_COUNT = 2000


@dataclass(frozen=True)
class InMemorySamples:
    """An implementation of `Samples` whose inputs are already decoded."""

    labels: tuple[str, ...]
    inputs: Array
    targets: Array

    @property
    def keys(self) -> Array:
        return np.arange(len(self.inputs))

    def read_batch(self, rows: Array) -> Array:
        return self.inputs[rows]


@dataclass(frozen=True)
class ShiftedDataset:
    """Samples of one shifted distribution: `target` to adapt on, and `test` to evaluate on."""

    source_name: str  # the data set of the source model
    description: str
    target: InMemorySamples
    test: InMemorySamples


def generate_shift(
    data_directory: Path, kinds: str, seed: int, test_count: int = TEST_SAMPLE_COUNT
) -> ShiftedDataset:
    """Generate a shift. `kinds` is "none", or any of input, feature and output joined by "+"."""
    rng = np.random.default_rng([seed, *kinds.encode()])
    source_name = "living10" if "feature" in kinds else "cifar10"
    unseen = _load_unseen_samples(data_directory, source_name)
    labels = tuple(unseen["classes"].tolist())
    descriptions = []

    rows = rng.permutation(len(unseen["y"]))
    if "feature" in kinds:
        selected = [rng.choice(subclasses) for subclasses in list_subclasses_by_class(unseen)]
        rows = rows[np.isin(unseen["fine"][rows], selected)]
        descriptions.append("unseen subclasses")
    rows = rows[: TARGET_SAMPLE_COUNT + test_count]
    inputs = unseen["x"][rows]
    targets = unseen["y"][rows]

    if "input" in kinds:
        corruption_name, corruption = list(CORRUPTIONS.items())[seed % len(CORRUPTIONS)]
        inputs = np.stack([apply_corruption(image, corruption, rng) for image in inputs])
        descriptions.append(corruption_name)
    if "output" in kinds:
        targets, description = _permute_labels(targets, len(labels), seed, rng)
        descriptions.append(description)

    return ShiftedDataset(
        source_name,
        ", ".join(descriptions),
        target=InMemorySamples(labels, inputs[:TARGET_SAMPLE_COUNT], targets[:TARGET_SAMPLE_COUNT]),
        test=InMemorySamples(labels, inputs[TARGET_SAMPLE_COUNT:], targets[TARGET_SAMPLE_COUNT:]),
    )


def _permute_labels(
    targets: Array, label_count: int, seed: int, rng: np.random.Generator
) -> tuple[Array, str]:
    """Return the permuted `targets` and a description of the permutation.

    Every tenth seed gives the published label flip. Each seed after it exchanges one label fewer.
    """
    variant_index = seed % 10
    if variant_index == 0:
        return label_count - 1 - targets, "y becomes 9 - y"
    exchanged = rng.permutation(label_count)[: label_count + 1 - variant_index]
    mapping = np.arange(label_count)
    mapping[exchanged] = np.roll(exchanged, 1)
    return mapping[targets], f"{len(exchanged)} labels exchanged"


@cache
def _load_unseen_samples(data_directory: Path, source_name: str) -> dict[str, Array]:
    """Return the samples that the source model was not trained on.

    Test samples of the subclasses that it was trained on are excluded too.
    """
    train, test = load_splits(data_directory, source_name)
    source_mask = compute_source_mask(source_name, train)
    source_subclasses = train["fine"][source_mask] if "fine" in train else []
    test_mask = ~np.isin(test.get("fine", test["y"]), source_subclasses)
    arrays = {
        name: np.concatenate([train[name][~source_mask], test[name][test_mask]])
        for name in train.keys() & {"x", "y", "fine"}
    }
    return {**arrays, "classes": train["classes"]}
