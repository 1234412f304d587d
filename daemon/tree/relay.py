"""The sending of batches to other boards, over sessions that stay open while they are in use."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable, Container
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeAlias

from opl.daemon.network.sessions import OpenSession, SessionRegistry
from opl.daemon.role import PeerView
from opl.daemon.runtime.concurrency import BackgroundTasks, run_concurrently
from opl.protocol import limits
from opl.protocol.errors import OplError, SessionClosedError
from opl.protocol.tree import (
    MAX_PENDING_BATCHES,
    ClassifyBatchReply,
    ClassifyBatchRequest,
    TreeRouteNode,
    TreeSessionReply,
    TreeSessionRequest,
)
from opl.trainers.core.model import Array
from opl.trainers.tree.batches import unpack_predictions

_PendingReply: TypeAlias = asyncio.Future[tuple[ClassifyBatchReply, bytes]]

_TIMEOUT_CHECK_SECONDS = 5.0
# The sender closes an unused session first, so that no batch races with the board's own close.
_IDLE_TIMEOUT_SECONDS = limits.MAX_IDLE_SECONDS / 2
_REPLY_TIMEOUT_SECONDS_PER_LEVEL = 300.0  # heartbeats detect a dead board much sooner


class BatchFailedError(OplError):
    """A batch got no predictions, because of the board `board_id`."""

    def __init__(self, board_id: str, cause: SessionClosedError) -> None:
        super().__init__(str(cause))
        self.board_id = board_id
        self.cause = cause


class BatchRelay:
    """The sender's side of tree sessions."""

    def __init__(
        self,
        node_name: str,
        blocked_peer_ids: Container[str],
        peers: PeerView,
        sessions: SessionRegistry,
    ) -> None:
        self._node_name = node_name
        self._blocked_peer_ids = blocked_peer_ids
        self._peers = peers
        self._sessions = sessions
        self._batch_numbers = itertools.count()
        # By board and model. Levels of a tree that shared one window could deadlock.
        self._streams: dict[tuple[str, str], _BatchStream] = {}
        self._tasks = BackgroundTasks()
        self._is_closed = False

    async def close(self) -> None:
        self._is_closed = True
        for stream in list(self._streams.values()):
            stream.fail_batches(_create_stopping_error())
        await self._tasks.close()

    @asynccontextmanager
    async def open_tree_session(
        self, board_id: str
    ) -> AsyncIterator[tuple[OpenSession, TreeSessionReply]]:
        """Yield a session in which the board has agreed to serve, and its reply."""
        board_name = self._peers.get_peer_name(board_id)
        if board_id in self._blocked_peer_ids:
            raise SessionClosedError("blocked", f"{self._node_name} has blocked {board_name}")
        channel = await self._peers.open_session_channel(board_id)
        session = OpenSession(channel, board_name, "learner")
        close_error = SessionClosedError("done", "")
        try:
            with self._sessions.track_service_session(session, "sender"):
                await channel.send_message(TreeSessionRequest())
                reply, _ = await channel.expect_message(TreeSessionReply, limits.MAX_IDLE_SECONDS)
                yield session, reply
        except SessionClosedError as error:
            close_error = error
            raise
        finally:
            await channel.close(close_error)

    async def classify_batch(
        self, route: TreeRouteNode, sample_count: int, is_root: bool, content: bytes
    ) -> Array:
        """Send a batch to the first board of `route`. Any failure is a `BatchFailedError`."""
        if self._is_closed:
            raise BatchFailedError(route.board, _create_stopping_error())
        key = route.board, route.model
        if key not in self._streams:
            self._streams[key] = _BatchStream(on_close=partial(self._streams.pop, key))
            self._tasks.start_task(self._run_stream(route.board, self._streams[key]))
        request = ClassifyBatchRequest(
            number=next(self._batch_numbers), count=sample_count, first=is_root, stop=route
        )
        try:
            reply, payload = await self._streams[key].submit_batch(request, content)
        except SessionClosedError as error:
            raise BatchFailedError(route.board, error) from None
        if failure := reply.failure:
            board_id = failure.board if failure.board in route.board_ids else route.board
            raise BatchFailedError(board_id, failure.cause.to_error())
        try:
            return unpack_predictions(payload, sample_count, reply.anomalies)
        except OplError as error:
            raise BatchFailedError(route.board, SessionClosedError("fault", str(error))) from None

    async def _run_stream(self, board_id: str, stream: "_BatchStream") -> None:
        try:
            async with self.open_tree_session(board_id) as (session, _):
                await run_concurrently(
                    stream.send_batches(session), stream.receive_replies(session)
                )
        except SessionClosedError as error:
            stream.fail_batches(error)
        finally:
            stream.fail_batches(_create_stopping_error())


