"""Gossip of status records on one presence connection: an offer, a request, and the records.

Announcements are offered in the profile. Statuses change far more often, and each change would
send a whole profile on every connection in the fleet.
"""

import asyncio
import logging

from opl.daemon.network.peer_registry import PresenceConnection
from opl.daemon.network.status_registry import REQUEST_TIMEOUT_SECONDS, FleetStatusRegistry
from opl.daemon.runtime.concurrency import run_concurrently, wait_up_to
from opl.daemon.storage.status_records import read_uptime_seconds
from opl.protocol.errors import InvalidInputError
from opl.protocol.fleet_status import (
    StatusDocument,
    StatusMessage,
    StatusOffer,
    StatusReply,
    StatusRequest,
)
from opl.protocol.limits import MAX_ORIGINS

_logger = logging.getLogger("opl")

_OFFER_SECONDS_PER_PEER = 1.0  # between offers, so that a node sends about one a second at most
_MAX_OFFER_INTERVAL_SECONDS = 60.0
_MAX_BLUETOOTH_BYTES_PER_SECOND = 300
_MAX_SESSION_WAIT_SECONDS = 30.0  # for which a message gives way to a session on Bluetooth


class StatusExchange:
    """Keeps the status records at the two ends of `connection` equal."""

    def __init__(self, registry: FleetStatusRegistry, connection: PresenceConnection) -> None:
        self._registry = registry
        self._connection = connection
        self._channel = connection.channel
        self._peer_id = connection.channel.peer_id
        self._is_blocked = self._peer_id in registry.blocked_peer_ids
        self._peer_counters: dict[str, int] = {}  # of records that it has, or has been offered
        self._missing_counters: dict[str, int] = {}  # of its records that are not requested yet
        self._outgoing_ids: dict[str, None] = {}  # that it has requested, in order
        self._work_ready = asyncio.Event()
        self._send_lock = asyncio.Lock()

    async def send_updates(self) -> None:
        """Run until cancelled."""
        registry = self._registry
        await registry.load_records()
        await registry.describe_peer(self._connection)
        try:
            if self._connection.has_statuses and not self._is_blocked:
                await registry.refresh_own_record()
                await run_concurrently(self._send_offers(), self._send_requests_and_replies())
            await asyncio.Event().wait()
        finally:
            registry.record_contact(self._peer_id)
            registry.offering_peer_ids.discard(self._peer_id)

    async def receive_message(self, message: StatusMessage) -> None:
        if self._is_blocked:
            return
        registry = self._registry
        await registry.load_records()
        if isinstance(message, StatusOffer):
            self._handle_offer(message)
        elif isinstance(message, StatusRequest):
            self._outgoing_ids |= {key: None for key in message.nodes if key in registry.records}
            self._work_ready.set()
        else:
            try:
                await registry.receive_record(StatusDocument.from_signed(message.document), message)
            except InvalidInputError as error:
                _logger.warning("a status record was dropped: %s", error)

    def _handle_offer(self, offer: StatusOffer) -> None:
        registry = self._registry
        for node_id, (counter, age) in offer.records.items():
            record = registry.records.get(node_id)
            if node_id in self._peer_counters or len(self._peer_counters) < MAX_ORIGINS:
                self._peer_counters[node_id] = max(counter, self._peer_counters.get(node_id, 0))
            if record and record.content.counter == counter:
                record.merge_age(age, read_uptime_seconds())
            elif registry.is_newer(node_id, counter) and len(self._missing_counters) < MAX_ORIGINS:
                self._missing_counters[node_id] = counter
                self._work_ready.set()
        registry.offering_peer_ids.add(self._peer_id)

    async def _send_offers(self) -> None:
        registry = self._registry
        is_first = True  # which lists even the records that the peer has, for their ages
        while True:
            change_event = registry.changed.get_next_event()
            await self._wait_for_sessions()
            offers = {
                node_id: (record.content.counter, registry.compute_age(node_id))
                for node_id, record in registry.records.items()
                if is_first or record.content.counter > self._peer_counters.get(node_id, 0)
                if registry.may_send_record(node_id, self._peer_id)
            }
            if offers or is_first:
                is_first = False
                self._peer_counters |= {key: counter for key, (counter, _) in offers.items()}
                await self._send_message(StatusOffer(records=offers))
            pause_seconds = len(registry.peer_registry.peers) * _OFFER_SECONDS_PER_PEER
            await asyncio.sleep(min(pause_seconds, _MAX_OFFER_INTERVAL_SECONDS))
            await change_event.wait()

    async def _send_requests_and_replies(self) -> None:
        registry = self._registry
        while True:
            self._work_ready.clear()
            self._missing_counters = {
                node_id: counter
                for node_id, counter in self._missing_counters.items()
                if registry.is_newer(node_id, counter)
            }
            if node_ids := registry.claim_requests(self._missing_counters):
                for node_id in node_ids:
                    del self._missing_counters[node_id]
                await self._send_message(StatusRequest(nodes=node_ids))
            elif self._outgoing_ids:
                await self._wait_for_sessions()
                node_id = next(iter(self._outgoing_ids))
                del self._outgoing_ids[node_id]
                if registry.may_send_record(node_id, self._peer_id):
                    document, age = (
                        registry.records[node_id].document,
                        registry.compute_age(node_id),
                    )
                    await self._send_message(StatusReply(document=document, age=age))
            else:
                timeout_seconds = REQUEST_TIMEOUT_SECONDS if self._missing_counters else None
                await wait_up_to(self._work_ready.wait(), timeout_seconds)

    async def _wait_for_sessions(self) -> None:
        if tunnel := self._channel.tunnel:
            for _ in range(int(_MAX_SESSION_WAIT_SECONDS)):
                await asyncio.sleep(1)  # first, since a new connection's session is about to open
                if tunnel.stream_count <= 1:  # that stream is this connection
                    return

    async def _send_message(self, message: StatusMessage) -> None:
        async with self._send_lock:
            await self._channel.send_message(message)
            if self._channel.is_bluetooth:
                size_bytes = len(message.model_dump_json())
                await asyncio.sleep(size_bytes / _MAX_BLUETOOTH_BYTES_PER_SECOND)
