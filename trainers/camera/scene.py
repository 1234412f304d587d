"""Recognises labels that describe the state of one part of a scene, such as a door or a bay.

In such a region, the frames of one label all look alike, and the frames of the others differ from
them. Three other causes of that pattern are ruled out: a label that was recorded in its own light,
as one long burst is, a label for frames without any foreground, and labels for kinds of objects
whose few samples happen to be in different parts of the frame.
"""

import numpy as np

from opl.protocol.schema import Region
from opl.trainers.camera.foreground import MIN_CLEAR_CONTRAST, compute_contrasts, normalise_vectors
from opl.trainers.core.model import Array

_MIN_FRAME_COUNT = 5  # of the label, and of the other labels together
_MAX_LABEL_COUNT = 4  # the most frequent ones are tested
# A gap is the difference between the median frames without the label and with it.
_MIN_REGION_GAP = 0.25
_MAX_LIGHT_GAP_RATIO = 0.125  # to the gap in the region
_MAX_FOREGROUND_GAP_RATIO = 0.4
# The correlation of the label with the largest distance in the region. In changing light, one of
# the many rectangles often fits by chance, so that needs a higher one and more frames.
_MAX_STEADY_LIGHT_RATIO = 0.15
_MIN_STEADY_CORRELATION = 0.7
_MIN_CORRELATION = 0.85
_MIN_UNSTEADY_FRAME_COUNT = 10
# The log likelihood ratio of a fit. With few frames, the best of all rectangles nears it by chance.
_MIN_LOG_LIKELIHOOD_RATIO = 10
_FOREGROUND_WEIGHT_POWER = 8  # of a cell's distance, in the description of a frame's foreground
_MAX_OBJECT_ERROR_RATIO = 0.3  # to the error of a random guess
_AREA_PENALTY = 0.03  # of correlation for the whole frame, so that the smaller of equals is chosen
# The best rectangle covers only the centres of objects. A wider margin admits objects beside it.
_MARGIN_CELLS = 0.5
_MIN_SIMILAR_OVERLAP = 0.7  # of the larger region's area


