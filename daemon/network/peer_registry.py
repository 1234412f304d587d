"""The peers in range. Adverts outlive their node, so only an open connection makes a peer."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from opl.daemon.config.addresses import format_address
from opl.daemon.config.credentials import NodeCredentials
from opl.daemon.network.channel import PeerChannel
from opl.daemon.network.connector import connect_to_any
from opl.daemon.network.peer_candidates import BluetoothCandidate, PeerCandidate
from opl.daemon.network.transport import SESSION_PATH, PeerTransport
from opl.daemon.runtime.concurrency import ChangeNotifier
from opl.protocol import limits
from opl.protocol.advert import shorten_node_id
from opl.protocol.errors import SessionClosedError
from opl.protocol.messages import NodeProfile

_HANDOVER_SECONDS = 1.0  # for both sides to register a new connection before the old one closes
_SESSION_CONNECT_RETRY_SECONDS = 0.25


@dataclass(eq=False)
class PresenceConnection:
    """The connection that carries profiles. Two nodes have several only during a handover."""

    channel: PeerChannel
    port: int  # on which the peer listens
    profile: NodeProfile
    suspected_at: float = 0.0
    sent_counters: dict[str, int] = field(default_factory=dict)  # of announcements, by origin
    has_statuses: bool = False  # whether the peer's release exchanges status records

    @property
    def is_suspect(self) -> bool:
        """Whether something on this link has failed since the connection's last frame."""
        return self.suspected_at > self.channel.last_frame_at


@dataclass
class ConnectedPeer:
    """A member of the fleet with at least one presence connection."""

    id: str
    connected_at: float  # by the monotonic clock
    discovery_seconds: float  # from its discovery to its first profile
    connections: list[PresenceConnection] = field(default_factory=list)

    @property
    def connection(self) -> PresenceConnection:
        """The preferred connection: not suspect, then over IP, then the newest."""
        return min(
            reversed(self.connections),
            key=lambda connection: (connection.is_suspect, connection.channel.is_bluetooth),
        )

    @property
    def profile(self) -> NodeProfile:
        return self.connection.profile

    @property
    def is_bluetooth(self) -> bool:
        """Whether a session would go over Bluetooth."""
        return self.connection.channel.is_bluetooth

    @property
    def host(self) -> str:
        return self.connection.channel.host

    @property
    def port(self) -> int:
        return self.connection.port

    @property
    def address(self) -> str:
        return self.host if self.is_bluetooth else format_address(self.host, self.port)


