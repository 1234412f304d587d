"""The neighbour's side of an encounter, from the invitation to the last request."""

import asyncio
import time
from collections.abc import Awaitable, Collection, Hashable
from dataclasses import dataclass
from typing import NoReturn, Protocol

from cachetools import LRUCache

from opl.daemon.config.privacy import resolve_privacy_mode
from opl.daemon.config.settings import Settings
from opl.daemon.learning.context import DaemonLearnerContext
from opl.daemon.learning.links import answer_request
from opl.daemon.monitors.dataset import DatasetMonitor
from opl.daemon.monitors.resources import ResourceMonitor
from opl.daemon.network.channel import PeerChannel
from opl.daemon.network.model_transfer import fetch_model, send_model
from opl.daemon.network.peer_registry import PeerRegistry
from opl.daemon.network.sessions import OpenSession, SessionRegistry
from opl.daemon.runtime.allocator import release_free_memory
from opl.daemon.storage.blob_store import BlobPin
from opl.daemon.worker.client import WorkerClient
from opl.daemon.worker.jobs import AnswerRequestJob, RebuildShardsJob, VerifyModelJob
from opl.protocol import limits
from opl.protocol.errors import SessionClosedError, translate_to_session_errors
from opl.protocol.messages import (
    AcceptMessage,
    ComputeReply,
    ComputeRequest,
    InvitationMessage,
    ManifestMessage,
    ModelOfferRequest,
    SessionOpeningMessage,
    SummaryReply,
    SummaryRequest,
    WireMessage,
)
from opl.protocol.relay import RelayReply, RelayRequest, SummaryStatement
from opl.protocol.session import SLOT_RETRY_SECONDS, SessionSlots
from opl.protocol.shards import ModelManifest
from opl.trainers.core.serialization import unpack_architecture
from opl.trainers.data.inventory import Inventory
from opl.trainers.strategies.interface import StoredModel
from opl.trainers.strategies.relay import (
    build_statement,
    create_no_offer_error,
    load_relayed_summary,
)

_LEASE_CHECK_SECONDS = 1.0  # while the learner is silent
_MAX_VERIFIED_TRUNKS = 8


class SessionHandler(Protocol):
    """Serves the incoming sessions that begin with certain opening messages."""

    def accepts_opening(self, opening: SessionOpeningMessage) -> bool: ...

    async def serve_session(self, channel: PeerChannel, opening: SessionOpeningMessage) -> None:
        """Return or raise at the end of the session. An `OplError` is sent as its `close`."""


class EncounterHooks(Protocol):
    """Lets a role take part in an encounter that it passes to `serve_encounter`."""

    async def admit_session(self, learner_id: str, invitation: InvitationMessage) -> None:
        """Raise an `OplError` to refuse an invitation that the responder would accept."""

    async def complete_reply(
        self, job: AnswerRequestJob, pending_reply: Awaitable[tuple[ComputeReply, bytes]]
    ) -> tuple[ComputeReply, bytes]:
        """Await `pending_reply`, which runs `job`, and return the reply to send."""


def can_offer_model(model_labels: Collection[str], inventory: Inventory) -> bool:
    """Return whether peers may have a model: not if it has learned a label that is not shared."""
    private_labels = inventory.labels.keys() - inventory.shared.keys()
    is_unreadable = inventory.problem and not inventory.version
    return not is_unreadable and private_labels.isdisjoint(model_labels)


@dataclass(frozen=True)
class _Encounter:
    session: OpenSession
    slot_key: str
    hooks: EncounterHooks | None


