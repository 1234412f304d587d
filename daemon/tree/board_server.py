"""A board's side of a tree: it loads tree nodes, runs batches, and forwards them along the route.

Each batch carries its whole route, so a board keeps no state but models.
"""

import asyncio
import time
from contextlib import suppress

import numpy as np

from opl.daemon.network.channel import PeerChannel
from opl.daemon.network.model_transfer import fetch_model
from opl.daemon.network.sessions import OpenSession, SessionRegistry
from opl.daemon.role import PeerView, ResourceView
from opl.daemon.runtime.concurrency import BackgroundTasks, run_concurrently
from opl.daemon.storage.blob_store import BlobPin
from opl.daemon.storage.node_store import NodeStore
from opl.daemon.tree.jobs import KeepAliveJob, LoadTreeNodeJob, RunTreeBatchJob, TreeJob
from opl.daemon.tree.relay import BatchFailedError, BatchRelay
from opl.daemon.worker.client import WorkerClient
from opl.daemon.worker.jobs import ResultT
from opl.daemon.worker.memory_budget import IDLE_WORKER_BYTES
from opl.protocol import limits
from opl.protocol.errors import OplError, SessionClosedError, translate_to_session_errors
from opl.protocol.messages import CloseMessage, ManifestMessage, SessionOpeningMessage
from opl.protocol.tree import (
    ClassifyBatchReply,
    ClassifyBatchRequest,
    PrepareModelReply,
    PrepareModelRequest,
    TreeRouteFailure,
    TreeRouteNode,
    TreeServingDisabledError,
    TreeSessionReply,
    TreeSessionRequest,
)
from opl.trainers.core.model import Array
from opl.trainers.tree.batches import PREDICTION_DTYPE, pack_predictions, split_by_branch

_MAX_SESSIONS = 256
_MAX_PENDING_BYTES = 128 * limits.MEBIBYTE  # of the batches in progress
_RETRY_SECONDS = 2.0
_KEEP_ALIVE_SECONDS = 5.0  # half the time after which an idle worker exits


