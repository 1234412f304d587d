"""Partial-label training: improves the trunk when the holders in range lack some of its labels.

A round is a few joint steps on the labels that are present, with a head of only those, so that no
gradient pushes against an absent label. The result is biased towards those holders, so the running
model moves only part of the way to it. Labels outside the goal take part, since they improve a
trunk nearly as much.

A trunk can be served only once every label has a summary of it, and those arrive one encounter at a
time. Copies of the running model therefore wait unchanged as pending trunks, several at once, so
that the served trunk is never far behind.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from pydantic import Field

from opl.protocol.base_models import FrozenModel
from opl.trainers.core.model import Head, Model
from opl.trainers.strategies.candidate import CandidateModel, CandidateProgress
from opl.trainers.strategies.interface import (
    LOCAL_HOLDER_ID,
    PENDING_TRUNK_SLOTS,
    RUNNING_MODEL_SLOT,
    CheckpointSlot,
    DataHolder,
    LearnerContext,
    SummaryEntry,
    SummarySource,
)
from opl.trainers.strategies.joint_steps import JointStepRunner
from opl.trainers.strategies.label_consistency import LabelConflictTracker
from opl.trainers.strategies.peer_group import (
    NeighbourClient,
    PeerGroup,
    get_auxiliary_labels,
    get_goal_label_counts,
)
from opl.trainers.strategies.promotion import ModelPromoter
from opl.trainers.strategies.state import map_stored_names, merge_holder_records
from opl.trainers.strategies.summary_schedule import includes_withdrawn_samples

_ROUND_STEPS = 40
_DEFAULT_LEARNING_RATE = 4e-4
# The fraction of the way that the running model moves to a round's result. It starts near 1, and
# decays to the minimum on a scale of `_INTERPOLATION_DECAY_ROUNDS`.
_MIN_INTERPOLATION_FACTOR = 0.25
_INTERPOLATION_DECAY_ROUNDS = 3
_MAX_ROUNDS_PER_HOLDER = 20  # on one data version; more would overfit it
_LOCAL_WEIGHT = 0.5  # the learner's own samples are in every round, so they count less in each
_MAX_AUXILIARY_LABELS = 32  # outside the goal

_MIN_SPACING_ROUNDS = 4  # between two pending trunks
_MAX_AGE_ROUNDS = 20  # after which a pending trunk is replaced by a newer one
# A trunk that fails the check with this many holders of every label will not pass it with more.
_CONCLUSIVE_HOLDER_COUNT = 3
_MAX_HOLDERS_PER_LABEL = 6  # that are summarised while another label's holders are awaited


class PendingTrunk(FrozenModel):
    """The stored description of a pending trunk."""

    model_config = map_stored_names(lineage_trunk="lineage", round_count="lessons")

    trunk: str  # digest
    labels: frozenset[str]  # the required labels that it was trained on
    lineage_trunk: str
    round_count: int


class _DueSummaries(NamedTuple):
    slot: CheckpointSlot
    holders: list[DataHolder]


class PendingTrunkPool:
    """Stores pending trunks, fetches their summaries, and promotes or discards them."""

    def __init__(
        self,
        learner: LearnerContext,
        promoter: ModelPromoter,
        conflict_tracker: LabelConflictTracker,
    ) -> None:
        self._learner = learner
        self._store = learner.store
        self._promoter = promoter
        self._conflict_tracker = conflict_tracker
        self._trunks: dict[CheckpointSlot, PendingTrunk] = {}
        self._is_loaded = False

    async def propose_trunk(self, model: Model, round_count: int) -> None:
        """Add `model`, the result of `round_count` rounds, if a slot is free and none is recent."""
        labels = frozenset(model.head.labels).intersection(self._promoter.required_labels)
        for slot, pending in (await self._get_current_trunks()).items():
            age_rounds = round_count - pending.round_count
            if pending.labels < labels or not 0 <= age_rounds < _MAX_AGE_ROUNDS:
                await self._discard_trunk(slot)
        free_slots = [slot for slot in PENDING_TRUNK_SLOTS if slot not in self._trunks]
        has_recent_trunk = any(
            round_count - pending.round_count < _MIN_SPACING_ROUNDS
            for pending in self._trunks.values()
        )
        if not free_slots or has_recent_trunk:
            return
        pending = PendingTrunk(
            trunk=model.trunk.digest,
            labels=labels,
            lineage_trunk=self._promoter.lineage_trunk,
            round_count=round_count,
        )
        checkpoint = model, pending.model_dump_json().encode()
        await asyncio.to_thread(self._store.set_checkpoint, free_slots[0], checkpoint)
        self._trunks[free_slots[0]] = pending

    async def has_due_summaries(self, holders: list[DataHolder]) -> bool:
        """Return whether a pending trunk needs a summary from one of `holders`."""
        return await self._find_due_summaries(holders) is not None

    async def fetch_due_summaries(self, holders: list[DataHolder]) -> None:
        """Fetch the summaries that the newest such trunk needs from `holders`, and check it."""
        if (due := await self._find_due_summaries(holders)) is None:
            return
        self._learner.set_activity("checking a pending trunk")
        async with self._promoter.create_peer_group() as peer_group:
            await peer_group.invite_holders(due.holders)
            checkpoint = await asyncio.to_thread(self._store.load_checkpoint, due.slot)
            if checkpoint is None:
                await self._discard_trunk(due.slot)
                return
            model, _ = checkpoint
            if await self._fetch_summaries(peer_group, model):
                await self._check_trunk(peer_group, due.slot, model, holders)

    async def _find_due_summaries(self, holders: list[DataHolder]) -> _DueSummaries | None:
        for slot, pending in (await self._get_current_trunks()).items():
            sources = await asyncio.to_thread(self._store.get_summary_sources, pending.trunk)
            due_holders = [holder for holder in holders if self._is_summary_due(holder, sources)]
            if due_holders:
                return _DueSummaries(slot, due_holders)
        return None

    def _is_summary_due(self, holder: DataHolder, sources: Mapping[str, SummarySource]) -> bool:
        if source := sources.get(holder.id):
            # New samples can wait until the trunk is served, but a withdrawal cannot.
            return includes_withdrawn_samples(source, holder)
        holder_counts = self._conflict_tracker.count_consistent_holders(sources)
        goal_labels = get_goal_label_counts(self._learner, holder)
        return any(holder_counts[label] < _MAX_HOLDERS_PER_LABEL for label in goal_labels)

    async def _fetch_summaries(self, peer_group: PeerGroup, model: Model) -> bool:
        """Store the members' summaries of the trunk of `model`. Return whether there were any."""
        headless_model = Model.with_zero_head(model.trunk)

        async def request_summary(member: NeighbourClient) -> SummaryEntry:
            auxiliary_labels = get_auxiliary_labels(self._learner, member.holder)
            return await member.request_summary(
                headless_model, augmented=True, auxiliary_labels=auxiliary_labels
            )

        entries = await peer_group.map_members(request_summary)
        trunk = model.trunk.digest
        for member, entry in entries.items():
            await asyncio.to_thread(self._store.set_summary, trunk, member.holder.id, entry)
        return bool(entries)

    async def _check_trunk(
        self,
        peer_group: PeerGroup,
        slot: CheckpointSlot,
        model: Model,
        evaluators: list[DataHolder],
    ) -> None:
        """Run the promotion check on the trunk in `slot`, if every label has a summary of it."""
        sources = await asyncio.to_thread(self._store.get_summary_sources, model.trunk.digest)
        holder_counts = self._conflict_tracker.count_consistent_holders(sources)
        min_holder_count = min(holder_counts[label] for label in self._promoter.required_labels)
        if not min_holder_count:
            return
        await peer_group.invite_holders(evaluators)
        round_count = self._trunks[slot].round_count
        noun = "rounds" if round_count > 1 else "round"
        reason = f"trained in {round_count} partial-label {noun}"
        if await self._promoter.promote_from_stored_summaries(peer_group, model, reason):
            for other_slot, pending in (await self._get_current_trunks()).items():
                if pending.round_count <= round_count:
                    await self._discard_trunk(other_slot)
        elif min_holder_count >= _CONCLUSIVE_HOLDER_COUNT:
            await self._discard_trunk(slot)

    async def _get_current_trunks(self) -> dict[CheckpointSlot, PendingTrunk]:
        """Discard trunks that are served or of another lineage. Return the rest, newest first."""
        if not self._is_loaded:
            for slot in PENDING_TRUNK_SLOTS:
                if checkpoint := await asyncio.to_thread(self._store.load_checkpoint, slot):
                    self._trunks[slot] = PendingTrunk.model_validate_json(checkpoint[1])
            self._is_loaded = True
        for slot, pending in list(self._trunks.items()):
            is_served = pending.trunk == self._promoter.base_model.trunk
            if is_served or pending.lineage_trunk != self._promoter.lineage_trunk:
                await self._discard_trunk(slot)
        return dict(sorted(self._trunks.items(), key=lambda item: -item[1].round_count))

    async def _discard_trunk(self, slot: CheckpointSlot) -> None:
        await asyncio.to_thread(self._store.set_checkpoint, slot, None)
        del self._trunks[slot]


