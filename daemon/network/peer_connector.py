"""Connects to each candidate over IP until its peer answers, and again when that peer is lost."""

import asyncio
import socket
import time
from collections.abc import Awaitable
from weakref import WeakValueDictionary

from opl.daemon.network.connector import (
    PortClosedError,
    connect_to_any,
    discard_attempt,
    format_addresses,
)
from opl.daemon.network.interfaces import InterfaceAddress, format_host, select_reachable_hosts
from opl.daemon.network.peer_candidates import DiscoveredEndpoint, PeerCandidate
from opl.daemon.network.peer_registry import PeerRegistry
from opl.daemon.network.presence import PresenceService
from opl.daemon.runtime.backoff import Backoff
from opl.daemon.runtime.concurrency import BackgroundTasks, wait_up_to
from opl.protocol.errors import SessionClosedError

# For each discovery source. Adverts and beacons can be forged, so no source may displace another.
MAX_CANDIDATES = 512
MAX_OTHER_FLEET_CANDIDATES = 64

_INITIAL_RETRY_SECONDS = 0.2
_MAX_RETRY_SECONDS = 5.0
_OTHER_FLEET_PROBE_SECONDS = 10.0  # between checks that another fleet's node is still reachable
_RECONNECT_WINDOW_SECONDS = 30.0  # for which a lost peer's last address is tried without backoff
_RECONNECT_INTERVAL_SECONDS = 0.15
_MAX_FULL_RATE_RECONNECTS = 4  # beyond this many lost peers, the interval grows in proportion
_FAST_CONNECT_SECONDS = 0.3  # a working address accepts a connection within this time
_MAX_CONCURRENT_HANDSHAKES = 4  # with more, a slow board would finish none before the timeout


