"""A summary that follows additions and removals of samples, with a bound on its rounding error."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from opl.trainers.core.model import MAX_FULL_SCATTER_WIDTH, Array
from opl.trainers.core.summary import Summary, get_scatter_diagonal
from opl.trainers.core.symmetric_matrix import add_outer_products, compute_triangle_side

# One update rounds a float64 variance by about 1e-16 of its value. Below this ratio of all values
# that a variance has had to its present one, the error is far smaller than that of a float32.
_MAX_ACCUMULATED_VARIANCE_RATIO = 1e7
_MAX_CHUNK_ROW_COUNT = 256  # an update with fewer rows takes nearly as long
_MAX_CHUNK_VALUES = 1 << 20


def select_chunk_row_count(width: int) -> int:
    """Return how many rows of `width` features to add or remove at a time."""
    return min(_MAX_CHUNK_ROW_COUNT, _MAX_CHUNK_VALUES // width)


def diff_keys(
    old_keys: Mapping[str, Array], new_keys: Mapping[str, Array]
) -> Iterator[tuple[str, Array, Array]]:
    """Yield each label whose sorted keys differ, with its added and its removed keys.

    A key occurs once for each copy of its sample.
    """
    no_keys = np.zeros(0, np.int64)
    for label in sorted(old_keys.keys() | new_keys.keys()):
        old, new = old_keys.get(label, no_keys), new_keys.get(label, no_keys)
        if not np.array_equal(old, new):
            keys, indices = np.unique(np.concatenate([old, new]), return_inverse=True)
            changes = np.bincount(indices, np.repeat([-1, 1], [len(old), len(new)])).astype(int)
            yield label, np.repeat(keys, changes.clip(0)), np.repeat(keys, (-changes).clip(0))


@dataclass
class RunningSummary:
    """The sample count and feature sum of each label, and the pooled scatter, in float64."""

    scatter: Array  # as in `Summary`, followed for a grid by its `cell_scatter`
    accumulated_diagonal: Array  # the sum of the scatter's diagonal over all updates
    counts: dict[str, int] = field(default_factory=dict)
    sums: dict[str, Array] = field(default_factory=dict)
    _pending_rows: list[Array] = field(default_factory=list)  # not yet applied to the scatter
    _pending_sign: int = 1

    @classmethod
    def create_empty(cls, width: int, cell_width: int = 0) -> "RunningSummary":
        scatter_size = width * (width + 1) // 2 if width <= MAX_FULL_SCATTER_WIDTH else width
        return cls(np.zeros(scatter_size + cell_width * (cell_width + 1) // 2), np.zeros(width))

    @property
    def width(self) -> int:
        return len(self.accumulated_diagonal)

    def update_label(self, label: str, features: Array, sign: int) -> None:
        """Add the rows of `features` to `label` if `sign` is 1, or remove them if it is -1."""
        if sign != self._pending_sign:
            self.flush_rows()
            self._pending_sign = sign
        group_count, group_sum = len(features), features.sum(axis=0, dtype=np.float64)
        old_count, old_sum = self.counts.pop(label, 0), self.sums.pop(label, 0.0)
        new_count, new_sum = old_count + sign * group_count, old_sum + sign * group_sum
        if new_count:
            self.counts[label], self.sums[label] = new_count, new_sum
        # The scatter of two groups is the sum of theirs, plus a term for the gap between the means.
        group_mean = group_sum / group_count
        self._pending_rows.append(features - group_mean)
        other_count, other_sum = (old_count, old_sum) if sign > 0 else (new_count, new_sum)
        if other_count:
            weight = other_count * group_count / (other_count + group_count)
            self._pending_rows.append((other_sum / other_count - group_mean)[None] * weight**0.5)
        if sum(map(len, self._pending_rows)) >= select_chunk_row_count(self.width):
            self.flush_rows()

    def flush_rows(self) -> None:
        """Bring `scatter` up to date."""
        if not self._pending_rows:
            return
        rows = np.concatenate(self._pending_rows)
        self._pending_rows.clear()
        row_diagonal = np.square(rows).sum(axis=0)
        self.accumulated_diagonal += np.abs(self._get_diagonal()) + row_diagonal
        if self.width > MAX_FULL_SCATTER_WIDTH:
            self.scatter[: self.width] += self._pending_sign * row_diagonal
            if len(cell_scatter := self.scatter[self.width :]):
                cells = rows.reshape(-1, compute_triangle_side(len(cell_scatter)))
                add_outer_products(cell_scatter, cells, self._pending_sign)
        else:
            add_outer_products(self.scatter, rows, self._pending_sign)

    def is_accurate(self) -> bool:
        """Return False if cancellation, as on removing an outlier, may have spoiled a variance."""
        self.flush_rows()
        limits = _MAX_ACCUMULATED_VARIANCE_RATIO * self._get_diagonal()
        return bool((self.accumulated_diagonal <= limits).all())

    def build_summary(self) -> Summary:
        self.flush_rows()
        counts = dict(sorted(self.counts.items()))
        means = np.array([self.sums[label] / count for label, count in counts.items()], np.float32)
        scatter = self.scatter.astype(np.float32)
        if self.width > MAX_FULL_SCATTER_WIDTH and len(scatter) > self.width:
            return Summary(counts, means, scatter[: self.width], cell_scatter=scatter[self.width :])
        return Summary(counts, means, scatter)

    def _get_diagonal(self) -> Array:
        return get_scatter_diagonal(self.scatter, self.width)
