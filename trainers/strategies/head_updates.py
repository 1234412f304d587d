"""Keeps the served head equal to the one that the current summaries imply.

A solved head replaces the previous solved head of its trunk without a check. Evaluation only sets
its confidence, so it may follow the promotion.
"""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from opl.protocol.messages import LabelMetrics
from opl.trainers.core.evaluation import (
    EvaluationMetrics,
    forecast_label_metrics,
    simulate_label_metrics,
)
from opl.trainers.core.model import Head, Model, Recipe, Trunk
from opl.trainers.core.summary import Summary, solve_head
from opl.trainers.strategies.accuracy_assessment import (
    AccuracyAssessment,
    assess_solved_head,
    assess_trained_model,
)
from opl.trainers.strategies.interface import (
    LOCAL_HOLDER_ID,
    DataHolder,
    HeadProvenance,
    LearnerContext,
    Promotion,
)
from opl.trainers.strategies.model_comparison import (
    ComparisonEntry,
    ComparisonResult,
    compare_models,
)
from opl.trainers.strategies.peer_group import NeighbourClient, PeerGroup, describe_out_of_scale
from opl.trainers.strategies.promotion import ModelPromoter, count_samples
from opl.trainers.strategies.state import StrategyStateStore
from opl.trainers.strategies.summaries import (
    SummaryManager,
    compute_max_magnitude,
    filter_outlier_sources,
)

# A head solved from this multiple of the served head's samples is likely to be better.
_SIGNIFICANT_SAMPLE_GROWTH = 1.15
# If sending the models to a holder takes longer, its summary is replayed instead.
_MAX_EVALUATION_TRANSFER_SECONDS = 10.0
_LOCAL_CHANGE_POLL_SECONDS = 0.1  # while peers evaluate a head


@dataclass
class _Solution:
    """The uncalibrated head of one set of summaries, and what is known of its accuracy."""

    head: Head
    provenance: HeadProvenance  # its `logit_scale` applies until there is a report
    sample_count: int
    check_head: Head | None = None  # solved without the node's own held-out samples
    reports: dict[str, dict[str, LabelMetrics]] = field(default_factory=dict)  # by holder ID
    assessment: AccuracyAssessment | None = None  # from `reports` and the summaries