def find_scene_region(cells: Array, targets: Array, distance_maps: Array) -> Region | None:
    """Return the region that determines the labels `targets`, or None if there is no such region.

    `cells` is (frames, rows, columns, channels), and `distance_maps` has each cell's distance to
    the background.
    """
    contrasts = compute_contrasts(distance_maps)
    if (
        _measure_object_error_ratio(cells, targets, distance_maps, contrasts)
        <= _MAX_OBJECT_ERROR_RATIO
    ):
        return None
    counts = np.bincount(targets)
    comparisons = [
        _LabelComparison(cells, targets != target)
        for target in np.argsort(-counts, kind="stable")[:_MAX_LABEL_COUNT]
        if _MIN_FRAME_COUNT <= counts[target] <= len(targets) - _MIN_FRAME_COUNT
    ]
    light_gap = max((entry.compute_gap(entry.light_distances) for entry in comparisons), default=0)
    regions = [
        region for entry in comparisons if (region := entry.find_region(light_gap, contrasts))
    ]
    if not regions:
        return None
    lefts, tops, rights, bottoms = zip(*regions, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def _measure_object_error_ratio(
    cells: Array, targets: Array, distance_maps: Array, contrasts: Array
) -> float:
    """Return the error of predicting a label from the foreground's features, relative to chance.

    Only labels that mostly have a clear foreground count. The nearest label mean, unlike the
    nearest frame, gains little from the similar frames of a burst.
    """
    weights = (
        distance_maps / (distance_maps.max(axis=(1, 2), keepdims=True) + 1e-6)
    ) ** _FOREGROUND_WEIGHT_POWER
    descriptors = normalise_vectors(np.einsum("nrc,nrcv->nv", weights, cells))
    is_clear = contrasts >= MIN_CLEAR_CONTRAST
    groups = []
    for target in np.unique(targets):
        group = descriptors[(targets == target) & is_clear]
        if len(group) >= max(2, np.count_nonzero(targets == target) / 2):
            groups.append(group)
    if len(groups) < 2:
        return 1.0
    means = np.array([group.mean(axis=0) for group in groups])
    errors = []
    for index, group in enumerate(groups):
        distances = np.linalg.norm(group[:, None] - means, axis=2)
        distances[:, index] *= len(group) / (len(group) - 1)  # to the mean without that frame
        errors.append(np.mean(distances.argmin(axis=1) != index))
    return float(np.mean(errors)) / (1 - 1 / len(groups))


def is_similar_region(first: Region, second: Region) -> bool:
    """Return whether two regions differ by no more than the choice of examined frames explains."""
    (first_start, first_stop), (second_start, second_stop) = np.reshape([first, second], (2, 2, 2))
    overlap = np.minimum(first_stop, second_stop) - np.maximum(first_start, second_start)
    max_area = max((first_stop - first_start).prod(), (second_stop - second_start).prod())
    return bool(overlap.clip(0).prod() >= _MIN_SIMILAR_OVERLAP * max_area)


class _LabelComparison:
    """The distances of all frames to the mean of one label's frames, those not in `is_other`."""

    def __init__(self, cells: Array, is_other: Array) -> None:
        self._is_other = is_other
        label_sum = cells[~is_other].sum(axis=0)
        label_mean = normalise_vectors(label_sum)
        distances: Array = np.empty(cells.shape[:3], np.float32)
        for index, frame in enumerate(cells):
            template = label_mean if is_other[index] else normalise_vectors(label_sum - frame)
            distances[index] = 1 - np.einsum("rcv,rcv->rc", frame, template)
        self.light_distances = np.median(distances, axis=(1, 2))  # what affects a whole frame
        self._distances = distances - self.light_distances[:, None, None]

    def compute_gap(self, values: Array) -> float:
        return float(np.median(values[self._is_other]) - np.median(values[~self._is_other]))

    def find_region(self, light_gap: float, contrasts: Array) -> Region | None:
        correlation, rows, columns = _find_best_rectangle(self._distances, self._is_other)
        gap = self.compute_gap(self._distances[:, rows, columns].max(axis=(1, 2)))
        if np.median(self.light_distances) <= _MAX_STEADY_LIGHT_RATIO * gap:
            is_significant = correlation >= _MIN_STEADY_CORRELATION
        else:
            frame_count = int(np.bincount(self._is_other).min())
            is_significant = (
                correlation >= _MIN_CORRELATION and frame_count >= _MIN_UNSTEADY_FRAME_COUNT
            )
        log_likelihood_ratio = -len(self._is_other) / 2 * np.log1p(-min(correlation**2, 0.999))
        if (
            not is_significant
            or log_likelihood_ratio < _MIN_LOG_LIKELIHOOD_RATIO
            or gap < _MIN_REGION_GAP
            or light_gap > _MAX_LIGHT_GAP_RATIO * gap
            or self.compute_gap(contrasts) > _MAX_FOREGROUND_GAP_RATIO * gap
        ):
            return None
        _, row_count, column_count = self._distances.shape
        return (
            max(columns.start - _MARGIN_CELLS, 0) / column_count,
            max(rows.start - _MARGIN_CELLS, 0) / row_count,
            min(columns.stop + _MARGIN_CELLS, column_count) / column_count,
            min(rows.stop + _MARGIN_CELLS, row_count) / row_count,
        )


def _find_best_rectangle(distances: Array, is_other: Array) -> tuple[float, slice, slice]:
    """Return the correlation, rows and columns of the rectangle whose maximum fits `is_other`."""
    _, row_count, column_count = distances.shape
    distances = np.ascontiguousarray(distances.transpose(1, 2, 0))
    expected = normalise_vectors(is_other - is_other.mean()).astype(np.float32)
    best = (-1.0, slice(0, row_count), slice(0, column_count))
    for top in range(row_count):
        column_maxima = np.maximum.accumulate(distances[top:], axis=0)
        for left in range(column_count):
            maxima = np.maximum.accumulate(column_maxima[:, left:], axis=1)
            correlations = normalise_vectors(maxima - maxima.mean(-1, keepdims=True)) @ expected
            areas = np.outer(*(np.arange(1, size + 1) for size in correlations.shape))
            correlations -= _AREA_PENALTY * areas / (row_count * column_count)
            height, width = divmod(int(correlations.argmax()), correlations.shape[1])
            if correlations[height, width] > best[0]:
                rows, columns = slice(top, top + height + 1), slice(left, left + width + 1)
                best = (float(correlations[height, width]), rows, columns)
    return best