class PeerRegistry:
    """The connected peers, and the candidates that may become peers.

    `changed` fires for a peer's connections and profile, and when `is_connecting` may have become
    false. `on_duplicate_identity` receives the run ID of each node that has this node's key.
    """

    def __init__(
        self,
        credentials: NodeCredentials,
        transport: PeerTransport,
        on_duplicate_identity: Callable[[str], None],
    ) -> None:
        self._node_id = credentials.id
        self._fleet_tag = credentials.fleet.tag
        self._transport = transport
        self._on_duplicate_identity = on_duplicate_identity
        self.changed = ChangeNotifier()
        self.peers: dict[str, ConnectedPeer] = {}  # by ID
        self.candidates: dict[str, PeerCandidate] = {}  # by a key that their source chooses
        self.bluetooth_candidates: dict[str, BluetoothCandidate] = {}  # by short ID
        transport.on_heartbeat_timeout = self._handle_heartbeat_timeout

    @property
    def is_connecting(self) -> bool:
        """Whether any candidate has yet to finish its first connection attempt."""
        return not (
            all(candidate.has_been_attempted for candidate in self.candidates.values())
            and all(
                candidate.has_been_attempted for candidate in self.bluetooth_candidates.values()
            )
        )

    def get_peer_name(self, peer_id: str) -> str:
        """Return the name of a connected peer, or else `peer_id` itself."""
        peer = self.peers.get(peer_id)
        return peer.profile.name if peer else peer_id

    def is_from_other_fleet(self, candidate: PeerCandidate) -> bool:
        advert = candidate.endpoint.advert
        return advert is not None and advert.fleet != self._fleet_tag

    def get_discovery_sources(self, peer_id: str) -> list[str]:
        """Return the sources that report the peer. "beacon" and "incoming" are only fallbacks."""
        sources: set[str] = {
            candidate.endpoint.source
            for candidate in self.candidates.values()
            if candidate.peer_id == peer_id
        }
        peer = self.peers.get(peer_id)
        if shorten_node_id(peer_id) in self.bluetooth_candidates or (peer and peer.is_bluetooth):
            sources.add("ble")
        for fallback_source in ("incoming", "beacon"):
            if len(sources) > 1:
                sources.discard(fallback_source)
        return sorted(sources)

    def get_rssi_dbm(self, peer_id: str) -> int | None:
        """Return the signal strength of the peer's Bluetooth advert, if that is known."""
        candidate = self.bluetooth_candidates.get(shorten_node_id(peer_id))
        return candidate.rssi_dbm if candidate else None

    def get_unconnected_bluetooth_candidates(self) -> list[BluetoothCandidate]:
        connected_short_ids = set(map(shorten_node_id, self.peers))
        return [
            candidate
            for short_id, candidate in self.bluetooth_candidates.items()
            if short_id not in connected_short_ids
        ]

    def has_ip_connection(self, peer_id: str | None) -> bool:
        """Return whether the peer has a presence connection over IP that is not suspect."""
        peer = self.peers.get(peer_id or "")
        return peer is not None and not peer.is_bluetooth and not peer.connection.is_suspect

    def count_ip_peers(self) -> int:
        return sum(map(self.has_ip_connection, self.peers))

    async def open_session_channel(self, peer_id: str) -> PeerChannel:
        """Open a channel for a session, over the link of the peer's preferred connection."""
        if (peer := self.peers.get(peer_id)) is None:
            raise SessionClosedError("gone", f"peer {peer_id} is out of range")
        connection = peer.connection
        address = peer.address
        tunnel = connection.channel.tunnel
        try:
            if tunnel:
                stream = tunnel.open_stream()
            else:
                stream = await connect_to_any(
                    [peer.host], peer.port, _SESSION_CONNECT_RETRY_SECONDS
                )
            channel = await self._transport.open_channel(stream, SESSION_PATH, tunnel)
        except SessionClosedError:
            if not tunnel:
                self._mark_suspect(connection)
            raise
        if channel.peer_id != peer_id:
            error = SessionClosedError(
                "gone", f"node {channel.peer_id} answers at {address}, expected {peer_id}"
            )
            await channel.close(error)
            raise error
        return channel

    def add_connection(self, connection: PresenceConnection, discovered_at: float) -> None:
        """Register `connection` until its channel closes."""
        channel = connection.channel
        if channel.peer_id == self._node_id:
            self._on_duplicate_identity(connection.profile.run)
            raise SessionClosedError(
                "done", f"the node at {channel.host} has this node's own ID, {self._node_id}"
            )
        if channel.close_error:
            raise channel.close_error
        now = time.monotonic()
        peer = self.peers.setdefault(
            channel.peer_id, ConnectedPeer(channel.peer_id, now, now - discovered_at)
        )
        peer.connections.append(connection)
        channel.on_closed = lambda: self.remove_connection(connection)
        if not channel.is_bluetooth:
            self._abort_superseded_channels(peer.id)
        # Only the lower ID decides, or each side might close the connection that the other keeps.
        if len(peer.connections) > 1 and self._node_id < peer.id:
            asyncio.get_running_loop().call_later(
                _HANDOVER_SECONDS, _close_redundant_connections, peer, peer.connection
            )
        self.changed.notify_all()

    def remove_connection(self, connection: PresenceConnection) -> None:
        """Unregister `connection`, and its peer if that has no other."""
        peer = self.peers.get(connection.channel.peer_id)
        if peer is None or connection not in peer.connections:
            return
        if len(peer.connections) == 1:
            del self.peers[peer.id]  # it keeps the connection, so its last profile stays readable
        else:
            peer.connections.remove(connection)
        self._mark_suspect(connection)
        self.changed.notify_all()

    def _abort_superseded_channels(self, peer_id: str) -> None:
        """Abort the stalled channels and Bluetooth sessions of a peer with a new IP connection.

        TCP's backoff would stall a channel for as long again as the outage lasted.
        """
        for channel in self._transport.get_open_channels(peer_id):
            if channel.is_heartbeat_overdue:
                detail = f"the link to peer {peer_id} dropped, and is back"
                channel.abort_connection(SessionClosedError("gone", detail))
            elif channel.is_bluetooth and channel.is_session:
                detail = f"peer {peer_id} has become reachable over IP"
                channel.abort_connection(SessionClosedError("yield", detail))

    def _handle_heartbeat_timeout(self, channel: PeerChannel) -> None:
        """Apply the timeout of `channel` to the presence connections on the same IP link."""
        peer = self.peers.get(channel.peer_id)
        if peer is None or channel.is_bluetooth:
            return
        for connection in list(peer.connections):
            if connection.channel.host != channel.host:
                continue
            is_idle = connection.channel.get_idle_seconds() > limits.PRESENCE_HEARTBEAT_SECONDS
            if channel.close_error and is_idle:
                connection.channel.abort_connection(channel.close_error)
            else:
                self._mark_suspect(connection)

    def _mark_suspect(self, connection: PresenceConnection) -> None:
        """Make the peer's candidates look for a replacement for `connection`."""
        connection.suspected_at = time.monotonic()
        for candidate in self.candidates.values():
            if candidate.peer_id == connection.channel.peer_id:
                candidate.retry_requested.set()


def _close_redundant_connections(peer: ConnectedPeer, preferred: PresenceConnection) -> None:
    if peer.connection is not preferred:
        return
    for connection in list(peer.connections):
        # Another run is either a clone, which would only reconnect, or dead, and will time out.
        if connection is not preferred and connection.profile.run == preferred.profile.run:
            detail = f"the connection to {preferred.channel.host} replaces this one"
            connection.channel.mark_closed(SessionClosedError("done", detail))
