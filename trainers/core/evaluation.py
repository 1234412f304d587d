"""Evaluation and calibration of a head, from per-label totals that can be summed across nodes."""

import random
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from opl.protocol.messages import LOGIT_SCALES, LabelMetrics
from opl.trainers.core.model import Array, Head, compute_log_distances
from opl.trainers.core.summary import Summary, get_variance_view, recalibrate_head_weights

MAX_SAMPLE_LOSS = 10.0  # one mislabelled sample must not outweigh all the others
_MAX_LOGITS_PER_CHUNK = 1 << 16
_MIN_RELATIVE_LOGIT = -30.0  # relative to the top logit; lower values underflow, which is slow

_SIMULATED_SAMPLE_COUNT = 500  # for each label that has only a summary
_MIN_RESIDUAL_FRACTION = 0.05  # of the samples, after subtracting the degrees of freedom


@dataclass(frozen=True)
class EvaluationMetrics:
    """The metrics of one model, by label."""

    labels: Mapping[str, LabelMetrics]

    @classmethod
    def from_reports(cls, reports: Iterable[Mapping[str, LabelMetrics]]) -> "EvaluationMetrics":
        """Sum the metrics of each label over `reports`."""
        totals: dict[str, LabelMetrics] = {}
        for report in reports:
            for label, metrics in report.items():
                totals[label] = totals[label] + metrics if label in totals else metrics
        return cls(totals)

    @property
    def sample_count(self) -> int:
        return sum(metrics.count for metrics in self.labels.values())

    @property
    def accuracies(self) -> dict[str, float]:
        return {
            label: metrics.correct / metrics.count for label, metrics in sorted(self.labels.items())
        }

    @property
    def logit_scale(self) -> float:
        """The factor by which `calibrate_head` multiplies the logits."""
        return float(LOGIT_SCALES[self._select_scale_index()])

    def blend_metrics(
        self, others: Mapping[str, LabelMetrics], counts: Mapping[str, int]
    ) -> "EvaluationMetrics":
        """Add `others`, with each label's metrics rescaled to `counts[label]` samples."""
        rescaled = {
            label: LabelMetrics.model_construct(
                count=counts[label],
                correct=metrics.correct * counts[label] / metrics.count,
                losses=tuple(loss * counts[label] / metrics.count for loss in metrics.losses),
            )
            for label, metrics in others.items()
            if counts.get(label)
        }
        return EvaluationMetrics.from_reports([self.labels, rescaled])

    def compute_score(self, goal: Collection[str]) -> float:
        """Return the mean score of the labels in `goal`, from 0 to 1. A missing label scores 0.

        Half of a score is the accuracy. The other half is the calibrated probability of the
        correct label, which is less noisy on a few hundred samples.
        """
        scale_index = self._select_scale_index()
        total = sum(
            metrics.correct / metrics.count
            + float(np.exp(-metrics.losses[scale_index] / metrics.count))
            for label, metrics in self.labels.items()
            if label in goal
        )
        return total / (2 * max(1, len(goal)))

    def calibrate_head(self, head: Head) -> Head:
        """Return `head` with scores that match its accuracy."""
        return head.scale_logits(self.logit_scale)

    def _select_scale_index(self) -> int:
        """Return the index of the smallest of `LOGIT_SCALES` whose loss is near the minimum.

        A few samples that are all correct do not justify a large scale.
        """
        if not self.labels:
            return LOGIT_SCALES.index(1)
        losses = np.mean(
            [np.array(metrics.losses) / metrics.count for metrics in self.labels.values()], axis=0
        )
        tolerance = 0.5 / self.sample_count
        return int(np.argmax(losses <= losses.min() + tolerance))


def compute_label_metrics(head: Head, label: str, features: Array) -> LabelMetrics:
    """Evaluate `head` on `features`, whose rows are samples of `label`."""
    label_index = head.labels.index(label)
    distance_sums = None
    if len(features) > 1:  # the protocol's `distances`, from leave-one-out means
        centres = (features.sum(axis=0) - features) / (len(features) - 1)
        distances = compute_log_distances(features, centres)
        moments = np.hstack([distances, distances**2])
        distance_sums = tuple(moments.sum(axis=0, dtype=float).tolist())
    return compute_metrics_from_logits(head.compute_logits(features), label_index, distance_sums)


def simulate_label_metrics(
    head: Head, summary: Summary, labels: Collection[str]
) -> dict[str, LabelMetrics]:
    """Evaluate `head` on samples from the normal distribution that `summary` gives each label."""
    mean_logits = {
        label: head.compute_logits(summary.get_means((label,)))
        for label in labels
        if label in summary.counts
    }
    return _sample_label_metrics(head, mean_logits, summary.compute_logit_covariance(head.weight))