class SessionResponder:
    """The `SessionHandler` for peers that learn from this node's shared samples."""

    def __init__(
        self,
        settings: Settings,
        seed: int,
        context: DaemonLearnerContext,
        worker: WorkerClient,
        dataset_monitor: DatasetMonitor,
        resource_monitor: ResourceMonitor,
        sessions: SessionRegistry,
        peer_registry: PeerRegistry,
    ) -> None:
        self._model_settings = settings.model
        self._is_private = resolve_privacy_mode(settings) == "private"
        self._verified_trunks: LRUCache[Hashable, bool] = LRUCache(_MAX_VERIFIED_TRUNKS)
        self._seed = seed
        self._context = context
        self._store = context.store
        self._worker = worker
        self._dataset_monitor = dataset_monitor
        self._resource_monitor = resource_monitor
        self._sessions = sessions
        self._peer_registry = peer_registry
        self._slots = SessionSlots()
        self._channels_by_slot: dict[str, PeerChannel] = {}

    def accepts_opening(self, opening: SessionOpeningMessage) -> bool:
        return isinstance(opening, InvitationMessage) and not opening.round

    async def serve_session(self, channel: PeerChannel, opening: SessionOpeningMessage) -> None:
        assert isinstance(opening, InvitationMessage)
        await self.serve_encounter(channel, opening)

    async def serve_encounter(
        self,
        channel: PeerChannel,
        invitation: InvitationMessage,
        hooks: EncounterHooks | None = None,
    ) -> None:
        """Accept or refuse `invitation`, and answer requests until either side ends the session."""
        session = OpenSession(
            channel, self._peer_registry.get_peer_name(channel.peer_id), "neighbour"
        )
        # A learner may have one session for a round beside one for its own model.
        encounter = _Encounter(session, f"{channel.peer_id} {bool(invitation.round)}", hooks)
        await self._admit_session(encounter, invitation)
        self._channels_by_slot[encounter.slot_key] = channel
        self._sessions.add_session(session)
        # A separate task, so that the work in progress stops as soon as the channel closes.
        task = asyncio.create_task(self._answer_requests(encounter))
        channel.on_closed = task.cancel
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            self._slots.release_slot(encounter.slot_key)
            del self._channels_by_slot[encounter.slot_key]
            self._sessions.remove_session(session)
        error = channel.close_error if task.cancelled() else task.exception()
        if isinstance(error, SessionClosedError):
            channel.mark_closed(error)
            await asyncio.to_thread(self._record_session, session, error)
        elif error:
            raise error

    async def _admit_session(self, encounter: _Encounter, invitation: InvitationMessage) -> None:
        self._resource_monitor.require_accepting()
        can_pass_on = any(self._context.relay_offers.values()) or self._context.hub_model
        if not can_pass_on and self._dataset_monitor.inventory.shared.keys().isdisjoint(
            invitation.labels
        ):
            offered_model = await self._get_offered_model()
            if not offered_model or set(offered_model.labels).isdisjoint(invitation.labels):
                detail = f"the peer offers none of the {len(invitation.labels)} requested labels"
                raise SessionClosedError("nothing_to_offer", detail)
        if encounter.hooks:
            await encounter.hooks.admit_session(encounter.session.channel.peer_id, invitation)
        if previous_channel := self._channels_by_slot.get(encounter.slot_key):
            previous_channel.mark_closed(
                SessionClosedError("done", "the learner began another session")
            )
            detail = "the learner's previous session is still closing"
            raise SessionClosedError("full", detail, SLOT_RETRY_SECONDS / 10)
        self._slots.acquire_slot(encounter.slot_key, time.monotonic())

    async def _answer_requests(self, encounter: _Encounter) -> NoReturn:
        session = encounter.session
        model_id = ""
        with translate_to_session_errors():
            await session.channel.send_message(AcceptMessage())
            while True:
                message, payload = await self._receive_request(encounter)
                if isinstance(message, ManifestMessage):
                    with session.measure_exchange("receiving a model"):
                        model_id, _pin = await self._receive_model(encounter, message.manifest)
                elif isinstance(message, ComputeRequest):
                    with session.measure_request(message):
                        await self._send_reply(encounter, model_id, message, payload)
                elif isinstance(message, RelayRequest):
                    with session.measure_request(message):
                        await self._send_relayed_summary(session.channel, message)
                else:
                    assert isinstance(message, ModelOfferRequest)
                    with session.measure_exchange("sending its model"):
                        await self._send_model(session.channel, message)
                del payload  # may be megabytes, and the next request may be minutes away

    async def _receive_request(self, encounter: _Encounter) -> tuple[WireMessage, bytes]:
        session, idle_since = encounter.session, time.monotonic()
        while time.monotonic() - idle_since < limits.MAX_IDLE_SECONDS:
            self._renew_lease(encounter)
            if received := await session.channel.receive_message(_LEASE_CHECK_SECONDS):
                return received
            session.activity = "waiting"
            session.progress = 0.0
        detail = f"no request came for {limits.MAX_IDLE_SECONDS:.0f} s"
        raise SessionClosedError("yield", detail, SLOT_RETRY_SECONDS)

    async def _receive_model(
        self, encounter: _Encounter, manifest: ModelManifest
    ) -> tuple[str, BlobPin]:
        def on_progress(fraction: float) -> None:
            encounter.session.set_progress(fraction)
            self._renew_lease(encounter)

        async def rebuild_locally(manifest: ModelManifest) -> None:
            await self._worker.run_job(RebuildShardsJob(manifest=manifest, seed=self._seed))

        channel, blob_store = encounter.session.channel, self._store.blob_store
        return await fetch_model(channel, blob_store, manifest, on_progress, rebuild_locally)

    async def _create_job(
        self, encounter: _Encounter, model_id: str, request: ComputeRequest
    ) -> AnswerRequestJob:
        """Return the job that answers `request`. In `private` mode, verify the model first."""
        # The owner has consented to the sessions of a role, which admits them through its hooks.
        is_private = self._is_private and not encounter.hooks
        if is_private:
            await self._verify_model(model_id)
        is_private |= isinstance(request, SummaryRequest) and request.held_out
        return AnswerRequestJob(
            model_id=model_id, shared_only=True, is_private=is_private, request=request
        )

    async def _verify_model(self, model_id: str) -> None:
        schema = self._dataset_monitor.inventory.schema_
        if schema is None:
            raise SessionClosedError("nothing_to_offer", "the peer has no samples")
        manifest = await asyncio.to_thread(self._store.blob_store.read_manifest, model_id)
        key = schema, *(part for name, part in sorted(manifest.parts.items()) if name != "head")
        if not self._verified_trunks.get(key):
            await self._worker.run_job(
                VerifyModelJob(
                    model_id=model_id,
                    model_settings=self._model_settings,
                    data_schema=schema,
                    seed=self._seed,
                )
            )
            self._verified_trunks[key] = True

    async def _send_reply(
        self, encounter: _Encounter, model_id: str, request: ComputeRequest, payload: bytes
    ) -> None:
        session, started_at = encounter.session, time.monotonic()
        job = await self._create_job(encounter, model_id, request)
        data_version = self._dataset_monitor.inventory.shared_version
        pending_reply = answer_request(self._worker, job, payload, session.set_progress)
        if encounter.hooks:
            pending_reply = encounter.hooks.complete_reply(job, pending_reply)
        reply, reply_payload = await pending_reply
        # The learner takes all other time, such as that of a verification, for the link's.
        reply = reply.model_copy(update={"seconds": time.monotonic() - started_at})
        peer = self._peer_registry.peers.get(session.channel.peer_id)
        is_relayable = isinstance(job.request, SummaryRequest) and not job.request.held_out
        if is_relayable and peer and peer.profile.origins is not None:
            assert isinstance(reply, SummaryReply)
            reply = await self._sign_summary(job, reply, reply_payload, data_version)
        await session.channel.send_message(reply, reply_payload)

    async def _sign_summary(
        self, job: AnswerRequestJob, reply: SummaryReply, payload: bytes, data_version: str
    ) -> SummaryReply:
        """Add a statement, unless the data has changed since `data_version`, when the job began."""
        assert isinstance(job.request, SummaryRequest)
        announcement = await self._context.contributors.refresh_announcement()
        if announcement is None or announcement.data_version != data_version:
            return reply
        rank = job.request.rank

        def describe_summary() -> SummaryStatement:
            blob_store = self._store.blob_store
            manifest = blob_store.read_manifest(job.model_id)
            width = unpack_architecture(manifest, blob_store.read_blob).width
            return build_statement(announcement, width, rank, reply, payload)

        statement = await asyncio.to_thread(describe_summary)
        document = await self._context.contributors.sign_document(statement)
        return reply.model_copy(update={"statement": document})

    async def _send_relayed_summary(self, channel: PeerChannel, request: RelayRequest) -> None:
        contributor = self._context.contributors.get_contributors().get(request.origin)
        is_offered = request.origin in self._context.relay_offers.get(request.trunk, {})
        if not (contributor and is_offered) or channel.peer_id in contributor.announcement.blocked:
            raise create_no_offer_error(request)
        statement, payload = await asyncio.to_thread(load_relayed_summary, self._store, request)
        await channel.send_message(RelayReply(statement=statement), payload)

    async def _send_model(self, channel: PeerChannel, request: ModelOfferRequest) -> None:
        if self._is_private and not request.initial:
            detail = 'sending its model needs privacy.mode="trusted" on that node, got "private"'
            raise SessionClosedError("unsupported", detail)
        model = self._context.hub_model if request.initial else await self._get_offered_model()
        if model is None:
            raise SessionClosedError("nothing_to_offer", "the peer has no model to offer")
        blob_store = self._store.blob_store
        pin = blob_store.create_pin()
        manifest = await asyncio.to_thread(blob_store.build_shareable_manifest, model.id, pin)
        await send_model(channel, blob_store, manifest)

    async def _get_offered_model(self) -> StoredModel | None:
        model = await asyncio.to_thread(self._store.get_served_model)
        monitor = self._dataset_monitor
        if self._is_private:  # a head is an exact function of the node's samples
            return None
        if model and monitor.is_ready and can_offer_model(model.labels, monitor.inventory):
            return model
        return None

    def _renew_lease(self, encounter: _Encounter) -> None:
        now = time.monotonic()
        if now - encounter.session.started_at > limits.MAX_SESSION_SECONDS:
            detail = f"the session has lasted over {limits.MAX_SESSION_SECONDS:.0f} s"
            raise SessionClosedError("yield", detail, SLOT_RETRY_SECONDS)
        self._slots.renew_lease(encounter.slot_key, now)

    def _record_session(self, session: OpenSession, error: SessionClosedError) -> None:
        requests = ", ".join(f"{count} {name}" for name, count in session.requests.items())
        detail = f"{requests or 'a model only'}; {session.bytes_moved / limits.MEBIBYTE:.1f} MiB"
        if error.reason != "done":
            detail += f"; ended early: {error}"
        self._store.record_event("helped", detail, session.peer_name)
        self._store.collect_garbage_if_due()
        release_free_memory()
