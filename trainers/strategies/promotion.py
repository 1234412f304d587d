"""The promotion of trained candidates: a new trunk, or a head that was not solved."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from opl.trainers.core.evaluation import forecast_label_metrics
from opl.trainers.core.model import Head, Model
from opl.trainers.core.summary import Summary, merge_summaries, solve_head
from opl.trainers.strategies.accuracy_assessment import assess_trained_model
from opl.trainers.strategies.interface import (
    TRAINED_HEAD_SLOT,
    DataHolder,
    LearnerContext,
    Promotion,
    SpilledSummary,
    StoredModel,
    SummaryEntry,
)
from opl.trainers.strategies.model_comparison import (
    ComparisonEntry,
    ComparisonResult,
    compare_models,
)
from opl.trainers.strategies.peer_group import NeighbourClient, PeerGroup
from opl.trainers.strategies.state import StrategyStateStore
from opl.trainers.strategies.summaries import SummaryManager, filter_outlier_sources
from opl.trainers.strategies.summary_fetcher import SummaryFetcher

_FORECAST_WEIGHT = 0.4  # held-out samples for each sample in an absent holder's summary
# A trunk trained on fewer samples is a worse start for partial-label training than the initial one.
_MIN_START_TRUNK_SAMPLES = 1000


class _TrainedHead(NamedTuple):
    trunk: str
    head: Head


class ModelPromoter:
    """Puts trained candidates through the promotion check, and serves those that pass.

    This is also all that an update task sees of the strategy, so it exposes the parts of its
    `summary_manager` that such tasks need.
    """

    def __init__(
        self,
        learner: LearnerContext,
        summary_manager: SummaryManager,
        state_store: StrategyStateStore,
    ) -> None:
        self.freeze_reason = ""  # set by an update task that needs the trunk to stay unchanged
        self._learner = learner
        self._store = learner.store
        self._summaries = summary_manager
        self._state_store = state_store
        self._trained_head: _TrainedHead | None = None  # cached: loading it reads the whole trunk

    @property
    def initial_model(self) -> StoredModel:
        return self._summaries.initial_model

    @property
    def served_model(self) -> StoredModel | None:
        return self._summaries.served_model

    @property
    def base_model(self) -> StoredModel:
        """The same object as `served_model`, unless learning starts from `initial_model`."""
        return self._summaries.base_model

    @property
    def required_labels(self) -> tuple[str, ...]:
        """The labels that any new model has to keep."""
        return self._summaries.required_labels

    @property
    def summary_fetcher(self) -> SummaryFetcher:
        return self._summaries.fetcher

    @property
    def lineage_trunk(self) -> str:
        """The trunk at which the partial-label rounds that led to the base trunk began.

        This is the base trunk itself if no such rounds led to it.
        """
        trunk = self.base_model.trunk
        return self._state_store.state.lineage_trunks.get(trunk, trunk)

    @property
    def partial_training_start(self) -> StoredModel:
        """The base model, or the initial one if the base trunk saw too few samples."""
        if self.base_model.trunk == self._state_store.state.undertrained_trunk:
            return self.initial_model
        return self.base_model

    def create_peer_group(self) -> PeerGroup:
        """Return an empty group that does not invite holders whose summary is being fetched."""
        return PeerGroup(self._learner, self.summary_fetcher)

    def filter_consistent_holders(self, holders: Iterable[DataHolder]) -> list[DataHolder]:
        """Return `holders` without the labels on which they contradict the other holders."""
        return self._summaries.filter_consistent_holders(holders)

    async def set_summary(self, holder_id: str, entry: SummaryEntry | None) -> None:
        """Replace or retract a summary of the base trunk. The next iteration solves the head."""
        await self._summaries.set_summary(holder_id, entry)

    def load_trained_head(self, stored_model: StoredModel) -> Head | None:
        """Return the head that the trunk of `stored_model` was trained with. This blocks."""
        if stored_model.trunk == self.initial_model.trunk:
            return None
        if self._trained_head is None or self._trained_head.trunk != stored_model.trunk:
            if (checkpoint := self._store.load_checkpoint(TRAINED_HEAD_SLOT)) is None:
                return None
            model, _ = checkpoint
            self._trained_head = _TrainedHead(model.trunk.digest, model.head)
        trunk, head = self._trained_head
        return head if trunk == stored_model.trunk else None

    async def promote_model(self, promotion: Promotion, origin: str) -> None:
        """Serve `promotion` without a check."""
        await asyncio.to_thread(self._store.promote_model, promotion, origin)
        await self._summaries.reload_from_store()

    async def promote_if_better(
        self,
        peer_group: PeerGroup,
        model: Model,
        reason: str,
        extra_summaries: Mapping[str, SummaryEntry] | None = None,
    ) -> bool:
        """Serve `model` if it passes the check on `peer_group`, and return whether it did.

        The members summarise its trunk. With `extra_summaries`, which are by holder ID, those
        summaries must cover every label of `model`.
        """
        summaries = await self._fetch_spilled_summaries(peer_group, model)
        for holder_id, entry in (extra_summaries or {}).items():
            summaries[holder_id] = await asyncio.to_thread(self._store.spill_summary, *entry)
        summary = await asyncio.to_thread(
            _merge_spilled_summaries, summaries, model.trunk.architecture.width
        )
        if summary is None or not summary.counts.keys() >= set(model.head.labels):
            return False
        bounded_model = replace(model, head=summary.attach_bounds(model.head))
        challenger = ComparisonEntry(bounded_model, lambda: summary)
        result = await compare_models(peer_group, challenger, await self.load_incumbent(), {})
        if not result.is_better:
            return False
        initial_trunk = self.initial_model.trunk
        lineage_trunk = model.trunk.digest
        has_few_samples = sum(summary.counts.values()) < _MIN_START_TRUNK_SAMPLES
        if has_few_samples and self.lineage_trunk == initial_trunk:
            # Partial-label training continues as if this trunk had not been served.
            lineage_trunk = initial_trunk
            if self.partial_training_start.trunk == initial_trunk:
                await self._state_store.update_state(undertrained_trunk=model.trunk.digest)
        promotion = _build_promotion(result, reason, summary, summaries)
        await self._promote_trunk(promotion, result, model, lineage_trunk)
        return True

    async def promote_from_stored_summaries(
        self, peer_group: PeerGroup, trained_model: Model, reason: str
    ) -> bool:
        """Serve the trunk of `trained_model` if it passes the check, and return whether it did.

        Its head is solved from its stored summaries. Forecasts stand in for the held-out samples
        of the holders that are not in `peer_group`.
        """
        trunk = trained_model.trunk
        labels = self.required_labels
        incumbent = await self.load_incumbent()
        summary = await asyncio.to_thread(
            self._summaries.merge_stored_summaries, trunk.digest, trunk.architecture.width
        )
        if incumbent is None or summary is None or not summary.counts.keys() >= set(labels):
            return False
        present_counts = peer_group.count_samples_by_label(peer_group.get_responsive_members())
        absent_sample_counts = {
            label: round(_FORECAST_WEIGHT * max(0, summary.counts[label] - present_counts[label]))
            for label in labels
        }
        challenger = await asyncio.to_thread(_solve_challenger, trained_model, summary, labels)
        incumbent = await asyncio.to_thread(self._add_forecast, incumbent, labels)
        result = await compare_models(peer_group, challenger, incumbent, absent_sample_counts)
        if result.is_better:
            promotion = _build_promotion(result, reason, summary, {})
            await self._promote_trunk(promotion, result, trained_model, self.lineage_trunk)
        return result.is_better

    async def _fetch_spilled_summaries(
        self, peer_group: PeerGroup, model: Model
    ) -> dict[str, SpilledSummary]:
        spill_lock = asyncio.Lock()  # spilling a summary takes memory for two more copies

        async def fetch_summary(member: NeighbourClient) -> SpilledSummary:
            source, summary = await member.request_summary(model)
            async with spill_lock:
                return await asyncio.to_thread(self._store.spill_summary, source, summary)

        summaries = await peer_group.map_members(fetch_summary)
        return {member.holder.id: spilled for member, spilled in summaries.items()}

    async def load_incumbent(self, loaded_model: Model | None = None) -> ComparisonEntry | None:
        """Return the served model as it is evaluated, with only the required labels.

        `loaded_model` saves a read of the served model.
        """
        if (served := self.served_model) is None:
            return None
        model = loaded_model
        if model is None or served.check_id:
            model = await asyncio.to_thread(self._store.load_model, served.check_model)
        if self.required_labels != served.labels:
            model = model.filter_labels(set(self.required_labels).__contains__)

        def load_summary() -> Summary | None:
            width = served.architecture.width
            return self._summaries.merge_stored_summaries(served.trunk, width, model.head)

        return ComparisonEntry(model, load_summary)

    def _add_forecast(self, incumbent: ComparisonEntry, labels: tuple[str, ...]) -> ComparisonEntry:
        """Return `incumbent` with the forecast of a head solved from its summaries. This blocks."""
        if (summary := incumbent.load_summary()) is None:
            return incumbent
        trained_head = self.load_trained_head(self.base_model)
        solved_head = solve_head(summary, labels, trained_head)
        forecast = forecast_label_metrics(summary, solved_head, trained_head)
        return replace(incumbent, forecast=forecast)

    async def _promote_trunk(
        self,
        promotion: Promotion,
        result: ComparisonResult,
        trained_model: Model,
        lineage_trunk: str,
    ) -> None:
        trunk = trained_model.trunk.digest
        # The old trunk's entry stays, in case the power fails before the promotion.
        lineage_trunks = {self.base_model.trunk: self.lineage_trunk, trunk: lineage_trunk}
        await self._state_store.update_state(lineage_trunks=lineage_trunks)
        sources = await asyncio.to_thread(self._store.get_summary_sources, trunk)
        sources |= {holder_id: source for holder_id, (source, _) in promotion.summaries.items()}
        provenance = self._summaries.build_provenance(promotion.model, sources, is_solved=False)
        labels = promotion.model.head.labels
        accuracies = assess_trained_model(
            labels, result.held_out_metrics, sources
        ).build_accuracies()
        promotion = replace(promotion, accuracies=accuracies, provenance=provenance)
        await self.promote_model(promotion, self.initial_model.trunk)
        await asyncio.to_thread(self._store.set_checkpoint, TRAINED_HEAD_SLOT, (trained_model, b""))
        self._trained_head = _TrainedHead(trunk, trained_model.head)


def _solve_challenger(
    trained_model: Model, summary: Summary, labels: tuple[str, ...]
) -> ComparisonEntry:
    """Return the trunk of `trained_model` with a head solved from `summary`, and its forecast."""
    head = summary.attach_bounds(solve_head(summary, labels, trained_model.head))
    forecast = forecast_label_metrics(summary, head, trained_model.head)
    return ComparisonEntry(Model(trained_model.trunk, head), lambda: summary, forecast)


def _merge_spilled_summaries(summaries: Mapping[str, SpilledSummary], width: int) -> Summary | None:
    """Return the sum of `summaries` without outliers, loading one at a time."""
    sources = {holder_id: source for holder_id, (source, _) in summaries.items()}
    loaders = (summaries[holder_id][1] for holder_id in filter_outlier_sources(sources))
    return merge_summaries((load_summary() for load_summary in loaders), width)


def _build_promotion(
    result: ComparisonResult,
    reason: str,
    merged_summary: Summary,
    new_summaries: Mapping[str, SpilledSummary],
) -> Promotion:
    model = result.calibrated_model
    sample_count = count_samples(merged_summary, model.head.labels)
    return Promotion(model, reason, {}, new_summaries, sample_count)


def count_samples(summary: Summary, labels: tuple[str, ...]) -> int:
    return sum(summary.counts.get(label, 0) for label in labels)
