"""Tracks the holders whose labels contradict the others', and limits their influence."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from opl.trainers.core.model import Array
from opl.trainers.core.summary import Summary
from opl.trainers.strategies.interface import (
    LOCAL_HOLDER_ID,
    DataHolder,
    LearnerContext,
    SummarySource,
)
from opl.trainers.strategies.label_consensus import HolderLabelMean, LabelConsensus
from opl.trainers.strategies.state import LabelConsistencyRecord, StrategyStateStore

# The weight of a conflicting holder's summary. It is not zero, so that a label with no other
# holder is kept, and it is reduced further until no label counts for more than this many samples.
_CONFLICT_WEIGHT = 0.02
_MAX_CONFLICT_SAMPLE_COUNT = 10
# The comparison is quadratic in these, so it takes the commonest labels and some of the holders.
_MAX_COMPARED_LABELS = 64
_MAX_COMPARED_MEANS = 512


class LabelConflictTracker:
    """Stores each holder's label consistency, and publishes it as `learner.label_conflicts`."""

    def __init__(self, learner: LearnerContext, state_store: StrategyStateStore) -> None:
        self._learner = learner
        self._state_store = state_store
        self._publish_conflicts()

    def has_conflict(self, holder_id: str) -> bool:
        return holder_id in self._learner.label_conflicts

    def downweight_summary(self, holder_id: str, summary: Summary) -> Summary:
        """Return `summary`, with a small weight if its holder has a conflict."""
        if not self.has_conflict(holder_id):
            return summary
        max_weight = _MAX_CONFLICT_SAMPLE_COUNT / max(summary.counts.values())
        return summary.scale_counts(min(_CONFLICT_WEIGHT, max_weight))

    def count_consistent_holders(self, sources: Mapping[str, SummarySource]) -> Counter[str]:
        """Return, by label, the number of holders in `sources` that have no conflict."""
        return Counter(
            label
            for holder_id, source in sources.items()
            if not self.has_conflict(holder_id)
            for label in source.labels
        )

    def filter_consistent_holders(
        self, holders: Iterable[DataHolder], sources: Mapping[str, SummarySource]
    ) -> list[DataHolder]:
        """Limit each conflicting holder to the labels that no consistent one in `sources` has.

        Holders that are left without a goal label are omitted.
        """
        holder_counts = self.count_consistent_holders(sources)
        usable_holders = []
        for holder in holders:
            if self.has_conflict(holder.id):
                exclusive_labels = {
                    label: count
                    for label, count in holder.labels.items()
                    if label not in holder_counts
                }
                holder = replace(holder, labels=exclusive_labels)
            if any(map(self._learner.options.is_goal_label, holder.labels)):
                usable_holders.append(holder)
        return usable_holders

    async def update_conflicts(
        self,
        label_means: Sequence[HolderLabelMean],
        sources: Mapping[str, SummarySource],
        whiten: Callable[[Array], Array],
        replacements: Mapping[str, str],
    ) -> None:
        """Compare `label_means`. No earlier result counts, so a correction clears a conflict.

        `replacements` has the likely successor of each holder that seems to have been reinstalled.
        """
        conflicts = await asyncio.to_thread(_find_conflicts, label_means, whiten, replacements)
        await self._state_store.update_state(
            label_consistency={
                holder_id: LabelConsistencyRecord(
                    data_version=sources[holder_id].version, conflict=conflict
                )
                for holder_id, conflict in conflicts.items()
            }
        )
        self._publish_conflicts()

    def _publish_conflicts(self) -> None:
        records = self._state_store.state.label_consistency
        self._learner.label_conflicts = {
            holder_id: record.conflict for holder_id, record in records.items() if record.conflict
        }


def _find_conflicts(
    label_means: Sequence[HolderLabelMean],
    whiten: Callable[[Array], Array],
    replacements: Mapping[str, str],
) -> dict[str, str]:
    """Return the conflict of each holder that has one, from a bounded part of `label_means`."""
    holder_counts = dict(
        Counter(entry.label for entry in label_means).most_common(_MAX_COMPARED_LABELS)
    )
    if len(holder_counts) < 2 or max(holder_counts.values()) < 2:
        return {}
    compared_means = [entry for entry in label_means if entry.label in holder_counts]
    compared_means.sort(key=lambda entry: entry.holder_id == LOCAL_HOLDER_ID)  # so that it is kept
    conflicts = _compare_means(compared_means[-_MAX_COMPARED_MEANS:], LOCAL_HOLDER_ID, whiten)
    for holder_id, successor_id in sorted(replacements.items()):
        # Unless other holders settle the matter, the current data is right.
        if holder_id not in conflicts and successor_id not in conflicts:
            pair = [
                entry for entry in compared_means if entry.holder_id in (holder_id, successor_id)
            ]
            conflicts |= _compare_means(pair, successor_id, whiten) if pair else {}
    return conflicts


def _compare_means(
    label_means: Sequence[HolderLabelMean], trusted_id: str, whiten: Callable[[Array], Array]
) -> dict[str, str]:
    """Return the conflicts. `trusted_id` is not assessed, and its evidence alone is enough."""

    def assess_holders(transform: Callable[[Array], Array]) -> dict[str, str]:
        results = LabelConsensus(label_means, {trusted_id}, transform).assess_holders({trusted_id})
        confirmed_ids = {holder_id for holder_id, conflict in results.items() if not conflict}
        # One confirmed holder is enough evidence, which matters only for a label with two holders.
        if confirmed_ids and 2 in Counter(entry.label for entry in label_means).values():
            consensus = LabelConsensus(label_means, {trusted_id, *confirmed_ids}, transform)
            results = consensus.assess_holders({trusted_id})
        return {holder_id: conflict for holder_id, conflict in results.items() if conflict}

    # Each stage costs more than the one before, and runs only if that one has a doubt.
    if _are_means_nearest_own_label(label_means):
        return {}
    return assess_holders(lambda rows: rows) and assess_holders(whiten)


def _are_means_nearest_own_label(label_means: Sequence[HolderLabelMean]) -> bool:
    """Return whether each mean and the other holders' average of its label are mutually nearest.

    A mean competes with its holder's other means, and an average with other labels' averages.
    """
    means = np.array([entry.mean for entry in label_means], np.float64)
    means -= means.mean(axis=0)
    _, label_indices = np.unique([entry.label for entry in label_means], return_inverse=True)
    holder_ids = np.array([entry.holder_id for entry in label_means])
    has_label = np.arange(label_indices.max() + 1)[:, None] == label_indices
    averages = has_label @ means / has_label.sum(axis=1, keepdims=True)
    holder_counts = has_label.sum(axis=1)[label_indices, None]
    others_averages = (holder_counts * averages[label_indices] - means) / (holder_counts - 1).clip(
        1
    )

    def compute_squared_distances(first: Array, second: Array) -> Array:
        norms = np.square(first).sum(axis=1, keepdims=True) + np.square(second).sum(axis=1)
        return np.asarray(norms - 2 * first @ second.T)

    to_averages = np.where(has_label.T, np.inf, compute_squared_distances(means, averages))
    to_means = compute_squared_distances(others_averages, means)
    is_rival = (holder_ids[:, None] == holder_ids) & (label_indices[:, None] != label_indices)
    rival_distances = np.hstack([to_averages, np.where(is_rival, to_means, np.inf)]).min(axis=1)
    return bool(np.all((to_means.diagonal() < rival_distances) | (holder_counts[:, 0] == 1)))
