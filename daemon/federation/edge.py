"""An edge: one Flower client that replies for its group, and trains it on while offline."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from statistics import median

from opl.daemon.config.roles import MAX_EDGE_ROUNDS, EdgeSettings
from opl.daemon.federation.adoption import ModelAdopter
from opl.daemon.federation.client import UplinkState
from opl.daemon.federation.round_deduplication import compute_round_id
from opl.daemon.federation.tasks import (
    FederatedTask,
    FlowerConfig,
    GroupTrainingResult,
    get_bounded_int,
)
from opl.daemon.role import HolderView, PeerView, ResourceView
from opl.daemon.runtime.concurrency import ChangeNotifier, cancel_tasks, wait_up_to
from opl.protocol.errors import OplError, SessionClosedError, UnavailableError, format_error
from opl.protocol.messages import EdgeGroupMembership, LabelMetrics, TrainRequest
from opl.trainers.core.evaluation import EvaluationMetrics
from opl.trainers.core.model import Model
from opl.trainers.core.summary import Summary
from opl.trainers.federation.edge_rounds import CloudRound
from opl.trainers.federation.selection import ClientSelector
from opl.trainers.strategies.interface import LOCAL_HOLDER_ID, DataHolder

_RUN_TIMEOUT_SECONDS = 3600.0  # after the server's last message, its run counts as over

# An edge round that gets no reply for a transient reason is repeated after each of these delays.
_ROUND_RETRY_DELAYS_SECONDS = (1.0, 2.0, 4.0)
_TRANSIENT_REASONS = ("gone", "full", "yield")

# Offline training stops early after this many cloud rounds without a gain in the held-out score.
_OFFLINE_PATIENCE_ROUNDS = 3
_MIN_SCORE_GAIN = 0.001
_OFFLINE_RETRY_SECONDS = 10.0


class EdgeAggregator:
    """The `FederatedTrainer` of a group: this node, and the peers that have joined it."""

    def __init__(
        self,
        options: EdgeSettings,
        learner: HolderView,
        peers: PeerView,
        resources: ResourceView,
        uplink: UplinkState,
        adopter: ModelAdopter,
    ) -> None:
        self.membership = EdgeGroupMembership(edge=learner.id)
        self._options = options
        self._learner = learner
        self._peers = peers
        self._resources = resources
        self._uplink = uplink
        self._adopter = adopter
        self._selector = ClientSelector(options)
        self._selector_workload: object = None  # on which the selector's measurements were taken
        self._resume_task: FederatedTask | None = None  # with the newest model
        self._last_request_at = 0.0
        self._state_changed = ChangeNotifier(uplink.changed)
        self._group_lock = asyncio.Lock()
        self._offline_training: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Train offline whenever the uplink is down in the middle of a run."""
        try:
            while True:
                change_event = self._state_changed.get_next_event()
                async with self._group_lock:
                    await self._update_offline_training()
                timeout_seconds = _RUN_TIMEOUT_SECONDS if self._resume_task else None
                await wait_up_to(change_event.wait(), timeout_seconds)
        finally:
            await self._stop_offline_training()

    async def train_model(self, task: FederatedTask) -> GroupTrainingResult:
        async with self._reserve_group():
            result = await self._train_group(task, await compute_round_id(task, "train"))
            self._set_resume_task(replace(task, model=result.model))
            return result

    async def evaluate_model(self, task: FederatedTask) -> Mapping[str, LabelMetrics]:
        async with self._reserve_group():
            round_id = await compute_round_id(task, "evaluate")
            metrics = await self._evaluate_group(task.model, round_id)
            if self._resume_task:
                self._set_resume_task(replace(self._resume_task, model=task.model))
            return metrics.labels

    async def compute_summary(self, task: FederatedTask) -> Summary:
        round_id = await compute_round_id(task, "evaluate")
        async with self._reserve_group(), self._open_round(task.model, round_id) as cloud_round:
            return await cloud_round.compute_summary()

    async def get_query_report(self) -> FlowerConfig:
        return {"members": sum(holder.id != LOCAL_HOLDER_ID for holder, _ in self._iter_members())}

    @asynccontextmanager
    async def _reserve_group(self) -> AsyncIterator[None]:
        """Hold the group for one request of the server.

        A session's error names and quotes a member, so it goes to the history, not to the server.
        """
        async with self._group_lock:
            await self._stop_offline_training()
            try:
                yield
            except SessionClosedError as error:
                await self._record_event(f"the group did not answer the server: {error}")
                public_error = UnavailableError(
                    "the edge's group did not answer; see the edge's history", error.reason
                )
                raise self._resources.get_refusal() or public_error from None

    def _set_resume_task(self, task: FederatedTask) -> None:
        self._resume_task = task
        self._last_request_at = time.monotonic()
        self._state_changed.notify_all()

    def _iter_members(self) -> Iterator[tuple[DataHolder, EdgeGroupMembership]]:
        for holder in self._learner.get_holders():
            if holder.id == LOCAL_HOLDER_ID:
                decision = self._resources.decision
                state = {"thermal": decision.thermal_state, "memory": decision.memory_budget_bytes}
                yield holder, self.membership.model_copy(update=state)
                continue
            membership = self._peers.peers[holder.id].profile.group
            if membership and membership.edge == self._learner.id:
                yield holder, membership

    def _open_round(self, model: Model, round_id: str) -> CloudRound:
        return CloudRound(
            model, self._iter_members, lambda holder: self._learner.open_session(holder, round_id)
        )

    async def _train_group(self, task: FederatedTask, round_id: str) -> GroupTrainingResult:
        request = task.train_request
        round_count = get_bounded_int(
            task.config, "edge-rounds", self._options.rounds, MAX_EDGE_ROUNDS
        )
        workload = hash(task.model.trunk.graph), request.blocks, request.batch
        if workload != self._selector_workload:
            self._selector = ClientSelector(self._options)
            self._selector_workload = workload
        async with self._open_round(task.model, round_id) as cloud_round:
            await self._run_edge_rounds(cloud_round, request, round_count)
        await self._record_event(_describe_cloud_round(cloud_round))
        sample_counts = cloud_round.sample_counts.values()
        return GroupTrainingResult(
            model=cloud_round.model,
            sample_count=sum(sample_counts),
            loss=cloud_round.rounds[-1].loss,
            report={"members": len(sample_counts), "edge-rounds": len(cloud_round.rounds)},
            label_counts=cloud_round.label_counts,
            max_member_samples=max(sample_counts),
        )

    async def _run_edge_rounds(
        self, cloud_round: CloudRound, request: TrainRequest, round_count: int
    ) -> None:
        """Run up to `round_count` edge rounds. Raise only if none of them completes."""
        retry_delays = list(_ROUND_RETRY_DELAYS_SECONDS)
        while len(cloud_round.rounds) < round_count:
            try:
                await cloud_round.run_edge_round(request, self._selector)
            except SessionClosedError as error:
                is_transient = error.reason in _TRANSIENT_REASONS
                if retry_delays and is_transient and not self._resources.get_refusal():
                    await asyncio.sleep(retry_delays.pop(0))
                elif cloud_round.rounds:
                    return
                else:
                    raise

    async def _evaluate_group(self, model: Model, round_id: str) -> EvaluationMetrics:
        async with self._open_round(model, round_id) as cloud_round:
            return EvaluationMetrics.from_reports(await cloud_round.evaluate_model())

    async def _update_offline_training(self) -> None:
        if self._uplink.is_connected:
            await self._stop_offline_training()
        if self._offline_training:
            return
        if time.monotonic() - self._last_request_at > _RUN_TIMEOUT_SECONDS:
            self._resume_task = None
        if self._resume_task and not self._uplink.is_connected:
            self._offline_training = asyncio.create_task(self._train_offline(self._resume_task))

    async def _train_offline(self, task: FederatedTask) -> None:
        await self._record_event("the uplink is down, so the group trains offline")
        # All these rounds share one ID, or they would evict the server's from the members' claims.
        round_id = self._learner.id
        best_score = -1.0
        rounds_without_gain = 0
        has_reported_error = False
        while rounds_without_gain < _OFFLINE_PATIENCE_ROUNDS:
            try:
                result = await self._train_group(task, round_id)
                self._resume_task = task = replace(task, model=result.model)
                metrics = await self._evaluate_group(task.model, round_id)
            except (OplError, OSError) as error:
                if not has_reported_error:
                    await self._record_event(
                        f"offline training failed and will be retried: {format_error(error)}"
                    )
                    has_reported_error = True
                retry_after_seconds = getattr(error, "retry_after_seconds", 0.0)
                await asyncio.sleep(max(_OFFLINE_RETRY_SECONDS, retry_after_seconds))
                continue
            score = metrics.compute_score(set(metrics.labels)) if metrics.labels else 0.0
            if score > best_score + _MIN_SCORE_GAIN:
                best_score = score
                rounds_without_gain = 0
                self._adopter.offer_model(task.model, "the model of its group")
            else:
                rounds_without_gain += 1
        self._resume_task = None
        await self._record_event(
            f"offline training stopped after {_OFFLINE_PATIENCE_ROUNDS} cloud rounds without a "
            "gain; the group is idle until the server is back"
        )

    async def _stop_offline_training(self) -> None:
        training, self._offline_training = self._offline_training, None
        if training:
            await cancel_tasks([training])

    async def _record_event(self, detail: str) -> None:
        with suppress(OplError):
            await asyncio.to_thread(self._learner.store.record_event, "federation", detail)


def _describe_cloud_round(cloud_round: CloudRound) -> str:
    rounds = cloud_round.rounds
    sample_counts = cloud_round.sample_counts.values()
    assignments = [assignment for result in rounds for assignment in result.plan.assignments]
    reply_count = sum(len(result.measurements) for result in rounds)
    parts = [
        f"{len(rounds)} edge rounds with {len(sample_counts)} nodes "
        f"and {sum(sample_counts)} samples",
        f"{sum(result.duration_seconds for result in rounds):.1f} s",
        f"{reply_count} of {len(assignments)} slots answered",
    ]
    if reserved_count := sum(assignment.is_reserved for assignment in assignments):
        parts.append(f"{reserved_count} reserved")
    if errors := [error for result in rounds for error in result.forecast_errors]:
        parts.append(f"forecasts off by {median(errors):.0%}, and {max(errors):.0%} at worst")
    return "; ".join(parts)
