"""Summaries: feature statistics of labelled samples, their encodings, and the head they imply."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.familiarity import (
    MOMENT_COUNT,
    fit_bounds,
    measure_distance_moments,
    validate_moments,
)
from opl.trainers.core.model import (
    MAX_FULL_SCATTER_WIDTH,
    Array,
    Head,
    Weights,
    is_valid_cell_width,
)
from opl.trainers.core.serialization import (
    compute_int8_size,
    get_validated_array,
    get_validated_index,
    pack_arrays,
    pack_bfloat16,
    pack_int8,
    unpack_arrays,
    unpack_bfloat16,
    unpack_int8,
)
from opl.trainers.core.symmetric_matrix import (
    add_outer_products,
    compute_triangle_side,
    solve_symmetric,
    unpack_symmetric,
)

_SCATTER_UPDATE_SAMPLE_COUNT = 256  # an update with fewer samples takes nearly as long
_MAX_COMPACT_MAGNITUDE = 1e15  # its square still fits a float32
_FULL_SHRINKAGE_RANK = 40  # below this effective rank, the ridge decreases in proportion
_MIN_RIDGE_FRACTION = 1e-6  # of the covariance's norm; keeps a float32 factorisation stable


@dataclass(frozen=True)
class Summary:
    """The sample count and mean features of each label, and the pooled within-label scatter."""

    counts: Mapping[str, int]
    means: Array  # float32 (labels, width), in the order of `counts`
    # Outer products of each sample's offset from its label's mean, summed over all labels:
    # the lower triangle row by row, or only the diagonal.
    scatter: Array
    # Set by `SummaryAccumulator`: for each group of samples that it received, the group's mean
    # minus its label's mean, times the square root of the group's sample count.
    group_offsets: Array | None = None
    # For a grid of cells: the sum of the cells' scatters, as a packed lower triangle.
    cell_scatter: Array | None = None
    distance_moments: Array | None = None  # float64 (labels, MOMENT_COUNT); see `familiarity`
    level_index: int | None = None  # as in `Architecture`, if the moments measure that feature

    @classmethod
    def from_means(cls, labels: tuple[str, ...], means: Array) -> "Summary":
        """Create a summary with one sample per label, and therefore a zero scatter."""
        scatter = np.zeros(_compute_scatter_size(means.shape[1]), np.float32)
        return cls(dict.fromkeys(labels, 1), means, scatter)

    @classmethod
    def from_covariance(
        cls, counts: Mapping[str, int], means: Array, covariance: Array
    ) -> "Summary":
        """Create a summary from a `covariance` in the form that `compute_covariance` returns."""
        if covariance.ndim == 2:
            covariance = covariance[np.tri(len(covariance), dtype=bool)]
        scatter = covariance * _count_degrees_of_freedom(counts)
        return cls(counts, means, scatter.astype(np.float32))

    @classmethod
    def from_bytes(cls, counts: Mapping[str, int], content: bytes, width: int) -> "Summary":
        """Parse and validate the output of `to_bytes`."""
        arrays = unpack_arrays(content)
        validate_counts(counts)
        scatter = get_validated_array(arrays, "scatter", (_compute_scatter_size(width),))
        diagonal = get_scatter_diagonal(scatter, width)
        if diagonal.min() < 0:
            raise InvalidInputError(
                f"summary has a negative variance: its scatter diagonal contains {diagonal.min():g}"
            )
        means = get_validated_array(arrays, "means", (len(counts), width))
        moments = arrays.get("distance_moments")
        if moments is not None:
            validate_moments(moments, counts)
        cell_scatter = _get_validated_cell_scatter(arrays, scatter)
        level_index = get_validated_index(arrays, "level_index", width)
        return cls(counts, means, scatter, None, cell_scatter, moments, level_index)

    def to_bytes(self) -> bytes:
        """Serialise the additive arrays. The counts are sent separately."""
        arrays = {
            "means": self.means,
            "scatter": self.scatter,
            "cell_scatter": self.cell_scatter,
            "distance_moments": self.distance_moments,
            "level_index": None if self.level_index is None else np.array(self.level_index),
        }
        return pack_arrays({name: array for name, array in arrays.items() if array is not None})

    @property
    def width(self) -> int:
        return int(self.means.shape[1])

    @property
    def magnitude(self) -> float:
        """The scale of the features: the largest absolute mean or standard deviation."""
        largest_scatter = float(max(self.scatter.max(), -self.scatter.min()))
        largest_variance = largest_scatter / sum(self.counts.values())
        return max(float(np.abs(self.means).max()), largest_variance**0.5)

    def get_means(self, labels: tuple[str, ...]) -> Array:
        return self.means[self._get_rows(labels)]

    def _get_rows(self, labels: tuple[str, ...]) -> list[int]:
        row_by_label = {label: row for row, label in enumerate(self.counts)}
        return [row_by_label[label] for label in labels]

    def attach_bounds(self, head: Head) -> Head:
        """Return `head` with the out-of-distribution bounds that this summary implies."""
        row_count = _count_degrees_of_freedom(self.counts)
        if self.cell_scatter is None:
            covariance = self.compute_covariance()
        else:
            cell_width = compute_triangle_side(self.cell_scatter.size)
            row_count *= self.width // cell_width
            covariance = unpack_symmetric(self.cell_scatter / row_count, cell_width)
        moments = self.distance_moments
        if moments is None:
            moments = np.zeros((len(self.counts), MOMENT_COUNT))
        counts = np.array(list(self.counts.values()))
        rows = self._get_rows(head.labels)
        bounds = fit_bounds(
            covariance, row_count, self.means, counts, moments, rows, self.level_index
        )
        return replace(head, bounds=bounds)

    def add_distance_moments(
        self, probes: Mapping[str, Array], level_index: int | None = None
    ) -> "Summary":
        """Return this summary of one holder, with the moments of its `select_probe_rows`."""
        cell_width = self.width if self.width <= MAX_FULL_SCATTER_WIDTH else None
        if self.cell_scatter is not None:
            cell_width = compute_triangle_side(self.cell_scatter.size)
        moments = measure_distance_moments(probes, self.counts, cell_width, level_index)
        return self.with_distance_moments(moments, level_index)

    def with_distance_moments(
        self, moments: Mapping[str, Array], level_index: int | None
    ) -> "Summary":
        rows = [moments[label] for label in self.counts]
        return replace(self, distance_moments=np.array(rows), level_index=level_index)

    def compute_covariance(self) -> Array:
        """Return the within-label covariance: (width, width), or its diagonal for a wide trunk."""
        packed: Array = self.scatter / _count_degrees_of_freedom(self.counts)
        if self.width > MAX_FULL_SCATTER_WIDTH:
            return packed
        return unpack_symmetric(packed, self.width)

    def compute_logit_covariance(self, rows: Array) -> Array:
        """Return the covariance of the logits `features @ rows.T`."""
        covariance = self.compute_covariance()
        projected = rows * covariance if covariance.ndim == 1 else rows @ covariance
        logit_covariance: Array = projected @ rows.T
        return logit_covariance

    def compute_shrunk_covariance(self) -> Array:
        """Shrink the covariance towards a scaled identity, as `_select_shrinkage` specifies."""
        covariance = self.compute_covariance()
        shrinkage = _select_shrinkage(covariance, self.counts)
        covariance *= 1 - shrinkage
        variances = get_variance_view(covariance)
        min_variance = 1e-6 * np.square(self.means).mean() + 1e-12
        variances += shrinkage * (variances.mean() / (1 - shrinkage) + min_variance)
        return covariance

    def compute_sample_weight(self) -> float:
        """Return the weight of one sample's outer product in the shrunk covariance."""
        shrinkage = _select_shrinkage(self.compute_covariance(), self.counts)
        return (1 - shrinkage) / _count_degrees_of_freedom(self.counts)

    def apply_inverse_covariance(self, rows: Array) -> Array:
        """Multiply `rows` by the inverse of the shrunk covariance."""
        covariance = self.compute_shrunk_covariance()
        return rows / covariance if covariance.ndim == 1 else solve_symmetric(rows, covariance)

    def scale_counts(self, weight: float) -> "Summary":
        """Return a summary of `weight` times as many samples, and at least one per label."""
        counts = {label: max(1, round(weight * count)) for label, count in self.counts.items()}
        factor = np.float32(weight)
        return Summary(
            counts,
            self.means,
            self.scatter * factor,
            cell_scatter=None if self.cell_scatter is None else self.cell_scatter * factor,
            distance_moments=self.distance_moments if weight >= 1 else None,
            level_index=self.level_index,
        )


