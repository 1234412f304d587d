"""Fits `OutOfDistributionBounds` to a summary, with thresholds from additive moments.

The distance is Mahalanobis under a low-rank, regularised covariance. Its expected value on new
samples follows from the eigenvalues. How real samples deviate from that does not, so each holder
measures it by cross-validation, and adds the moments of the deviations to its summary.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import (
    LIMIT_ANOMALY,
    MAX_CELL_WIDTH,
    UNBOUNDED_LIMIT,
    Array,
    OutOfDistributionBounds,
    compute_distance_floor,
    compute_whitened_distances,
    whiten_offsets,
)

# The columns of a label's moments. A residual is a log distance minus its expected value.
_PROBE_COUNT = 0  # the cross-validated samples
_RESIDUAL_SUMS = slice(1, 4)
_SQUARED_RESIDUAL_SUMS = slice(4, 7)
_VARIANCE_SUMS = slice(7, 10)  # of the expected distance to the power 0, 1 and 2
MOMENT_COUNT = 10

_FOLD_COUNT = 4
_MAX_PROBE_COUNT = 256
_MAX_PROBE_VALUES = 1 << 22  # in the features of all probes
_MAX_RESIDUAL = 20.0
_MAX_VARIANCE_SUM = 1e100  # the product of two fits a float64
_MIN_FOLD_ROW_COUNT = 2  # for each label, which limits the labels that have probes

_WIDE_AXIS_COUNT = 64  # more detect no more
_MIN_RELATIVE_RIDGE = 1e-5  # of the largest eigenvalue; covers the rounding of float16 axes

_POOLED_WEIGHT = 5  # in samples, of all labels' residuals in the estimate for one label
_MIN_TIGHTENING_PROBE_COUNT = 20  # fewer samples may be one burst, so they can only widen a limit
_MIN_DEGREES_OF_FREEDOM = 9
# A holder's own axes fit its samples better than the pooled ones do.
_MIN_VARIANCE_RATIO = 0.9
# Standard deviations of a log distance.
_MIN_DEVIATION = 0.05
_DEFAULT_DEVIATION = 0.5  # without moments; photos, sounds and series have less
_UNMEASURED_DEVIATION = 10.0  # with too few samples; no plausible input then exceeds the limit
# With several labels the relative distance decides. These further standard deviations keep the
# other two from adding many false alarms.
_EXTRA_MARGINS = np.array([1.0, 0.0, 0.7])

# Measured on photos, for the direction from a label's centre to the mean of all centres.
_HALF_SLOPE_SAMPLE_COUNT = 50  # with fewer samples the direction is mostly noise
_MAX_SLOPE_GAIN = 0.5  # the growth of the log distance along the whole way
_OWN_DIRECTION_SPREAD = 1.5  # the label's standard deviation, relative to the pooled one
_SLOPE_CORRELATION = 0.45  # between the position and the relative distance


@dataclass(frozen=True)
class DistanceMetric:
    """The `axes` of `compute_whitened_distances`, and the distances that new samples will have."""

    axes: Array
    total_variance: float
    expected_distance: float  # squared, from an exactly known mean

    @classmethod
    def from_covariance(cls, covariance: Array, row_count: int) -> "DistanceMetric":
        """Fit to a full or diagonal `covariance` with `row_count` degrees of freedom."""
        width = len(covariance)
        if covariance.ndim == 1:
            variance = float(covariance.sum(dtype=float))
            return cls(np.zeros((0, width), np.float16), variance, variance)
        axis_count = _select_axis_count(width)
        if axis_count == width:
            eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        else:
            basis = _find_dominant_subspace(covariance, axis_count)
            eigenvalues, rotation = np.linalg.eigh(basis.T @ (covariance @ basis))
            eigenvectors = basis @ rotation
        variance = float(np.trace(covariance, dtype=float))
        return cls._from_eigenvectors(eigenvalues, eigenvectors.T, variance, row_count)

    @classmethod
    def from_offsets(cls, offsets: Array, row_count: int) -> "DistanceMetric":
        """Fit to the covariance of `offsets`, without computing it if they are few."""
        rows = offsets / np.float32(math.sqrt(row_count))
        if len(rows) >= rows.shape[1]:
            return cls.from_covariance(rows.T @ rows, row_count)
        all_eigenvalues, coefficients = np.linalg.eigh(rows @ rows.T)
        selected = slice(-_select_axis_count(rows.shape[1]), None)
        directions = coefficients[:, selected].T @ rows
        directions /= np.linalg.norm(directions, axis=1, keepdims=True).clip(1e-30)
        variance = float(all_eigenvalues.sum(dtype=float))
        return cls._from_eigenvectors(all_eigenvalues[selected], directions, variance, row_count)

    @classmethod
    def _from_eigenvectors(
        cls, eigenvalues: Array, directions: Array, total_variance: float, row_count: int
    ) -> "DistanceMetric":
        """`eigenvalues` ascend. All other directions are weighted like the first."""
        eigenvalues = eigenvalues.clip(0).astype(float)
        # With many samples for each feature, even the smallest eigenvalues are reliable.
        ridge_fraction = min(1.0, 4 * directions.shape[1] / row_count) / row_count
        ridge = max(ridge_fraction * total_variance, _MIN_RELATIVE_RIDGE * eigenvalues[-1], 1e-30)
        base_variance = eigenvalues[0] + ridge
        weights = base_variance / (eigenvalues + ridge)
        axes = directions * np.sqrt(1 - np.sqrt(weights))[:, None]
        # Generalised cross-validation. The noise that the axes have fitted returns along them, and
        # about three times as much in the remaining directions.
        leverage = min(0.9, float((1 - weights).sum()) / row_count)
        remainder = max(0.0, total_variance - float(eigenvalues.sum()))
        fitted_distance = float(eigenvalues @ weights) + (1 + 2 * leverage) * remainder
        expected_distance = fitted_distance / (1 - leverage)
        return cls(axes.astype(np.float16), total_variance, min(expected_distance, total_variance))

    def compute_expected_log_distances(
        self,
        centres: Array,
        counts: Array,
        level_index: int | None,
        variance_ratios: Array | float = 1.0,
    ) -> Array:
        """Return (labels, 3) for `centres` that are the means of `counts` samples."""
        cell_count = centres.shape[1] // self.axes.shape[1]
        squared_norms = np.square(centres, dtype=float).sum(axis=1) / cell_count
        distances = self.expected_distance * variance_ratios * (1 + 1 / counts)
        absolute = np.log(distances + compute_distance_floor(squared_norms))
        # The variance of a centre is already a part of its squared norm.
        variances = self.total_variance * variance_ratios * (1 - 1 / counts)
        log_norms = np.log(squared_norms + variances + 1e-30)
        levels = log_norms if level_index is None else centres[:, level_index]
        return np.stack([absolute, absolute - log_norms, -levels], axis=1)


def _select_axis_count(width: int) -> int:
    return width if width <= MAX_CELL_WIDTH else _WIDE_AXIS_COUNT


def _find_dominant_subspace(covariance: Array, axis_count: int) -> Array:
    """Return an orthonormal basis, as columns, by subspace iteration (Halko et al., 2011)."""
    # A fixed pseudo-random start. numpy.random would add 2 MB to the daemon's resident memory.
    phases = np.square(np.arange(len(covariance) * axis_count, dtype=float)) * math.sqrt(2) % 1
    basis: Array = (phases - 0.5).astype(np.float32).reshape(-1, axis_count)
    for _ in range(2):
        basis, _ = np.linalg.qr(covariance @ basis)
    return basis


def select_probe_rows(rows_by_label: Mapping[str, Array], width: int) -> dict[str, Array]:
    """Return the rows to cross-validate: for each label, a run of consecutive rows for each fold.

    Consecutive samples are often near-duplicates, which must not predict each other.
    """
    budget = min(_MAX_PROBE_COUNT, _MAX_PROBE_VALUES // width)
    labels = [label for label, rows in rows_by_label.items() if len(rows) >= _FOLD_COUNT]
    labels.sort(key=lambda label: -len(rows_by_label[label]))
    del labels[budget // (_FOLD_COUNT * _MIN_FOLD_ROW_COUNT) :]
    probe_rows = {}
    for label in labels:
        run_length = budget // (_FOLD_COUNT * len(labels))
        folds = np.array_split(rows_by_label[label], _FOLD_COUNT)
        probe_rows[label] = np.concatenate([fold[:run_length] for fold in folds])
    return probe_rows


def iter_training_folds(probes: Mapping[str, Array]) -> Iterator[list[Array]]:
    """Yield for each fold a copy of each label's rows outside that fold."""
    for fold_index in range(_FOLD_COUNT if probes else 0):
        splits = (np.array_split(rows, _FOLD_COUNT) for rows in probes.values())
        yield [np.concatenate(folds[:fold_index] + folds[fold_index + 1 :]) for folds in splits]


