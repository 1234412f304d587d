"""The default strategy.

Each iteration brings the summaries and the head up to date, and runs any due update task. If
neither had work, it takes a snapshot, selects a state from that, and runs the state's handler.

Nodes that would train the same model on the same data have the same plan. Each publishes its plan,
the one that has trained most continues as the leader, and the others adopt its model.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol, TypeAlias

from opl.protocol.messages import TrainingStatus
from opl.protocol.shards import compute_digest
from opl.trainers.strategies.auto_states import AutoSnapshot, AutoState, select_state
from opl.trainers.strategies.candidate import (
    CandidateProgress,
    count_trained_weights,
    describe_memory_shortage,
)
from opl.trainers.strategies.interface import (
    CANDIDATE_SLOT,
    LOCAL_HOLDER_ID,
    NOTHING_TO_LEARN,
    DataHolder,
    LearnerContext,
    StoredModel,
    StrategyPause,
)
from opl.trainers.strategies.joint_training import JointTrainingRun
from opl.trainers.strategies.partial_training import PartialLabelTrainer, PendingTrunkPool
from opl.trainers.strategies.peer_group import (
    filter_by_transfer_time,
    get_goal_holders,
    get_goal_label_counts,
)
from opl.trainers.strategies.promotion import ModelPromoter
from opl.trainers.strategies.served_model import ServedModelUpdater
from opl.trainers.strategies.state import (
    StrategyStateStore,
    has_significant_change,
    merge_holder_records,
)

_StateHandler: TypeAlias = Callable[[AutoSnapshot], Awaitable[StrategyPause | None]]
_LabelCountsByHolder: TypeAlias = dict[str, dict[str, int]]

_PLAN_EXCHANGE_SECONDS = 1.0  # for nodes that start together to see each other's plans
_MAX_STEP_TRANSFER_SECONDS = 5.0  # in int8; a thousand such steps take over an hour
_BRIEF_CONTACT_SECONDS = 60.0  # joint training makes little progress in a shorter contact
_SLOW_LINK_RETRY_SECONDS = 3600.0
_MAX_CHECKED_TRUNKS = 32

# These states leave the published training status unchanged.
_PARTIAL_TRAINING_STATES = (AutoState.CHECK_PENDING_TRUNK, AutoState.TRAIN_PARTIAL_ROUND)


class UpdateTask(Protocol):
    """Work that may change the served model. The strategy runs one such task at a time."""

    async def run_if_due(self, promoter: ModelPromoter) -> bool:
        """Return whether there was anything to do."""


class AutoStrategy:
    """Solves heads from summaries, and trains the trunk jointly or in partial-label rounds."""

    def __init__(
        self,
        learner: LearnerContext,
        initial_model: StoredModel,
        get_update_tasks: Callable[[], Sequence[UpdateTask]] = tuple,
        external_holder_ids: Collection[str] = (),
    ) -> None:
        self._learner = learner
        self._initial_model = initial_model
        self._get_update_tasks = get_update_tasks
        self._blocks = learner.options.get_trained_blocks(initial_model.architecture)
        self._training_setup = repr((initial_model.trunk, self._blocks))
        self._state_store = StrategyStateStore(learner.store)
        self._updater = ServedModelUpdater(
            learner, initial_model, self._state_store, external_holder_ids
        )
        self._summaries = self._updater.current.summaries
        self._promoter = self._updater.current.promoter
        self._pending_trunks = PendingTrunkPool(
            learner, self._promoter, self._summaries.conflict_tracker
        )
        self._partial_trainer = PartialLabelTrainer(
            learner, self._promoter, self._pending_trunks, self._blocks
        )
        self._joint_run: JointTrainingRun | None = None
        self._training_status: TrainingStatus | None = None
        self._plan_published_at = 0.0
        self._trained_weight_count = 0  # counted once the trunk is trainable

    async def run_iteration(self) -> StrategyPause | None:
        if await self._refresh_served_model():
            return None
        pause = None
        if not (self._summaries.is_retraining or self._updater.has_withdrawn_samples):
            pause = await self._run_current_state()
            if pause is None:
                return None
        if await self._updater.wait_for_fetches():
            return None
        if pause is None or pause.is_settled:
            return self._updater.get_pending_pause() or pause
        return pause

    async def close(self) -> None:
        self._learner.publish_training_status(None)
        if self._joint_run:
            await self._joint_run.save_checkpoint()
        await self._updater.close()

    async def _refresh_served_model(self) -> bool:
        """Update the summaries and the head, or run an update task. Return whether any was due."""
        self._updater.has_unsaved_training = self._joint_run is not None
        if await self._updater.refresh_model():
            return True
        for task in self._get_update_tasks():
            if await task.run_if_due(self._promoter):
                return True
        return False

    async def _run_current_state(self) -> StrategyPause | None:
        handlers: dict[AutoState, _StateHandler] = {
            AutoState.CHECK_PENDING_TRUNK: self._check_pending_trunk,
            AutoState.TRAIN_PARTIAL_ROUND: self._train_partial_round,
            AutoState.IDLE: self._stay_idle,
            AutoState.WAIT_FOR_HOLDER: self._wait_for_holder,
            AutoState.ADOPT_MODEL: self._adopt_model,
            AutoState.FOLLOW_LEADER: self._follow_leader,
            AutoState.WAIT_FOR_PLANS: self._wait_for_plans,
            AutoState.TRAIN_JOINTLY: self._train_jointly,
        }
        snapshot = await self._take_snapshot()
        state = select_state(snapshot)
        if state not in _PARTIAL_TRAINING_STATES:
            if snapshot.allows_joint_training:
                self._publish_training_status(is_idle=not snapshot.needs_joint_training)
            else:
                self._clear_training_status()
        return await handlers[state](snapshot)

    # The snapshot.

    async def _take_snapshot(self) -> AutoSnapshot:
        if not self._trained_weight_count and self._is_trainable():
            self._trained_weight_count = await count_trained_weights(
                self._learner.store, self._initial_model, self._blocks
            )
        snapshot = self._take_basic_snapshot()
        if snapshot.allows_partial_training:
            is_trunk_due = await self._pending_trunks.has_due_summaries(
                self._get_available_partners()
            )
            is_round_due = await self._partial_trainer.is_round_due(self._get_round_holders())
            snapshot = replace(
                self._take_basic_snapshot(),  # the holders may have changed during the I/O
                is_pending_trunk_due=is_trunk_due,
                is_partial_round_due=is_round_due,
            )
        if snapshot.allows_joint_training:
            plan = self._compute_plan()
            leader = self._find_leader(plan, self._total_step_count)
            # Until another node leads, the peers serve this node's own earlier trunks.
            is_leading = self._joint_run is not None and leader is None
            snapshot = replace(
                snapshot,
                has_new_data=self._has_new_data(),
                unavailable_labels=self._find_uncovered_labels(self._get_available_partners()),
                offering_peers=() if is_leading else self._find_offering_peers(plan),
                leader=leader,
                is_plan_new=not self._is_published(plan) or self._get_plan_delay_seconds() > 0,
            )
        return snapshot

    def _take_basic_snapshot(self) -> AutoSnapshot:
        partners = self._get_partners()
        return AutoSnapshot(
            is_trainable=self._is_trainable(),
            fits_in_memory=self._describe_memory_shortage() is None,
            covers_all_labels=not self._find_uncovered_labels(partners),
            has_brief_contact=any(
                partner.link_estimate.seconds_left < _BRIEF_CONTACT_SECONDS for partner in partners
            ),
            is_local_data_unreadable=self._is_local_data_unreadable(),
        )

    def _is_local_data_unreadable(self) -> bool:
        """Return whether data that has been summarised is missing, as after a lost mount."""
        return LOCAL_HOLDER_ID in self._summaries.sources and any(
            holder.id == LOCAL_HOLDER_ID and holder.has_data_source and not holder.data_version
            for holder in self._learner.get_holders()
        )

    def _is_trainable(self) -> bool:
        if not self._blocks or not self._learner.options.max_steps or self._promoter.freeze_reason:
            return False
        return len(self._summaries.required_labels) > 1 and not self._find_private_holder()

    def _find_private_holder(self) -> DataHolder | None:
        """Return a holder of the goal that would refuse a trained trunk, or not be sent one."""
        return next(
            (holder for holder in get_goal_holders(self._learner) if holder.is_private), None
        )

    def _describe_memory_shortage(self) -> str | None:
        return describe_memory_shortage(
            self._learner.total_memory_bytes, self._trained_weight_count, len(self._get_partners())
        )

    # One handler for each state.

    async def _check_pending_trunk(self, _: AutoSnapshot) -> None:
        await self._pending_trunks.fetch_due_summaries(self._get_available_partners())

    async def _train_partial_round(self, _: AutoSnapshot) -> None:
        await self._partial_trainer.run_round(self._get_round_holders())

    async def _stay_idle(self, snapshot: AutoSnapshot) -> StrategyPause:
        timeout_seconds = self._summaries.schedule.get_seconds_until_due()
        absent_labels = self._find_uncovered_labels(self._summaries.get_consistent_goal_holders())
        reason = NOTHING_TO_LEARN
        if self._blocks:
            if self._promoter.freeze_reason:
                reason = self._promoter.freeze_reason
            elif self._learner.options.max_steps and (holder := self._find_private_holder()):
                reason = f'training needs privacy.mode="trusted" on this node and on {holder.name}'
            elif snapshot.is_trainable and (shortage := self._describe_memory_shortage()):
                reason = shortage
            elif snapshot.is_trainable and snapshot.is_local_data_unreadable:
                reason = "training is suspended while this node's data is unreadable"
            elif absent_labels:
                reason = f"training needs a holder of {', '.join(absent_labels)} in range"
            elif slow_labels := self._find_uncovered_labels(self._get_partners()):
                reason = f"training needs a faster link to a holder of {', '.join(slow_labels)}"
                timeout_seconds = timeout_seconds or _SLOW_LINK_RETRY_SECONDS
        return StrategyPause(f"idle: {reason}", is_settled=True, timeout_seconds=timeout_seconds)

    async def _wait_for_holder(self, snapshot: AutoSnapshot) -> StrategyPause:
        label = snapshot.unavailable_labels[0]
        return StrategyPause(f"waiting for a holder of {label} to accept", is_settled=False)

    async def _adopt_model(self, snapshot: AutoSnapshot) -> StrategyPause | None:
        peer = max(snapshot.offering_peers, key=lambda holder: holder.is_available)
        assert peer.training_status
        async with self._promoter.create_peer_group() as peer_group:
            await peer_group.invite_holders([peer])
            self._learner.set_activity(f"checking the model of {peer.name}")
            models = await peer_group.map_members(
                lambda member: member.fetch_served_model(self._initial_model)
            )
        if not models:
            return StrategyPause(f"waiting for the model of {peer.name}", is_settled=False)
        (model,) = models.values()
        if model.head.labels == self._summaries.required_labels:
            async with self._promoter.create_peer_group() as peer_group:
                await peer_group.invite_holders(self._get_partners())
                if peer_group.covers_labels(model.head.labels):
                    reason = f"adopted from {peer.name}"
                    await self._promoter.promote_if_better(peer_group, model, reason)
                # A member may also have left during the check.
                if not peer_group.covers_labels(model.head.labels):
                    return StrategyPause("waiting for neighbours to accept", is_settled=False)
        checked_trunks = (
            *self._state_store.state.checked_trunks,
            peer.training_status.trunk,
            model.trunk.digest,
        )
        await self._state_store.update_state(checked_trunks=checked_trunks[-_MAX_CHECKED_TRUNKS:])
        return None

    async def _follow_leader(self, snapshot: AutoSnapshot) -> StrategyPause | None:
        leader = snapshot.leader
        assert leader and leader.training_status
        if leader.training_status.resting:
            await self._finish_joint_training({holder.id for holder in self._learner.get_holders()})
            return None
        activity = f"waiting for {leader.name}, which is training the same model"
        return StrategyPause(activity, is_settled=False)

    async def _wait_for_plans(self, _: AutoSnapshot) -> StrategyPause:
        delay_seconds = max(0.0, self._get_plan_delay_seconds())
        return StrategyPause("about to train", is_settled=False, timeout_seconds=delay_seconds)

    async def _train_jointly(self, _: AutoSnapshot) -> None:
        joint_run = await self._prepare_joint_run()
        initial_holders = self._get_holder_signatures()

        def is_interrupted() -> bool:
            """Return whether a holder, a summary or a withdrawal is new, or a peer leads."""
            if not self._get_holder_signatures() <= initial_holders:
                return True
            if self._summaries.fetcher.has_results or self._updater.has_withdrawn_samples:
                return True
            status = self._training_status
            return status is not None and self._find_leader(status.plan, status.steps) is not None

        is_finished = await joint_run.run(
            self._get_partners,
            is_interrupted,
            on_round=lambda: self._publish_training_status(is_idle=False),
        )
        if is_finished:
            await self._finish_joint_training(joint_run.participant_ids)

    # Holders.

    def _filter_fast_holders(self, holders: Iterable[DataHolder]) -> list[DataHolder]:
        step_bytes = 2 * self._trained_weight_count  # the weights and a gradient, in int8
        return filter_by_transfer_time(holders, step_bytes, _MAX_STEP_TRANSFER_SECONDS)

    def _is_available(self, holder: DataHolder) -> bool:
        return holder.is_available and holder.id not in self._summaries.fetcher

    def _get_partners(self) -> list[DataHolder]:
        """Return the goal's holders with consistent labels and a link fast enough for training."""
        return self._filter_fast_holders(self._summaries.get_consistent_goal_holders())

    def _get_available_partners(self) -> list[DataHolder]:
        return list(filter(self._is_available, self._get_partners()))

    def _get_round_holders(self) -> list[DataHolder]:
        """Return the holders for a partial-label round, which need no label of the goal."""
        return [
            holder
            for holder in self._filter_fast_holders(self._learner.get_holders())
            if holder.labels
            and self._is_available(holder)
            and not self._summaries.conflict_tracker.has_conflict(holder.id)
        ]

    def _get_holder_signatures(self) -> set[tuple[str, frozenset[str], bool]]:
        """Return the ID and labels of each holder of the goal, and whether it is a partner."""
        holders = get_goal_holders(self._learner)
        partners = self._filter_fast_holders(self._summaries.filter_consistent_holders(holders))
        partner_ids = {partner.id for partner in partners}
        return {
            (holder.id, frozenset(holder.labels), holder.id in partner_ids) for holder in holders
        }

    def _find_uncovered_labels(self, holders: Iterable[DataHolder]) -> tuple[str, ...]:
        """Return the required labels that none of `holders` has."""
        held_labels = {label for holder in holders for label in holder.labels}
        return tuple(label for label in self._summaries.required_labels if label not in held_labels)

    # Joint training, and the data that it has covered.

    @property
    def _total_step_count(self) -> int:
        current_step_count = self._joint_run.candidate.step_count if self._joint_run else 0
        return self._state_store.state.steps + current_step_count

    async def _prepare_joint_run(self) -> JointTrainingRun:
        """Return the current run, or a new one if there is none for the required labels."""
        if self._joint_run:
            if self._joint_run.candidate.model.head.labels == self._summaries.required_labels:
                return self._joint_run
            await self._joint_run.save_checkpoint()
        progress = CandidateProgress(origin=self._initial_model.trunk, blocks=self._blocks)
        self._joint_run = await JointTrainingRun.resume_or_create(
            self._learner, self._promoter, progress
        )
        return self._joint_run

    async def _finish_joint_training(self, participant_ids: Container[str]) -> None:
        """Record the data of `participant_ids` as trained on, and delete the candidate."""
        step_count = self._total_step_count
        self._joint_run = None
        participant_counts = {
            holder_id: counts
            for holder_id, counts in self._get_current_counts().items()
            if holder_id in participant_ids
        }
        trained_counts = merge_holder_records(self._get_trained_counts(), participant_counts)
        await self._state_store.update_state(
            training_setup=self._training_setup,
            trained_label_counts=trained_counts,
            steps=step_count,
        )
        await asyncio.to_thread(self._learner.store.set_checkpoint, CANDIDATE_SLOT, None)

    def _get_trained_counts(self) -> _LabelCountsByHolder:
        state = self._state_store.state
        return state.trained_label_counts if state.training_setup == self._training_setup else {}

    def _get_current_counts(self) -> _LabelCountsByHolder:
        """Return the available partners' counts. A removed label keeps its trained count."""
        trained_counts = self._get_trained_counts()
        return {
            partner.id: trained_counts.get(partner.id, {})
            | get_goal_label_counts(self._learner, partner)
            for partner in self._get_available_partners()
        }

    def _has_new_data(self) -> bool:
        """Return whether a required label's total count has changed since it was trained on."""
        trained_counts = self._get_trained_counts()
        current_totals = _sum_label_counts(trained_counts | self._get_current_counts())
        return has_significant_change(
            _sum_label_counts(trained_counts),
            {label: current_totals[label] for label in self._summaries.required_labels},
        )

    # Plans.

    def _compute_plan(self) -> str:
        """Return a digest that is equal on nodes that would train one model on the same data."""
        is_goal_label = self._learner.options.is_goal_label
        partner_keys = sorted(
            (partner.node_id, sorted(filter(is_goal_label, partner.private_labels)))
            for partner in self._get_partners()
        )
        required_labels = self._summaries.required_labels
        inputs = (self._initial_model.graph, self._blocks, required_labels, partner_keys)
        # A node that has trained afresh must not adopt weights that have seen withdrawn samples.
        is_contaminated = self._initial_model.trunk in self._state_store.state.contaminated_origins
        suffix = " contaminated" if is_contaminated else ""
        return compute_digest(f"{inputs!r}{suffix}".encode())

    def _is_published(self, plan: str) -> bool:
        return self._training_status is not None and self._training_status.plan == plan

    def _get_plan_delay_seconds(self) -> float:
        """Return the time that peers still have to react to the published plan, or less than 0."""
        now = asyncio.get_running_loop().time()
        return self._plan_published_at + _PLAN_EXCHANGE_SECONDS - now

    def _publish_training_status(self, *, is_idle: bool) -> None:
        plan = self._compute_plan()
        if not self._is_published(plan):
            self._plan_published_at = asyncio.get_running_loop().time()
        trunk = self._summaries.base_model.trunk
        self._training_status = TrainingStatus(
            plan=plan,
            steps=self._total_step_count,
            trunk="" if trunk == self._initial_model.trunk else trunk,
            resting=is_idle,
        )
        # A node without the memory to train may adopt a peer's model, but must not be the leader.
        can_lead = self._describe_memory_shortage() is None
        self._learner.publish_training_status(self._training_status if can_lead else None)

    def _clear_training_status(self) -> None:
        self._training_status = None
        self._learner.publish_training_status(None)

    def _find_same_plan_peers(self, plan: str) -> list[tuple[DataHolder, TrainingStatus]]:
        return [
            (holder, holder.training_status)
            for holder in self._filter_fast_holders(self._learner.get_holders())
            if holder.training_status and holder.training_status.plan == plan
        ]

    def _find_leader(self, plan: str, local_step_count: int) -> DataHolder | None:
        """Return the peer with `plan` and the most steps, unless this node has more.

        The highest node ID wins a tie.
        """
        leader = None
        leader_rank = (local_step_count, self._learner.id)
        for peer, status in self._find_same_plan_peers(plan):
            if (rank := (status.steps, peer.node_id)) > leader_rank:
                leader = peer
                leader_rank = rank
        return leader

    def _find_offering_peers(self, plan: str) -> tuple[DataHolder, ...]:
        """Return the peers with `plan` that serve a trained trunk which has not been checked."""
        known_trunks = {self._summaries.base_model.trunk, *self._state_store.state.checked_trunks}
        return tuple(
            peer
            for peer, status in self._find_same_plan_peers(plan)
            if status.trunk and status.trunk not in known_trunks
        )


def _sum_label_counts(counts_by_holder: Mapping[str, Mapping[str, int]]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for counts in counts_by_holder.values():
        totals.update(counts)
    return totals