class _BatchStream:
    """The batches for one model on one board, with a window of `MAX_PENDING_BATCHES`.

    A cancelled batch is not sent. If it has been, it stays in the window until it is answered.
    """

    def __init__(self, on_close: Callable[[], object]) -> None:
        self._on_close: Callable[[], object] | None = on_close
        self._unsent: asyncio.Queue[tuple[ClassifyBatchRequest, bytes]] = asyncio.Queue()
        self._window = asyncio.Semaphore(MAX_PENDING_BATCHES)
        self._pending_replies: dict[int, _PendingReply] = {}  # by batch number
        self._reply_timeout_seconds = _REPLY_TIMEOUT_SECONDS_PER_LEVEL
        self._last_activity_at = time.monotonic()

    def submit_batch(self, request: ClassifyBatchRequest, content: bytes) -> _PendingReply:
        if not self._pending_replies:
            self._last_activity_at = time.monotonic()
            self._reply_timeout_seconds = _REPLY_TIMEOUT_SECONDS_PER_LEVEL * request.stop.height
        self._pending_replies[request.number] = asyncio.get_running_loop().create_future()
        self._unsent.put_nowait((request, content))
        return self._pending_replies[request.number]

    async def send_batches(self, session: OpenSession) -> None:
        while True:
            await self._window.acquire()
            request, content = await self._unsent.get()
            if self._pending_replies[request.number].done():
                del self._pending_replies[request.number]
                self._window.release()
                continue
            session.activity = request.type
            session.requests[request.type] += 1
            await session.channel.send_message(request, content)

    async def receive_replies(self, session: OpenSession) -> None:
        """Raise `SessionClosedError` once the stream is unused or a reply is overdue."""
        while time.monotonic() - self._last_activity_at < self._get_timeout_seconds():
            match await session.channel.receive_message(_TIMEOUT_CHECK_SECONDS):
                case ClassifyBatchReply() as reply, payload:
                    self._last_activity_at = time.monotonic()
                    self._window.release()
                    pending_reply = self._pending_replies.pop(reply.number)
                    if not pending_reply.done():
                        pending_reply.set_result((reply, payload))
                    if not self._pending_replies:
                        session.activity = "waiting"
        error = SessionClosedError("done", "")
        if self._pending_replies:
            detail = f"{session.peer_name} answered no batch for {self._reply_timeout_seconds:g} s"
            error = SessionClosedError("gone", detail)
        self.fail_batches(error)
        raise error

    def fail_batches(self, error: SessionClosedError) -> None:
        """Close the stream, and fail each unanswered batch with `error`."""
        if self._on_close:
            self._on_close()
            self._on_close = None
        for pending_reply in self._pending_replies.values():
            if not pending_reply.done():
                pending_reply.set_exception(error)

    def _get_timeout_seconds(self) -> float:
        return self._reply_timeout_seconds if self._pending_replies else _IDLE_TIMEOUT_SECONDS


def _create_stopping_error() -> SessionClosedError:
    return SessionClosedError("gone", "the node is stopping or reloading its settings")
