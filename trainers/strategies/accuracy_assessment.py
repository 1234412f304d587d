"""Selects each label's accuracy for this node, and the logit scale that agrees with it."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from opl.trainers.core.accuracy import AccuracyBasis, LabelAccuracy, compute_wilson_interval
from opl.trainers.core.cross_holder import (
    CrossHolderEstimate,
    CrossHolderValidator,
    assign_folds,
    find_matching_scale,
    have_different_holders,
)
from opl.trainers.core.evaluation import EvaluationMetrics
from opl.trainers.core.summary import Summary
from opl.trainers.strategies.interface import LOCAL_HOLDER_ID, SummarySource


@dataclass(frozen=True)
class AccuracyAssessment:
    """What is known of a head's accuracy on this node's inputs."""

    labels: tuple[str, ...]
    held_out_metrics: EvaluationMetrics
    local_labels: Collection[str]  # those with held-out samples on this node
    holder_counts: Mapping[str, int]
    are_holders_similar: bool = False
    estimates: Mapping[str, CrossHolderEstimate] = field(default_factory=dict)

    def build_accuracies(self) -> dict[str, LabelAccuracy]:
        return {label: self._select_accuracy(label) for label in sorted(self.labels)}

    def select_logit_scale(self, default_scale: float) -> float:
        """Return a mean of the scales for held-out samples and for the estimates.

        `default_scale` applies if there are neither.
        """
        metrics = self.held_out_metrics
        if self.are_holders_similar or not self.estimates:
            return metrics.logit_scale if metrics.labels else default_scale
        estimates = self.estimates.values()
        accuracy = np.mean([self._select_accuracy(label).accuracy or 0 for label in self.estimates])
        # Samples that are all correct do not justify a score of 1.
        max_accuracy = 1 - 1 / (2 + sum(estimate.sample_count for estimate in estimates))
        mean_scores = np.mean([estimate.mean_scores for estimate in estimates], axis=0)
        scale = find_matching_scale(mean_scores, min(float(accuracy), max_accuracy))
        measured_count = len(metrics.labels.keys() - self.estimates.keys())
        # Squaring favours the estimates, since overconfidence on their labels is the greater harm.
        measured_weight = (measured_count / (measured_count + len(estimates))) ** 2
        return float(scale ** (1 - measured_weight) * metrics.logit_scale**measured_weight)

    def _select_accuracy(self, label: str) -> LabelAccuracy:
        holder_count = self.holder_counts.get(label, 0)
        basis: AccuracyBasis = "unverified"
        measured = LabelAccuracy(None, basis, holder_count=holder_count)
        max_accuracy = 1.0
        if metrics := self.held_out_metrics.labels.get(label):
            if label in self.local_labels:
                basis = "local"
            elif self.are_holders_similar and holder_count > 1:
                basis = "similar_holders"
            accuracy = metrics.correct / metrics.count
            interval = compute_wilson_interval(accuracy, metrics.count)
            measured = LabelAccuracy(accuracy, basis, metrics.count, interval, holder_count)
            max_accuracy = interval[1]  # a label is no easier at a node that does not hold it
        if not (estimate := self.estimates.get(label)):
            return measured
        excess = max(0.0, estimate.accuracy - max_accuracy)
        lower, upper = estimate.interval
        return LabelAccuracy(
            estimate.accuracy - excess,
            "across_holders",
            estimate.sample_count,
            (max(0.0, lower - excess), upper - excess),
            holder_count,
        )


def assess_trained_model(
    labels: tuple[str, ...], metrics: EvaluationMetrics, sources: Mapping[str, SummarySource]
) -> AccuracyAssessment:
    """Use only held-out samples, since no holder can be left out of trained weights."""
    local_source = sources.get(LOCAL_HOLDER_ID)
    local_labels = local_source.labels if local_source else ()
    return AccuracyAssessment(labels, metrics, local_labels, _count_holders(sources))


async def assess_solved_head(
    labels: tuple[str, ...],
    metrics: EvaluationMetrics,
    local_labels: Collection[str],
    sources: Mapping[str, SummarySource],
    merge_summaries: Callable[[Collection[str]], Summary | None],
) -> AccuracyAssessment:
    """Cross-validate where the held-out samples do not show the accuracy on this node.

    `merge_summaries` takes holder IDs, and may block.
    """
    holder_counts = _count_holders(sources)
    estimated_labels = {x for x in labels if holder_counts[x] > 1 and x not in local_labels}
    total = None
    if estimated_labels and len(labels) > 1:
        total = await asyncio.to_thread(merge_summaries, sources.keys())
    if total is None or not total.counts.keys() >= set(labels):
        return AccuracyAssessment(labels, metrics, local_labels, holder_counts)
    are_holders_similar = not await asyncio.to_thread(have_different_holders, total)
    if are_holders_similar:
        estimated_labels -= metrics.labels.keys()
    estimates = {}
    if estimated_labels:
        validator = await asyncio.to_thread(CrossHolderValidator, total, labels)

        def add_fold(holder_ids: list[str]) -> None:
            if fold := merge_summaries(holder_ids):
                validator.add_fold(fold, estimated_labels)

        for holder_ids in assign_folds({key: source.labels for key, source in sources.items()}):
            if any(estimated_labels & sources[key].labels.keys() for key in holder_ids):
                await asyncio.to_thread(add_fold, holder_ids)
        estimates = validator.build_estimates(holder_counts)
    return AccuracyAssessment(
        labels, metrics, local_labels, holder_counts, are_holders_similar, estimates
    )


def _count_holders(sources: Mapping[str, SummarySource]) -> Counter[str]:
    return Counter(label for source in sources.values() for label in source.labels)