def measure_distance_moments(
    probes: Mapping[str, Array],
    counts: Mapping[str, int],
    cell_width: int | None,
    level_index: int | None,
    surrogates: Sequence[Sequence[tuple[Array, Array]]] = (),
) -> dict[str, Array]:
    """Cross-validate the features of `select_probe_rows`, and return each label's moments.

    `counts` has all of the holder's samples. `cell_width` is that of the summary's full covariance,
    and None if it has only variances. `surrogates` replace the groups of `iter_training_folds`,
    each as a mean and offsets from it.
    """
    moments = {label: np.zeros(MOMENT_COUNT) for label in counts}
    for fold_index, training_groups in enumerate(iter_training_folds(probes)):
        test_groups = [np.array_split(rows, _FOLD_COUNT)[fold_index] for rows in probes.values()]
        training_counts = np.array([len(group) for group in training_groups])
        if surrogates:
            centres = np.stack([mean for mean, _ in surrogates[fold_index]])
            training_groups[:] = [offsets for _, offsets in surrogates[fold_index]]
        else:
            centres = np.stack([group.mean(axis=0) for group in training_groups])
            for group, centre in zip(training_groups, centres, strict=True):
                group -= centre
        offsets = np.concatenate(training_groups)
        row_count = int(training_counts.sum()) - len(centres)
        if cell_width:
            row_count *= offsets.shape[1] // cell_width
            metric = DistanceMetric.from_offsets(offsets.reshape(-1, cell_width), row_count)
        else:
            variances = np.square(offsets).sum(axis=0) / row_count
            metric = DistanceMetric.from_covariance(variances, row_count)
        expected = metric.compute_expected_log_distances(centres, training_counts, level_index)
        powers = metric.expected_distance ** np.arange(3)
        for index, (label, group) in enumerate(zip(probes, test_groups, strict=True)):
            residuals = compute_whitened_distances(group, centres[index], metric.axes, level_index)
            _add_residuals(moments[label], residuals - expected[index])
            moments[label][_VARIANCE_SUMS] += counts[label] / _FOLD_COUNT * powers
    return moments


