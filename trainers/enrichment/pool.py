"""The server's encoded pool: building it, and drawing samples from it with minimal variance."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opl.trainers.core.model import Array
from opl.trainers.core.resumable import Resumable
from opl.trainers.core.serialization import pack_arrays, unpack_arrays
from opl.trainers.core.summary import SummaryAccumulator
from opl.trainers.enrichment.directory import (
    CLUSTERS_PER_LABEL,
    MAX_AXES,
    OFFSETS_LABEL,
    QUANTISATION_STEPS,
    ClusterDirectory,
    compute_pairwise_distances,
)
from opl.trainers.enrichment.wire import SAMPLES_PER_LABEL, SampleRequest, allocate_draw

_DISTANCE_AXIS_COUNT = 32  # approximate distances suffice: they only set the sampling probabilities
# Each sample is drawn from this many candidates, so the cost does not grow with the pool.
_CANDIDATE_COUNT = 4
# As a fraction of the radius. It bounds the importance weight of a sample at its cluster centre.
_MIN_RELATIVE_DISTANCE = 0.05

_MIN_MEAN_CLUSTER_SIZE = 10
_MAX_CHUNK_VALUES = 1 << 21  # also limits the samples on which k-means runs for one label
_K_MEANS_ITERATIONS = 12
_MIN_RELATIVE_DEVIATION = 1e-3  # of the largest deviation, because encoding divides by it


@dataclass(frozen=True)
class EncodedPool:
    """A cluster directory, with each sample of the pool as a quantised offset from its centre."""

    directory: ClusterDirectory
    codes: Array  # int8 (samples, axes), sorted by cluster
    radii: Array  # (labels, CLUSTERS_PER_LABEL): the mean distance from each centre

    def to_bytes(self) -> bytes:
        """Serialise everything except the directory."""
        return pack_arrays({"codes": self.codes, "radii": self.radii})

    @classmethod
    def from_bytes(cls, directory: ClusterDirectory, content: bytes) -> "EncodedPool":
        arrays = unpack_arrays(content)
        return cls(directory, arrays["codes"], arrays["radii"])

    def draw_samples(self, request: SampleRequest, rng: np.random.Generator) -> Array:
        """Draw samples by importance sampling, in the layout of `allocate_draw`.

        The weighted mean of any function of them estimates its mean under `request.weights`.
        """
        label_indices, weights = request.label_indices, request.weights
        min_distance = _MIN_RELATIVE_DISTANCE * self.directory.radius
        counts = _apportion_samples(weights * (self.radii[label_indices] + min_distance))
        weights = weights * (counts > 0)
        weights_per_sample = weights / weights.sum(axis=1, keepdims=True) / np.maximum(counts, 1)

        # For each sample to draw: its cluster, as a flat index into the request and the directory.
        request_clusters = np.repeat(np.arange(counts.size), counts.ravel())
        request_rows, label_clusters = np.divmod(request_clusters, CLUSTERS_PER_LABEL)
        clusters = label_indices[request_rows] * CLUSTERS_PER_LABEL + label_clusters
        sample_count = len(clusters)

        starts = self._cluster_boundaries[clusters, None]
        ends = self._cluster_boundaries[clusters + 1, None]
        candidates = rng.integers(starts, ends, (sample_count, _CANDIDATE_COUNT))
        squares = self._compute_squared_distances(candidates, clusters, request.history_weights)
        scores = np.sqrt(squares + min_distance**2)
        cumulative_scores = scores.cumsum(axis=1)
        total_scores = cumulative_scores[:, -1]
        thresholds = rng.random((sample_count, 1)) * total_scores[:, None]
        choices = (cumulative_scores[:, :-1] < thresholds).sum(axis=1)
        selected = np.arange(sample_count), choices

        draw = allocate_draw(request, self.directory)
        records = draw.reshape(-1)
        records["cluster"] = label_clusters
        base_weights = weights_per_sample.ravel()[request_clusters]
        records["weight"] = base_weights * total_scores / _CANDIDATE_COUNT / scores[selected]
        records["code"] = self.codes[candidates[selected], : records["code"].shape[1]]
        return draw

    def _compute_squared_distances(
        self, candidates: Array, clusters: Array, history_weights: Array
    ) -> Array:
        """Sum the squared distances to the cluster centre and to the earlier contexts' centre."""
        step_sizes = self.directory.deviations[:_DISTANCE_AXIS_COUNT] / QUANTISATION_STEPS
        offsets = self.codes[candidates, :_DISTANCE_AXIS_COUNT] * step_sizes
        squares: Array = np.einsum("ijk,ijk->ij", offsets, offsets)
        if len(history_weights):
            centres = self._projected_centres
            weights = history_weights["weight"].astype(np.float32)
            history_centre = weights @ centres[history_weights["cluster"]] / weights.sum()
            offsets += (centres[clusters] - history_centre)[:, None]
            squares += np.einsum("ijk,ijk->ij", offsets, offsets)
        return squares

    @cached_property
    def _cluster_boundaries(self) -> Array:
        """The first row of each cluster in `codes`, followed by the row count."""
        return np.concatenate([[0], self.directory.sizes.astype(np.int64).cumsum()])

    @cached_property
    def _projected_centres(self) -> Array:
        directory = self.directory
        centres: Array = directory.centres @ directory.axes[:_DISTANCE_AXIS_COUNT].T
        return centres.reshape(directory.sizes.size, -1)


