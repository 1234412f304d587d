"""Finds the samples whose label the other samples contradict."""

import numpy as np

from opl.trainers.core.model import Array
from opl.trainers.core.resumable import Resumable
from opl.trainers.data.samples import Samples
from opl.trainers.features import FeatureSource
from opl.trainers.review.result_types import LikelyMislabel

_MAX_SAMPLE_COUNT = 10_000  # of more, those with the smallest keys are examined
_MAX_WIDTH = 512  # wider features are projected
_CHUNK_SIZE = 256
_MIN_LABEL_SAMPLE_COUNT = 3  # with fewer, a label is unknown once one of them is left out
_MIN_MARGIN = 0.1
_MAX_RESULT_COUNT = 200


def find_mislabels(samples: Samples, source: FeatureSource) -> Resumable[list[LikelyMislabel]]:
    """Return the samples that look like another label, the clearest first."""
    if len(samples.labels) < 2:
        return []
    rows = np.sort(np.argsort(samples.keys)[:_MAX_SAMPLE_COUNT])
    width = source.trunk.architecture.width
    # A count sketch, since a dense projection of a wide grid would take too much memory.
    rng = np.random.default_rng(0)
    signs = rng.choice(np.array([-1, 1], np.float32), width)
    bucket_starts = np.linspace(0, width, min(width, _MAX_WIDTH), endpoint=False).astype(int)
    chunks = []
    for start in range(0, len(rows), _CHUNK_SIZE):
        chunk_rows = rows[start : start + _CHUNK_SIZE]
        features = yield from source.get_features(samples, chunk_rows, start / len(rows))
        chunks.append(np.add.reduceat(features * signs, bucket_starts, axis=1))
    targets = samples.targets[rows]
    return [
        LikelyMislabel(
            int(samples.keys[rows[index]]), samples.labels[targets[index]], samples.labels[other]
        )
        for index, other in rank_contradictions(np.concatenate(chunks), targets)
    ]


def rank_contradictions(features: Array, targets: Array) -> list[tuple[int, int]]:
    """Return the index and the likelier target of each contradicted sample, the clearest first.

    Each sample is scored by a ridge regression on all the others, which has a closed form. The
    served head would not do, since with few samples it fits every label that it was given.
    """
    counts = np.bincount(targets)
    weights = len(targets) / (np.count_nonzero(counts) * counts[targets])  # each label counts alike
    centred = features - features.mean(axis=0)
    centred /= np.sqrt(np.square(centred).sum(axis=1).mean()) or 1
    inputs = np.pad(centred, ((0, 0), (0, 1)), constant_values=1)
    weighted = inputs * weights[:, None].astype(np.float32)
    inverse = np.linalg.inv((weighted.T @ inputs).astype(float) + np.eye(inputs.shape[1]))
    label_sums = np.zeros((len(counts), inputs.shape[1]))
    np.add.at(label_sums, targets, weighted)
    coefficients = inverse @ label_sums.T
    margins, other_targets = np.empty(len(targets)), np.empty(len(targets), int)
    for start in range(0, len(targets), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        leverages = ((weighted[chunk] @ inverse) * inputs[chunk]).sum(axis=1)
        scores = inputs[chunk] @ coefficients
        own_cells = np.arange(len(scores)), targets[chunk]
        own_scores = scores[own_cells] - leverages
        scores[own_cells] = -np.inf
        other_targets[chunk] = scores.argmax(axis=1)
        margins[chunk] = (scores.max(axis=1) - own_scores) / (1 - leverages)
    margins[counts[targets] < _MIN_LABEL_SAMPLE_COUNT] = 0
    indices = np.argsort(-margins)[:_MAX_RESULT_COUNT].tolist()
    return [(index, int(other_targets[index])) for index in indices if margins[index] > _MIN_MARGIN]
