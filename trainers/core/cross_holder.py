"""Leave-one-holder-out cross-validation on summaries: a head's accuracy at a node without a label.

Each fold is the sum of some holders' summaries. A head is solved without it, and evaluated on
logits drawn from the normal distribution that the fold's means and scatter imply.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opl.protocol.messages import LOGIT_SCALES
from opl.trainers.core.accuracy import Z_SCORE, compute_wilson_interval
from opl.trainers.core.evaluation import draw_logit_noise
from opl.trainers.core.model import Array
from opl.trainers.core.summary import Summary, get_variance_view, solve_head
from opl.trainers.core.symmetric_matrix import add_outer_products

MAX_FOLD_COUNT = 10  # each fold solves one head

# Holders differ if their means vary this much more than sampling explains, and if the excess is
# at least this fraction of the variance of a holder's samples.
_MIN_VARIANCE_RATIO = 1.5
_MIN_HOLDER_VARIANCE_FRACTION = 0.01
# A logit varies more among its own label's samples than among others, by about this factor.
# A scatter is pooled over labels, which hides that.
_OWN_LOGIT_VARIANCE_RATIO = 3.0
_MIN_EXPONENT = -30.0  # lower values underflow, which is slow


class _FoldResult(NamedTuple):
    """The outcome for one label in one fold."""

    sample_count: int
    weight: float
    accuracy: float
    mean_scores: Array  # the mean score of the predicted label, at each of `LOGIT_SCALES`


@dataclass(frozen=True)
class CrossHolderEstimate:
    """The expected accuracy of one label, on the inputs of a node that does not hold it."""

    accuracy: float
    sample_count: int
    interval: tuple[float, float]  # for one such node, so it includes the variation between nodes
    mean_scores: Array  # as in `_FoldResult`


def have_different_holders(summary: Summary) -> bool:
    """Return whether a label's mean depends on its holder, in the merged `summary`."""
    offsets, sample_count = summary.group_offsets, sum(summary.counts.values())
    label_count = len(summary.counts)
    if offsets is None or not label_count < len(offsets) < sample_count:
        return False
    total_variance = float(get_variance_view(summary.compute_covariance()).sum(dtype=float))
    between_scatter = float(np.square(offsets).sum(dtype=float))
    within_scatter = total_variance * (sample_count - label_count) - between_scatter
    min_ratio = max(
        _MIN_VARIANCE_RATIO, 1 + _MIN_HOLDER_VARIANCE_FRACTION * sample_count / len(offsets)
    )
    within_variance = within_scatter / (sample_count - len(offsets))
    return between_scatter / (len(offsets) - label_count) > min_ratio * within_variance


def assign_folds(counts_by_holder: Mapping[str, Mapping[str, int]]) -> list[list[str]]:
    """Return the holder IDs of each fold. A label's holders go to different folds if possible."""
    fold_count = min(MAX_FOLD_COUNT, len(counts_by_holder))
    folds: list[list[str]] = [[] for _ in range(fold_count)]
    label_counts: list[Counter[str]] = [Counter() for _ in folds]
    for holder_id, counts in sorted(
        counts_by_holder.items(), key=lambda item: (sorted(item[1].items()), item[0])
    ):
        _, _, index = min(
            (sum(label_counts[index][label] for label in counts), len(fold), index)
            for index, fold in enumerate(folds)
        )
        folds[index].append(holder_id)
        label_counts[index].update(counts.keys())
    return folds