class HeadUpdater:
    """Solves, serves and calibrates heads on the base trunk of `summary_manager`."""

    def __init__(
        self,
        learner: LearnerContext,
        summary_manager: SummaryManager,
        promoter: ModelPromoter,
        state_store: StrategyStateStore,
    ) -> None:
        self._learner = learner
        self._store = learner.store
        self._summaries = summary_manager
        self._promoter = promoter
        self._state_store = state_store
        self._checked_fingerprint = state_store.state.solved_fingerprint
        self._solution: _Solution | None = None

    @property
    def is_served_head_current(self) -> bool:
        """Whether the served model was promoted on the summaries as they are now."""
        served = self._summaries.served_model
        provenance = served.provenance if served else None
        return bool(provenance and provenance.fingerprint == self._summaries.compute_fingerprint())

    async def refresh_head(self) -> bool:
        """Solve a head if the summaries have changed. Return whether that was due."""
        summaries = self._summaries
        if summaries.is_retraining:
            if summaries.fetcher.pending_holders:
                return False
        elif self.is_served_head_current:
            self._checked_fingerprint = ""
            return False
        elif summaries.compute_fingerprint() == self._checked_fingerprint:
            return False
        await self._update_head()
        self._checked_fingerprint = (
            "" if self.is_served_head_current else summaries.compute_fingerprint()
        )
        await self._state_store.update_state(solved_fingerprint=self._checked_fingerprint)
        return True

    async def refresh_calibration(self) -> bool:
        """Have the served head evaluated by each holder in range. Return whether any was due."""
        served = self._summaries.served_model
        if not (served and served.provenance and served.has_solved_head and served.labels):
            return False
        if self._summaries.fetcher.pending_holders or not self.is_served_head_current:
            return False
        evaluator_ids = {holder.id for holder in self._select_evaluators() if holder.is_available}
        if served.provenance.is_assessed and evaluator_ids.issubset(
            served.provenance.evaluator_ids
        ):
            return False
        base = await asyncio.to_thread(self._store.load_model, served)
        solution = self._solution
        if solution is None or solution.provenance.fingerprint != served.provenance.fingerprint:
            summary = await self._merge_summaries(base.head)
            solution = await self._solve_head(base, summary) if summary else None
            if solution is None or solution.head.labels != served.labels:
                await self._summaries.reload_from_store()  # a summary was damaged
                return not self.is_served_head_current
        if await self._evaluate_until_local_change(base.trunk, solution):
            revision = self._build_promotion(base.trunk, solution, reason="")
            await asyncio.to_thread(self._store.revise_versions, {served.id: revision})
            await self._summaries.reload_from_store()
        return True

    async def _update_head(self) -> None:
        summaries = self._summaries
        base = await asyncio.to_thread(self._store.load_model, summaries.base_model)
        await self._record_outlier_summaries()
        summary = await self._merge_summaries(base.head)
        solution = await self._solve_head(base, summary) if summary else None
        if not (summary and solution and await self._may_serve(base, summary, solution)):
            await self._drop_withdrawn_labels(summary)
            return
        del summary
        if not self._can_defer_evaluation(solution.head):
            await self._evaluate_head(base.trunk, solution)
        summary_count = len(summaries.sources)
        noun = "summaries" if summary_count > 1 else "summary"
        reason = f"head solved from {summary_count} {noun}"
        promotion = self._build_promotion(base.trunk, solution, reason)
        await self._promoter.promote_model(promotion, summaries.initial_model.trunk)

    async def _merge_summaries(self, base_head: Head) -> Summary | None:
        # The means that a head has recorded may include the withdrawn samples.
        has_withdrawal = bool(self._state_store.state.withdrawing_holder_ids)
        return await self._summaries.merge_checked_summaries(None if has_withdrawal else base_head)

    async def _solve_head(self, base: Model, summary: Summary) -> _Solution | None:
        """Return None if `summary` has no label of the goal."""
        labels = tuple(filter(self._learner.options.is_goal_label, summary.counts))
        if not labels:
            return None
        head = await asyncio.to_thread(self._solve_bounded_head, summary, labels)
        provenance = await asyncio.to_thread(
            self._summaries.build_provenance,
            Model(base.trunk, head),
            self._summaries.sources,
            is_solved=True,
        )
        previous = self._summaries.base_model.provenance
        if previous and previous.is_solved and self._can_defer_evaluation(head):
            logit_scale = previous.logit_scale
        elif any(holder.is_private for holder in self._learner.get_holders()):
            # Few samples get no evaluation, which would otherwise correct an optimistic estimate.
            forecast = await asyncio.to_thread(forecast_label_metrics, summary, head, None)
            logit_scale = EvaluationMetrics(forecast).logit_scale
        else:
            logit_scale = await asyncio.to_thread(estimate_logit_scale, head, summary)
        provenance = replace(provenance, logit_scale=logit_scale)
        self._solution = _Solution(head, provenance, count_samples(summary, labels))
        return self._solution

    def _solve_bounded_head(self, summary: Summary, labels: tuple[str, ...]) -> Head:
        trained_head = self._promoter.load_trained_head(self._summaries.base_model)
        return summary.attach_bounds(solve_head(summary, labels, trained_head))

    def _can_defer_evaluation(self, head: Head) -> bool:
        """Return whether `head` has no new label from a peer, and replaces a solved head."""
        base = self._summaries.base_model
        local_source = self._summaries.sources.get(LOCAL_HOLDER_ID)
        known_labels = {*base.labels, *(local_source.labels if local_source else ())}
        is_solved_head_served = self._summaries.is_base_served and base.has_solved_head
        return is_solved_head_served and bool(base.labels) and known_labels.issuperset(head.labels)

    async def _may_serve(self, base: Model, summary: Summary, solution: _Solution) -> bool:
        """Return whether `solution` needs no promotion check, or passes it."""
        summaries = self._summaries
        served = summaries.served_model
        if served is None or not served.labels or summaries.is_retraining:
            return True
        if len(solution.head.labels) == 1:  # every model of a single label has the same accuracy
            return set(solution.head.labels).issuperset(summaries.required_labels)
        architecture = base.trunk.architecture
        if summaries.is_base_served:
            if served.has_solved_head or self._state_store.state.withdrawing_holder_ids:
                return True
        elif not accepts_same_data(served.architecture.recipe, architecture.recipe):
            return True
        elif served.architecture.name == architecture.name and not served.is_trained:
            # The same frozen model, which has been fitted to the data's new columns or scaling.
            return set(solution.head.labels).issuperset(summaries.required_labels)
        incumbent = await self._promoter.load_incumbent(base if summaries.is_base_served else None)
        assert incumbent
        has_more_samples = False
        if summaries.is_base_served:
            incumbent = replace(incumbent, load_summary=lambda: summary)
            has_more_samples = solution.sample_count >= _SIGNIFICANT_SAMPLE_GROWTH * served.samples
        self._learner.set_activity("checking a new head")
        async with self._promoter.create_peer_group() as peer_group:
            await peer_group.invite_holders(self._select_evaluators())
            model = await self._get_check_model(peer_group, base.trunk, solution)
            challenger = ComparisonEntry(model, lambda: summary, has_more_samples=has_more_samples)
            result = await compare_models(peer_group, challenger, incumbent, {})
        if not result.is_better and summaries.is_base_served:
            await self._recalibrate_trained_head(result, has_more_samples, solution)
        return result.is_better

    async def _recalibrate_trained_head(
        self, result: ComparisonResult, has_more_samples: bool, solution: _Solution
    ) -> None:
        """Keep the served head's new scale, if `result` has better evidence for it."""
        served, model = self._summaries.base_model, result.calibrated_model
        is_measured = result.held_out_metrics.labels.keys() >= set(served.labels)
        if model.head.labels == served.labels and has_more_samples and is_measured:
            accuracies = assess_trained_model(
                served.labels, result.held_out_metrics, self._summaries.sources
            ).build_accuracies()
            revision = Promotion(
                model, "", accuracies, {}, solution.sample_count, served.provenance
            )
            await asyncio.to_thread(self._store.revise_versions, {served.id: revision})
            await self._summaries.reload_from_store()

    async def _drop_withdrawn_labels(self, summary: Summary | None) -> None:
        """Serve the served model without the labels that are no longer required."""
        served, labels = self._summaries.served_model, self._summaries.required_labels
        if served is None or labels == served.labels:
            return
        model = await asyncio.to_thread(self._store.load_model, served)
        provenance = served.provenance and replace(served.provenance, fingerprint="")
        promotion = Promotion(
            model.filter_labels(set(labels).__contains__),
            "labels were withdrawn",
            {},
            {},
            count_samples(summary, labels) if summary else 0,
            provenance,
        )
        await self._promoter.promote_model(promotion, served.origin)

    async def _evaluate_until_local_change(self, trunk: Trunk, solution: _Solution) -> bool:
        """Return False if a change of the node's own data, which has priority, cut this short."""
        task = asyncio.create_task(self._evaluate_head(trunk, solution))
        try:
            while not (await asyncio.wait([task], timeout=_LOCAL_CHANGE_POLL_SECONDS))[0]:
                due_holders = self._summaries.schedule.get_due_holders()
                if any(h.id == LOCAL_HOLDER_ID and h.is_available for h in due_holders):
                    return False
            task.result()
            return True
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def _evaluate_head(self, trunk: Trunk, solution: _Solution) -> None:
        """Add the reports of the holders in range that have not given one, and assess the head."""
        self._learner.set_activity("evaluating a new head")
        holders = [
            holder for holder in self._select_evaluators() if holder.id not in solution.reports
        ]
        async with self._promoter.create_peer_group() as peer_group:
            await peer_group.invite_holders(holders)
            model = await self._get_check_model(peer_group, trunk, solution)
            reports = await peer_group.map_members(lambda member: member.request_evaluation(model))
        solution.reports |= {member.holder.id: report for member, report in reports.items()}
        if reports or solution.assessment is None:
            solution.assessment = None  # the next line may be cancelled
            solution.assessment = await self._assess_head(trunk, solution)

    async def _assess_head(self, trunk: Trunk, solution: _Solution) -> AccuracyAssessment:
        summaries, labels, reports = self._summaries, solution.head.labels, solution.reports
        metrics = EvaluationMetrics.from_reports(reports[key] for key in sorted(reports))
        sources = filter_outlier_sources(summaries.sources)
        base = summaries.base_model
        if base.trunk != summaries.initial_model.trunk:
            return assess_trained_model(labels, metrics, sources)

        def merge_summaries(holder_ids: Collection[str]) -> Summary | None:
            width = trunk.architecture.width
            return summaries.merge_stored_summaries(base.trunk, width, holder_ids=holder_ids)

        local_labels = reports.get(LOCAL_HOLDER_ID, {}).keys()
        return await assess_solved_head(labels, metrics, local_labels, sources, merge_summaries)

    async def _get_check_model(
        self, peer_group: PeerGroup, trunk: Trunk, solution: _Solution
    ) -> Model:
        """Return a model that has seen none of the held-out samples of `peer_group`."""
        summaries = self._summaries

        async def solve_check_head(member: NeighbourClient) -> None:
            if member.holder.id != LOCAL_HOLDER_ID or solution.check_head:
                return
            is_trained = summaries.base_model.trunk != summaries.initial_model.trunk
            _, local_summary = await member.request_summary(Model.with_zero_head(trunk), is_trained)
            head = solution.head
            summary = await asyncio.to_thread(
                summaries.merge_stored_summaries,
                summaries.base_model.trunk,
                trunk.architecture.width,
                head,
                local_summary=local_summary,
            )
            # The data may have changed since `head` was solved, which makes another one due.
            if summary and summary.counts.keys() >= set(head.labels):
                solution.check_head = await asyncio.to_thread(
                    self._solve_bounded_head, summary, head.labels
                )

        await peer_group.map_members(solve_check_head)
        return Model(trunk, solution.check_head or solution.head)

    def _build_promotion(self, trunk: Trunk, solution: _Solution, reason: str) -> Promotion:
        assessment, logit_scale = solution.assessment, solution.provenance.logit_scale
        if assessment:
            logit_scale = assessment.select_logit_scale(logit_scale)
        provenance = replace(
            solution.provenance,
            logit_scale=logit_scale,
            evaluator_ids=tuple(sorted(solution.reports)),
            is_assessed=assessment is not None,
        )
        check_head = solution.check_head
        return Promotion(
            Model(trunk, solution.head.scale_logits(logit_scale)),
            reason,
            assessment.build_accuracies() if assessment else {},
            {},
            solution.sample_count,
            provenance,
            check_model=Model(trunk, check_head.scale_logits(logit_scale)) if check_head else None,
        )

    def _select_evaluators(self) -> list[DataHolder]:
        """Return the holders that have the base trunk, and can receive two heads in time."""
        base = self._summaries.base_model
        label_count = max(1, len(self._summaries.schedule.count_summarised_samples()))
        size_bytes = 2 * 4 * label_count * base.architecture.width
        return [
            holder
            for holder in self._summaries.get_consistent_goal_holders()
            if holder.id in self._summaries.sources
            and holder.link_estimate.estimate_transfer_seconds(size_bytes)
            <= _MAX_EVALUATION_TRANSFER_SECONDS
        ]

    async def _record_outlier_summaries(self) -> None:
        sources = self._summaries.sources
        for holder_id in sources.keys() - filter_outlier_sources(sources):
            cause = describe_out_of_scale(
                "feature magnitude", sources[holder_id].magnitude, compute_max_magnitude(sources)
            )
            detail = f"the summary was dropped: {cause}"
            await asyncio.to_thread(self._store.record_event, "fault", detail, holder_id)


def accepts_same_data(old: Recipe, new: Recipe) -> bool:
    """Return whether a model with the recipe `old` can read the data that `new` was made for."""
    if old.kind != new.kind:
        return False
    if old.columns and new.columns:
        return set(old.columns) <= set(new.columns)
    return old.kind not in ("rows", "series") or old.shape[-1] == new.shape[-1]


def estimate_logit_scale(head: Head, summary: Summary) -> float:
    """Calibrate on samples drawn from `summary`, for a head that no holder has evaluated."""
    return EvaluationMetrics(simulate_label_metrics(head, summary, head.labels)).logit_scale
