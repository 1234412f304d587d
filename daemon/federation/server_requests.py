"""Answers a Flower server's `train`, `evaluate` and `query` messages."""

import asyncio
from collections.abc import Mapping
from typing import TypeAlias

from opl.daemon.config.settings import Settings
from opl.daemon.federation.adoption import ModelAdopter
from opl.daemon.federation.arrays import validate_means
from opl.daemon.federation.differential_privacy import (
    NORM_BIT_KEY,
    clip_update,
    reject_unknown_privacy_requests,
)
from opl.daemon.federation.ipc import MEANS_RECORD_KEY, ClientReply, ServerRequest
from opl.daemon.federation.round_config import RoundConfig
from opl.daemon.federation.tasks import FederatedTask, FederatedTrainer, FlowerConfig
from opl.daemon.network.sessions import SessionRegistry
from opl.daemon.role import LearnerView, ResourceView
from opl.daemon.storage.node_store import NodeStore
from opl.protocol.errors import InvalidInputError, UnavailableError
from opl.protocol.limits import MAX_SESSIONS
from opl.protocol.messages import LOGIT_SCALES
from opl.trainers.core.model import Model, Weights

_ReplyWithArrays: TypeAlias = tuple[ClientReply, Mapping[str, Weights]]

_ACTIVITIES = {"train": "training for", "evaluate": "evaluating for"}
_UNSCALED_LOSS_INDEX = LOGIT_SCALES.index(1)


class ServerRequestHandler:
    """Validates each request, runs it on `trainer`, and offers its model to `adopter`."""

    def __init__(
        self,
        settings: Settings,
        store: NodeStore,
        resources: ResourceView,
        sessions: SessionRegistry,
        learner: LearnerView,
        trainer: FederatedTrainer,
        adopter: ModelAdopter,
    ) -> None:
        self.activity = ""  # such as "training for", while a request runs
        self._settings = settings
        self._store = store
        self._resources = resources
        self._sessions = sessions
        self._learner = learner
        self._trainer = trainer
        self._adopter = adopter
        self._run_id = 0

    async def handle_request(self, request: ServerRequest, payload: bytes) -> _ReplyWithArrays:
        """Return the reply and its array records, or raise an `OplError` to decline."""
        if request.error_message:
            raise InvalidInputError(request.error_message)
        category = request.message_type.partition(".")[0]
        if category == "query":
            return self._build_reply(await self._trainer.get_query_report(), {}), {}
        if category not in _ACTIVITIES:
            raise InvalidInputError(
                f"the message type must be train, evaluate or query, got {category!r:.100}"
            )
        reject_unknown_privacy_requests(request.config, request.config_record_names)
        self._require_capacity()
        if request.run_id != self._run_id:
            self._run_id = request.run_id
            detail = f"taking part in run {request.run_id}"
            await asyncio.to_thread(self._store.record_event, "federation", detail)
        self.activity = _ACTIVITIES[category]
        try:
            return await self._run_round(category, request, payload)
        finally:
            self.activity = ""

    def _require_capacity(self) -> None:
        self._resources.require_accepting()
        if (learner_count := self._sessions.count_neighbour_sessions()) >= MAX_SESSIONS:
            raise UnavailableError(f"the node is busy with {learner_count} peers", "full")

    async def _run_round(
        self, category: str, request: ServerRequest, payload: bytes
    ) -> _ReplyWithArrays:
        config = RoundConfig.from_flower_config(request.config)
        records = await asyncio.to_thread(request.decode_arrays, payload)
        server_means = records.pop(MEANS_RECORD_KEY, {})
        if len(records) != 1:
            raise InvalidInputError(
                f"the message must have 1 array record of weights, got {len(records)}"
            )
        ((record_key, server_arrays),) = records.items()
        received = await asyncio.to_thread(
            config.build_server_model,
            await self._load_initial_model(),
            server_arrays,
            self._settings,
        )
        means = validate_means(server_means, received.model)
        train_request = config.to_train_request(received.blocks)
        task = FederatedTask(received.model, train_request, request.config, request.run_id)
        if category == "evaluate":
            reply, reply_records = await self._evaluate_model(task, config.send_means)
        else:
            result = await self._trainer.train_model(task)
            metrics = {"num-examples": result.sample_count, "train_loss": result.loss}
            arrays = received.to_server_arrays(result.model)
            if config.clipping_norm is not None:
                arrays, was_clipped = await asyncio.to_thread(
                    clip_update, arrays, server_arrays, received.local_names, config.clipping_norm
                )
                metrics[NORM_BIT_KEY] = int(was_clipped)
            reply, reply_records = self._build_reply(result.report, metrics), {record_key: arrays}
        # Only a model that has run is offered: one that overflows would make the peers that
        # evaluate it look faulty.
        self._adopter.offer_model(task.model, f"the model of Flower run {request.run_id}", means)
        return reply, reply_records

    async def _load_initial_model(self) -> Model:
        if (initial_model := await self._learner.get_initial_model()) is None:
            raise UnavailableError("the node has no data", "nothing_to_offer")
        return await asyncio.to_thread(self._store.load_model, initial_model)

    async def _evaluate_model(
        self, task: FederatedTask, should_send_means: bool
    ) -> _ReplyWithArrays:
        label_metrics = (await self._trainer.evaluate_model(task)).values()
        sample_count = sum(entry.count for entry in label_metrics)
        if not sample_count:
            label_count = len(task.model.head.labels)
            raise UnavailableError(
                f"the node has no held-out samples of the server's {label_count} labels",
                "nothing_to_offer",
            )
        total_loss = sum(entry.losses[_UNSCALED_LOSS_INDEX] for entry in label_metrics)
        metrics = {
            "num-examples": sample_count,
            "eval_loss": total_loss / sample_count,
            "eval_acc": sum(entry.correct for entry in label_metrics) / sample_count,
        }
        if not should_send_means:
            return self._build_reply({}, metrics), {}
        summary = await self._trainer.compute_summary(task)
        reply = self._build_reply({"counts": list(summary.counts.values())}, metrics)
        return reply, {MEANS_RECORD_KEY: dict(zip(summary.counts, summary.means, strict=True))}

    def _build_reply(self, report: FlowerConfig, metrics: dict[str, float]) -> ClientReply:
        return ClientReply(config={"name": self._settings.name, **report}, metrics=metrics)