def forecast_label_metrics(
    summary: Summary, head: Head, trained_head: Head | None
) -> dict[str, LabelMetrics]:
    """Predict the metrics on new samples of `head`, solved from `summary` and `trained_head`.

    `simulate_label_metrics` is optimistic for such a head, which has fitted the noise of the
    summarised samples, and more so with fewer samples. For LDA, the bias in both the mean and the
    covariance of the logits follows from the degrees of freedom of the fit.
    """
    labels = head.labels
    degrees_of_freedom = _estimate_degrees_of_freedom(summary)
    residual_fraction = 1 - degrees_of_freedom * summary.compute_sample_weight()
    inflation = 1 / max(_MIN_RESIDUAL_FRACTION, residual_fraction)
    recalibrated_weight = recalibrate_head_weights(summary, labels, trained_head)
    if recalibrated_weight is None:
        lda_weight, lda_fraction = head.weight, 1.0
    else:
        lda_weight, lda_fraction = head.weight - recalibrated_weight / 2, 0.5
    mean_logits = head.compute_logits(summary.get_means(labels))
    mean_logits -= np.diag(
        [lda_fraction * degrees_of_freedom * inflation / summary.counts[label] for label in labels]
    )
    covariance = summary.compute_logit_covariance(head.weight + (inflation - 1) * lda_weight)
    return _sample_label_metrics(head, dict(zip(labels, mean_logits, strict=True)), covariance)


def compute_metrics_from_logits(
    logits: Array, label_index: int, distance_sums: Any = None
) -> LabelMetrics:
    """Count the correct rows of `logits`, and sum the cross-entropy at each of `LOGIT_SCALES`."""
    relative_logits = np.array(logits.T, np.float32, order="C")
    relative_logits -= relative_logits.max(axis=0)
    scales = np.array(LOGIT_SCALES, np.float32)[:, None, None]
    scales_per_chunk = max(1, _MAX_LOGITS_PER_CHUNK // relative_logits.size)
    loss_sums = []
    for start in range(0, len(scales), scales_per_chunk):
        scaled = scales[start : start + scales_per_chunk] * relative_logits
        log_partition = np.log(np.exp(scaled.clip(_MIN_RELATIVE_LOGIT)).sum(axis=1))
        losses = (log_partition - scaled[:, label_index]).clip(0, MAX_SAMPLE_LOSS)
        loss_sums += losses.sum(axis=1, dtype=float).round(4).tolist()
    return LabelMetrics(
        count=len(logits),
        correct=int((logits.argmax(axis=1) == label_index).sum()),
        losses=tuple(loss_sums),
        distances=distance_sums,
    )


def _estimate_degrees_of_freedom(summary: Summary) -> float:
    """Return the effective degrees of freedom of shrinkage LDA on `summary`.

    Augmented views make the means more precise than the counts imply. The variation between the
    groups of a label measures by how much.
    """
    upper_bound = float(
        get_variance_view(summary.apply_inverse_covariance(summary.compute_covariance())).sum()
    )
    offsets = summary.group_offsets
    if offsets is None or len(offsets) <= len(summary.counts):
        return upper_bound
    squared_distance = float((summary.apply_inverse_covariance(offsets) * offsets).sum())
    return min(upper_bound, squared_distance / (len(offsets) - len(summary.counts)))


def _sample_label_metrics(
    head: Head, mean_logits: Mapping[str, Array], logit_covariance: Array
) -> dict[str, LabelMetrics]:
    """Compute the metrics of logits drawn from a normal distribution around each label's mean."""
    noise = draw_logit_noise(logit_covariance)
    return {
        label: compute_metrics_from_logits(mean + noise, head.labels.index(label))
        for label, mean in mean_logits.items()
    }


def draw_logit_noise(logit_covariance: Array) -> Array:
    """Return reproducible normal samples with zero mean, as (samples, labels)."""
    variances, axes = np.linalg.eigh(logit_covariance)
    # The symmetric square root gives similar heads similar samples.
    covariance_root = axes * np.sqrt(variances.clip(0)) @ axes.T
    draws = _draw_standard_normals(len(logit_covariance))
    noise: Array = np.concatenate([draws, -draws]) @ covariance_root  # antithetic pairs
    return noise


@lru_cache(maxsize=2)
def _draw_standard_normals(label_count: int) -> Array:
    gauss = random.Random(0).gauss  # numpy.random would add 2 MB to the daemon's resident memory
    return np.array(
        [[gauss(0, 1) for _ in range(label_count)] for _ in range(_SIMULATED_SAMPLE_COUNT // 2)]
    )