def validate_moments(moments: Array, counts: Mapping[str, int]) -> None:
    """Raise `InvalidInputError` unless `measure_distance_moments` can give these for `counts`."""
    shape = (len(counts), MOMENT_COUNT)
    if moments.shape != shape or moments.dtype != np.float64:
        raise InvalidInputError(
            f"array 'distance_moments' must be float64 of shape {shape}, "
            f"got {moments.dtype} of shape {moments.shape!s:.80}"
        )
    probe_counts = moments[:, _PROBE_COUNT]
    is_valid = (
        (probe_counts % 1 == 0)
        & (probe_counts <= np.array(list(counts.values())))
        & (np.abs(moments[:, _RESIDUAL_SUMS]).max(axis=1) <= _MAX_RESIDUAL * probe_counts)
        & (moments[:, _SQUARED_RESIDUAL_SUMS].max(axis=1) <= _MAX_RESIDUAL**2 * probe_counts)
        & (moments[:, _SQUARED_RESIDUAL_SUMS.start :].min(axis=1) >= 0)
        & (moments[:, _VARIANCE_SUMS].max(axis=1) <= _MAX_VARIANCE_SUM)
    )
    if not is_valid.all():
        raise InvalidInputError(
            f"array 'distance_moments' is out of range in row {np.argmin(is_valid)}"
        )


