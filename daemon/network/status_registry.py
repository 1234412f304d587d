"""The newest status record of each node in the fleet, and the signing of this node's own."""

import asyncio
import logging
import math
import secrets
import shutil
from collections.abc import Callable, Iterable
from functools import cache
from itertools import starmap

from opl.daemon.config.credentials import NodeCredentials
from opl.daemon.network.membership import FleetMembership
from opl.daemon.network.peer_registry import PeerRegistry, PresenceConnection
from opl.daemon.runtime.concurrency import ChangeNotifier, await_to_completion
from opl.daemon.storage.status_records import (
    StatusRecord,
    load_status_records,
    read_uptime_seconds,
    save_status_records,
)
from opl.protocol.errors import format_error
from opl.protocol.fleet_status import (
    MAX_STATUS_BLOCKED,
    MIN_SELF_SIGNED_COUNTER,
    PublicStatus,
    StatusAge,
    StatusDocument,
    StatusReply,
    select_largest_labels,
)
from opl.protocol.limits import MAX_ORIGINS
from opl.protocol.messages import NodeProfile

_logger = logging.getLogger("opl")

LOG_DIGEST_LENGTH = 8  # characters
REQUEST_TIMEOUT_SECONDS = 2.0  # after which a record is requested from another peer too

_CHECK_SECONDS = 5.0  # between checks of this node's status, while it has peers
_REFRESH_SECONDS = 600.0  # after which an unchanged status is signed again
# A status that keeps changing is signed this often, after a burst.
_SIGNING_INTERVAL_SECONDS = 60.0
_SIGNING_BURST = 10
_SAVE_INTERVAL_SECONDS = 3600.0
_NEW_NODE_SAVE_INTERVAL_SECONDS = 60.0
_EXPIRY_SECONDS = 90 * 86_400
# Increments are random, so that a node which has lost its counter does not use a value twice.
_MAX_COUNTER_INCREMENT = 1 << 16
_TEMPERATURE_TOLERANCE_CELSIUS = 5.0
_ACCURACY_TOLERANCE = 0.02
_RELATIVE_TOLERANCE = 0.1  # of free disk space, and of sample counts