def _apportion_samples(weights: Array) -> Array:
    """Split `SAMPLES_PER_LABEL` in proportion to each row of `weights`, by largest remainder."""
    quotas = SAMPLES_PER_LABEL * weights.astype(float) / weights.sum(axis=1, keepdims=True)
    floors = quotas.astype(int)
    remainder_ranks = np.argsort(floors - quotas, axis=1).argsort(axis=1)
    unassigned_counts = SAMPLES_PER_LABEL - floors.sum(axis=1, keepdims=True)
    counts: Array = floors + (remainder_ranks < unassigned_counts)
    return counts


def build_encoded_pool(
    features: Array, rows: Mapping[str, Array], rng: np.random.Generator
) -> Resumable[EncodedPool]:
    """Cluster and encode `features`. `rows` maps each label to its row indices.

    `features` is read in chunks, so it may be memory-mapped.
    """
    width = features.shape[1]
    chunk_size = max(CLUSTERS_PER_LABEL, _MAX_CHUNK_VALUES // width)
    centres = np.zeros((len(rows), CLUSTERS_PER_LABEL, width), np.float32)
    sizes = np.zeros((len(rows), CLUSTERS_PER_LABEL), np.float32)
    one_hot = np.eye(CLUSTERS_PER_LABEL, dtype=np.float32)
    sorted_label_rows = []
    for label_index, label_rows in enumerate(rows.values()):
        initial_centres = _run_k_means(features[rng.permutation(label_rows)[:chunk_size]])
        chunk_assignments = []
        for chunk_rows in np.split(label_rows, range(chunk_size, len(label_rows), chunk_size)):
            chunk = features[chunk_rows]
            nearest = compute_pairwise_distances(chunk, initial_centres).argmin(axis=1)
            centres[label_index] += one_hot[nearest].T @ chunk
            chunk_assignments.append(nearest)
            yield 0.0
        assignments = np.concatenate(chunk_assignments)
        sizes[label_index] = np.bincount(assignments, minlength=CLUSTERS_PER_LABEL)
        sorted_label_rows.append(label_rows[np.argsort(assignments, kind="stable")])
    centres /= np.maximum(sizes, 1)[..., None]
    sorted_rows = np.concatenate(sorted_label_rows)
    clusters = np.repeat(np.arange(sizes.size), sizes.astype(int).ravel())

    def iter_offsets() -> Iterator[Array]:
        for start in range(0, len(sorted_rows), chunk_size):
            span = slice(start, start + chunk_size)
            yield features[sorted_rows[span]] - centres.reshape(-1, width)[clusters[span]]

    accumulator = SummaryAccumulator(width)
    for offsets in iter_offsets():
        accumulator.add_samples(OFFSETS_LABEL, offsets)
        yield 0.0
    offset_summary = accumulator.build_summary()
    axes, deviations = _compute_principal_axes(offset_summary.compute_covariance())
    directory = ClusterDirectory(tuple(rows), sizes, centres, offset_summary, axes, deviations)

    codes, distances = [], []
    for offsets in iter_offsets():
        codes.append(directory.encode_offsets(offsets))
        distances.append(np.linalg.norm(offsets, axis=1))
        yield 0.0
    distance_sums = np.bincount(clusters, np.concatenate(distances), sizes.size)
    radii = distance_sums.reshape(sizes.shape) / np.maximum(sizes, 1)
    return EncodedPool(directory, np.concatenate(codes), radii)


def _run_k_means(points: Array) -> Array:
    """Return the cluster centres of `points`, which must be in random order."""
    cluster_count = np.clip(len(points) // _MIN_MEAN_CLUSTER_SIZE, 1, CLUSTERS_PER_LABEL)
    centres = points[:cluster_count]
    for _ in range(_K_MEANS_ITERATIONS):
        nearest = compute_pairwise_distances(points, centres).argmin(axis=1)
        membership = np.eye(cluster_count, dtype=np.float32)[nearest].T
        sizes = membership.sum(axis=1, keepdims=True)
        centres = np.where(sizes > 0, membership @ points / np.maximum(sizes, 1), centres)
    return centres


def _compute_principal_axes(covariance: Array) -> tuple[Array, Array]:
    """Return the axes and their standard deviations. A 1-D `covariance` is a diagonal."""
    if covariance.ndim == 1:
        indices = np.argsort(-covariance)[:MAX_AXES]
        variances = covariance[indices]
        axes = indices[:, None] == np.arange(len(covariance))
    else:
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        variances = eigenvalues[::-1][:MAX_AXES]
        axes = eigenvectors.T[::-1][:MAX_AXES]
    deviations = np.sqrt(variances.clip(0))
    min_deviation = _MIN_RELATIVE_DEVIATION * deviations[0] + 1e-9
    return axes.astype(np.float32), deviations.clip(min_deviation)