class PeerConnector:
    """Maintains `peer_registry.candidates`, with one connecting task for each candidate."""

    def __init__(self, presence: PresenceService, peer_registry: PeerRegistry) -> None:
        self._presence = presence
        self._peer_registry = peer_registry
        self._candidates = peer_registry.candidates
        self._candidate_tasks = BackgroundTasks()
        self._local_addresses: set[InterfaceAddress] = set()
        self._reconnect_count = 0
        self._peer_locks: WeakValueDictionary[str | DiscoveredEndpoint, asyncio.Lock] = (
            WeakValueDictionary()
        )
        # Failed candidates have their own slots, since a stalled handshake holds one for seconds.
        self._handshake_slots = asyncio.Semaphore(_MAX_CONCURRENT_HANDSHAKES)
        self._retry_handshake_slots = asyncio.Semaphore(_MAX_CONCURRENT_HANDSHAKES)
        presence.on_discovery = self.update_candidate

    def update_candidate(self, key: str, endpoint: DiscoveredEndpoint | None) -> None:
        """Add or update the candidate `key`, or withdraw it if `endpoint` is None."""
        if candidate := self._candidates.get(key):
            candidate.endpoint = endpoint or candidate.endpoint
            candidate.is_withdrawn = endpoint is None
            candidate.retry_requested.set()
        elif endpoint:
            candidate = PeerCandidate(endpoint, endpoint.peer_id)
            if self._has_capacity_for(candidate):
                self._candidates[key] = candidate
                self._candidate_tasks.start_task(self._run_candidate(key))

    def set_local_addresses(self, addresses: set[InterfaceAddress]) -> None:
        """Record this node's new `addresses`, and retry every candidate at once."""
        self._local_addresses = addresses
        for candidate in self._candidates.values():
            candidate.retry_requested.set()

    def withdraw_mdns_candidates(self) -> None:
        """Call this when the browser stops: the next one reports only the services that remain."""
        for key, candidate in self._candidates.items():
            if candidate.endpoint.source == "mdns":
                self.update_candidate(key, None)

    async def close(self) -> None:
        await self._candidate_tasks.close()

    def _has_capacity_for(self, new_candidate: PeerCandidate) -> bool:
        is_from_other_fleet = self._peer_registry.is_from_other_fleet
        is_other_fleet = is_from_other_fleet(new_candidate)
        candidate_count = sum(
            candidate.endpoint.source == new_candidate.endpoint.source
            and is_from_other_fleet(candidate) == is_other_fleet
            for candidate in self._candidates.values()
        )
        return candidate_count < (MAX_OTHER_FLEET_CANDIDATES if is_other_fleet else MAX_CANDIDATES)

    async def _run_candidate(self, key: str) -> None:
        try:
            await self._maintain_connection(self._candidates[key])
        finally:
            del self._candidates[key]
            self._peer_registry.changed.notify_all()

    async def _maintain_connection(self, candidate: PeerCandidate) -> None:
        """Keep the candidate's peer connected, until the candidate is withdrawn or expires."""
        backoff = Backoff(_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)
        retry_requested = candidate.retry_requested
        while not candidate.is_withdrawn:
            retry_requested.clear()
            source = candidate.endpoint.source
            connect = self._reconnect_lost_peer if source == "incoming" else self._connect_candidate
            if self._peer_registry.is_from_other_fleet(candidate):
                await self._probe_port(candidate)
                await wait_up_to(retry_requested.wait(), _OTHER_FLEET_PROBE_SECONDS)
            elif self._is_connected(candidate):
                self._record_attempt(candidate)
                await retry_requested.wait()
            elif await connect(candidate):
                backoff.reset()
                await asyncio.sleep(_INITIAL_RETRY_SECONDS)
            elif source in ("incoming", "beacon") and not retry_requested.is_set():
                return  # these sources never withdraw a candidate
            else:
                await wait_up_to(retry_requested.wait(), backoff.record_failure())

    async def _reconnect_lost_peer(self, candidate: PeerCandidate) -> bool:
        """Retry at short intervals, and return whether the peer is connected.

        A peer that has just been lost is likely to return, and to stay in range only briefly.
        """
        deadline = time.monotonic() + _RECONNECT_WINDOW_SECONDS
        self._reconnect_count += 1
        try:
            while time.monotonic() < deadline and not candidate.is_withdrawn:
                candidate.retry_requested.clear()
                interval_factor = max(1, self._reconnect_count / _MAX_FULL_RATE_RECONNECTS)
                interval_seconds = _RECONNECT_INTERVAL_SECONDS * interval_factor
                if self._is_connected(candidate):
                    return True
                if await self._connect_candidate(candidate, interval_seconds):
                    return True
                await wait_up_to(candidate.retry_requested.wait(), interval_seconds)
        except SessionClosedError:
            pass  # the link works, and the peer's daemon has stopped or one side is refused
        finally:
            self._reconnect_count -= 1
        return False

    async def _connect_candidate(
        self, candidate: PeerCandidate, retry_interval_seconds: float | None = None
    ) -> bool:
        """Try each host of `candidate`, and return whether its peer is connected.

        If `retry_interval_seconds` is set, a closed port or a refusal is raised and not recorded.
        """
        endpoint = candidate.endpoint
        untried_hosts = self._select_hosts(endpoint)
        addresses = format_addresses(untried_hosts or endpoint.hosts, endpoint.port)
        error_message = f"none of the peer's addresses ({addresses}) is on a link of this node"
        while untried_hosts:
            try:
                peer_id = await self._open_presence(
                    candidate, untried_hosts, retry_interval_seconds
                )
            except SessionClosedError as error:
                is_refusal = error.reason in ("blocked", "unsupported")
                if retry_interval_seconds and (is_refusal or isinstance(error, PortClosedError)):
                    raise
                error_message = str(error)
                continue
            if peer_id is None:
                # Frequent updates must not keep an unreachable candidate pending for ever.
                if time.monotonic() - candidate.discovered_at > _MAX_RETRY_SECONDS:
                    self._record_attempt(candidate, f"{addresses} does not answer")
                return False
            if endpoint.peer_id in (None, peer_id):
                candidate.peer_id = peer_id
                self._record_attempt(candidate)
                return True
            error_message = f"node {peer_id} answers at {addresses}, expected {endpoint.peer_id}"
            if not untried_hosts and endpoint.source != "ble":
                candidate.is_withdrawn = True
        self._record_attempt(candidate, error_message)
        return False

    async def _open_presence(
        self,
        candidate: PeerCandidate,
        untried_hosts: list[str],
        retry_interval_seconds: float | None,
    ) -> str | None:
        """Return the ID of the node that answers, or None if a retry is requested first.

        This removes at least one host from `untried_hosts`. Several sources report a new peer at
        once and one connection is enough, so the candidates of a peer share a lock. A candidate
        that is slow to connect releases that lock and its slot early.
        """
        lock = self._peer_locks.setdefault(candidate.peer_id or candidate.endpoint, asyncio.Lock())
        slots = self._retry_handshake_slots if candidate.last_error else self._handshake_slots
        async with lock, slots:
            if self._is_connected(candidate):
                untried_hosts.clear()
                return candidate.peer_id
            attempt = asyncio.create_task(
                _connect_unless_interrupted(candidate, untried_hosts.copy(), retry_interval_seconds)
            )
            try:
                await asyncio.wait([attempt], timeout=_FAST_CONNECT_SECONDS)
            except asyncio.CancelledError:
                discard_attempt(attempt)
                raise
            if attempt.done():
                return await self._complete_handshake(candidate, untried_hosts, attempt)
        return await self._complete_handshake(candidate, untried_hosts, attempt)

    async def _complete_handshake(
        self,
        candidate: PeerCandidate,
        untried_hosts: list[str],
        attempt: Awaitable[socket.socket | None],
    ) -> str | None:
        """Open presence on the socket of `attempt`. Only hosts that lost the race stay untried."""
        raced_hosts = untried_hosts.copy()
        untried_hosts.clear()
        if (stream := await attempt) is None:
            return None
        if self._is_connected(candidate):
            stream.close()
            return candidate.peer_id
        connected_host = _get_remote_host(stream)
        if connected_host in raced_hosts:
            untried_hosts.extend(host for host in raced_hosts if host != connected_host)
        discovered_at = (
            time.monotonic() if candidate.has_been_attempted else candidate.discovered_at
        )
        return await self._presence.open_connection(stream, candidate.endpoint.port, discovered_at)

    async def _probe_port(self, candidate: PeerCandidate) -> None:
        """Record whether the candidate accepts a TCP connection, without a handshake."""
        endpoint = candidate.endpoint
        try:
            stream = await connect_to_any(self._select_hosts(endpoint), endpoint.port)
        except SessionClosedError as error:
            self._record_attempt(candidate, str(error))
        else:
            stream.close()
            self._record_attempt(candidate)

    def _select_hosts(self, endpoint: DiscoveredEndpoint) -> list[str]:
        if endpoint.source == "static":
            return list(endpoint.hosts)
        return select_reachable_hosts(endpoint.hosts, self._local_addresses)

    def _is_connected(self, candidate: PeerCandidate) -> bool:
        return self._peer_registry.has_ip_connection(candidate.peer_id)

    def _record_attempt(self, candidate: PeerCandidate, error_message: str = "") -> None:
        if not candidate.has_been_attempted:
            self._peer_registry.changed.notify_all()
        candidate.has_been_attempted = True
        candidate.last_error = error_message


async def _connect_unless_interrupted(
    candidate: PeerCandidate, hosts: list[str], retry_interval_seconds: float | None
) -> socket.socket | None:
    """Connect to one of `hosts`, or return None when a new endpoint or link requests a retry."""
    attempt = asyncio.create_task(
        connect_to_any(hosts, candidate.endpoint.port, retry_interval_seconds)
    )
    interruption = asyncio.create_task(candidate.retry_requested.wait())
    try:
        await asyncio.wait([attempt, interruption], return_when=asyncio.FIRST_COMPLETED)
    except asyncio.CancelledError:
        discard_attempt(attempt)
        raise
    finally:
        interruption.cancel()
    if attempt.done():
        return attempt.result()
    discard_attempt(attempt)
    return None


def _get_remote_host(stream: socket.socket) -> str:
    """Return the host that `stream` is connected to, or "" if the connection has been reset."""
    try:
        return format_host(stream.getpeername())
    except OSError:
        return ""