class FleetStatusRegistry:
    """`records` is keyed by the ID of the node described. `changed` fires for each new record."""

    def __init__(
        self,
        credentials: NodeCredentials,
        membership: FleetMembership,
        peer_registry: PeerRegistry,
        blocked_peer_ids: tuple[str, ...],
        describe_node: Callable[[], PublicStatus],
    ) -> None:
        self.node_id = credentials.id
        self.records: dict[str, StatusRecord] = {}
        self.changed = ChangeNotifier()
        self.offering_peer_ids: set[str] = set()  # connected, and have listed their records
        self.membership = membership
        self.peer_registry = peer_registry
        self.blocked_peer_ids = blocked_peer_ids
        self._directory = credentials.directory
        self._fleet_tag = credentials.fleet.tag
        self._describe_node = describe_node
        self._is_loaded = False
        self._lock = asyncio.Lock()  # for loading and signing
        self._needs_signing = True  # the own record is from an earlier run
        self._signing_allowed_at = -math.inf
        self._request_times: dict[str, float] = {}  # of the records that are on their way
        self._save_due_at = math.inf
        self._saved_at = -math.inf

    async def run(self) -> None:
        await self.load_records()
        try:
            while True:
                peers_changed = self.peer_registry.changed.get_next_event()
                if not self.peer_registry.peers and self._save_due_at == math.inf:
                    await peers_changed.wait()
                # Aligned like the heartbeats, to share their wake-up.
                now = asyncio.get_running_loop().time()
                await asyncio.sleep(_CHECK_SECONDS - now % _CHECK_SECONDS)
                peers = list(self.peer_registry.peers.values())
                if any(peer.connection.has_statuses for peer in peers):
                    await self.refresh_own_record()
                for peer in peers:
                    await self.describe_peer(peer.connection)
                if read_uptime_seconds() >= self._save_due_at:
                    await self._save_records()
        finally:
            await await_to_completion(self._save_records())

    async def load_records(self) -> None:
        """Read the stored records, unless that has been done."""
        async with self._lock:
            if not self._is_loaded:
                path = self._directory.fleet_status_path
                try:
                    self.records = await asyncio.to_thread(
                        load_status_records, path, self._fleet_tag
                    )
                except OSError as error:
                    _logger.warning("cannot read the fleet's status: %s", format_error(error))
                self._is_loaded = True

    async def build_own_status(self) -> PublicStatus:
        fields = await asyncio.to_thread(self._read_system_fields)
        fields["log_digest"] = self.membership.log.digest[:LOG_DIGEST_LENGTH]
        return self._describe_node().model_copy(update=fields)

    async def refresh_own_record(self) -> None:
        """Sign this node's status if it has changed, or its record is old."""
        async with self._lock:
            now = read_uptime_seconds()
            if now < self._signing_allowed_at:
                return
            status, record = await self.build_own_status(), self.records.get(self.node_id)
            if record and not self._needs_signing and _is_current(record, status, now):
                return
            earliest_at = now - _SIGNING_BURST * _SIGNING_INTERVAL_SECONDS
            self._signing_allowed_at = (
                max(self._signing_allowed_at, earliest_at) + _SIGNING_INTERVAL_SECONDS
            )
            self._needs_signing = False
            counter = max(self._get_counter(self.node_id), MIN_SELF_SIGNED_COUNTER)
            counter += 1 + secrets.randbelow(_MAX_COUNTER_INCREMENT)
            await self._sign_record(self.node_id, counter, status)

    async def describe_peer(self, connection: PresenceConnection) -> None:
        """Sign a record for a peer of an earlier release, which signs none itself."""
        peer_id, profile = connection.channel.peer_id, connection.profile
        if connection.has_statuses or profile.blocks_receiver or peer_id in self.blocked_peer_ids:
            return
        async with self._lock:
            counter = self._get_counter(peer_id) + 1
            record, status = self.records.get(peer_id), build_peer_status(profile)
            if record and (profile.scanning or _is_current(record, status, read_uptime_seconds())):
                return
            if counter < MIN_SELF_SIGNED_COUNTER:
                await self._sign_record(peer_id, counter, status)

    def record_contact(self, peer_id: str) -> None:
        if record := self.records.get(peer_id):
            record.last_contact_at = read_uptime_seconds()

    def compute_age(self, node_id: str) -> StatusAge:
        if node_id in self.peer_registry.peers:
            self.record_contact(node_id)
        return self.records[node_id].compute_age(read_uptime_seconds())

    def may_send_record(self, node_id: str, peer_id: str) -> bool:
        record = self.records.get(node_id)
        return not (
            record is None
            or peer_id in record.content.blocked
            or node_id in self.blocked_peer_ids
            or node_id in self.membership.log.revoked_ids
            or self.membership.is_document_revoked(record.document)
            or read_uptime_seconds() - record.last_contact_at > _EXPIRY_SECONDS
        )

    def is_newer(self, node_id: str, counter: int) -> bool:
        return counter > self._get_counter(node_id)

    def claim_requests(self, node_ids: Iterable[str]) -> tuple[str, ...]:
        """Return the records to request now, since no other peer is about to send them."""
        now = read_uptime_seconds()
        claimed_ids = tuple(
            node_id
            for node_id in node_ids
            if now - self._request_times.get(node_id, -math.inf) >= REQUEST_TIMEOUT_SECONDS
        )
        if len(self._request_times) > MAX_ORIGINS:  # a peer offers records that it never sends
            self._request_times.clear()
        self._request_times |= dict.fromkeys(claimed_ids, now)
        return claimed_ids

    def has_pending_requests(self) -> bool:
        return bool(self._request_times)

    async def receive_record(self, content: StatusDocument, reply: StatusReply) -> None:
        """Keep the record if it is newer than the known one, and a member has signed it."""
        try:
            if not self.is_newer(content.node, content.counter):
                return
            await self.membership.verify_document(reply.document)
        finally:
            self._request_times.pop(content.node, None)
        if not self.is_newer(content.node, content.counter):
            return
        self._store_record(
            StatusRecord.from_age(reply.document, content, reply.age, read_uptime_seconds())
        )
        if content.node == self.node_id:  # from before a restore or a power cut
            self._needs_signing = True
            await self.refresh_own_record()

    def _get_counter(self, node_id: str) -> int:
        """A revoked neighbour's record of another node does not count."""
        if (record := self.records.get(node_id)) is None:
            return 0
        is_void = record.content.origin != node_id and self.membership.is_document_revoked(
            record.document
        )
        return 0 if is_void else record.content.counter

    async def _sign_record(self, node_id: str, counter: int, status: PublicStatus) -> None:
        content = StatusDocument(
            origin=self.node_id,
            node=node_id,
            counter=counter,
            status=status,
            blocked=self.blocked_peer_ids[:MAX_STATUS_BLOCKED] if node_id == self.node_id else (),
        )
        document = await self.membership.sign_document(content)
        if self.is_newer(node_id, counter):
            now = read_uptime_seconds()
            self._store_record(StatusRecord(document, content, now, now))
        elif node_id == self.node_id:
            self._needs_signing = True

    def _store_record(self, record: StatusRecord) -> None:
        is_new = record.content.node not in self.records
        self.records[record.content.node] = record
        if len(self.records) > MAX_ORIGINS:
            del self.records[min(self.records, key=self._rank_for_eviction)]
        save_due_at = read_uptime_seconds() + _SAVE_INTERVAL_SECONDS
        if is_new:
            save_due_at = self._saved_at + _NEW_NODE_SAVE_INTERVAL_SECONDS
        self._save_due_at = min(self._save_due_at, save_due_at)
        self.changed.notify_all()

    def _rank_for_eviction(self, node_id: str) -> tuple[bool, float]:
        record = self.records[node_id]
        return record.content.origin == node_id, record.last_contact_at

    async def _save_records(self) -> None:
        """A failure, as on a full disk, is tried again after the next change."""
        self._save_due_at, self._saved_at = math.inf, read_uptime_seconds()
        for peer_id in self.peer_registry.peers:
            self.record_contact(peer_id)
        if not self.records:
            return
        self.records = {
            node_id: record
            for node_id, record in self.records.items()
            if self._saved_at - record.last_contact_at <= _EXPIRY_SECONDS
        }
        path, records = self._directory.fleet_status_path, list(self.records.values())
        try:
            await asyncio.to_thread(save_status_records, path, self._fleet_tag, records)
        except OSError as error:
            _logger.warning("cannot save the fleet's status: %s", format_error(error))

    def _read_system_fields(self) -> dict[str, object]:
        fields: dict[str, object] = {"version": _read_version()}
        try:
            usage = shutil.disk_usage(self._directory.path)
        except OSError:
            return fields
        return fields | {"disk_free_bytes": usage.free, "disk_total_bytes": usage.total}


