"""The promotion check: whether a challenger is better than the served model, the incumbent."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from opl.protocol.messages import LabelMetrics
from opl.trainers.core.evaluation import EvaluationMetrics, simulate_label_metrics
from opl.trainers.core.model import Array, Head, Model
from opl.trainers.core.summary import Summary
from opl.trainers.strategies.peer_group import NeighbourClient, PeerGroup

_MIN_SCORE_GAIN = 0.001  # a smaller gain is not worth a new version
# A new label takes some predictions from the existing ones, and is still worth this loss of score.
_NEW_LABEL_TOLERANCE = 0.02
# Held-out samples cannot resolve the gain from more data, so a head from more samples may lose by
# their noise: this much score, or this many samples' worth if that is more.
_MIN_SCORE_NOISE = 0.01
_NOISE_SAMPLE_COUNT = 2
_SAME_HEAD_TOLERANCE = 1e-5  # for float32 rounding, relative to the largest parameter


@dataclass(frozen=True)
class ComparisonEntry:
    """One side of a comparison."""

    model: Model
    # Returns the summary of the model's trunk. It is called only if a label has to be replayed.
    load_summary: Callable[[], Summary | None]
    # The metrics that the summaries predict on new samples, to stand in for absent holders.
    forecast: Mapping[str, LabelMetrics] = field(default_factory=dict)
    # Whether this is a head on the incumbent's trunk, solved from significantly more samples.
    has_more_samples: bool = False


@dataclass(frozen=True)
class ComparisonResult:
    """The outcome of a comparison. The metrics and the model are the winner's."""

    is_better: bool  # whether the challenger won
    held_out_metrics: EvaluationMetrics
    calibrated_model: Model


async def compare_models(
    peer_group: PeerGroup,
    challenger: ComparisonEntry,
    incumbent: ComparisonEntry | None,
    absent_sample_counts: Mapping[str, int],
) -> ComparisonResult:
    """Compare on the group's held-out samples, and on replayed summaries for the other labels.

    `absent_sample_counts` gives the weight of the entries' forecasts, in held-out samples by label.
    """

    async def evaluate_both(
        member: NeighbourClient,
    ) -> tuple[dict[str, LabelMetrics], dict[str, LabelMetrics]]:
        challenger_report = await member.request_evaluation(challenger.model)
        incumbent_report = await member.request_evaluation(incumbent.model) if incumbent else {}
        return challenger_report, incumbent_report

    reports = (await peer_group.map_members(evaluate_both)).values()
    challenger_held_out = EvaluationMetrics.from_reports(report for report, _ in reports)
    challenger_metrics = await asyncio.to_thread(
        _complete_metrics, challenger, challenger_held_out, absent_sample_counts
    )
    if incumbent:
        incumbent_held_out = EvaluationMetrics.from_reports(report for _, report in reports)
        incumbent_metrics = await asyncio.to_thread(
            _complete_metrics, incumbent, incumbent_held_out, absent_sample_counts
        )
        if not _is_improvement(challenger, challenger_metrics, incumbent, incumbent_metrics):
            calibrated_model = _calibrate_model(incumbent.model, incumbent_held_out)
            return ComparisonResult(False, incumbent_held_out, calibrated_model)
    # Replayed samples overrate a head that was solved from the same summaries, so they are used
    # for calibration only if there are no held-out samples.
    calibration_metrics = challenger_held_out if challenger_held_out.labels else challenger_metrics
    calibrated_model = _calibrate_model(challenger.model, calibration_metrics)
    return ComparisonResult(True, challenger_held_out, calibrated_model)


def _is_improvement(
    challenger: ComparisonEntry,
    challenger_metrics: EvaluationMetrics,
    incumbent: ComparisonEntry,
    incumbent_metrics: EvaluationMetrics,
) -> bool:
    labels = set(challenger.model.head.labels)
    incumbent_labels = set(incumbent.model.head.labels)
    if not labels >= incumbent_labels or _is_same_classifier(challenger.model, incumbent.model):
        return False
    min_gain = _MIN_SCORE_GAIN
    if challenger.has_more_samples:
        sample_count = max(1, challenger_metrics.sample_count)
        min_gain = -max(_MIN_SCORE_NOISE, _NOISE_SAMPLE_COUNT / sample_count)
    if labels > incumbent_labels:
        min_gain = min(min_gain, -_NEW_LABEL_TOLERANCE)
    gain = challenger_metrics.compute_score(labels) - incumbent_metrics.compute_score(labels)
    return gain > min_gain


def _is_same_classifier(first: Model, second: Model) -> bool:
    """Return whether two models differ at most in calibration.

    Their scores may still differ, since each is the best over a limited range of logit scales.
    """
    if first.head.labels != second.head.labels or first.trunk.digest != second.trunk.digest:
        return False
    return np.allclose(
        _normalise_parameters(first.head),
        _normalise_parameters(second.head),
        rtol=0,
        atol=_SAME_HEAD_TOLERANCE,
    )


def _normalise_parameters(head: Head) -> Array:
    parameters = np.column_stack([head.weight, head.bias])
    normalised: Array = parameters / (np.abs(parameters).max() or 1)
    return normalised


def _complete_metrics(
    entry: ComparisonEntry,
    held_out_metrics: EvaluationMetrics,
    absent_sample_counts: Mapping[str, int],
) -> EvaluationMetrics:
    """Blend in the forecast, and replay the summary of each label that still has no metrics."""
    metrics = held_out_metrics.blend_metrics(entry.forecast, absent_sample_counts)
    missing_labels = set(entry.model.head.labels) - metrics.labels.keys()
    summary = entry.load_summary() if missing_labels else None
    if summary is None:
        return metrics
    replayed_metrics = simulate_label_metrics(entry.model.head, summary, missing_labels)
    return EvaluationMetrics({**metrics.labels, **replayed_metrics})


def _calibrate_model(model: Model, metrics: EvaluationMetrics) -> Model:
    return Model(model.trunk, metrics.calibrate_head(model.head))
