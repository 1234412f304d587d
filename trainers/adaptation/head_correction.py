"""Refitting a head on new samples, and merging the result into the head for all labels.

The refit is a logistic regression on top of the original logits, so a few samples add to what the
original head has learned. Its cross-validated gain also shows whether the features have shifted.
"""

from dataclasses import dataclass, replace

import numpy as np

from opl.trainers.adaptation.subsets import FOLD_COUNT, assign_folds
from opl.trainers.core.evaluation import EvaluationMetrics, compute_label_metrics
from opl.trainers.core.familiarity import recentre_bounds
from opl.trainers.core.model import Array, Head

_MAX_PRINCIPAL_AXES = 128  # along all other axes only the original head applies
_WEIGHT_PENALTY = 0.2  # L2, for features with a total variance of one
_BIAS_PENALTY = 1e-3
_REGRESSION_STEP_COUNT = 25


@dataclass(frozen=True)
class HeadRefit:
    """The result of `refit_head`. Both heads assume that all labels are equally likely."""

    validation_head: Head  # fitted without the last fold
    final_head: Head  # fitted on all folds
    out_of_fold_logits: Array  # for each sample, from a head fitted without its fold
    recentred_logits: Array  # of the original head, less only an offset shared by all labels


def refit_head(head: Head, features: Array, targets: Array) -> HeadRefit:
    """Fit a correction of `head` along the principal axes of `features`, with cross-validation."""
    centre = features.mean(axis=0)
    offsets = features - centre
    axes = _compute_principal_axes(offsets)
    inputs = np.hstack([offsets @ axes, np.ones((len(offsets), 1), np.float32)])
    base_logits = offsets @ head.weight.T
    one_hot_targets = np.eye(len(head.labels), dtype=np.float32)[targets]

    def build_head(logit_scale: float, weights: Array) -> Head:
        weight = logit_scale * head.weight + (axes @ weights[:-1]).T
        return Head(head.labels, weight, weights[-1] - weight @ centre)

    out_of_fold_logits = np.empty_like(base_logits)
    folds = assign_folds(targets)
    for fold in range(FOLD_COUNT):
        train, test = folds != fold, folds == fold
        scale, weights = _fit_correction(base_logits[train], inputs[train], one_hot_targets[train])
        out_of_fold_logits[test] = scale * base_logits[test] + inputs[test] @ weights
    validation_head = build_head(scale, weights)  # the last fold holds the validation samples
    final_head = build_head(*_fit_correction(base_logits, inputs, one_hot_targets))

    scale, bias = _fit_correction(base_logits, inputs[:, -1:], one_hot_targets)
    return HeadRefit(validation_head, final_head, out_of_fold_logits, scale * base_logits + bias)


def _compute_principal_axes(offsets: Array) -> Array:
    """Return the axes as columns, scaled so that the variances along them sum to one."""
    is_wide = offsets.shape[1] > len(offsets)
    gram_matrix = offsets @ offsets.T if is_wide else offsets.T @ offsets
    eigenvalues, eigenvectors = np.linalg.eigh(gram_matrix)
    selected = np.flatnonzero(eigenvalues > 1e-6 * eigenvalues[-1] + 1e-12)[-_MAX_PRINCIPAL_AXES:]
    axes = eigenvectors[:, selected]
    if is_wide:
        axes = offsets.T @ axes / np.sqrt(eigenvalues[selected])
    scale = np.float32(np.sqrt(len(offsets) / (eigenvalues[selected].sum() + 1e-12)))
    scaled_axes: Array = axes * scale
    return scaled_axes


def _fit_correction(
    base_logits: Array, inputs: Array, one_hot_targets: Array
) -> tuple[float, Array]:
    """Return `scale` and `weights` for the logits `scale * base_logits + inputs @ weights`.

    The columns of `inputs` are uncorrelated, so each has its own step size, with momentum. The
    last column is the bias.
    """
    log_prior = np.log(one_hot_targets.mean(axis=0))
    penalties = np.full((inputs.shape[1], 1), _WEIGHT_PENALTY, np.float32)
    penalties[-1] = _BIAS_PENALTY
    curvature = 0.25 * np.square(inputs).sum(axis=0)[:, None] + penalties
    scale = 0.0
    weights = previous_weights = np.zeros((inputs.shape[1], one_hot_targets.shape[1]), np.float32)
    for step in range(_REGRESSION_STEP_COUNT):
        lookahead = weights + step / (step + 3) * (weights - previous_weights)
        logits = scale * base_logits + inputs @ lookahead + log_prior
        probabilities = np.exp(logits - logits.max(axis=1, keepdims=True))
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        residuals = one_hot_targets - probabilities

        previous_weights = weights
        weights = lookahead + (inputs.T @ residuals - penalties * lookahead) / curvature
        mean_logits = (probabilities * base_logits).sum(axis=1, keepdims=True)
        scale_curvature = (probabilities * np.square(base_logits - mean_logits)).sum()
        scale += float((residuals * base_logits).sum() / (2 * scale_curvature + 1e-9))
    return scale, weights


def merge_adapted_head(
    original_head: Head, adapted_head: Head, validation_head: Head, features: Array, targets: Array
) -> Head:
    """Return `original_head` with the rows of `adapted_head`'s labels replaced and calibrated.

    `features` and `targets` are those of the validation samples. The calibration is measured with
    `validation_head`, which was fitted like `adapted_head` but without these samples.
    """
    groups = {label: features[targets == row] for row, label in enumerate(adapted_head.labels)}
    rows = [original_head.labels.index(label) for label in adapted_head.labels]
    metrics = EvaluationMetrics(
        {
            label: compute_label_metrics(validation_head, label, group)
            for label, group in groups.items()
        }
    )
    adapted_head = metrics.calibrate_head(adapted_head)
    bounds = original_head.bounds
    bounds = bounds and recentre_bounds(bounds, rows, list(groups.values()))
    if len(rows) == len(original_head.labels):
        return replace(adapted_head.with_labels(original_head.labels), bounds=bounds)

    # The other labels have no samples, so the new rows keep the mean and norm of the old rows.
    original_norm = np.linalg.norm(_subtract_mean(original_head.weight[rows])) + 1e-12
    adapted_norm = np.linalg.norm(_subtract_mean(adapted_head.weight)) + 1e-12

    def merge_rows(original: Array, adapted: Array) -> Array:
        rescaled = original_norm / adapted_norm * _subtract_mean(adapted)
        return _replace_rows(original, rows, original[rows].mean(axis=0) + rescaled)

    weight = merge_rows(original_head.weight, adapted_head.weight)
    bias = merge_rows(original_head.bias, adapted_head.bias)
    return Head(original_head.labels, weight, bias, bounds)


def _subtract_mean(values: Array) -> Array:
    centred: Array = values - values.mean(axis=0)
    return centred


def _replace_rows(values: Array, rows: list[int], replacement: Array) -> Array:
    result = values.copy()
    result[rows] = replacement
    return result
