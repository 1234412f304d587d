"""A real node as its strategy sees it: the holders in range, and sessions with them."""

import asyncio
import math
import random
import time
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from pydantic import Field

from opl.daemon.config.privacy import resolve_privacy_mode
from opl.daemon.config.settings import Settings
from opl.daemon.learning.contributors import ContributorRegistry
from opl.daemon.learning.holder_tracker import HolderTracker
from opl.daemon.learning.link_statistics import LinkStatistics
from opl.daemon.learning.links import LocalLink, ModelSharder, PeerLink
from opl.daemon.learning.private_link import PrivateLink
from opl.daemon.monitors.dataset import DatasetMonitor
from opl.daemon.monitors.resources import ResourceMonitor
from opl.daemon.network.peer_registry import ConnectedPeer, PeerRegistry
from opl.daemon.network.sessions import OpenSession, SessionRegistry
from opl.daemon.runtime.concurrency import ChangeNotifier
from opl.daemon.storage.node_store import NodeStore
from opl.daemon.worker.client import WorkerClient
from opl.protocol import limits
from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import OplError, SessionClosedError, translate_to_session_errors
from opl.protocol.messages import AcceptMessage, InvitationMessage, RelayOffer, TrainingStatus
from opl.protocol.schema import DataKind, DataSchema
from opl.trainers.core.state_key import StateKey
from opl.trainers.models.options import HUB_PREFIX
from opl.trainers.strategies.interface import (
    LOCAL_HOLDER_ID,
    Contributor,
    DataHolder,
    RelayOffers,
    SessionLink,
    StoredModel,
)

_SAVE_INTERVAL_SECONDS = 600.0  # so that an unstable link does not wear the SD card
_ANY_LABEL = "*"  # an invitation needs one, even to a peer that only relays


class _ContactHistory(FrozenModel):
    contacts: dict[str, list[float]] = Field(default_factory=dict)  # least recently met first


_CONTACT_HISTORY_KEY = StateKey("acquaintances", _ContactHistory, _ContactHistory())