def _add_residuals(moments: Array, residuals: Array) -> None:
    residuals = residuals[np.isfinite(residuals).all(axis=1)].clip(-_MAX_RESIDUAL, _MAX_RESIDUAL)
    moments[_PROBE_COUNT] += len(residuals)
    moments[_RESIDUAL_SUMS] += residuals.sum(axis=0)
    moments[_SQUARED_RESIDUAL_SUMS] += np.square(residuals).sum(axis=0)


def fit_bounds(
    covariance: Array,
    row_count: int,
    centres: Array,
    counts: Array,
    moments: Array,
    rows: list[int],
    level_index: int | None,
) -> OutOfDistributionBounds:
    """Return bounds for the labels at `rows` of a summary's `centres`, `counts` and `moments`.

    `covariance` is full, diagonal or that of a cell, with `row_count` degrees of freedom.
    """
    row_count = math.ceil(row_count * _compute_effective_fraction(moments))
    metric = DistanceMetric.from_covariance(covariance, row_count)
    is_grid = len(covariance) < centres.shape[1]
    estimate = _estimate_residuals(moments)
    if estimate is None:
        # The distance of a grid's worst cell cannot be predicted from the eigenvalues.
        has_enough_samples = counts.sum() - len(counts) >= _MIN_DEGREES_OF_FREEDOM
        is_usable = has_enough_samples and metric.total_variance > 0 and not is_grid
        deviation = _DEFAULT_DEVIATION if is_usable else _UNMEASURED_DEVIATION
        estimate = np.zeros((len(counts), 3)), np.full((len(counts), 3), deviation)
    variance_ratios = _compute_variance_ratios(moments)
    means = metric.compute_expected_log_distances(centres, counts, level_index, variance_ratios)
    means += estimate[0]
    centres, counts, means, deviations = centres[rows], counts[rows], means[rows], estimate[1][rows]
    slopes = None
    if len(rows) > 1 and not is_grid:
        slopes, mean_shifts, deviations[:, 1] = _fit_slopes(
            metric, covariance, centres, counts, deviations[:, 1], variance_ratios[rows]
        )
        means[:, 1] += mean_shifts
    limits = _compute_limits(means, deviations, len(rows), level_index)
    return OutOfDistributionBounds(
        centres, limits, deviations.astype(np.float32), metric.axes, slopes, level_index
    )


def _fit_slopes(
    metric: DistanceMetric,
    covariance: Array,
    centres: Array,
    counts: Array,
    deviations: Array,
    variance_ratios: Array,
) -> tuple[Array, Array, Array]:
    """Return slopes that add to the relative distance, the shift of its mean, and its deviation.

    A sample of an unlearned label tends to lie between the labels, so the distance grows on the way
    from a centre to the mean of all centres. No holder can measure this, since it has few labels.
    """
    axes = metric.axes.astype(np.float32)
    gaps = whiten_offsets(centres.mean(axis=0) - centres, axes)
    squared_gaps = np.square(gaps, dtype=float).sum(axis=1) + 1e-30
    directions = whiten_offsets(gaps, axes) / squared_gaps[:, None].astype(np.float32)
    projected = directions * covariance if covariance.ndim == 1 else directions @ covariance
    direction_variances = (projected * directions).sum(axis=1) * variance_ratios
    spreads = _OWN_DIRECTION_SPREAD * np.sqrt(direction_variances.clip(1e-30))
    gains = np.minimum(_MAX_SLOPE_GAIN, deviations / spreads)
    gains *= counts / (counts + _HALF_SLOPE_SAMPLE_COUNT)
    # A centre's own sampling error is a part of its gap.
    shifts = (1 - 1 / len(centres)) * metric.expected_distance / (counts * squared_gaps)
    spreads = gains * spreads
    variances = deviations**2 + spreads**2 + 2 * _SLOPE_CORRELATION * deviations * spreads
    slopes = (directions * gains[:, None]).astype(np.float32)
    return slopes, gains * shifts.clip(max=1), np.sqrt(variances)