class TreeBoardServer:
    """The `SessionHandler` for tree sessions. It also runs the batches of the node's own tree."""

    def __init__(
        self,
        node_id: str,
        is_enabled: bool,
        store: NodeStore,
        worker: WorkerClient,
        resources: ResourceView,
        peers: PeerView,
        sessions: SessionRegistry,
        relay: BatchRelay,
    ) -> None:
        """Without `is_enabled`, the board runs no tree node and only forwards its own batches."""
        self.node_id = node_id
        self.is_enabled = is_enabled
        self.blob_store = store.blob_store
        self._store = store
        self._worker = worker
        self._resources = resources
        self._peers = peers
        self._sessions = sessions
        self._relay = relay
        self._session_count = 0
        self._pending_bytes = 0
        self._pins_by_model: dict[str, BlobPin] = {}
        self._in_use = asyncio.Event()
        self._last_used_at = 0.0

    @property
    def memory_budget_bytes(self) -> int:
        """The bytes for tree nodes. As many again are left for batches and for learning."""
        return max(0, self._resources.decision.memory_budget_bytes - IDLE_WORKER_BYTES) // 2

    @property
    def refusal_reason(self) -> str:
        """Why the guard has paused this board, or "" if it has not."""
        return self._resources.decision.reason

    async def run(self) -> None:
        """Keep the tree nodes loaded for a while after use, as loading costs many batches."""
        while True:
            await self._in_use.wait()
            while time.monotonic() - self._last_used_at < limits.MAX_IDLE_SECONDS:
                if self._worker.is_running and self._resources.decision.accepting:
                    with suppress(OplError):
                        await self._worker.run_job(KeepAliveJob())
                await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            self._in_use.clear()
            self._pins_by_model.clear()

    def accepts_opening(self, opening: SessionOpeningMessage) -> bool:
        return isinstance(opening, TreeSessionRequest)

    async def serve_session(self, channel: PeerChannel, opening: SessionOpeningMessage) -> None:
        if self._session_count >= _MAX_SESSIONS:
            detail = f"all {_MAX_SESSIONS} sessions for trees are taken"
            raise SessionClosedError("full", detail, _RETRY_SECONDS)
        self._require_accepting()
        session = OpenSession(channel, self._peers.get_peer_name(channel.peer_id), "neighbour")
        self._session_count += 1
        batch_tasks = BackgroundTasks()
        try:
            with self._sessions.track_service_session(session, "board"):
                await channel.send_message(TreeSessionReply(memory=self.memory_budget_bytes))
                await self._serve_requests(session, batch_tasks)
        finally:
            self._session_count -= 1
            await batch_tasks.close()

    async def load_model(self, model_id: str, pin: BlobPin, is_timed: bool) -> float:
        """Load a stored model, and return its seconds per sample if `is_timed`, or else 0."""
        self._pins_by_model[model_id] = pin
        with suppress(OplError):
            await asyncio.to_thread(self._store.collect_garbage_if_due)
        job = LoadTreeNodeJob(
            model_id=model_id, memory_budget_bytes=self.memory_budget_bytes, is_timed=is_timed
        )
        seconds_per_sample, _ = await self._run_job(job)
        return seconds_per_sample

    async def classify_batch(
        self, route: TreeRouteNode, sample_count: int, is_root: bool, content: bytes
    ) -> Array:
        """Run a batch along `route`, here or elsewhere. Any failure is a `BatchFailedError`."""
        if route.board != self.node_id:
            return await self._relay.classify_batch(route, sample_count, is_root, content)
        job = RunTreeBatchJob(
            model_id=route.model,
            memory_budget_bytes=self.memory_budget_bytes,
            sample_count=sample_count,
            is_root=is_root,
            branches=route.branches,
        )
        try:
            _, output = await self._run_job(job, content)
        except SessionClosedError as error:
            raise BatchFailedError(self.node_id, error) from None
        if not route.children:
            return np.frombuffer(output, PREDICTION_DTYPE)
        predictions = np.empty(sample_count, PREDICTION_DTYPE)

        async def forward_branch(branch_index: int, rows: Array, features: bytes) -> None:
            child = route.children[branch_index]
            predictions[rows] = await self.classify_batch(child, len(rows), False, features)

        branches = split_by_branch(output, sample_count)
        await run_concurrently(*(forward_branch(*branch) for branch in branches))
        return predictions

    async def _serve_requests(self, session: OpenSession, batch_tasks: BackgroundTasks) -> None:
        channel, send_lock = session.channel, asyncio.Lock()
        unanswered_numbers: set[int] = set()
        model_id, pin = "", BlobPin()

        async def answer_batch(request: ClassifyBatchRequest, content: bytes) -> None:
            reply, payload = await self._build_reply(request, content)
            unanswered_numbers.discard(request.number)
            if not unanswered_numbers:
                session.activity = "waiting"
            with suppress(SessionClosedError):
                async with send_lock:
                    await channel.send_message(reply, payload)

        while True:
            match await channel.receive_message(limits.MAX_IDLE_SECONDS):
                case None if not unanswered_numbers:
                    detail = f"no request came for {limits.MAX_IDLE_SECONDS:.0f} s"
                    raise SessionClosedError("yield", detail)
                case ManifestMessage() as message, _:
                    session.activity = "receiving a model"
                    model_id, pin = await fetch_model(
                        channel, self.blob_store, message.manifest, session.set_progress
                    )
                case PrepareModelRequest() as message, _:
                    seconds_per_sample = await self.load_model(model_id, pin, message.timed)
                    await channel.send_message(PrepareModelReply(seconds=seconds_per_sample))
                case ClassifyBatchRequest() as request, content:
                    if request.stop.board != self.node_id:
                        detail = f"the batch is for board {request.stop.board}, not {self.node_id}"
                        raise SessionClosedError("fault", detail)
                    unanswered_numbers.add(request.number)
                    session.activity = request.type
                    session.requests[request.type] += 1
                    batch_tasks.start_task(answer_batch(request, content))

    async def _build_reply(
        self, request: ClassifyBatchRequest, content: bytes
    ) -> tuple[ClassifyBatchReply, bytes]:
        self._pending_bytes += len(content)
        try:
            if self._pending_bytes > _MAX_PENDING_BYTES:
                detail = f"over {_MAX_PENDING_BYTES // limits.MEBIBYTE} MiB of batches are pending"
                cause = SessionClosedError("full", detail, _RETRY_SECONDS)
                raise BatchFailedError(self.node_id, cause)
            predictions = await self.classify_batch(
                request.stop, request.count, request.first, content
            )
        except BatchFailedError as error:
            close_message = CloseMessage.from_error(error.cause)
            failure = TreeRouteFailure(board=error.board_id, cause=close_message)
            return ClassifyBatchReply(number=request.number, failure=failure), b""
        finally:
            self._pending_bytes -= len(content)
        payload, anomalies = pack_predictions(predictions)
        return ClassifyBatchReply(number=request.number, anomalies=anomalies), payload

    async def _run_job(self, job: TreeJob[ResultT], payload: bytes = b"") -> tuple[ResultT, bytes]:
        """Run `job`, and raise any failure as the `SessionClosedError` that a sender receives."""
        with translate_to_session_errors():
            self._require_accepting()
            self._last_used_at = time.monotonic()
            self._in_use.set()
            return await self._worker.run_job(job, payload)

    def _require_accepting(self) -> None:
        if not self.is_enabled:
            raise TreeServingDisabledError
        self._resources.require_accepting()
