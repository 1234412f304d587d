"""The nodes that have shared data: this node's signed announcement, and those of all others.

Announcements spread on presence connections, whether or not a node learns, so that a withdrawal
reaches nodes that never meet its origin.
"""

import asyncio
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from opl.daemon.config.credentials import NodeCredentials
from opl.daemon.config.settings import Settings
from opl.daemon.monitors.dataset import DatasetMonitor
from opl.daemon.network.peer_network import PeerNetwork
from opl.daemon.network.peer_registry import ConnectedPeer
from opl.daemon.runtime.concurrency import ChangeNotifier, await_to_completion
from opl.daemon.storage.contributors import ContributorRecord
from opl.daemon.storage.database import DatabaseDamagedError
from opl.daemon.storage.node_store import NodeStore
from opl.protocol.documents import sign_document
from opl.protocol.errors import InvalidInputError, StorageError
from opl.protocol.limits import MAX_ORIGINS
from opl.protocol.messages import SignedDocument
from opl.protocol.relay import AnnouncementMessage, DataAnnouncement, OriginDocument
from opl.trainers.strategies.replacements import find_likely_replacements

_logger = logging.getLogger("opl")

_SAVE_INTERVAL_SECONDS = 600.0  # for contact times and sample counts, to spare the SD card
_MAX_AGE_SECONDS = 1e10


