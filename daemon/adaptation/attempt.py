"""One adaptation of a node's model: on its own samples, and then jointly with its neighbours.

Each of the two candidates is served only if it passes the promotion check.
"""

import asyncio
import time
from pathlib import Path

from opl.daemon.adaptation.jobs import AdaptationJob
from opl.daemon.adaptation.reports import NodeReport, measure_cost
from opl.daemon.storage.node_store import NodeStore
from opl.daemon.worker.client import WorkerClient
from opl.trainers.adaptation.joint_tuning import fine_tune_with_neighbours
from opl.trainers.adaptation.outcome import AdaptationOutcome
from opl.trainers.core.model import Model
from opl.trainers.strategies.interface import LOCAL_HOLDER_ID, DataHolder, LearnerContext
from opl.trainers.strategies.peer_group import PeerGroup, filter_by_transfer_time, get_goal_holders
from opl.trainers.strategies.promotion import ModelPromoter

_MIN_LINK_BYTES_PER_SECOND = 100_000  # a changed trunk is sent to each holder that evaluates it


def find_uncovered_labels(learner: LearnerContext, promoter: ModelPromoter) -> list[str]:
    """Return the required labels that no available holder could summarise for a changed trunk."""
    covered_labels = {
        label for holder in _get_available_holders(learner) for label in holder.labels
    }
    return [label for label in promoter.required_labels if label not in covered_labels]


def _get_available_holders(learner: LearnerContext) -> list[DataHolder]:
    holders = filter_by_transfer_time(
        get_goal_holders(learner), _MIN_LINK_BYTES_PER_SECOND, max_seconds=1
    )
    return [holder for holder in holders if holder.is_available]


class AdaptationAttempt:
    """Runs one `AdaptationJob` in the learner's loop, and tries to promote its result."""

    def __init__(
        self,
        sysfs_root: Path,
        learner: LearnerContext,
        store: NodeStore,
        worker: WorkerClient,
        promoter: ModelPromoter,
    ) -> None:
        self._sysfs_root = sysfs_root
        self._learner = learner
        self._store = store
        self._worker = worker
        self._promoter = promoter
        self._joint_step_count = 0

    async def run(self, job: AdaptationJob) -> tuple[int, NodeReport | None]:
        """Return the count of new samples, and a report unless `job` found no reason to adapt."""
        self._learner.set_activity("checking its data for drift")
        with measure_cost(self._sysfs_root, self._get_cpu_seconds) as get_cost:
            result, _ = await self._worker.run_job(job)
            if result.outcome is None:
                return result.new_sample_count, None
            is_promoted = await self._promote_adaptation(result.outcome, result.model_id)
            report = NodeReport(
                **dict(result.outcome),
                **get_cost(),
                served=is_promoted,
                joint_steps=self._joint_step_count,
            )
        await asyncio.to_thread(self._store.record_event, "adaptation", _format_event(report))
        return result.new_sample_count, report

    async def _promote_adaptation(self, outcome: AdaptationOutcome, adapted_model_id: str) -> bool:
        """Return whether the locally adapted model, or else a jointly tuned one, is served."""
        if not adapted_model_id and not outcome.blocks:
            return False
        purpose = f"adapted to {outcome.shift_description}" if outcome.shifts else "tuned"
        async with self._promoter.create_peer_group() as peer_group:
            await peer_group.invite_holders(_get_available_holders(self._learner))
            self._learner.set_activity("checking an adapted model")
            reason = f"{purpose}: {outcome.action_description}"
            if adapted_model_id and await self._promoter.promote_if_better(
                peer_group, await self._load_model(adapted_model_id), reason
            ):
                return True
            return await self._promote_jointly_tuned(peer_group, outcome.blocks, purpose)

    async def _promote_jointly_tuned(
        self, peer_group: PeerGroup, blocks: tuple[str, ...], purpose: str
    ) -> bool:
        max_steps = self._learner.options.max_steps
        has_neighbours = any(member.holder.id != LOCAL_HOLDER_ID for member in peer_group.members)
        if not (has_neighbours and blocks and max_steps):
            return False
        block_names = " and ".join(blocks)
        self._learner.set_activity(f"training {block_names} {peer_group.description}")
        model, self._joint_step_count = await fine_tune_with_neighbours(
            peer_group,
            await self._load_model(self._promoter.base_model.check_model.id),
            blocks,
            max_steps,
        )
        reason = f"{purpose}: trained {block_names} for {self._joint_step_count} joint steps"
        return await self._promoter.promote_if_better(peer_group, model, reason)

    async def _load_model(self, model_id: str) -> Model:
        """Load a model with only the required labels."""
        model = await asyncio.to_thread(self._store.blob_store.read_model, model_id)
        return model.filter_labels(lambda label: label in self._promoter.required_labels)

    def _get_cpu_seconds(self) -> float:
        return time.process_time() + self._worker.get_usage().cpu_seconds


def _format_event(report: NodeReport) -> str:
    prefix = f"{report.shift_description}: " if report.shifts else ""
    return (
        f"{prefix}{'; '.join(report.reasons)}. "
        f"The node {report.result_description} ({report.cost_description})"
    )