def build_peer_status(profile: NodeProfile) -> PublicStatus:
    """Return what a peer's profile tells of its status."""
    labels = select_largest_labels(profile.labels)
    return PublicStatus(name=profile.name, labels=labels, label_count=len(profile.labels))


@cache
def _read_version() -> str:
    from importlib.metadata import version  # a node without peers does not need it

    return version("opl")


def _is_current(record: StatusRecord, status: PublicStatus, now: float) -> bool:
    """Return whether `record` is recent, and differs from `status` only by small drifts."""
    old = record.content.status
    if record.is_age_minimum or now - record.signed_at > _REFRESH_SECONDS:
        return False
    drifting_fields = {"temperature", "accuracy", "disk_free_bytes", "labels"}
    if old.model_dump(exclude=drifting_fields) != status.model_dump(exclude=drifting_fields):
        return False
    counts = [(old.labels.get(label), count) for label, count in status.labels.items()]
    return (
        _is_close(old.temperature, status.temperature, _TEMPERATURE_TOLERANCE_CELSIUS)
        and _is_close(old.accuracy, status.accuracy, _ACCURACY_TOLERANCE)
        and all(starmap(_is_close, [(old.disk_free_bytes, status.disk_free_bytes), *counts]))
    )


def _is_close(old: float | None, new: float | None, tolerance: float | None = None) -> bool:
    """Without an absolute `tolerance`, the relative one applies."""
    if old is None or new is None:
        return old is new
    return abs(new - old) <= (tolerance or _RELATIVE_TOLERANCE * old)