class ContributorRegistry:
    """`changed` fires when an announcement or the set of contributors does."""

    def __init__(
        self,
        credentials: NodeCredentials,
        settings: Settings,
        store: NodeStore,
        dataset_monitor: DatasetMonitor,
        network: PeerNetwork,
    ) -> None:
        """Blocks, to read the stored records."""
        self.changed = ChangeNotifier()
        self._node_id = node_id = credentials.id
        self._key_pem = credentials.member.key_pem.encode()
        self._installed_at = credentials.directory.key_path.stat().st_mtime
        self._network = network
        self._membership = network.membership
        self._settings = settings
        self._store = store
        self._dataset_monitor = dataset_monitor
        self._peer_registry = peer_registry = network.peer_registry
        records = store.list_contributors()
        self._own_record = records.pop(node_id, None)
        # An earlier key's record describes this node's data, or that of the node that was copied.
        self._records = {key: record for key, record in records.items() if not record.is_own}
        self._unsaved_ids: set[str] = set()
        self._revived_ids: set[str] = set()  # forgotten, and heard of again since
        self._saved_at = time.monotonic()
        self._present_peers: dict[str, ConnectedPeer] = {}
        self._announcement_lock = asyncio.Lock()
        self._save_lock = asyncio.Lock()
        self._inputs_changed = ChangeNotifier(dataset_monitor.changed, peer_registry.changed)

    def get_contributors(self) -> Mapping[str, ContributorRecord]:
        return self._records

    def find_revoked_ids(self) -> frozenset[str]:
        log = self._membership.log
        records = self._records.items()
        return log.revoked_ids.union(key for key, x in records if log.is_revoked(x.identity))

    def find_dropped_ids(self) -> frozenset[str]:
        """Return the revoked nodes whose summaries must be deleted."""
        log = self._membership.log
        return log.dropped_ids | (self.find_revoked_ids() - log.revoked_ids)

    def find_replacements(self) -> dict[str, DataAnnouncement]:
        """Return, by ID, the likely successor of each reinstalled board, which may be this node."""
        dropped_ids = self.find_dropped_ids()
        records = {key: record for key, record in self._records.items() if key not in dropped_ids}
        if self._own_record:
            records[self._node_id] = replace(self._own_record, first_heard_at=self._installed_at)
        present_ids = {self._node_id, *self._peer_registry.peers}
        return {
            node_id: records[successor_id].announcement
            for node_id, successor_id in find_likely_replacements(records, present_ids).items()
        }

    def get_counters(self) -> dict[str, int]:
        """Return the counter of each signed announcement, by origin."""
        return {
            record.announcement.origin: record.announcement.counter
            for record in self._iter_signed_records()
        }

    def iter_newer_announcements(
        self, peer_id: str, known_counters: Mapping[str, int]
    ) -> Iterator[tuple[DataAnnouncement, AnnouncementMessage]]:
        """Yield what the peer lacks according to `known_counters`, and may have."""
        now = time.time()
        for record in list(self._iter_signed_records()):
            announcement = record.announcement
            origin = announcement.origin
            if record.is_forgotten or announcement.counter <= known_counters.get(origin, 0):
                continue
            if peer_id in announcement.blocked or origin in self._settings.network.blocked:
                continue
            assert record.document
            if self._membership.log.is_revoked(record.identity) or not record.document.certificates:
                continue
            is_present = origin == self._node_id or origin in self._peer_registry.peers
            message = AnnouncementMessage(
                document=record.document,
                first_age=0
                if origin == self._node_id
                else _compute_age(record.first_heard_at, now),
                last_age=0 if is_present else _compute_age(record.last_heard_at, now),
            )
            yield announcement, message

    async def receive_announcement(self, message: AnnouncementMessage) -> None:
        """Keep the announcement if it is newer than the known one, and a member has signed it."""
        try:
            announcement = DataAnnouncement.from_signed(message.document)
            if not self._is_newer(announcement):
                return
            origin = await self._membership.verify_document(message.document)
        except InvalidInputError as error:
            _logger.warning("an announcement was dropped: %s", error)
            return
        if announcement.origin == self._node_id:
            # The database has been restored or lost, so the next announcement must outrank this.
            async with self._announcement_lock:
                if self._is_newer(announcement):
                    self._own_record = ContributorRecord(
                        announcement, document=message.document, is_own=True
                    )
            if await self.refresh_announcement() != announcement:
                self._network.record_announcement_conflict()
            return
        if not self._is_newer(announcement):
            return
        now = time.time()
        first_heard_at, last_heard_at = now - message.first_age, now - message.last_age
        previous = self._records.get(announcement.origin)
        record = previous or ContributorRecord(announcement, first_heard_at, last_heard_at)
        await self._update_record(
            replace(
                record,
                announcement=announcement,
                document=message.document,
                last_heard_at=max(record.last_heard_at, last_heard_at),
                token_generation=origin.token_generation,
                is_forgotten=False,
            )
        )

    async def refresh_announcement(self) -> DataAnnouncement | None:
        """Return the announcement of the current data, or None while that is unreadable."""
        async with self._announcement_lock:
            inventory = self._dataset_monitor.inventory
            previous = self._own_record.announcement if self._own_record else None
            if not inventory.shared_version or not (previous or inventory.shared):
                return None
            announcement = DataAnnouncement(
                origin=self._node_id,
                counter=previous.counter if previous else 0,
                withdrawal_counter=previous.withdrawal_counter if previous else 0,
                data_version=inventory.shared_version,
                labels=inventory.shared,
                name=self._settings.name,
                data=inventory.schema_ if inventory.shared else None,
                removal_token=inventory.shared_removal_token,
                blocked=self._settings.network.blocked[:MAX_ORIGINS],
            )
            document = self._own_record.document if self._own_record else None
            is_certified = document and document.certificates == self._membership.certificates
            if announcement == previous and is_certified:
                return previous
            # The clock only makes it unlikely that a restored database uses a counter again.
            counter = max(announcement.counter + 1, int(time.time()))
            has_withdrawn = previous is None or (
                previous.removal_token != announcement.removal_token
                and previous.data_version != announcement.data_version
            )
            withdrawal_counter = counter if has_withdrawn else announcement.withdrawal_counter
            announcement = announcement.model_copy(
                update={"counter": counter, "withdrawal_counter": withdrawal_counter}
            )
            document = await self._membership.sign_document(announcement)
            record = ContributorRecord(announcement, document=document, is_own=True)
            await self._save_records(record)
            self._own_record = record
        self.changed.notify_all()
        return announcement

    async def sign_document(self, content: OriginDocument) -> SignedDocument:
        """Sign without certificates, since the origin's announcement proves its membership."""
        return await asyncio.to_thread(sign_document, content, self._key_pem)

    async def run(self) -> None:
        try:
            while True:
                change_event = self._inputs_changed.get_next_event()
                await self._record_contacts(self._peer_registry.peers)
                peers = self._peer_registry.peers.values()
                if any(peer.profile.origins is not None for peer in peers):
                    await self.refresh_announcement()
                await change_event.wait()
        finally:
            with suppress(DatabaseDamagedError):
                await await_to_completion(self._save_on_exit())

    async def _save_on_exit(self) -> None:
        await self._record_contacts({})
        await self._save_records()

    async def _record_contacts(self, peers: Mapping[str, ConnectedPeer]) -> None:
        """Note the peers that have come or gone, and the data of those that announce none."""
        previous_peers, self._present_peers = self._present_peers, dict(peers)
        now = time.time()
        for peer_id, peer in (previous_peers | self._present_peers).items():
            profile = peer.profile
            record = self._records.get(peer_id)
            if record is None and not profile.labels:
                continue
            # A signed announcement follows shortly, unless the peer takes no part in relay.
            announcement = record.announcement if record else None
            if announcement is None or (not announcement.counter and profile.data_version):
                announcement = DataAnnouncement(
                    origin=peer_id,
                    counter=0,
                    withdrawal_counter=0,
                    data_version=profile.data_version,
                    labels=profile.labels,
                    name=profile.name,
                    data=profile.data,
                )
            is_staying = peer_id in previous_peers and peer_id in peers
            if (
                record
                and record.last_contact_at
                and record.announcement == announcement
                and is_staying
            ):
                continue
            contact_at = now - peer.connection.channel.get_idle_seconds()
            await self._update_record(
                replace(
                    record or ContributorRecord(announcement, now),
                    announcement=announcement,
                    last_heard_at=contact_at,
                    last_contact_at=contact_at,
                    token_generation=peer.connection.channel.peer_identity.token_generation,
                    is_forgotten=False,
                )
            )

    async def _update_record(self, record: ContributorRecord) -> None:
        origin = record.announcement.origin
        previous = self._records.get(origin)
        self._records[origin] = record
        self._unsaved_ids.add(origin)
        if previous and previous.is_forgotten:
            self._revived_ids.add(origin)
        if len(self._records) >= MAX_ORIGINS:
            oldest_id = min(self._records, key=lambda key: self._records[key].last_heard_at)
            del self._records[oldest_id]
            self._unsaved_ids.add(oldest_id)
        if previous is None or (previous.announcement, previous.is_forgotten) != (
            record.announcement,
            record.is_forgotten,
        ):
            self.changed.notify_all()
        is_urgent = previous is None or _summarise_record(previous) != _summarise_record(record)
        if is_urgent or time.monotonic() - self._saved_at > _SAVE_INTERVAL_SECONDS:
            await self._save_records()

    async def _save_records(self, *extra_records: ContributorRecord) -> None:
        """A failure, as on a full disk, is tried again with the next change."""
        async with self._save_lock:
            unsaved_ids, self._unsaved_ids = self._unsaved_ids, set()
            records = [self._records[key] for key in unsaved_ids & self._records.keys()]
            if not unsaved_ids and not extra_records:
                return
            self._saved_at = time.monotonic()
            deleted_ids = unsaved_ids - self._records.keys()
            try:
                await asyncio.to_thread(
                    self._store.contributors.save_records,
                    [*records, *extra_records],
                    deleted_ids,
                    self._revived_ids & unsaved_ids,
                )
            except DatabaseDamagedError:
                raise
            except StorageError as error:
                self._unsaved_ids |= unsaved_ids
                _logger.warning("cannot save the announcements: %s", error)
            else:
                self._revived_ids -= unsaved_ids

    def _is_newer(self, announcement: DataAnnouncement) -> bool:
        is_own = announcement.origin == self._node_id
        record = self._own_record if is_own else self._records.get(announcement.origin)
        return announcement.counter > (record.announcement.counter if record else 0)

    def _iter_signed_records(self) -> Iterator[ContributorRecord]:
        for record in (self._own_record, *self._records.values()):
            if record and record.document:
                yield record


def _summarise_record(record: ContributorRecord) -> object:
    """Return the part of `record` that must survive a power cut."""
    announcement = record.announcement
    return (
        announcement.withdrawal_counter,
        announcement.labels.keys(),
        announcement.data,
        announcement.blocked,
        record.token_generation,
        record.is_forgotten,
    )


def _compute_age(timestamp: float, now: float) -> float:
    return min(max(0.0, now - timestamp), _MAX_AGE_SECONDS)