def validate_counts(counts: Mapping[str, int]) -> None:
    """Raise `InvalidInputError` if `counts` is empty or has a label without samples."""
    min_count = min(counts.values(), default=0)
    if min_count < 1:
        raise InvalidInputError(
            "summary must have at least 1 label and 1 sample per label, "
            f"got {len(counts)} labels with a minimum of {min_count} samples"
        )


def _get_validated_cell_scatter(arrays: Weights, scatter: Array) -> Array | None:
    if (cell_scatter := arrays.get("cell_scatter")) is None:
        return None
    width = arrays["means"].shape[1]
    cell_width = compute_triangle_side(cell_scatter.size)
    if not is_valid_cell_width(cell_width, width):
        raise InvalidInputError(
            f"array 'cell_scatter' has {cell_scatter.size} values, "
            f"which fit no grid of {width} features"
        )
    get_validated_array(arrays, "cell_scatter", (_compute_scatter_size(cell_width),))
    largest_value, trace = np.abs(cell_scatter).max(), scatter.sum(dtype=float)
    if largest_value > 2 * trace + 1e-6:
        raise InvalidInputError(
            f"array 'cell_scatter' has a value of {largest_value:g}, "
            f"which exceeds the summary's total scatter of {trace:g}"
        )
    return cell_scatter