class PartialTrainingState(FrozenModel):
    """The progress of the running model, which is stored with it."""

    model_config = map_stored_names(
        lineage_trunk="base",
        round_count="lessons",
        step_count="steps",
        last_holder_ids="company",
        holder_rounds="given",
    )

    lineage_trunk: str  # the digest of the trunk at which the rounds began
    blocks: tuple[str, ...]
    round_count: int = 0
    step_count: int = 0  # since a required label was last added
    labels: frozenset[str] = frozenset()  # the required labels at that time
    last_holder_ids: frozenset[str] = frozenset()  # of the last round
    # By holder ID, its data version and the number of rounds on that version.
    holder_rounds: dict[str, tuple[str, int]] = Field(default_factory=dict)

    def count_rounds_with(self, holder: DataHolder) -> int:
        """Return the number of rounds on the current data of `holder`."""
        data_version, round_count = self.holder_rounds.get(holder.id, ("", 0))
        return round_count if data_version == holder.data_version else 0


class PartialLabelTrainer:
    """Runs rounds on the running model, and proposes the results to `pending_trunks`."""

    def __init__(
        self,
        learner: LearnerContext,
        promoter: ModelPromoter,
        pending_trunks: PendingTrunkPool,
        blocks: tuple[str, ...],
    ) -> None:
        self._learner = learner
        self._store = learner.store
        self._promoter = promoter
        self._pending_trunks = pending_trunks
        self._blocks = blocks
        self._state: PartialTrainingState | None = None

    async def is_round_due(self, holders: list[DataHolder]) -> bool:
        """Return whether `holders` include a peer with rounds left that was not in the last one."""
        state = await self._get_current_state()
        return state.step_count < self._learner.options.max_steps and any(
            holder.id != LOCAL_HOLDER_ID
            and holder.id not in state.last_holder_ids
            and state.count_rounds_with(holder) < _MAX_ROUNDS_PER_HOLDER
            for holder in holders
        )

    async def run_round(self, holders: list[DataHolder]) -> None:
        """Train the running model with those of `holders` that accept, and store it."""
        state = await self._get_current_state()
        running_model = await asyncio.to_thread(self._load_running_model, state)
        async with self._promoter.create_peer_group() as peer_group:
            await peer_group.invite_holders(
                self._select_round_labels(holders, running_model.head.labels),
                include_all_labels=True,
            )
            participants = [member.holder for member in peer_group.members]
            candidate = await self._train_candidate(peer_group, running_model, state)
        round_count = state.round_count
        if candidate.step_count > candidate.statistics_step_count:
            round_count += 1
            decayed_factor = _INTERPOLATION_DECAY_ROUNDS / (
                _INTERPOLATION_DECAY_ROUNDS + round_count
            )
            factor = max(_MIN_INTERPOLATION_FACTOR, decayed_factor)
            running_model = await asyncio.to_thread(
                _interpolate_model, running_model, candidate, factor
            )
        holder_rounds = {
            holder.id: (holder.data_version, state.count_rounds_with(holder) + 1)
            for holder in participants
        }
        self._state = state.model_copy(
            update={
                "round_count": round_count,
                "step_count": state.step_count + candidate.step_count,
                "last_holder_ids": frozenset(holder.id for holder in holders),
                "holder_rounds": merge_holder_records(state.holder_rounds, holder_rounds),
            }
        )
        checkpoint = running_model, self._state.model_dump_json().encode()
        await asyncio.to_thread(self._store.set_checkpoint, RUNNING_MODEL_SLOT, checkpoint)
        if round_count:
            await self._pending_trunks.propose_trunk(running_model, round_count)

    async def _train_candidate(
        self, peer_group: PeerGroup, running_model: Model, state: PartialTrainingState
    ) -> CandidateModel:
        """Return a candidate on the group's labels. It takes no step without a peer or 2 labels."""
        labels = tuple(sorted(peer_group.count_samples_by_label()))
        candidate = await asyncio.to_thread(
            CandidateModel,
            replace(running_model, head=running_model.head.with_labels(labels)),
            CandidateProgress(origin=state.lineage_trunk, blocks=self._blocks),
            self._learner.options.rate or _DEFAULT_LEARNING_RATE,
            is_partial_round=True,
        )
        has_peer = any(member.holder.id != LOCAL_HOLDER_ID for member in peer_group.members)
        if has_peer and len(labels) > 1:
            self._learner.set_activity(f"partial-label training on {', '.join(labels)}")
            end_step = candidate.statistics_step_count + _ROUND_STEPS
            async with JointStepRunner(peer_group, candidate, _LOCAL_WEIGHT) as runner:
                await runner.run_steps(end_step, is_interrupted=lambda: False)
        return candidate

    async def _get_current_state(self) -> PartialTrainingState:
        """Return the stored state, or a new one if the lineage or the blocks have changed."""
        state = self._state
        lineage_trunk = self._promoter.lineage_trunk
        if state is None:
            checkpoint = await asyncio.to_thread(self._store.load_checkpoint, RUNNING_MODEL_SLOT)
            state = PartialTrainingState.model_validate_json(checkpoint[1]) if checkpoint else None
        if state is None or state.lineage_trunk != lineage_trunk or state.blocks != self._blocks:
            state = PartialTrainingState(lineage_trunk=lineage_trunk, blocks=self._blocks)
        required_labels = frozenset(self._promoter.required_labels)
        if not required_labels <= state.labels:
            state = state.model_copy(update={"labels": required_labels, "step_count": 0})
        self._state = state
        return state

    def _load_running_model(self, state: PartialTrainingState) -> Model:
        if state.round_count and (checkpoint := self._store.load_checkpoint(RUNNING_MODEL_SLOT)):
            return checkpoint[0]
        start_model = self._promoter.partial_training_start
        head = self._promoter.load_trained_head(start_model)
        head = head or Head.create_empty(start_model.architecture.width)
        return Model(self._store.load_model(start_model).trunk, head)

    def _select_round_labels(
        self, holders: list[DataHolder], known_labels: tuple[str, ...]
    ) -> list[DataHolder]:
        """Return `holders` with only their goal labels and, for peers, some auxiliary labels.

        Auxiliary labels in `known_labels` are preferred. The learner's own labels outside the goal
        are excluded, since the served model may be offered to peers.
        """
        options = self._learner.options
        peers = [holder for holder in holders if holder.id != LOCAL_HOLDER_ID]
        peer_labels = [label for peer in peers for label in peer.labels]
        auxiliary_labels = [
            label
            for label in dict.fromkeys([*known_labels, *peer_labels])
            if label not in options.retired and not options.is_goal_label(label)
        ][:_MAX_AUXILIARY_LABELS]
        round_holders = []
        for holder in holders:
            labels = get_goal_label_counts(self._learner, holder)
            if holder.id != LOCAL_HOLDER_ID:
                labels |= {
                    label: holder.labels[label]
                    for label in auxiliary_labels
                    if label in holder.labels
                }
            if labels:
                round_holders.append(replace(holder, labels=labels))
        return round_holders


def _interpolate_model(running_model: Model, candidate: CandidateModel, factor: float) -> Model:
    """Move `running_model` the fraction `factor` of the way to the latest weights of `candidate`.

    BatchNorm's statistics move the whole way, since they are measured and not learned. The head's
    rows for labels outside the round are kept.
    """
    layout = candidate.layout
    start_weights = layout.flatten_weights(candidate.model.weights)
    weights = layout.flatten_weights(candidate.get_latest_model().weights)
    trained = slice(layout.trained_size)
    weights[trained] += np.float32(1 - factor) * (start_weights[trained] - weights[trained])
    round_model = candidate.model.with_weights(layout.create_views(weights))
    round_head = round_model.head
    all_labels = tuple(dict.fromkeys([*running_model.head.labels, *round_head.labels]))
    head = running_model.head.with_labels(all_labels)
    rows = [all_labels.index(label) for label in round_head.labels]
    head.weight[rows] = round_head.weight
    head.bias[rows] = round_head.bias
    return Model(round_model.trunk, head)
