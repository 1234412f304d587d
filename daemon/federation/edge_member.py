"""A member of an edge's group. It chooses one edge and trains for it, and needs no Flower."""

import asyncio
from collections.abc import Awaitable, Callable

from opl.daemon.config.roles import ANY_EDGE
from opl.daemon.config.settings import Settings
from opl.daemon.federation.adoption import ModelAdopter
from opl.daemon.federation.resource_usage import ResourceUsageMeter
from opl.daemon.federation.round_deduplication import RoundDeduplicator
from opl.daemon.network.channel import PeerChannel
from opl.daemon.network.peer_registry import ConnectedPeer
from opl.daemon.role import PeerView, ResourceView, ResponderView
from opl.daemon.runtime.concurrency import wait_up_to
from opl.daemon.storage.node_store import NodeStore
from opl.daemon.worker.jobs import AnswerRequestJob
from opl.protocol.errors import SessionClosedError
from opl.protocol.messages import (
    ComputeReply,
    EdgeGroupMembership,
    InvitationMessage,
    SessionOpeningMessage,
    UpdateReply,
)
from opl.protocol.session import SLOT_RETRY_SECONDS
from opl.protocol.shards import compute_digest

_RESOURCE_POLL_SECONDS = 2.0  # for the thermal state and the memory budget
_MIN_MEMORY_CHANGE_FRACTION = 0.2  # a smaller change of the budget is not worth a new profile


class EdgeGroupMember:
    """The `SessionHandler` and the `EncounterHooks` for invitations that name a round."""

    def __init__(
        self,
        node_id: str,
        settings: Settings,
        store: NodeStore,
        peers: PeerView,
        resources: ResourceView,
        responder: ResponderView,
        deduplicator: RoundDeduplicator,
        usage_meter: ResourceUsageMeter,
        adopter: ModelAdopter,
        on_membership_changed: Callable[[], None],
    ) -> None:
        self.membership: EdgeGroupMembership | None = None
        self._node_id = node_id
        self._requested_edge = settings.edge.join.strip()  # a name, an ID or `ANY_EDGE`
        self._blocked_peer_ids = frozenset(settings.network.blocked)
        self._is_learning_enabled = settings.learning.enabled
        self._store = store
        self._peers = peers
        self._resources = resources
        self._responder = responder
        self._deduplicator = deduplicator
        self._usage_meter = usage_meter
        self._adopter = adopter
        self._on_membership_changed = on_membership_changed
        self._offered_model_id = ""

    @property
    def activity(self) -> str:
        if self.membership:
            return f"in the group of the edge {self._peers.get_peer_name(self.membership.edge)}"
        if self._requested_edge.casefold() == ANY_EDGE:
            return "no edge is in range"
        return f"no edge called {self._requested_edge} is in range"

    async def run(self) -> None:
        """Keep `membership` up to date with the edges in range and the node's resources."""
        while True:
            change_event = self._peers.changed.get_next_event()
            previous = self.membership
            edge = self._choose_edge()
            self.membership = self._build_membership(edge.id) if edge else None
            if self.membership != previous:
                self._on_membership_changed()
            if edge and (previous is None or previous.edge != edge.id):
                detail = "joined this edge's group"
                await asyncio.to_thread(
                    self._store.record_event, "federation", detail, edge.profile.name
                )
            await wait_up_to(change_event.wait(), _RESOURCE_POLL_SECONDS if edge else None)

    def accepts_opening(self, opening: SessionOpeningMessage) -> bool:
        return isinstance(opening, InvitationMessage) and bool(opening.round)

    async def serve_session(self, channel: PeerChannel, opening: SessionOpeningMessage) -> None:
        assert isinstance(opening, InvitationMessage)
        await self._responder.serve_encounter(channel, opening, self)

    async def admit_session(self, learner_id: str, invitation: InvitationMessage) -> None:
        if self.membership is None or self.membership.edge != learner_id:
            detail = f"the peer is not in the group of the edge {learner_id}"
            raise SessionClosedError("full", detail, SLOT_RETRY_SECONDS)
        await self._deduplicator.claim_round(invitation.round, learner_id)

    async def complete_reply(
        self, job: AnswerRequestJob, pending_reply: Awaitable[tuple[ComputeReply, bytes]]
    ) -> tuple[ComputeReply, bytes]:
        """Add memory and energy use to an update, and offer the edge's model for promotion."""
        (reply, payload), usage = await self._usage_meter.measure_operation(pending_reply)
        if isinstance(reply, UpdateReply):
            costs = {"memory": usage.peak_memory_bytes, "joules": usage.joules}
            reply = reply.model_copy(update=costs)
        if self._is_learning_enabled and job.model_id != self._offered_model_id:
            self._offered_model_id = job.model_id
            model = await asyncio.to_thread(self._store.blob_store.read_model, job.model_id)
            self._adopter.offer_model(model, "the model of its edge")
        return reply, payload

    def _choose_edge(self) -> ConnectedPeer | None:
        """Prefer an IP link, then the current edge. A hash spreads nodes evenly over the rest."""
        current_edge_id = self.membership.edge if self.membership else ""

        def compute_priority(edge: ConnectedPeer) -> tuple[bool, bool, str]:
            tie_breaker = compute_digest((edge.id + self._node_id).encode())
            return not edge.is_bluetooth, edge.id == current_edge_id, tie_breaker

        edges = filter(self._is_eligible_edge, self._peers.peers.values())
        return max(edges, key=compute_priority, default=None)

    def _is_eligible_edge(self, peer: ConnectedPeer) -> bool:
        profile = peer.profile
        return (
            profile.group is not None
            and profile.group.edge == peer.id
            and peer.id not in self._blocked_peer_ids
            and self._requested_edge.casefold() in (ANY_EDGE, peer.id, profile.name.casefold())
        )

    def _build_membership(self, edge_id: str) -> EdgeGroupMembership:
        decision = self._resources.decision
        memory_bytes = max(0, decision.memory_budget_bytes)
        published_bytes = self.membership.memory if self.membership else 0
        if abs(memory_bytes - published_bytes) < _MIN_MEMORY_CHANGE_FRACTION * published_bytes:
            memory_bytes = published_bytes
        return EdgeGroupMembership(
            edge=edge_id, thermal=decision.thermal_state, memory=memory_bytes
        )