def get_scatter_diagonal(scatter: Array, width: int) -> Array:
    is_full = width <= MAX_FULL_SCATTER_WIDTH
    return scatter[np.arange(1, width + 1).cumsum() - 1] if is_full else scatter[:width]


def get_variance_view(covariance: Array) -> Array:
    """Return a writable view of the diagonal of a full or diagonal `covariance`."""
    return covariance if covariance.ndim == 1 else np.einsum("ii->i", covariance)


def _select_shrinkage(covariance: Array, counts: Mapping[str, int]) -> float:
    """Return the weight of the scaled identity in the shrunk `covariance`, between 0 and 1.

    The ridge is the total variance per sample, which suits a flat spectrum. If a few directions
    hold most of the variance, that ridge would mask all the others, so it is reduced with the
    effective rank, trace(C)² / trace(C²).
    """
    total_variance = float(get_variance_view(covariance).sum(dtype=float))
    entries = covariance.ravel()
    squared_norm = float(np.einsum("i,i->", entries, entries, dtype=float))
    concentration = squared_norm / total_variance**2 if total_variance > 0 else 0.0
    # Sampling alone adds about 1 / degrees of freedom to the concentration.
    inverse_rank = concentration - 1 / _count_degrees_of_freedom(counts)
    ridge_fraction = 1 / (sum(counts.values()) * max(1.0, _FULL_SHRINKAGE_RANK * inverse_rank))
    ridge_fraction = max(ridge_fraction, _MIN_RIDGE_FRACTION * min(concentration, 1.0) ** 0.5)
    relative_ridge = ridge_fraction * len(covariance)  # in units of the mean variance
    return relative_ridge / (1 + relative_ridge)


def _count_degrees_of_freedom(counts: Mapping[str, int]) -> int:
    return max(1, sum(counts.values()) - len(counts))


def _compute_scatter_size(width: int) -> int:
    return width * (width + 1) // 2 if width <= MAX_FULL_SCATTER_WIDTH else width


