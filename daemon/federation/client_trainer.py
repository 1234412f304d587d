"""A Flower client's trainers: one on the node's own samples, and a wrapper that reports costs."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace

from opl.daemon.federation.resource_usage import ResourceUsageMeter
from opl.daemon.federation.round_deduplication import (
    RoundDeduplicator,
    RoundPhase,
    compute_round_id,
)
from opl.daemon.federation.tasks import (
    FederatedTask,
    FederatedTrainer,
    FederatedTrainingResult,
    FlowerConfig,
    GroupTrainingResult,
    get_bounded_int,
)
from opl.daemon.learning.links import answer_request
from opl.daemon.role import DatasetView, ResourceView
from opl.daemon.storage.node_store import NodeStore
from opl.daemon.worker.client import WorkerClient
from opl.daemon.worker.jobs import AnswerRequestJob
from opl.protocol import messages
from opl.protocol.errors import UnavailableError
from opl.protocol.limits import MAX_STEPS
from opl.protocol.messages import ComputeReply, ComputeRequest, LabelMetrics
from opl.trainers.core.model import Model
from opl.trainers.core.serialization import unpack_bfloat16
from opl.trainers.core.summary import Summary
from opl.trainers.core.weight_vector import UpdateLayout
from opl.trainers.federation import costs
from opl.trainers.federation.selection import scale_partial_update


class LocalFederatedTrainer:
    """The `FederatedTrainer` of a single node. It uses only the samples that peers may use."""

    def __init__(self, store: NodeStore, worker: WorkerClient, dataset: DatasetView) -> None:
        self._store = store
        self._worker = worker
        self._dataset = dataset

    async def train_model(self, task: FederatedTask) -> FederatedTrainingResult:
        reply, payload = await self._run_request(task.model, task.train_request)
        assert isinstance(reply, messages.UpdateReply)
        trained_model = await asyncio.to_thread(_apply_update, task, payload)
        return FederatedTrainingResult(trained_model, reply.samples, reply.loss)

    async def evaluate_model(self, task: FederatedTask) -> Mapping[str, LabelMetrics]:
        reply, _ = await self._run_request(task.model, messages.EvaluationRequest())
        assert isinstance(reply, messages.EvaluationReply)
        return reply.labels

    async def compute_summary(self, task: FederatedTask) -> Summary:
        request = messages.SummaryRequest(labels=task.model.head.labels)
        reply, payload = await self._run_request(task.model, request)
        assert isinstance(reply, messages.SummaryReply)
        width = task.model.trunk.architecture.width
        return await asyncio.to_thread(Summary.from_bytes, reply.counts, payload, width)

    async def get_query_report(self) -> FlowerConfig:
        return {}

    async def _run_request(
        self, model: Model, request: ComputeRequest
    ) -> tuple[ComputeReply, bytes]:
        labels = model.head.labels
        if self._dataset.inventory.shared.keys().isdisjoint(labels):
            raise UnavailableError(
                f"the node shares none of the server's {len(labels)} labels", "nothing_to_offer"
            )
        blob_store = self._store.blob_store
        pin = blob_store.create_pin()
        model_id = await asyncio.to_thread(blob_store.write_model, model, pin)
        job = AnswerRequestJob(model_id=model_id, shared_only=True, request=request)
        reply, payload = await answer_request(self._worker, job)
        await asyncio.to_thread(self._store.collect_garbage_if_due)
        return reply, payload


def _apply_update(task: FederatedTask, payload: bytes) -> Model:
    """Return the task's model plus the bfloat16 weight delta in `payload`."""
    layout = UpdateLayout(task.model, task.train_request.blocks)
    weights = layout.flatten_weights(task.model.weights) + unpack_bfloat16(payload, layout.size)
    return task.model.with_weights(layout.create_views(weights))


class CostReportingTrainer:
    """Wraps `trainer` to claim each round first, and to report costs if the server asks."""

    def __init__(
        self,
        node_id: str,
        trainer: FederatedTrainer,
        dataset: DatasetView,
        resources: ResourceView,
        deduplicator: RoundDeduplicator,
        usage_meter: ResourceUsageMeter,
    ) -> None:
        self._node_id = node_id
        self._trainer = trainer
        self._dataset = dataset
        self._resources = resources
        self._deduplicator = deduplicator
        self._usage_meter = usage_meter

    async def train_model(self, task: FederatedTask) -> FederatedTrainingResult:
        await self._claim_round(task, "train")
        if task.config.get(costs.REPORT_COSTS_KEY) is not True:
            return await self._trainer.train_model(task)
        if task.config.get(costs.PROBE_KEY) is True:
            await self._trainer.train_model(_limit_steps(task, 1))
        return await self._train_with_cost_report(task)

    async def evaluate_model(self, task: FederatedTask) -> Mapping[str, LabelMetrics]:
        await self._claim_round(task, "evaluate")
        return await self._trainer.evaluate_model(task)

    async def compute_summary(self, task: FederatedTask) -> Summary:
        return await self._trainer.compute_summary(task)

    async def get_query_report(self) -> FlowerConfig:
        return await self._trainer.get_query_report()

    async def _claim_round(self, task: FederatedTask, phase: RoundPhase) -> None:
        await self._deduplicator.claim_round(await compute_round_id(task, phase), self._node_id)

    async def _train_with_cost_report(self, task: FederatedTask) -> FederatedTrainingResult:
        max_steps = get_bounded_int(
            task.config, costs.MAX_STEPS_KEY, task.train_request.steps, MAX_STEPS
        )
        limited_task = _limit_steps(task, max_steps)
        thermal_state = self._resources.decision.thermal_state
        result, usage = await self._usage_meter.measure_operation(
            self._trainer.train_model(limited_task)
        )
        label_counts: Mapping[str, int] = self._dataset.inventory.shared
        max_node_samples = result.sample_count
        if isinstance(result, GroupTrainingResult):
            label_counts = result.label_counts
            max_node_samples = result.max_member_samples
        labels = [label for label in task.model.head.labels if label in label_counts]
        cost_report = costs.ClientCostReport(
            steps=limited_task.train_request.compute_step_count(max_node_samples),
            full_steps=task.train_request.compute_step_count(max_node_samples),
            seconds=usage.duration_seconds,
            thermal=thermal_state,
            memory=usage.peak_memory_bytes,
            room=self._resources.decision.memory_budget_bytes,
            joules=usage.joules,
            labels=labels,
            counts=[label_counts[label] for label in labels],
        )
        model = await asyncio.to_thread(_extrapolate_update, task, result.model, cost_report)
        report = {**result.report, **cost_report.model_dump(exclude_none=True)}
        return FederatedTrainingResult(model, result.sample_count, result.loss, report)


def _limit_steps(task: FederatedTask, max_steps: int) -> FederatedTask:
    steps = min(max_steps, task.train_request.steps)
    return replace(task, train_request=task.train_request.model_copy(update={"steps": steps}))


def _extrapolate_update(
    task: FederatedTask, trained_model: Model, cost_report: costs.ClientCostReport
) -> Model:
    """Scale the weight delta of a shortened round towards that of a full round."""
    if cost_report.steps == cost_report.full_steps:
        return trained_model
    layout = UpdateLayout(task.model, task.train_request.blocks)
    initial_weights = layout.flatten_weights(task.model.weights)
    delta = layout.flatten_weights(trained_model.weights) - initial_weights
    scale_partial_update(delta, layout, cost_report.steps, cost_report.full_steps)
    return task.model.with_weights(layout.create_views(initial_weights + delta))
