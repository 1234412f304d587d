"""Converting a context's drawn samples to a summary, which later heads include at no extra cost."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from opl.protocol.schema import DataKind
from opl.trainers.core.model import Array
from opl.trainers.core.summary import Summary, get_variance_view
from opl.trainers.core.symmetric_matrix import solve_symmetric
from opl.trainers.enrichment.directory import ClusterDirectory
from opl.trainers.enrichment.wire import SampleRequest

EFFECTIVE_SAMPLE_COUNT = 200  # the weight of one context in real samples, per label
DRAWN_COVARIANCE_FRACTION = 0.5  # the rest is the directory's covariance, which reduces the noise

# As a fraction of the mean variance, so that no low-variance direction dominates a distance.
_COVARIANCE_RIDGE = 0.1
# Windows from one segment of a time series overlap, so they are not independent samples.
_WINDOWS_PER_INDEPENDENT_SAMPLE = 5


@dataclass(frozen=True)
class EnrichedContext:
    """A context's request, the samples that the server drew for it, and its label means."""

    directory: ClusterDirectory
    request: SampleRequest
    drawn_samples: Array  # from `parse_draw`
    means: Array  # (requested labels, width), from `compute_shrinkage_means`

    def to_summary(self, drawn_fraction: float = DRAWN_COVARIANCE_FRACTION) -> Summary:
        """Return a summary with `drawn_fraction` of its covariance from the drawn samples."""
        directory, request, draw = self.directory, self.request, self.drawn_samples
        pool_means = _compute_pool_means(directory, request)
        centres = directory.centres[request.label_indices] - pool_means[:, None]
        codes = draw["code"].reshape(draw.size, -1)
        samples = np.take_along_axis(centres, draw["cluster"][..., None], axis=1)
        samples += directory.decode_offsets(codes).reshape(samples.shape)
        importance = draw["weight"].astype(np.float32)
        importance /= importance.sum(axis=1, keepdims=True)

        # Each term adds weighted outer products to the directory's covariance. The last removes
        # the part that the samples replace, which is only along the axes that their codes cover.
        label_count = len(request.label_indices)
        coded_axes = slice(codes.shape[1])
        terms = (
            (samples, drawn_fraction * importance / label_count),
            (centres, (1 - drawn_fraction) * request.weights / label_count),
            (
                directory.axes[coded_axes],
                -drawn_fraction * np.square(directory.deviations[coded_axes]),
            ),
        )
        offsets = np.concatenate([vectors[weights != 0] for vectors, weights in terms])
        offset_weights = np.concatenate([weights[weights != 0] for _, weights in terms])
        weighted_offsets = offsets * offset_weights[:, None]
        covariance = directory.offset_summary.compute_covariance()
        if covariance.ndim == 1:
            covariance += (weighted_offsets * offsets).sum(axis=0)
        else:
            covariance += weighted_offsets.T @ offsets
        variances = get_variance_view(covariance)
        variances.clip(0, out=variances)

        counts = {directory.labels[row]: EFFECTIVE_SAMPLE_COUNT for row in request.label_indices}
        return Summary.from_covariance(counts, self.means, covariance)


def compute_shrinkage_means(
    directory: ClusterDirectory,
    request: SampleRequest,
    features: Mapping[str, Array],
    kind: DataKind,
) -> Array:
    """Return the pool's label means, moved towards those of the node's `features`.

    They move by the part of the gap that sampling noise does not explain, so a pool with nothing
    like the context contributes only its covariance. This is James-Stein shrinkage, applied once
    to the gap that all labels share and once to the remaining gap of each label.
    """
    groups = [features[directory.labels[row]] for row in request.label_indices]
    label_count = len(groups)
    means = _compute_pool_means(directory, request)
    gaps = np.stack([group.mean(axis=0) for group in groups]) - means
    shared_gap = gaps.mean(axis=0, keepdims=True)
    label_gaps = gaps - shared_gap
    residuals = np.concatenate([group - group.mean(axis=0) for group in groups])

    # One call for all three, because each call solves a linear system.
    squared_norms = _compute_squared_mahalanobis_norms(
        directory, np.concatenate([shared_gap, label_gaps, residuals])
    )
    shared_sum, label_sum, residual_sum = map(np.sum, np.split(squared_norms, [1, 1 + label_count]))
    variance = residual_sum / max(1, len(residuals) - label_count)
    if kind == "series":
        scaled_axes = directory.axes * directory.deviations[:, None]
        pool_variance = _compute_squared_mahalanobis_norms(directory, scaled_axes).sum()
        variance = _WINDOWS_PER_INDEPENDENT_SAMPLE * max(variance, pool_variance)
    variance_of_mean = variance * sum(1 / len(group) for group in groups) / label_count

    for gap, observed, expected in (
        (shared_gap, shared_sum, variance_of_mean / label_count),
        (label_gaps, label_sum, variance_of_mean * (label_count - 1)),
    ):
        if observed > expected:
            means += (1 - expected / observed) * gap
    return means


def _compute_pool_means(directory: ClusterDirectory, request: SampleRequest) -> Array:
    centres = directory.centres[request.label_indices]
    means: Array = np.einsum("lc,lcw->lw", request.weights, centres)
    return means


def _compute_squared_mahalanobis_norms(directory: ClusterDirectory, offsets: Array) -> Array:
    """Measure each row of `offsets` under the pool's regularised within-cluster covariance."""
    covariance = directory.offset_summary.compute_covariance()
    get_variance_view(covariance)[:] += _COVARIANCE_RIDGE * directory.radius**2 / directory.width
    if covariance.ndim == 1:
        return np.asarray((np.square(offsets) / covariance).sum(axis=1))
    return np.asarray((offsets * solve_symmetric(offsets, covariance)).sum(axis=1))
