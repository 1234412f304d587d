"""The random values that stand in for a label's samples in `private` mode.

An exact summary of few samples spans their features, and that of narrow data has more equations
than unknowns. Rows, and the column means of series, are therefore replaced by draws from normal
distributions that are fitted to clusters. Features that come from a real sample get noise.

Every draw is seeded by the node's secret and by the samples that it depends on. A repeated request
gets the same values, and any change of the samples gets independent ones.
"""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opl.protocol.schema import DataKind
from opl.trainers.core.model import Array

# Standard deviations of noise, relative to those of the label's features. The mean's is further
# divided by the root of the sample count. Each is about the most that costs half a point.
_MEAN_NOISE = 0.3
SCATTER_NOISE: dict[DataKind, float] = {
    "image": 0.5,
    "audio": 0.3,
    "text": 0.7,
    "series": 0.3,
    "rows": 0.0,  # no feature comes from a real row
}

_MIN_CLUSTER_SIZE = 8  # so that a label of 20 samples has two clusters
_COLUMN_NOISE = 0.3  # takes a draw out of the subspace that its cluster spans
_MAX_OFFSET_RATIO = 1.5  # of a cluster's largest offset to its second largest
_MAX_DRAWS_PER_SAMPLE = 16  # more would reveal a cluster's mean more exactly
_TARGET_DRAW_COUNT = 2048  # for each label
_POWER_ITERATION_COUNT = 6


def create_generator(secret: bytes, purpose: str, keys: Array) -> "np.random.Generator":
    """Return a generator that depends on the set of sample `keys`, and that no peer can predict."""
    digest = hashlib.sha256(secret + purpose.encode() + np.sort(keys).tobytes()).digest()
    return np.random.default_rng(int.from_bytes(digest, "little"))


@dataclass(frozen=True)
class SurrogateFeatures:
    """Stands in for the features of some samples of one label."""

    sample_count: int
    mean: Array
    offsets: Array  # their outer products add up to the scatter of `sample_count` samples

    @classmethod
    def from_features(
        cls, features: Array, kind: DataKind, rng: "np.random.Generator"
    ) -> "SurrogateFeatures":
        """Add noise to `features`, of shape (draws, samples, width), which are overwritten."""
        draw_count, sample_count, width = features.shape
        mean = features.mean(axis=(0, 1))
        features -= mean
        if SCATTER_NOISE[kind]:
            deviations = features.std(axis=(0, 1))
            mean = add_mean_noise(mean, deviations, sample_count, rng)
            # All draws of a sample get the same noise, which would otherwise average out.
            noise = rng.standard_normal((sample_count, width), np.float32)
            features += SCATTER_NOISE[kind] * deviations * (noise - noise.mean(axis=0))
        features /= np.float32(math.sqrt(draw_count))
        return cls(sample_count, mean, features.reshape(-1, width))


def add_mean_noise(
    mean: Array, deviations: Array, sample_count: int, rng: "np.random.Generator"
) -> Array:
    """Return `mean` with noise that hides one sample in the difference of two such means."""
    noise = rng.standard_normal(len(mean), np.float32)
    noisy_mean: Array = mean + _MEAN_NOISE / math.sqrt(sample_count) * deviations * noise
    return noisy_mean


def draw_surrogate_rows(rows: Array, keys: Array, secret: bytes) -> Array:
    """Return (draws, samples, columns): for each of `rows`, draws from its cluster's distribution.

    `keys` identify the rows, and are sorted.
    """
    rows = rows.astype(np.float64)
    sample_count, column_count = rows.shape
    draw_count = min(_MAX_DRAWS_PER_SAMPLE, math.ceil(_TARGET_DRAW_COUNT / sample_count))
    scales = np.where((deviations := rows.std(axis=0)) > 0, deviations, 1)
    points = (rows - rows.mean(axis=0)) / scales
    draws = np.empty((draw_count, *rows.shape))
    for indices in _iter_clusters(points, np.arange(sample_count)):
        cluster = _clip_outlier(points[indices])
        mean, size = cluster.mean(axis=0), len(indices)
        rng = create_generator(secret, "cluster", keys[indices])
        normals = rng.standard_normal((draw_count, size, size + column_count))
        mixtures = normals[..., :size] @ (cluster - mean) * math.sqrt((1 - _COLUMN_NOISE**2) / size)
        noise = _COLUMN_NOISE * cluster.std(axis=0) * normals[..., size:]
        draws[:, indices] = mean + mixtures + noise
    limit = np.finfo(np.float32).max
    return np.asarray((draws * scales + rows.mean(axis=0)).clip(-limit, limit), np.float32)


def _iter_clusters(points: Array, indices: Array) -> Iterator[Array]:
    """Divide `indices` along the principal axis of their `points`, until the parts are small."""
    size = len(indices)
    if size < 2 * _MIN_CLUSTER_SIZE:
        yield np.sort(indices)
        return
    offsets = points[indices] - points[indices].mean(axis=0)
    positions = offsets @ offsets[np.square(offsets).sum(axis=1).argmax()]
    for _ in range(_POWER_ITERATION_COUNT):
        positions = offsets @ (positions @ offsets) / (np.abs(positions).max() or 1)
    order = np.argsort(positions, kind="stable")
    min_size = max(_MIN_CLUSTER_SIZE, size // 8)  # bounds the depth
    sizes = np.arange(min_size, size - min_size + 1)
    variances_between = np.cumsum(positions[order])[sizes - 1] ** 2 / (sizes * (size - sizes))
    for part in np.split(order, [sizes[variances_between.argmax()]]):
        yield from _iter_clusters(points, indices[part])


def _clip_outlier(points: Array) -> Array:
    """Move the most remote of `points` towards the others, or it would dominate their draws."""
    centre = np.median(points, axis=0)
    distances = np.linalg.norm(points - centre, axis=1)
    max_distance = _MAX_OFFSET_RATIO * np.sort(distances)[-2]
    factors = np.minimum(1, max_distance / distances.clip(1e-30))
    clipped: Array = centre + (points - centre) * factors[:, None]
    return clipped
