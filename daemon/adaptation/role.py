"""The adaptation role: adapt when the node's changed data has drifted, or when the user asks."""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from opl.daemon.adaptation.attempt import AdaptationAttempt, find_uncovered_labels
from opl.daemon.adaptation.jobs import (
    AdaptationJob,
    AdaptOnDriftJob,
    AdaptOnRequestJob,
    SaveDriftReferenceJob,
)
from opl.daemon.adaptation.reports import NodeReport
from opl.daemon.config.privacy import resolve_privacy_mode
from opl.daemon.config.settings import Settings
from opl.daemon.learning.update_queue import UpdateQueue
from opl.daemon.role import LearnerView, Role, RoleContext
from opl.daemon.storage.node_store import NodeStore
from opl.daemon.worker.client import WorkerClient
from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import (
    InvalidInputError,
    NoModelError,
    OplError,
    SessionClosedError,
    UnavailableError,
)
from opl.protocol.shards import compute_digest
from opl.trainers.adaptation.outcome import MIN_ADAPTATION_SAMPLES
from opl.trainers.core.serialization import pack_arrays
from opl.trainers.core.state_key import StateKey
from opl.trainers.strategies.auto import UpdateTask
from opl.trainers.strategies.interface import LOCAL_HOLDER_ID, StoredModel
from opl.trainers.strategies.peer_group import get_goal_holders
from opl.trainers.strategies.promotion import ModelPromoter

# These do not count as failures, since the learner's loop runs again when the pause ends.
_PAUSE_REASONS = ("hot", "power", "quiet", "budget")


class _DriftState(FrozenModel):
    """The field names are a stored format."""

    basis: str = ""  # the digest of the trunk and labels for which the drift reference was saved
    least: int = MIN_ADAPTATION_SAMPLES  # the minimum count of new samples for a drift check


_DRIFT_STATE_KEY = StateKey("drift", _DriftState, _DriftState())


def create_role(context: RoleContext) -> "AdaptationRole":
    return AdaptationRole(context.settings, context.learner, context.store, context.worker)


