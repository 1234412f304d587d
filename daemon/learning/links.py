"""The learner's side of a session: with a peer over the network, or with the node's own worker."""

import asyncio
import time
import weakref
from collections.abc import Awaitable, Callable, Container
from typing import TypeAlias, TypeVar

from opl.daemon.network.model_transfer import fetch_model, send_model
from opl.daemon.network.sessions import OpenSession
from opl.daemon.runtime.concurrency import await_shielded
from opl.daemon.storage.blob_store import BlobPin, BlobStore
from opl.daemon.worker.client import WorkerClient
from opl.daemon.worker.jobs import AnswerRequestJob, ValidateModelJob
from opl.protocol import limits, messages
from opl.protocol.documents import verify_document
from opl.protocol.errors import (
    InvalidInputError,
    SessionClosedError,
    StorageError,
    translate_to_session_errors,
)
from opl.protocol.messages import ComputeReply, ComputeRequest, SignedDocument
from opl.protocol.relay import RelayReply, RelayRequest
from opl.trainers.core.model import Model

_ReplyT = TypeVar("_ReplyT", bound=messages.WireMessage)

CloseCallback: TypeAlias = Callable[[SessionClosedError | None], Awaitable[None]]

_MAX_FULL_SUMMARY_SECONDS = 8.0  # from its first bytes
_MAX_HEARTBEAT_BYTES_PER_SECOND = 500

_REPLY_TYPES: dict[type[ComputeRequest], type[ComputeReply]] = {
    messages.SummaryRequest: messages.SummaryReply,
    messages.GradientRequest: messages.UpdateReply,
    messages.TrainRequest: messages.UpdateReply,
    messages.EvaluationRequest: messages.EvaluationReply,
}


async def answer_request(
    worker: WorkerClient,
    job: AnswerRequestJob,
    payload: bytes = b"",
    on_progress: Callable[[float], None] = lambda _: None,
) -> tuple[ComputeReply, bytes]:
    """Answer a request from this node's samples, with the time that it took in the reply.

    Every failure is raised as the `SessionClosedError` that a learner would receive.
    """
    started_at = time.monotonic()
    with translate_to_session_errors():
        reply, reply_payload = await worker.run_job(job, payload, on_progress)
    return reply.model_copy(update={"seconds": time.monotonic() - started_at}), reply_payload


def _may_return_full_summary(request: ComputeRequest | RelayRequest) -> bool:
    if isinstance(request, RelayRequest):
        return not request.compact
    return isinstance(request, messages.SummaryRequest) and request.rank is None


async def _verify_statement(document: SignedDocument) -> None:
    try:
        await asyncio.to_thread(verify_document, document)
    except InvalidInputError as error:
        raise SessionClosedError("fault", f"the summary was dropped: {error}") from None


class ModelSharder:
    """Writes each model object to the blob store once, and pins it until it is freed."""

    def __init__(self, blob_store: BlobStore) -> None:
        self.blob_store = blob_store
        self._writes: dict[int, asyncio.Future[tuple[str, BlobPin]]] = {}  # by `id(model)`

    async def store_model(self, model: Model) -> tuple[str, BlobPin]:
        """Return the model's ID and the pin on its blobs."""
        key = id(model)
        if key not in self._writes:
            self._writes[key] = asyncio.ensure_future(asyncio.to_thread(self._write_model, model))
            weakref.finalize(model, self._writes.pop, key, None)
        try:
            return await await_shielded(self._writes[key])
        except (StorageError, OSError):
            self._writes.pop(key, None)
            raise

    def _write_model(self, model: Model) -> tuple[str, BlobPin]:
        pin = self.blob_store.create_pin()
        return self.blob_store.write_model(model, pin), pin


class LocalLink:
    """A `SessionLink` to the node's own samples, or with `shared_only` to those that it shares."""

    def __init__(
        self,
        sharder: ModelSharder,
        worker: WorkerClient,
        on_close: CloseCallback,
        *,
        shared_only: bool,
    ) -> None:
        self._sharder = sharder
        self._worker = worker
        self._on_close = on_close
        self._shared_only = shared_only
        self._model_id = ""

    async def load_model(self, model: Model) -> None:
        self._model_id, _ = await self._sharder.store_model(model)

    async def send_request(
        self, request: ComputeRequest, payload: bytes
    ) -> tuple[ComputeReply, bytes]:
        job = AnswerRequestJob(
            model_id=self._model_id, shared_only=self._shared_only, request=request
        )
        return await answer_request(self._worker, job, payload)

    async def fetch_relayed_summary(self, request: RelayRequest) -> tuple[SignedDocument, bytes]:
        raise SessionClosedError("nothing_to_offer", "a node relays nothing to itself")

    async def fetch_model(self, *, initial: bool = False) -> Model:
        raise SessionClosedError("nothing_to_offer", "a node cannot fetch a model from itself")

    async def close(self, error: SessionClosedError | None) -> None:
        await self._on_close(error)


