"""A learner's summaries of its base trunk: keeping them current, and their sum."""

import asyncio
from collections.abc import Collection, Iterable, Iterator, Mapping
from statistics import median_low

from opl.protocol.messages import RelayOffer
from opl.protocol.shards import compute_digest
from opl.trainers.core.model import Head, Model
from opl.trainers.core.summary import Summary, merge_summaries
from opl.trainers.strategies.interface import (
    LOCAL_HOLDER_ID,
    DataHolder,
    HeadProvenance,
    LearnerContext,
    StoredModel,
    SummaryEntry,
    SummarySource,
)
from opl.trainers.strategies.label_consensus import HolderLabelMean
from opl.trainers.strategies.label_consistency import LabelConflictTracker
from opl.trainers.strategies.peer_group import get_goal_holders
from opl.trainers.strategies.relay import build_relay_offer
from opl.trainers.strategies.replacements import find_likely_replacements
from opl.trainers.strategies.state import StrategyStateStore
from opl.trainers.strategies.summary_fetcher import FetchedSummary, SummaryFetcher
from opl.trainers.strategies.summary_schedule import (
    SummarySchedule,
    includes_withdrawn_samples,
    is_withdrawal,
)

_MAX_MAGNITUDE_RATIO = 100.0  # of a summary's features to the reference magnitude