def _compute_limits(
    means: Array, deviations: Array, label_count: int, level_index: int | None
) -> Array:
    """The features' norm does not limit a single label, whose features may be centred on 0."""
    margins = LIMIT_ANOMALY + _EXTRA_MARGINS * np.array([label_count > 1, 1, 1])
    limits = means + margins * deviations
    if label_count == 1:
        limits[:, 1 : 3 if level_index is None else 2] = UNBOUNDED_LIMIT
    return np.asarray(limits, np.float32)


def _estimate_residuals(moments: Array) -> tuple[Array, Array] | None:
    """Return the mean and the deviation of each label's residuals, or None if they are too few."""
    counts = moments[:, _PROBE_COUNT, None]
    degrees_of_freedom = counts.sum() - np.count_nonzero(counts)
    if degrees_of_freedom < _MIN_DEGREES_OF_FREEDOM:
        return None
    sums = moments[:, _RESIDUAL_SUMS]
    scatter = (moments[:, _SQUARED_RESIDUAL_SUMS] - sums**2 / counts.clip(1)).clip(0)
    pooled_mean = sums.sum(axis=0) / counts.sum()
    pooled_variance = scatter.sum(axis=0) / degrees_of_freedom
    means = (sums + _POOLED_WEIGHT * pooled_mean) / (counts + _POOLED_WEIGHT)
    variances = (scatter + _POOLED_WEIGHT * pooled_variance) / (
        (counts - 1).clip(0) + _POOLED_WEIGHT
    )
    has_few_probes = counts < _MIN_TIGHTENING_PROBE_COUNT
    means = np.where(has_few_probes, np.maximum(means, pooled_mean), means)
    variances = np.where(has_few_probes, np.maximum(variances, pooled_variance), variances)
    # A prediction interval, widened because few samples may understate the deviation.
    inflation = np.sqrt(1 + 1 / (counts + _POOLED_WEIGHT))
    inflation *= 1 + _MIN_DEGREES_OF_FREEDOM / degrees_of_freedom
    return means, np.sqrt(variances).clip(_MIN_DEVIATION) * inflation


def _compute_effective_fraction(moments: Array) -> float:
    """Return Kish's fraction of the samples that count, as varied holders dominate a covariance."""
    count, total, squared_total = moments[:, _VARIANCE_SUMS].sum(axis=0).tolist()
    return min(1.0, max(1e-6, total**2 / (count * squared_total))) if count * squared_total else 1.0


def _compute_variance_ratios(moments: Array) -> Array:
    """Return the distance that each label's holders expect, relative to that of all holders.

    A residual is relative to one holder's covariance. A label's most varied holders count most.
    """
    counts, sums, squared_sums = moments[:, _VARIANCE_SUMS].T
    pooled_variance = sums.sum() / max(1, counts.sum())
    with np.errstate(all="ignore"):
        ratios = np.nan_to_num(squared_sums / (sums * pooled_variance), nan=1, posinf=1)
    return np.asarray(ratios.clip(_MIN_VARIANCE_RATIO))


def recentre_bounds(
    bounds: OutOfDistributionBounds, rows: list[int], groups: Sequence[Array]
) -> OutOfDistributionBounds:
    """Return `bounds` with the labels at `rows` fitted to `groups`, which are their features."""
    centres = bounds.centres.copy()
    centres[rows] = [group.mean(axis=0) for group in groups]
    if bounds.axes is None:
        return replace(bounds, centres=centres)
    moments = np.zeros((len(rows), MOMENT_COUNT))
    for row, group, label_moments in zip(rows, groups, moments, strict=True):
        if len(group) > 1:
            other_means = (group.sum(axis=0) - group) / (len(group) - 1)
            distances = bounds.compute_distances(group, other_means, np.array([row]))
            _add_residuals(label_moments, distances)
    limits, all_deviations = bounds.limits.copy(), bounds.deviations.copy()
    if estimate := _estimate_residuals(moments):
        means, all_deviations[rows] = estimate
        limits[rows] = _compute_limits(
            means, all_deviations[rows], len(centres), bounds.level_index
        )
    return replace(bounds, centres=centres, limits=limits, deviations=all_deviations)