class DaemonLearnerContext:
    """The daemon's `LearnerContext`."""

    def __init__(
        self,
        node_id: str,
        settings: Settings,
        store: NodeStore,
        worker: WorkerClient,
        dataset_monitor: DatasetMonitor,
        resource_monitor: ResourceMonitor,
        sessions: SessionRegistry,
        peer_registry: PeerRegistry,
        contributors: ContributorRegistry,
    ) -> None:
        """Blocks, to read the stored contact durations."""
        self.id = node_id
        self.options = settings.learning
        self.privacy_mode = resolve_privacy_mode(settings)
        self.blocked_peer_ids = contributors.find_dropped_ids().union(settings.network.blocked)
        self.revoked_ids = contributors.find_revoked_ids()
        self.store = store
        self.label_conflicts: Mapping[str, str] = {}
        self.strategy_notices: Sequence[str] = ()
        self.activity = "starting"
        self.contributors = contributors
        self.initial_model: StoredModel | None = None
        self.relay_offers: dict[str, dict[str, RelayOffer]] = {}
        self.is_fetching_summaries = False
        self.training_status: TrainingStatus | None = None
        self.profile_changed = ChangeNotifier()  # for the attributes that peers are told of
        self.holder_tracker = HolderTracker(
            node_id, random.Random(), time.monotonic, self._get_holder_state
        )
        self._worker = worker
        self._dataset_monitor = dataset_monitor
        self._resource_monitor = resource_monitor
        self._sessions = sessions
        self._peer_registry = peer_registry
        self._sharder = ModelSharder(store.blob_store)
        self._link_statistics = LinkStatistics(store.get_state(_CONTACT_HISTORY_KEY).contacts)

    @property
    def total_memory_bytes(self) -> float:
        return self._resource_monitor.reading.memory_total_bytes or math.inf

    @property
    def data_kind(self) -> DataKind | None:
        """The model's kind of data. Peers with another kind are not holders."""
        return self.initial_model.architecture.recipe.kind if self.initial_model else None

    @property
    def hub_model(self) -> StoredModel | None:
        """The initial model if its weights are public, so that any peer may have them."""
        model = self.initial_model
        return model if model and model.architecture.name.startswith(HUB_PREFIX) else None

    def set_initial_model(self, initial_model: StoredModel) -> None:
        if self.initial_model and self.initial_model != initial_model:
            self.holder_tracker.peer_backoff.clear_entries()  # a refusal may have been of the model
        self.initial_model = initial_model
        self.profile_changed.notify_all()

    async def track_contacts(self) -> None:
        """Measure and store how long peers stay in range, until cancelled."""
        statistics = self._link_statistics
        saved_contacts, saved_at = dict(statistics.contacts), time.monotonic()
        while True:
            change_event, now = self._peer_registry.changed.get_next_event(), time.monotonic()
            peers = self._peer_registry.peers.values()
            statistics.record_contacts({peer.id: peer.connected_at for peer in peers}, now)
            if now - saved_at > _SAVE_INTERVAL_SECONDS and saved_contacts != statistics.contacts:
                saved_contacts, saved_at = dict(statistics.contacts), now
                history = _ContactHistory(contacts=saved_contacts)
                with suppress(OplError):
                    await asyncio.to_thread(self.store.set_state, _CONTACT_HISTORY_KEY, history)
            await change_event.wait()

    def get_holders(self) -> list[DataHolder]:
        peers = filter(self._is_eligible, self._peer_registry.peers.values())
        inventory = self._dataset_monitor.inventory
        return self.holder_tracker.select_usable_holders(inventory, map(self._to_holder, peers))

    def get_contributors(self) -> Mapping[str, Contributor]:
        contributors = self.contributors.get_contributors()
        return {
            node_id: contributor
            for node_id, contributor in contributors.items()
            if self._has_model_kind(contributor.announcement.data)
        }

    async def open_session(self, holder: DataHolder, round_id: str = "") -> SessionLink:
        """Invite `holder`. A `round_id` names an outside party's round that the results count in.

        The node's own data then counts only if it is shared, and the labels are that party's.
        """
        with translate_to_session_errors():
            self._resource_monitor.require_accepting()
        if holder.id == LOCAL_HOLDER_ID:
            on_close = partial(self._record_session_end, holder, was_accepted=True)
            return LocalLink(self._sharder, self._worker, on_close, shared_only=bool(round_id))
        shared_labels = {
            label
            for other in (holder, *self.get_holders())
            for label in other.labels.keys() - other.private_labels
        }
        is_private = self.privacy_mode == "private" and not round_id
        untrained_trunks = await self._find_untrained_trunks() if is_private else set()
        try:
            session = await self._invite_peer(holder, shared_labels, round_id)
        except SessionClosedError as error:
            await self._record_session_end(holder, error, was_accepted=False)
            raise
        self._sessions.add_session(session)
        link = PeerLink(
            self._sharder,
            self._worker,
            session,
            public_labels=None if round_id else shared_labels,
            on_close=partial(self._close_peer_session, holder, session),
            on_transfer=partial(self._record_transfer, holder),
        )
        if not is_private:
            return link
        peer = self._peer_registry.peers.get(holder.id)
        # A release without modes would send the summary of its training samples.
        evaluated_labels = holder.labels if peer and peer.profile.privacy else ()
        return PrivateLink(link, untrained_trunks, evaluated_labels)

    def set_activity(self, activity: str) -> None:
        self.activity = activity

    def publish_training_status(self, training_status: TrainingStatus | None) -> None:
        if training_status != self.training_status:
            self.training_status = training_status
            self.profile_changed.notify_all()

    def publish_relay_offers(self, offers: RelayOffers, *, is_updating: bool) -> None:
        relay_offers = {
            trunk: dict(by_origin) for trunk, by_origin in offers.items() if self.options.relay
        }
        if (relay_offers, is_updating) != (self.relay_offers, self.is_fetching_summaries):
            self.relay_offers, self.is_fetching_summaries = relay_offers, is_updating
            self.profile_changed.notify_all()

    async def _find_untrained_trunks(self) -> set[str]:
        """Return the digests of the initial trunk, and of the one that the served model had."""
        served_model = await asyncio.to_thread(self.store.get_served_model)
        return {model.origin for model in (self.initial_model, served_model) if model}

    def _has_model_kind(self, schema: DataSchema | None) -> bool:
        return schema is None or self.data_kind in (None, schema.kind)

    def _is_eligible(self, peer: ConnectedPeer) -> bool:
        return self._has_model_kind(peer.profile.data) and peer.id not in self.blocked_peer_ids

    def _to_holder(self, peer: ConnectedPeer) -> DataHolder:
        profile = peer.profile
        return DataHolder(
            id=peer.id,
            node_id=peer.id,
            name=profile.name,
            labels={label: count for label, count in profile.labels.items() if count},
            data_version=profile.data_version,
            is_available=profile.accepting,
            training_status=profile.work,
            link_estimate=self._link_statistics.estimate_link(
                peer.id, peer.is_bluetooth, time.monotonic()
            ),
            signs_summaries=profile.origins is not None,
            relay_offers=self._remove_revoked_origins(profile.relay),
            is_updating=profile.updating,
            is_private="private" in (self.privacy_mode, profile.privacy),
        )

    def _remove_revoked_origins(self, offers: RelayOffers) -> RelayOffers:
        """A revoked node may have signed a summary since, so only the stored ones are kept."""
        if not self.revoked_ids:
            return offers
        return {
            trunk: {key: offer for key, offer in by_origin.items() if key not in self.revoked_ids}
            for trunk, by_origin in offers.items()
        }

    def _get_holder_state(self, holder_id: str) -> Hashable:
        if peer := self._peer_registry.peers.get(holder_id):
            profile = peer.profile
            return profile.run, profile.data, profile.data_version, profile.accepting
        return self._dataset_monitor.inventory.version if holder_id == LOCAL_HOLDER_ID else None

    async def _invite_peer(
        self, holder: DataHolder, shared_labels: set[str], round_id: str
    ) -> OpenSession:
        connect_started_at = time.monotonic()
        # Partial-label training may use the holder's labels outside the goal, so all are named.
        labels = sorted(
            {*filter(self.options.is_goal_label, shared_labels), *holder.labels},
            key=lambda label: label not in holder.labels,
        ) or [_ANY_LABEL]
        channel = await self._peer_registry.open_session_channel(holder.id)
        try:
            await channel.send_message(
                InvitationMessage(labels=tuple(labels[: limits.MAX_LABELS]), round=round_id)
            )
            timeout_seconds = channel.read_timeout_seconds + limits.SESSION_HEARTBEAT_SECONDS
            await channel.expect_message(AcceptMessage, timeout_seconds)
        except SessionClosedError as error:
            await channel.close(error)
            raise
        except BaseException:
            await channel.close(SessionClosedError("done", ""))
            raise
        return OpenSession(channel, holder.name, "learner", connect_started_at)

    def _record_transfer(self, holder: DataHolder, byte_count: int, seconds: float) -> None:
        self._link_statistics.record_transfer(
            holder.id, holder.link_estimate.is_radio, byte_count, seconds, time.monotonic()
        )

    async def _close_peer_session(
        self, holder: DataHolder, session: OpenSession, error: SessionClosedError | None
    ) -> None:
        self._sessions.remove_session(session)
        if session.channel.is_heartbeat_overdue:
            # A dropped link is not the peer's failure, so the delay does not grow.
            self.holder_tracker.peer_backoff.record_success(holder.id)
        await self._record_session_end(holder, error, was_accepted=True)

    async def _record_session_end(
        self, holder: DataHolder, error: SessionClosedError | None, *, was_accepted: bool
    ) -> None:
        failure = self.holder_tracker.record_session_end(holder, error, was_accepted=was_accepted)
        if failure:
            await asyncio.to_thread(self.store.record_event, *failure)
