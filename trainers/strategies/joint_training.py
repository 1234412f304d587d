"""One run of joint training: rounds of steps, with promotion checks and checkpoints between."""

import asyncio
from collections.abc import Callable

from opl.protocol.errors import OplError
from opl.trainers.core.model import Model
from opl.trainers.strategies.candidate import CandidateModel, CandidateProgress
from opl.trainers.strategies.interface import (
    CANDIDATE_SLOT,
    DataHolder,
    LearnerContext,
    LearnerStore,
)
from opl.trainers.strategies.joint_steps import JointStepRunner
from opl.trainers.strategies.peer_group import PeerGroup
from opl.trainers.strategies.promotion import ModelPromoter

_DEFAULT_LEARNING_RATE = 2e-3
_ROUND_STEPS = 50  # between two evaluations
# Later checks come at each doubling of the steps, since a new trunk needs new summaries.
_FIRST_CHECK_STEP = 200
# Checkpoints are spaced so that they do not wear out an SD card.
_MIN_CHECKPOINT_INTERVAL_SECONDS = 10.0
_CHECKPOINT_INTERVAL_SECONDS_PER_WEIGHT = 1e-4


class JointTrainingRun:
    """Trains one candidate on all required labels, across interruptions and restarts."""

    def __init__(
        self, learner: LearnerContext, promoter: ModelPromoter, candidate: CandidateModel
    ) -> None:
        self.candidate = candidate
        self.participant_ids: set[str] = set()  # of the holders that have taken part
        self._learner = learner
        self._promoter = promoter
        self._get_time = asyncio.get_running_loop().time
        self._next_check_step = max(_FIRST_CHECK_STEP, 2 * candidate.step_count)
        self._saved_step_count = candidate.step_count
        self._saved_at = self._get_time()

    @classmethod
    async def resume_or_create(
        cls, learner: LearnerContext, promoter: ModelPromoter, initial_progress: CandidateProgress
    ) -> "JointTrainingRun":
        """Resume from a checkpoint that matches `initial_progress`, or start at the base trunk."""
        learning_rate = learner.options.rate or _DEFAULT_LEARNING_RATE

        def load_candidate() -> CandidateModel:
            labels = promoter.required_labels
            saved = _load_saved_candidate(learner.store, initial_progress, learning_rate)
            if saved is None:
                trunk = learner.store.load_model(promoter.base_model).trunk
            elif saved.model.head.labels == labels:
                return saved
            else:
                trunk = saved.get_best_model().trunk
            # A head solved from summaries has weights too large to start training from.
            model = Model.with_zero_head(trunk, labels)
            return CandidateModel(model, initial_progress, learning_rate)

        return cls(learner, promoter, await asyncio.to_thread(load_candidate))

    async def run(
        self,
        get_holders: Callable[[], list[DataHolder]],
        is_interrupted: Callable[[], bool],
        on_round: Callable[[], None],
    ) -> bool:
        """Train until early stopping or `max_steps`, and return True.

        Return False if interrupted, or if the holders stop covering the labels. `on_round` is
        called after each complete round.
        """
        candidate = self.candidate
        max_steps = self._learner.options.max_steps
        async with (
            self._promoter.create_peer_group() as peer_group,
            JointStepRunner(peer_group, candidate) as runner,
        ):
            while True:
                await peer_group.invite_holders(get_holders())
                if not runner.covers_all_labels or is_interrupted():
                    return False
                self.participant_ids.update(member.holder.id for member in peer_group.members)
                if candidate.is_stalled or candidate.step_count >= max_steps:
                    return await self._run_final_check(peer_group)
                await self._run_check_if_due(peer_group, is_slow_link=runner.precision == "int8")
                self._learner.set_activity(
                    f"training {peer_group.description}: step {candidate.step_count}"
                )
                end_step = min(max_steps, (candidate.step_count // _ROUND_STEPS + 1) * _ROUND_STEPS)
                await runner.run_steps(end_step, is_interrupted)
                if candidate.step_count >= end_step:
                    await runner.evaluate_candidate()
                    on_round()
                await self._save_checkpoint_if_due()

    async def save_checkpoint(self) -> None:
        if self.candidate.step_count != self._saved_step_count:
            await asyncio.to_thread(self._write_checkpoint)
            self._saved_step_count = self.candidate.step_count
        self._saved_at = self._get_time()

    @property
    def _promotion_reason(self) -> str:
        return f"trained for {self.candidate.step_count} joint steps"

    async def _run_check_if_due(self, peer_group: PeerGroup, is_slow_link: bool) -> None:
        effective_step_count = self.candidate.step_count
        if is_slow_link and self._next_check_step == _FIRST_CHECK_STEP:
            effective_step_count *= 2  # since batches are larger on a slow link
        if effective_step_count >= self._next_check_step:
            await self._promote_candidate_if_better(peer_group)
            self._next_check_step = 2 * effective_step_count

    async def _run_final_check(self, peer_group: PeerGroup) -> bool:
        """Return whether the check was complete: the group covered every label throughout."""
        is_promoted = await self._promote_candidate_if_better(peer_group)
        is_complete = peer_group.covers_labels(self.candidate.model.head.labels)
        if is_complete and not is_promoted:
            detail = f"{self._promotion_reason}, and found nothing better than the served model"
            await asyncio.to_thread(self._learner.store.record_event, "rest", detail)
        return is_complete

    async def _promote_candidate_if_better(self, peer_group: PeerGroup) -> bool:
        model = self.candidate.get_best_model()
        return await self._promoter.promote_if_better(peer_group, model, self._promotion_reason)

    async def _save_checkpoint_if_due(self) -> None:
        interval_seconds = max(
            _MIN_CHECKPOINT_INTERVAL_SECONDS,
            _CHECKPOINT_INTERVAL_SECONDS_PER_WEIGHT * self.candidate.layout.size,
        )
        if self._get_time() - self._saved_at >= interval_seconds:
            await self.save_checkpoint()

    def _write_checkpoint(self) -> None:
        self._learner.store.set_checkpoint(CANDIDATE_SLOT, self.candidate.to_checkpoint())


def _load_saved_candidate(
    store: LearnerStore, expected: CandidateProgress, learning_rate: float
) -> CandidateModel | None:
    """Return the saved candidate if it has the `expected` origin and blocks."""
    if (checkpoint := store.load_checkpoint(CANDIDATE_SLOT)) is None:
        return None
    try:
        candidate = CandidateModel.from_checkpoint(*checkpoint, learning_rate)
    except (OplError, ValueError):
        return None  # the next checkpoint replaces the unusable one
    progress = candidate.progress
    is_match = progress.origin == expected.origin and progress.blocks == expected.blocks
    return candidate if is_match else None