class PeerLink:
    """A `SessionLink` to a neighbour."""

    def __init__(
        self,
        sharder: ModelSharder,
        worker: WorkerClient,
        session: OpenSession,
        public_labels: Container[str] | None,
        on_close: CloseCallback,
        on_transfer: Callable[[int, float], None],
    ) -> None:
        """A head is sent with only the names in `public_labels`, or with all if that is None.

        `on_transfer` receives the bytes and seconds of each transfer that measures the link.
        """
        self._sharder = sharder
        self._worker = worker
        self._session = session
        self._channel = session.channel
        self._public_labels = public_labels
        self._on_close = on_close
        self._on_transfer = on_transfer

    async def load_model(self, model: Model) -> None:
        blob_store = self._sharder.blob_store
        model_id, pin = await self._sharder.store_model(model)
        manifest = await asyncio.to_thread(
            blob_store.build_shareable_manifest, model_id, pin, self._public_labels
        )
        with self._session.measure_exchange("sending a model") as meter:
            await send_model(self._channel, blob_store, manifest)
        # With fewer bytes, the time may be that of the neighbour rebuilding the trunk itself.
        if meter.bytes_moved > limits.MEBIBYTE:
            self._on_transfer(meter.bytes_moved, meter.seconds)

    async def send_request(
        self, request: ComputeRequest, payload: bytes
    ) -> tuple[ComputeReply, bytes]:
        # Other requests may take hours on a large data set, and heartbeats show that the peer runs.
        reply_timeout_seconds = limits.MAX_SESSION_SECONDS
        if isinstance(request, messages.GradientRequest):
            reply_timeout_seconds = limits.MAX_IDLE_SECONDS
        reply, reply_payload, seconds = await self._exchange_messages(
            request, payload, _REPLY_TYPES[type(request)], reply_timeout_seconds
        )
        self._on_transfer(len(payload) + len(reply_payload), seconds - reply.seconds)
        if isinstance(reply, messages.SummaryReply) and reply.statement:
            await _verify_statement(reply.statement)
        return reply, reply_payload

    async def fetch_relayed_summary(self, request: RelayRequest) -> tuple[SignedDocument, bytes]:
        reply, payload, seconds = await self._exchange_messages(
            request, b"", RelayReply, limits.MAX_IDLE_SECONDS
        )
        self._on_transfer(len(payload), seconds)
        await _verify_statement(reply.statement)
        return reply.statement, payload

    async def fetch_model(self, *, initial: bool = False) -> Model:
        session, blob_store = self._session, self._sharder.blob_store
        with session.measure_exchange("receiving a model"):
            await self._channel.send_message(messages.ModelOfferRequest(initial=initial))
            offer, _ = await self._channel.expect_message(
                messages.ManifestMessage, limits.MAX_IDLE_SECONDS
            )
            model_id, _pin = await fetch_model(
                self._channel, blob_store, offer.manifest, session.set_progress
            )
        with translate_to_session_errors():
            await self._worker.run_job(ValidateModelJob(model_id=model_id))
            return await asyncio.to_thread(blob_store.read_model, model_id)

    async def close(self, error: SessionClosedError | None) -> None:
        try:
            await self._channel.close(error or SessionClosedError("done", ""))
        finally:
            await self._on_close(error)

    async def _exchange_messages(
        self,
        request: ComputeRequest | RelayRequest,
        payload: bytes,
        reply_type: type[_ReplyT],
        timeout_seconds: float,
    ) -> tuple[_ReplyT, bytes, float]:
        """Return the reply, its payload, and the seconds from sending the request."""
        is_summary = isinstance(request, messages.SummaryRequest | RelayRequest)
        speed_check = None
        if _may_return_full_summary(request):
            speed_check = asyncio.create_task(self._close_if_summary_is_slow())
        with self._session.measure_request(request) as meter:
            try:
                await self._channel.send_message(request, payload)
                reply, reply_payload = await self._channel.expect_message(
                    reply_type, timeout_seconds
                )
            except SessionClosedError as error:
                # Without a measurement, a transfer that outlasts a contact is tried at every one.
                if error.reason == "gone" and (is_summary or len(payload) > limits.MEBIBYTE):
                    self._on_transfer(meter.bytes_moved, meter.seconds)
                raise
            finally:
                if speed_check:
                    speed_check.cancel()
        return reply, reply_payload, meter.seconds

    async def _close_if_summary_is_slow(self) -> None:
        """End the session if a full summary takes too long, so that a compact one is requested.

        A link counts as fast until it is measured, and this may be its first measurement.
        """
        traffic = self._channel.traffic
        while True:
            received_before = traffic.received_bytes
            await asyncio.sleep(1)
            if traffic.received_bytes - received_before > _MAX_HEARTBEAT_BYTES_PER_SECOND:
                break
        await asyncio.sleep(_MAX_FULL_SUMMARY_SECONDS)
        byte_count, seconds = (
            traffic.received_bytes - received_before,
            _MAX_FULL_SUMMARY_SECONDS + 1,
        )
        self._on_transfer(byte_count, seconds)
        detail = f"the link is too slow for a full summary: {byte_count} bytes in {seconds:g} s"
        self._channel.mark_closed(SessionClosedError("yield", detail))