class SummaryAccumulator:
    """Merges samples and summaries into one summary, which does not depend on their order."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._pending_offsets: list[Array] = []  # not yet added to the scatter
        self._scatter = np.zeros(_compute_scatter_size(width), np.float32)
        self._groups: dict[str, list[tuple[int, Array]]] = {}  # (sample count, mean), by label
        self._cell_scatter: Array | None = None
        self._cell_scatter_diagonal = np.zeros(width)  # the part of the scatter that it covers
        self._distance_moments: dict[str, Array] = {}
        self._level_index: int | None = None

    def add_samples(self, label: str, features: Array, view_count: int = 1) -> None:
        """Add `features`, which has `view_count` rows per sample. Those count as one sample."""
        mean = features.mean(axis=0)
        offsets = features - mean
        offsets /= np.float32(view_count**0.5)
        self.add_offsets(label, len(features) // view_count, mean, offsets)

    def add_offsets(self, label: str, sample_count: int, mean: Array, offsets: Array) -> None:
        """Add samples with `mean`, whose scatter is the sum of the outer products of `offsets`."""
        self._groups.setdefault(label, []).append((sample_count, mean))
        self._pending_offsets.append(offsets)
        if sum(map(len, self._pending_offsets)) >= _SCATTER_UPDATE_SAMPLE_COUNT:
            self._flush_pending_offsets()

    def add_summary(self, summary: Summary) -> None:
        for (label, count), mean in zip(summary.counts.items(), summary.means, strict=True):
            self._groups.setdefault(label, []).append((count, mean))
        self._scatter += summary.scatter
        if summary.level_index is not None:
            self._level_index = summary.level_index
        if summary.distance_moments is not None:
            for label, moments in zip(summary.counts, summary.distance_moments, strict=True):
                self._distance_moments[label] = self._distance_moments.get(label, 0) + moments
        if summary.cell_scatter is not None:
            if self._cell_scatter is None:
                self._cell_scatter = np.zeros_like(summary.cell_scatter)
            if self._cell_scatter.shape == summary.cell_scatter.shape:
                self._cell_scatter += summary.cell_scatter
                self._cell_scatter_diagonal += summary.scatter

    def build_summary(self) -> Summary:
        """Return the merged summary. Call this once, after all additions."""
        counts = {}
        means = []
        group_count = sum(map(len, self._groups.values()))
        group_offsets = np.empty((group_count, self._width), np.float32)
        start = 0
        for label, groups in sorted(self._groups.items()):
            group_sizes = np.array([size for size, _ in groups])
            group_means = np.stack([mean for _, mean in groups])
            label_mean = np.average(group_means, axis=0, weights=group_sizes)
            counts[label] = int(group_sizes.sum())
            means.append(label_mean)
            stop = start + len(groups)
            group_offsets[start:stop] = (group_means - label_mean) * np.sqrt(group_sizes)[:, None]
            start = stop
        self._flush_pending_offsets()
        self._complete_cell_scatter(group_offsets)
        self._add_to_scatter(group_offsets)
        moments = [self._distance_moments.get(label, np.zeros(MOMENT_COUNT)) for label in counts]
        return Summary(
            counts,
            np.array(means, np.float32),
            self._scatter,
            group_offsets,
            self._cell_scatter,
            np.array(moments) if self._distance_moments else None,
            self._level_index,
        )

    def _complete_cell_scatter(self, group_offsets: Array) -> None:
        """Add the scatter between groups, and the variances of summaries without a cell scatter."""
        if self._cell_scatter is None:
            return
        cell_width = compute_triangle_side(self._cell_scatter.size)
        add_outer_products(self._cell_scatter, group_offsets.reshape(-1, cell_width))
        remainder = (self._scatter - self._cell_scatter_diagonal).reshape(-1, cell_width).sum(0)
        self._cell_scatter[np.arange(1, cell_width + 1).cumsum() - 1] += remainder.clip(0)

    def _flush_pending_offsets(self) -> None:
        if self._pending_offsets:
            self._add_to_scatter(np.concatenate(self._pending_offsets))
            self._pending_offsets.clear()

    def _add_to_scatter(self, offsets: Array) -> None:
        if self._width <= MAX_FULL_SCATTER_WIDTH:
            add_outer_products(self._scatter, offsets)
        else:
            self._scatter += (offsets**2).sum(0)


def merge_summaries(summaries: Iterable[Summary], width: int) -> Summary | None:
    """Merge `summaries`, holding one at a time in memory. Return None if there are none."""
    accumulator = SummaryAccumulator(width)
    is_empty = True
    for summary in summaries:
        accumulator.add_summary(summary)
        is_empty = False
        del summary  # before the iterator loads the next one
    return None if is_empty else accumulator.build_summary()


def solve_head(summary: Summary, labels: tuple[str, ...], trained_head: Head | None = None) -> Head:
    """Solve a head for `labels` by shrinkage LDA with a uniform prior.

    A `trained_head`, which was trained with the trunk, has seen samples that no summary contains.
    If it has all of `labels`, its recalibrated weights are averaged with the LDA weights.
    """
    means = summary.get_means(labels)
    # Centring the means keeps the weights small, and with them the rounding error on the wire.
    centre = means.mean(axis=0)
    weight = summary.apply_inverse_covariance(means - centre)
    recalibrated_weight = recalibrate_head_weights(summary, labels, trained_head)
    if recalibrated_weight is not None:
        weight = (weight + recalibrated_weight) / 2
    bias = -0.5 * (weight * (means + centre)).sum(axis=1)
    return Head(labels, np.ascontiguousarray(weight, np.float32), bias.astype(np.float32))


def recalibrate_head_weights(
    summary: Summary, labels: tuple[str, ...], trained_head: Head | None
) -> Array | None:
    """Return the weights of LDA on the logits of `trained_head`, whose scale and biases are off.

    Return None if there is no `trained_head`, or if it lacks one of `labels`.
    """
    if trained_head is None or not set(labels) <= set(trained_head.labels):
        return None
    means = summary.get_means(labels)
    weight = trained_head.with_labels(labels).weight
    weight = weight - weight.mean(axis=0)
    precision = np.linalg.pinv(summary.compute_logit_covariance(weight), 1e-4, hermitian=True)
    recalibrated_weight: Array = (means - means.mean(axis=0)) @ weight.T @ precision @ weight
    return recalibrated_weight


def select_compact_rank(budget_bytes: float, label_count: int, width: int) -> int | None:
    """Return the highest rank that fits in `budget_bytes`, or None if a full summary fits."""
    if budget_bytes >= 4 * (width * label_count + _compute_scatter_size(width)):
        return None
    if width > MAX_FULL_SCATTER_WIDTH:
        return 0
    axis_budget_bytes = budget_bytes - 2 * width * (label_count + 1)
    return int(np.clip(axis_budget_bytes // compute_int8_size(width), 0, width))


def pack_compact_summary(summary: Summary, rank: int) -> bytes:
    """Serialise a low-rank approximation of `summary`, for a slow link.

    The means and the residual standard deviations are bfloat16. The `rank` principal axes of the
    covariance follow as int8.
    """
    covariance = summary.compute_covariance()
    axes = np.empty((0, summary.width), np.float32)
    if covariance.ndim == 2:
        if rank:
            variances, directions = np.linalg.eigh(covariance)
            axes = (directions * np.sqrt(variances.clip(0))).T[::-1][:rank]
        covariance = covariance.diagonal() - np.square(axes).sum(axis=0)
    deviations = np.sqrt(covariance.clip(0))
    return pack_bfloat16(np.append(summary.means, deviations)) + pack_int8(axes.ravel())


def unpack_compact_summary(
    counts: Mapping[str, int], content: bytes, width: int, rank: int
) -> Summary:
    """Parse and validate the output of `pack_compact_summary`."""
    validate_counts(counts)
    rank = min(rank, width) if width <= MAX_FULL_SCATTER_WIDTH else 0
    bfloat16_count = (len(counts) + 1) * width
    rows = unpack_bfloat16(content[: 2 * bfloat16_count], bfloat16_count).reshape(-1, width)
    axes = unpack_int8(content[2 * bfloat16_count :], rank * width).reshape(rank, width)
    magnitude = max(np.abs(rows).max(), np.abs(axes).max(initial=0))
    max_magnitude = _MAX_COMPACT_MAGNITUDE / sum(counts.values())
    if magnitude > max_magnitude:
        raise InvalidInputError(
            f"compact summary is out of scale: magnitude {magnitude:g} exceeds {max_magnitude:g}"
        )
    means, deviations = rows[:-1], rows[-1]
    covariance = np.square(deviations)
    if width <= MAX_FULL_SCATTER_WIDTH:
        covariance = axes.T @ axes + np.diag(covariance)
    return Summary.from_covariance(counts, means, covariance)