class SummaryManager:
    """Keeps the stored summaries of `base_model` in step with the holders' data."""

    def __init__(
        self,
        learner: LearnerContext,
        initial_model: StoredModel,
        state_store: StrategyStateStore,
        external_holder_ids: Collection[str] = (),
    ) -> None:
        """`external_holder_ids` identify summaries of data from outside the fleet.

        Such a holder is never in range, so the quota for absent holders does not apply to its
        summary. It also has no vote on whether a node's labels are wrong.
        """
        self.initial_model = initial_model
        self.served_model: StoredModel | None = None
        self.is_retraining = False  # if so, the served model is no longer the base
        self.schedule = SummarySchedule(learner, initial_model, external_holder_ids)
        self.fetcher = SummaryFetcher(learner)
        self.conflict_tracker = LabelConflictTracker(learner, state_store)
        self._learner = learner
        self._store = learner.store
        self._state_store = state_store
        self._external_holder_ids = external_holder_ids
        self._replacements: dict[str, str] = {}  # the likely successor of each reinstalled holder

    @property
    def sources(self) -> dict[str, SummarySource]:
        """The sources of the base trunk's summaries, by holder ID."""
        return self.schedule.sources

    @property
    def base_model(self) -> StoredModel:
        """The served model, or the initial one if the served model does not descend from it."""
        served = self.served_model
        if served and served.origin == self.initial_model.trunk and not self.is_retraining:
            return served
        return self.initial_model

    @property
    def is_base_served(self) -> bool:
        return self.base_model is self.served_model

    @property
    def required_labels(self) -> tuple[str, ...]:
        """The labels that any new model has to keep."""
        served_labels = self.served_model.labels if self.served_model else ()
        return self._select_required_labels(served_labels, self.sources)

    async def reload_from_store(self) -> None:
        """Read the served model and the summaries' sources. A new trunk cancels the fetches."""
        previous_trunk = self.schedule.model.trunk
        self.served_model = await asyncio.to_thread(self._store.get_served_model)
        trunk = self.base_model.trunk
        if trunk != previous_trunk:
            await self.fetcher.cancel_fetches()
        self.schedule.sources = await asyncio.to_thread(self._store.get_summary_sources, trunk)
        self.schedule.model = self.base_model
        self._replacements = self._find_replacements()

    async def refresh_summaries(self) -> bool:
        """Delete obsolete summaries and fetch due ones. Return whether any fetch was started."""
        await self._store_fetched_summaries()
        for holder_id in self.schedule.find_retractions(self.fetcher.pending_origin_ids):
            await self.set_summary(holder_id, None, withdraws_samples=True)
        while holder_id := self._find_evictable_holder_id():
            await self.set_summary(holder_id, None)
        if not await self._start_due_fetches():
            return False
        await self.fetcher.wait_for_results()
        await self._store_fetched_summaries()
        return True

    async def set_summary(
        self,
        holder_id: str,
        entry: SummaryEntry | None,
        payload: bytes = b"",
        *,
        withdraws_samples: bool = False,
    ) -> None:
        """Replace a holder's summary of the base trunk, or retract it if `entry` is None."""
        new_sources = dict(self.sources)
        previous_source = new_sources.pop(holder_id, None)
        if entry:
            new_sources[holder_id] = entry[0]
            if previous_source and is_withdrawal(previous_source, entry[0]):
                withdraws_samples = True
        state = self._state_store.state
        known_labels = state.retracted_labels | _collect_labels(self.sources)
        withdrawing_ids = {holder_id} if withdraws_samples else set()
        await self._state_store.update_state(
            retracted_labels=known_labels - _collect_labels(new_sources),
            withdrawing_holder_ids=state.withdrawing_holder_ids | withdrawing_ids,
        )
        trunk = self.base_model.trunk
        await asyncio.to_thread(self._store.set_summary, trunk, holder_id, entry, payload)
        if withdraws_samples:
            version = entry[0].version if entry else ""
            await asyncio.to_thread(self._store.delete_stale_summaries, holder_id, version)
        await self.reload_from_store()

    async def build_relay_offers(self) -> dict[str, dict[str, RelayOffer]]:
        """Return the offers for the base trunk, and for the initial one, which any peer has."""
        sources_by_trunk = {self.base_model.trunk: self.sources}
        if (initial_trunk := self.initial_model.trunk) not in sources_by_trunk:
            sources_by_trunk[initial_trunk] = await asyncio.to_thread(
                self._store.get_summary_sources, initial_trunk
            )
        contributors = self._learner.get_contributors()
        return {
            trunk: {
                holder_id: build_relay_offer(source)
                for holder_id, source in sources.items()
                if source.statement
                and (contributor := contributors.get(holder_id))
                and not includes_withdrawn_samples(source, None, contributor)
            }
            for trunk, sources in sources_by_trunk.items()
        }

    def filter_consistent_holders(self, holders: Iterable[DataHolder]) -> list[DataHolder]:
        return self.conflict_tracker.filter_consistent_holders(holders, self.sources)

    def get_consistent_goal_holders(self) -> list[DataHolder]:
        return self.filter_consistent_holders(get_goal_holders(self._learner))

    def compute_fingerprint(self) -> str:
        """Return a digest of everything that determines the solved head."""
        return self._digest_inputs(self.base_model.trunk, self.sources, self.required_labels)

    def build_provenance(
        self, model: Model, sources: Mapping[str, SummarySource], *, is_solved: bool
    ) -> HeadProvenance:
        """Describe `model`, with the fingerprint that there will be once it is served."""
        required_labels = self._select_required_labels(model.head.labels, sources)
        fingerprint = self._digest_inputs(model.trunk.digest, sources, required_labels)
        return HeadProvenance(fingerprint, tuple(sorted(sources)), is_solved)

    async def merge_checked_summaries(self, base_head: Head | None) -> Summary | None:
        """Update the label conflicts, and return the sum of the base trunk's summaries."""
        trunk = self.base_model.trunk
        width = self.base_model.architecture.width
        label_means: list[HolderLabelMean] = []
        summary = await asyncio.to_thread(
            self.merge_stored_summaries, trunk, width, base_head, label_means, unweighted=True
        )
        if summary is None:
            return None
        await self.conflict_tracker.update_conflicts(
            label_means,
            self.sources,
            summary.apply_inverse_covariance,
            self._replacements,
        )
        if any(map(self.conflict_tracker.has_conflict, self.sources)):
            return await asyncio.to_thread(self.merge_stored_summaries, trunk, width, base_head)
        return summary

    def merge_stored_summaries(
        self,
        trunk: str,
        width: int,
        fallback_head: Head | None = None,
        label_means: list[HolderLabelMean] | None = None,
        *,
        unweighted: bool = False,
        holder_ids: Collection[str] | None = None,
        local_summary: Summary | None = None,
    ) -> Summary | None:
        """Return the sum of the stored summaries of `trunk`, or of `holder_ids`. This blocks.

        A required label whose summaries were damaged is represented by the mean that
        `fallback_head` recorded. Each node's means are appended to `label_means`, if given.
        `local_summary` stands in for the node's own. `unweighted` ignores label conflicts.
        """

        def iter_summaries() -> Iterator[Summary]:
            missing_labels = set(self.required_labels)
            for holder_id in sorted(filter_outlier_sources(self._store.get_summary_sources(trunk))):
                if holder_id in self._learner.blocked_peer_ids or (
                    holder_ids is not None and holder_id not in holder_ids
                ):
                    continue
                summary = local_summary if holder_id == LOCAL_HOLDER_ID else None
                summary = summary or self._store.load_summary(trunk, holder_id, width)
                if summary:
                    missing_labels -= summary.counts.keys()
                    if label_means is not None and holder_id not in self._external_holder_ids:
                        label_means.extend(self._extract_label_means(holder_id, summary))
                    if not unweighted:
                        summary = self.conflict_tracker.downweight_summary(holder_id, summary)
                    yield summary
                del summary  # frees its memory before the next one is loaded
            if missing_labels and fallback_head:
                labels = tuple(missing_labels)
                if bounds := fallback_head.with_labels(labels).bounds:
                    yield Summary.from_means(labels, bounds.centres)

        return merge_summaries(iter_summaries(), width)

    def _find_replacements(self) -> dict[str, str]:
        sources, contributors = self.sources, self._learner.get_contributors()
        present_ids = {holder.id for holder in self._learner.get_holders()}
        return find_likely_replacements(
            {key: contributors[key] for key in sources.keys() & contributors.keys()}, present_ids
        )

    def _digest_inputs(
        self, trunk: str, sources: Mapping[str, SummarySource], required_labels: tuple[str, ...]
    ) -> str:
        versions = sorted(
            (holder_id, source.version, source.rank) for holder_id, source in sources.items()
        )
        goal_labels = sorted(filter(self._learner.options.is_goal_label, _collect_labels(sources)))
        inputs = (trunk, versions, goal_labels, required_labels)
        return compute_digest(repr((*inputs, *sorted(self._replacements.items()))).encode())

    def _select_required_labels(
        self, model_labels: Iterable[str], sources: Mapping[str, SummarySource]
    ) -> tuple[str, ...]:
        withdrawn_labels = self._state_store.state.retracted_labels - _collect_labels(sources)
        goal_labels = filter(self._learner.options.is_goal_label, model_labels)
        return tuple(label for label in goal_labels if label not in withdrawn_labels)

    def _extract_label_means(self, holder_id: str, summary: Summary) -> list[HolderLabelMean]:
        is_goal_label = self._learner.options.is_goal_label
        return [
            HolderLabelMean(holder_id, label, count, mean, is_goal_label(label))
            for (label, count), mean in zip(summary.counts.items(), summary.means, strict=True)
        ]

    def _find_evictable_holder_id(self) -> str:
        """If the quota is exceeded, return the oldest absent holder that no label depends on."""
        absent_ids = self.schedule.find_absent_holder_ids()
        if len(absent_ids) <= self._store.max_absent_summaries:
            return ""
        holder_counts = self.conflict_tracker.count_consistent_holders(self.sources)
        for holder_id in absent_ids:
            own_count = 0 if self.conflict_tracker.has_conflict(holder_id) else 1
            if all(holder_counts[label] > own_count for label in self.sources[holder_id].labels):
                return holder_id
        return ""

    async def _start_due_fetches(self) -> bool:
        """Return whether any fetch was started."""
        schedule, fetcher = self.schedule, self.fetcher
        due_holders = [
            holder
            for holder in schedule.get_due_holders()
            if holder.id not in fetcher.pending_origin_ids
        ]
        holders = fetcher.select_next_holders(due_holders, schedule.count_summarised_samples())
        relays = [
            holder
            for holder in self._learner.get_holders()
            if fetcher.can_fetch_from(holder, holders)
            and holder not in holders
            and schedule.select_relay_requests(holder, fetcher.pending_origin_ids)
        ]
        if not (senders := [*holders, *relays]):
            return False
        description = senders[0].name if len(senders) == 1 else f"{len(senders)} nodes"
        self._learner.set_activity(f"requesting summaries from {description}")
        trunk = (await asyncio.to_thread(self._store.load_model, self.base_model)).trunk
        model = Model.with_zero_head(trunk)
        is_trained = self.base_model.trunk != self.initial_model.trunk
        for holder in holders:
            fetcher.start_fetch(holder, model, augmented=is_trained)
        for relay in relays:
            requests = schedule.select_relay_requests(relay, fetcher.pending_origin_ids)
            if requests and fetcher.can_fetch_from(relay):
                fetcher.start_relay(relay, trunk, requests)
        return bool(fetcher.pending_holders)

    async def _store_fetched_summaries(self) -> None:
        for result in self.fetcher.pop_results():
            origin_id = result.origin_id
            source, summary, payload = result.received
            previous_source = self.sources.get(origin_id)
            holder = result.sender if result.sender.id == origin_id else None
            if previous_source and not holder and source.counter < previous_source.counter:
                continue
            self.schedule.record_fetch(origin_id, result.duration_seconds)
            withdraws_samples = previous_source is not None and includes_withdrawn_samples(
                previous_source, holder, self._learner.get_contributors().get(origin_id)
            )
            await self.set_summary(
                origin_id, (source, summary), payload, withdraws_samples=withdraws_samples
            )
            await self._record_summary(result)

    async def _record_summary(self, result: FetchedSummary) -> None:
        source, summary, _ = result.received
        detail = f"{sum(summary.counts.values())} samples of {', '.join(summary.counts)}"
        if source.rank is not None:
            detail += ", in compact form"
        name = result.sender.name
        if result.origin_id != result.sender.id:
            detail += f", relayed by {name}"
            contributor = self._learner.get_contributors().get(result.origin_id)
            name = contributor.announcement.name if contributor else result.origin_id
        await asyncio.to_thread(self._store.record_event, "summary", detail, name)


def compute_max_magnitude(sources: Mapping[str, SummarySource]) -> float:
    """Return the largest plausible feature magnitude: relative to the local summary, if any."""
    if LOCAL_HOLDER_ID in sources:
        reference_magnitude = sources[LOCAL_HOLDER_ID].magnitude
    else:
        reference_magnitude = median_low([source.magnitude for source in sources.values()] or [0.0])
    return _MAX_MAGNITUDE_RATIO * max(1.0, reference_magnitude)


def filter_outlier_sources(sources: Mapping[str, SummarySource]) -> dict[str, SummarySource]:
    """Return `sources` without those whose magnitude would dominate the sum."""
    max_magnitude = compute_max_magnitude(sources)
    return {
        holder_id: source
        for holder_id, source in sources.items()
        if source.magnitude <= max_magnitude
    }


def _collect_labels(sources: Mapping[str, SummarySource]) -> set[str]:
    return {label for source in sources.values() for label in source.labels}
