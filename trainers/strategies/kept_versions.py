"""Removes withdrawn samples from the versions that are kept for rollback."""

from collections.abc import Collection, Hashable
from dataclasses import replace

from opl.trainers.core.model import Model
from opl.trainers.core.summary import solve_head
from opl.trainers.strategies.head_updates import estimate_logit_scale
from opl.trainers.strategies.interface import HeadProvenance, LearnerStore, Promotion, StoredModel
from opl.trainers.strategies.promotion import count_samples
from opl.trainers.strategies.summaries import SummaryManager

_REVISION_REASON = "solved again after a withdrawal"


class KeptVersionReviser:
    """Solves each affected version again, from its own holders and labels. Methods block."""

    def __init__(self, store: LearnerStore, summary_manager: SummaryManager) -> None:
        self._store = store
        self._summaries = summary_manager

    def remove_withdrawn_samples(
        self, holder_ids: Collection[str], is_served_current: bool
    ) -> None:
        """Revise the versions that rest on a summary of `holder_ids`, and erase the old heads.

        A version with no summary left is deleted, unless it is the served one.
        """
        served = self._summaries.served_model
        revisions_by_inputs: dict[Hashable, Promotion | None] = {}
        if served and is_served_current:
            model = self._store.load_model(served)
            revisions_by_inputs[self._get_inputs(served)] = Promotion(
                model, _REVISION_REASON, {}, {}, served.samples, served.provenance
            )
        revisions = {}
        for stored in self._store.list_kept_models():
            is_served = served is not None and stored.id == served.id
            is_affected = stored.provenance is None or any(
                holder_id in holder_ids for holder_id in stored.provenance.holder_ids
            )
            if not is_affected or (is_served and is_served_current):
                continue
            inputs = self._get_inputs(stored)
            if inputs not in revisions_by_inputs:
                revisions_by_inputs[inputs] = self._solve_version(stored)
            revision = revisions_by_inputs[inputs]
            revisions[stored.id] = (
                self._drop_labels(stored) if is_served and not revision else revision
            )
        self._store.revise_versions(revisions)
        self._store.erase_unused_data()

    def _get_inputs(self, stored: StoredModel) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
        """Return the trunk of `stored`, and those of its holders and labels that have a summary."""
        sources = self._store.get_summary_sources(stored.trunk)
        if stored.provenance:
            sources = {key: sources[key] for key in sources.keys() & stored.provenance.holder_ids}
        labels = {label for source in sources.values() for label in source.labels}
        return stored.trunk, tuple(sorted(sources)), tuple(sorted(labels & set(stored.labels)))

    def _solve_version(self, stored: StoredModel) -> Promotion | None:
        trunk, holder_ids, labels = self._get_inputs(stored)
        summary = self._summaries.merge_stored_summaries(
            trunk, stored.architecture.width, holder_ids=holder_ids
        )
        labels = tuple(label for label in labels if summary and label in summary.counts)
        if summary is None or not labels:
            return None
        model = self._store.load_model(stored)
        head = summary.attach_bounds(solve_head(summary, labels))
        if stored.provenance and stored.provenance.is_solved:
            logit_scale = stored.provenance.logit_scale
        else:
            logit_scale = estimate_logit_scale(head, summary)
        return Promotion(
            Model(model.trunk, head.scale_logits(logit_scale)),
            _REVISION_REASON,
            {},
            {},
            count_samples(summary, labels),
            HeadProvenance("", holder_ids, is_solved=True, logit_scale=logit_scale),
        )

    def _drop_labels(self, stored: StoredModel) -> Promotion | None:
        """Return `stored` without the withdrawn labels, as no summary is left to solve it from."""
        required_labels = set(self._summaries.required_labels)
        model = self._store.load_model(stored).filter_labels(required_labels.__contains__)
        provenance = stored.provenance and replace(stored.provenance, fingerprint="")
        return Promotion(model, "", {}, {}, 0, provenance)