class CrossHolderValidator:
    """Accumulates the folds of `total`, the merged summary of a head for `labels`."""

    def __init__(self, total: Summary, labels: tuple[str, ...]) -> None:
        self._total = total
        self._labels = labels
        self._results: dict[str, list[_FoldResult]] = {}
        # The squared Mahalanobis error of a label's mean, times the label's sample count.
        self._mean_error = 0.0
        offsets = total.group_offsets
        if offsets is not None and len(offsets) > len(total.counts):
            squared_distance = float((total.apply_inverse_covariance(offsets) * offsets).sum())
            self._mean_error = squared_distance / (len(offsets) - len(total.counts))

    def add_fold(self, fold: Summary, estimated_labels: Collection[str]) -> None:
        """Evaluate those of `estimated_labels` that both `fold` and another holder have."""
        total, labels = self._total, self._labels
        remaining_counts = np.array([total.counts[x] - fold.counts.get(x, 0) for x in labels])
        indices = [
            index
            for index, label in enumerate(labels)
            if label in estimated_labels and label in fold.counts and remaining_counts[index] > 0
        ]
        if not indices:
            return
        head = solve_head(_subtract_summary(total, fold), labels)
        # LDA penalises a label for the error of its mean, which leaving out the fold has increased.
        total_counts = np.array([total.counts[label] for label in labels])
        training_counts = np.where(remaining_counts > 0, remaining_counts, total_counts)
        bias_correction = self._mean_error / 2 * (1 / training_counts - 1 / total_counts)
        fold_size = sum(fold.counts.values())
        covariance = fold.compute_logit_covariance(head.weight) * (1 - len(fold.counts) / fold_size)
        label_fractions = (total_counts - remaining_counts) / fold_size
        noise = draw_logit_noise(covariance)
        noise /= np.sqrt(1 + label_fractions * (_OWN_LOGIT_VARIANCE_RATIO - 1))
        for index in indices:
            label = labels[index]
            logits = head.compute_logits(fold.get_means((label,))) + bias_correction + noise
            logits[:, index] += (_OWN_LOGIT_VARIANCE_RATIO**0.5 - 1) * noise[:, index]
            # A head without most of the label's samples says little about the served head.
            weight = fold.counts[label] * float(remaining_counts[index] / total_counts[index]) ** 2
            accuracy = float((logits.argmax(axis=1) == index).mean())
            self._results.setdefault(label, []).append(
                _FoldResult(fold.counts[label], weight, accuracy, _compute_mean_scores(logits))
            )

    def build_estimates(self, holder_counts: Mapping[str, int]) -> dict[str, CrossHolderEstimate]:
        correlation = self._estimate_holder_correlation(holder_counts)
        estimates = {}
        for label, results in self._results.items():
            weights, accuracy = _average_folds(results)
            counts = np.array([result.sample_count for result in results])
            # In units of accuracy * (1 - accuracy): due to the samples, the holders and the node.
            sample_variance = float((weights**2 / counts).sum())
            holder_variance = float((weights**2).sum()) * len(results) / holder_counts[label]
            variance = sample_variance + correlation * (holder_variance + 1)
            margin = Z_SCORE * (variance * accuracy * (1 - accuracy)) ** 0.5
            lower, upper = compute_wilson_interval(accuracy, 1 / sample_variance)
            estimates[label] = CrossHolderEstimate(
                accuracy,
                int(counts.sum()),
                (max(0.0, min(lower, accuracy - margin)), min(1.0, max(upper, accuracy + margin))),
                weights @ np.array([result.mean_scores for result in results]),
            )
        return estimates

    def _estimate_holder_correlation(self, holder_counts: Mapping[str, int]) -> float:
        """Return the fraction of an outcome's variance that is due to the holder."""
        between_variance = total_variance = 0.0
        for label, results in self._results.items():
            weights, accuracy = _average_folds(results)
            errors = np.array([result.accuracy - accuracy for result in results])
            counts = np.array([result.sample_count for result in results])
            sampling_variances = accuracy * (1 - accuracy) * (1 - weights) / counts
            excess_variance = float(weights @ (errors**2 - sampling_variances))
            between_variance += excess_variance * holder_counts[label] / len(results)
            total_variance += accuracy * (1 - accuracy) * (1 - float((weights**2).sum()))
        return float(np.clip(between_variance / total_variance, 0, 1)) if total_variance else 0.0


def find_matching_scale(mean_scores: Array, accuracy: float) -> float:
    """Return the logit scale at which `mean_scores`, given at `LOGIT_SCALES`, equals `accuracy`."""
    return float(np.exp(np.interp(accuracy, mean_scores, np.log(LOGIT_SCALES))))


def _average_folds(results: list[_FoldResult]) -> tuple[Array, float]:
    """Return the normalised weights and the mean accuracy."""
    weights = np.array([result.weight for result in results])
    accuracy = float(np.average([result.accuracy for result in results], weights=weights))
    return weights / weights.sum(), min(1.0, accuracy)


def _compute_mean_scores(logits: Array) -> Array:
    relative_logits = (logits - logits.max(axis=1, keepdims=True)).astype(np.float32)
    partitions = (
        np.exp((scale * relative_logits).clip(_MIN_EXPONENT)).sum(axis=1) for scale in LOGIT_SCALES
    )
    return np.array([(1 / partition).mean() for partition in partitions], float)


def _subtract_summary(total: Summary, part: Summary) -> Summary:
    """Return `total` without `part`. A label that only `part` has keeps its mean, as one sample."""
    counts, means = dict(total.counts), total.means.copy()
    row_by_label = {label: row for row, label in enumerate(counts)}
    offsets = np.zeros_like(part.means)
    for index, (label, part_count) in enumerate(part.counts.items()):
        row, remaining_count = row_by_label[label], total.counts[label] - part_count
        counts[label] = max(1, remaining_count)
        if remaining_count > 0:
            means[row] += (means[row] - part.means[index]) * (part_count / remaining_count)
            factor = (part_count * remaining_count / total.counts[label]) ** 0.5
            offsets[index] = factor * (means[row] - part.means[index])
    scatter = total.scatter - part.scatter
    if scatter.size == total.width:
        scatter = (scatter - np.square(offsets).sum(axis=0)).clip(0)
    else:
        add_outer_products(scatter, offsets, sign=-1)
    return Summary(counts, means, scatter)