class AdaptationRole(Role):
    """Keeps the drift reference current, and starts adaptations in the learner's loop."""

    def __init__(
        self, settings: Settings, learner: LearnerView, store: NodeStore, worker: WorkerClient
    ) -> None:
        """Blocks, to read the stored drift state."""
        self._settings = settings
        self._learner = learner
        self._store = store
        self._worker = worker
        self._drift_state = store.get_state(_DRIFT_STATE_KEY)
        self._checked_data_version = ""
        self._update_queue = UpdateQueue(learner.request_iteration)

    async def run(self) -> None:
        with closing(self._update_queue):
            await asyncio.Event().wait()

    def get_update_tasks(self) -> Sequence[UpdateTask]:
        return self._update_queue, self

    async def request_adaptation(self, blocks: tuple[str, ...] | None) -> NodeReport:
        """Adapt with or without drift. Train `blocks`, or with None those that match the shift."""
        await self._learner.require_updatable("adaptation")
        if await asyncio.to_thread(self._store.get_served_model) is None:
            raise NoModelError
        return await self._update_queue.submit_update(partial(self._adapt_on_request, blocks))

    async def run_if_due(self, promoter: ModelPromoter) -> bool:
        """Save a drift reference for a new trunk or label set, or check changed data for drift."""
        if promoter.summary_fetcher.pending_holders:
            return False
        data_version = self._get_usable_data_version()
        is_base_served = promoter.served_model is promoter.base_model
        if not data_version or not is_base_served or promoter.freeze_reason:
            return False
        if self._drift_state.basis != _compute_basis_digest(promoter.base_model):
            return await self._save_drift_reference(promoter.base_model)
        if (
            not self._settings.adaptation.automatic
            or self._settings.learning.blocks == ()
            or data_version == self._checked_data_version
            or find_uncovered_labels(self._learner.context, promoter)
        ):
            return False
        try:
            await self._adapt_on_drift(promoter)
        except OplError as error:
            if _is_guard_pause(error):
                return True
            await asyncio.to_thread(self._store.record_event, "problem", f"cannot adapt: {error}")
            await self._set_min_new_samples(2 * self._drift_state.least)
        self._checked_data_version = data_version
        return True

    def _get_usable_data_version(self) -> str:
        """Return "" if the node has no data that the model can use, and so is not a holder."""
        for holder in self._learner.context.get_holders():
            if holder.id == LOCAL_HOLDER_ID and holder.labels:
                return holder.data_version
        return ""

    def _is_trunk_fixed(self) -> bool:
        """Return whether `private` mode would keep a changed trunk from a holder of the goal."""
        holders = get_goal_holders(self._learner.context)
        return resolve_privacy_mode(self._settings) == "private" or any(
            holder.is_private for holder in holders
        )

    def _get_candidate_blocks(self) -> tuple[str, ...] | None:
        if self._is_trunk_fixed():
            return ()
        blocks = self._settings.learning.blocks
        return blocks if isinstance(blocks, tuple) else None

    async def _adapt_on_drift(self, promoter: ModelPromoter) -> None:
        job = AdaptOnDriftJob(
            model_id=promoter.base_model.check_model.id,
            candidate_blocks=self._get_candidate_blocks(),
            min_new_samples=self._drift_state.least,
        )
        await self._run_attempt(promoter, job, job.min_new_samples)

    async def _adapt_on_request(
        self, blocks: tuple[str, ...] | None, promoter: ModelPromoter
    ) -> NodeReport:
        if promoter.served_model is not promoter.base_model:
            raise NoModelError
        if promoter.freeze_reason:
            raise InvalidInputError(f"the trunk may not change: {promoter.freeze_reason}")
        if blocks and self._is_trunk_fixed():
            raise InvalidInputError(
                f'training block {blocks[0]} needs privacy.mode="trusted" on this node and on '
                "each holder of its labels"
            )
        if uncovered_labels := find_uncovered_labels(self._learner.context, promoter):
            raise InvalidInputError(
                f"adaptation needs a holder of {uncovered_labels[0]} that is in range and "
                "accepting, to check the adapted model"
            )
        promoter.base_model.architecture.validate_blocks(blocks or ())
        job = AdaptOnRequestJob(
            model_id=promoter.base_model.check_model.id,
            candidate_blocks=self._get_candidate_blocks(),
            blocks=blocks,
        )
        report = await self._run_attempt(promoter, job, MIN_ADAPTATION_SAMPLES)
        assert report
        return report

    async def _run_attempt(
        self, promoter: ModelPromoter, job: AdaptationJob, min_new_samples: int
    ) -> NodeReport | None:
        """Run `job`, and then postpone the next drift check or move the drift reference."""
        sysfs_root = self._settings.hardware.sysfs_root
        attempt = AdaptationAttempt(
            sysfs_root, self._learner.context, self._store, self._worker, promoter
        )
        new_sample_count, report = await attempt.run(job)
        if report and report.blocks and not report.served:
            # The shifted data weighs more in the promotion check as its held-out samples grow.
            await self._set_min_new_samples(max(2 * new_sample_count, MIN_ADAPTATION_SAMPLES))
        elif new_sample_count >= min_new_samples:
            await self._save_drift_reference(promoter.base_model)
        return report

    async def _save_drift_reference(self, model: StoredModel) -> bool:
        """Return False if the node's own data has no summary for the trunk of `model` yet."""
        summary = await asyncio.to_thread(
            self._store.load_summary, model.trunk, LOCAL_HOLDER_ID, model.architecture.width
        )
        if summary is None:
            return False
        job = SaveDriftReferenceJob(model_id=model.id, counts=dict(summary.counts))
        await self._worker.run_job(job, pack_arrays({"means": summary.means}))
        await self._save_drift_state(_DriftState(basis=_compute_basis_digest(model)))
        return True

    async def _set_min_new_samples(self, sample_count: int) -> None:
        await self._save_drift_state(_DriftState(basis=self._drift_state.basis, least=sample_count))

    async def _save_drift_state(self, state: _DriftState) -> None:
        if state != self._drift_state:
            await asyncio.to_thread(self._store.set_state, _DRIFT_STATE_KEY, state)
            self._drift_state = state


def _compute_basis_digest(model: StoredModel) -> str:
    return compute_digest(repr((model.trunk, model.labels)).encode())


def _is_guard_pause(error: OplError) -> bool:
    # The worker reports a pause as `UnavailableError`, and a session as `SessionClosedError`.
    return (
        isinstance(error, UnavailableError | SessionClosedError) and error.reason in _PAUSE_REASONS
    )
