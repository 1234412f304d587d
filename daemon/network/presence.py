"""Presence connections, on which two nodes send each other their profiles and announcements."""

import asyncio
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from ipaddress import ip_address
from typing import Protocol

from opl.daemon.config.addresses import DEFAULT_PEER_PORT
from opl.daemon.network.channel import PeerChannel
from opl.daemon.network.membership import FleetMembership, LogExchange
from opl.daemon.network.peer_candidates import DiscoveredEndpoint, DiscoveryCallback
from opl.daemon.network.peer_registry import PeerRegistry, PresenceConnection
from opl.daemon.network.status_exchange import StatusExchange
from opl.daemon.network.status_registry import FleetStatusRegistry
from opl.daemon.network.transport import PRESENCE_PATH, PeerTransport
from opl.daemon.network.tunnel import PacketTunnel
from opl.daemon.runtime.concurrency import BackgroundTasks, ChangeNotifier, run_concurrently
from opl.protocol import limits
from opl.protocol.errors import SessionClosedError
from opl.protocol.fleet_log import FleetLogMessage
from opl.protocol.fleet_status import StatusMessage
from opl.protocol.messages import HelloMessage, NodeProfile, WireMessage
from opl.protocol.relay import AnnouncementMessage, DataAnnouncement

_UNLIMITED_SECONDS = 1e9  # the channel's read timeout detects a lost peer
_PROFILE_DEBOUNCE_SECONDS = 0.05  # so that a burst of changes is sent once
_MAX_BLUETOOTH_BYTES_PER_SECOND = 500  # the share of a Bluetooth link that profiles may use
_MAX_BLUETOOTH_PAUSE_SECONDS = 10.0  # after many announcements, as at a first contact


class AnnouncementExchange(Protocol):
    """The node's store of announcements."""

    def iter_newer_announcements(
        self, peer_id: str, known_counters: Mapping[str, int]
    ) -> Iterable[tuple[DataAnnouncement, AnnouncementMessage]]: ...

    async def receive_announcement(self, message: AnnouncementMessage) -> None: ...


class PresenceService:
    """Opens, accepts and serves presence connections, and registers them in `peer_registry`.

    `profile_changed` must fire whenever `get_profile` may return something else.
    """

    def __init__(
        self,
        transport: PeerTransport,
        peer_registry: PeerRegistry,
        get_profile: Callable[[], NodeProfile],
        get_exchange: Callable[[], AnnouncementExchange],
        blocked_peer_ids: tuple[str, ...],
        profile_changed: ChangeNotifier,
        membership: FleetMembership,
        status_registry: FleetStatusRegistry,
    ) -> None:
        self._status_registry = status_registry
        self.membership = membership
        self.refusal_message = ""  # why a peer has refused this node, if one has
        self._transport = transport
        self._peer_registry = peer_registry
        self._get_profile = get_profile
        self._get_exchange = get_exchange
        self._blocked_peer_ids = blocked_peer_ids
        self._profile_changed = profile_changed
        self._update_ready = ChangeNotifier()  # wakes every connection, so only for a real change
        self._outgoing_connection_tasks = BackgroundTasks()
        self._local_hosts: tuple[str, ...] = ()
        self.on_discovery: DiscoveryCallback = lambda _key, _endpoint: None

    async def run(self) -> None:
        """Publish each change of the profile. Cancellation closes the outgoing connections."""
        published_profile = None
        try:
            while True:
                change_event = self._profile_changed.get_next_event()
                profile = self._get_profile()
                if profile != published_profile:
                    published_profile = profile
                    self._update_ready.notify_all()
                await change_event.wait()
                await asyncio.sleep(_PROFILE_DEBOUNCE_SECONDS)
        finally:
            await self._outgoing_connection_tasks.close()

    def set_local_hosts(self, hosts: tuple[str, ...]) -> None:
        """Set this node's IP addresses, which are sent to the peers on Bluetooth."""
        self._local_hosts = hosts
        self._update_ready.notify_all()

    async def open_connection(
        self,
        stream: socket.socket,
        port: int,
        discovered_at: float,
        tunnel: PacketTunnel | None = None,
    ) -> str:
        """Register the peer on `stream` and return its ID. A background task serves it."""
        channel = await self._transport.open_channel(stream, PRESENCE_PATH, tunnel)
        try:
            await channel.send_message(self._build_hello(channel))
            serving = await self._exchange_profiles(channel, port, discovered_at)
        except BaseException as error:
            self._record_refusal(channel)
            await _close_channel_and_tunnel(channel, error)
            raise
        self._outgoing_connection_tasks.start_task(self._serve_connection(*serving))
        return channel.peer_id

    async def accept_connection(self, channel: PeerChannel) -> None:
        """Register the peer on an incoming `channel`, and serve it until it closes."""
        accepted_at = time.monotonic()
        try:
            hello, _ = await channel.expect_message(HelloMessage, channel.read_timeout_seconds)
        finally:
            self._record_refusal(channel)
        serving = await self._exchange_profiles(channel, hello.port, accepted_at)
        self._handle_hello(channel, hello)
        await self._serve_connection(*serving)

    async def _exchange_profiles(
        self, channel: PeerChannel, port: int, discovered_at: float
    ) -> tuple[PresenceConnection, NodeProfile, LogExchange]:
        """Return the registered connection, the profile that was sent, and the log's exchange."""
        sent_profile, log = self._build_profile(channel), self.membership.log
        await channel.send_message(sent_profile.model_copy(update={"fleet_log": log.digest}))
        peer_profile, _ = await channel.expect_message(NodeProfile, channel.read_timeout_seconds)
        has_statuses = peer_profile.fleet_log is not None and not peer_profile.blocks_receiver
        connection = PresenceConnection(channel, port, peer_profile, has_statuses=has_statuses)
        self._peer_registry.add_connection(connection, discovered_at)
        if not channel.is_bluetooth:
            endpoint = DiscoveredEndpoint("incoming", (channel.host,), port, channel.peer_id)
            self.on_discovery(f"{channel.peer_id} last address", endpoint)
        log_exchange = LogExchange(self.membership, channel, log, peer_profile.fleet_log)
        return connection, sent_profile, log_exchange

    async def _serve_connection(
        self, connection: PresenceConnection, sent_profile: NodeProfile, log_exchange: LogExchange
    ) -> None:
        channel = connection.channel
        status_exchange = StatusExchange(self._status_registry, connection)
        try:
            await run_concurrently(
                log_exchange.send_updates(),
                status_exchange.send_updates(),
                self._send_updates(connection, sent_profile),
                self._receive_updates(connection, log_exchange, status_exchange),
            )
        except BaseException as error:
            self._record_refusal(channel)
            self._peer_registry.remove_connection(connection)
            if channel.is_bluetooth:
                self.on_discovery(_format_bluetooth_key(channel), None)
            await _close_channel_and_tunnel(channel, error)
            if not isinstance(error, SessionClosedError):
                raise

    async def _send_updates(
        self, connection: PresenceConnection, sent_profile: NodeProfile
    ) -> None:
        channel = connection.channel
        sent_hello = None
        while True:
            update_event = self._update_ready.get_next_event()
            sent_bytes_before = channel.traffic.sent_bytes
            if channel.is_bluetooth and (hello := self._build_hello(channel)) != sent_hello:
                await channel.send_message(hello)
                sent_hello = hello
            await self._send_announcements(connection)
            if (profile := self._build_profile(channel)) != sent_profile:
                await channel.send_message(profile)
                sent_profile = profile
            if channel.is_bluetooth:
                update_bytes = channel.traffic.sent_bytes - sent_bytes_before
                pause_seconds = update_bytes / _MAX_BLUETOOTH_BYTES_PER_SECOND
                await asyncio.sleep(min(pause_seconds, _MAX_BLUETOOTH_PAUSE_SECONDS))
            await update_event.wait()

    async def _send_announcements(self, connection: PresenceConnection) -> None:
        """Send those that the peer lacks, each once."""
        sent_counters = connection.sent_counters
        channel, known_counters = connection.channel, connection.profile.origins
        if known_counters is None or channel.peer_id in self._blocked_peer_ids:
            return
        for announcement, message in self._get_exchange().iter_newer_announcements(
            channel.peer_id, known_counters
        ):
            if announcement.counter > sent_counters.get(announcement.origin, 0):
                sent_counters[announcement.origin] = announcement.counter
                await channel.send_message(message)

    async def _receive_updates(
        self,
        connection: PresenceConnection,
        log_exchange: LogExchange,
        status_exchange: StatusExchange,
    ) -> None:
        channel = connection.channel
        while True:
            message, _ = await channel.expect_message(WireMessage, _UNLIMITED_SECONDS)
            if isinstance(message, HelloMessage):
                self._handle_hello(channel, message)
            elif isinstance(message, NodeProfile):
                if message.run != connection.profile.run:  # a reload may have missed some
                    connection.sent_counters.clear()
                    self._update_ready.notify_all()
                connection.profile = message
                self._peer_registry.changed.notify_all()
            elif isinstance(message, FleetLogMessage):
                await log_exchange.receive_message(message)
            elif isinstance(message, StatusMessage):
                await status_exchange.receive_message(message)
            elif isinstance(message, AnnouncementMessage):
                if channel.peer_id not in self._blocked_peer_ids:
                    await self._get_exchange().receive_announcement(message)
            else:
                raise SessionClosedError(
                    "fault",
                    f"peer {channel.peer_id} sent {message.get_wire_type()} outside a session",
                )

    def _record_refusal(self, channel: PeerChannel) -> None:
        """Keep the reason if the peer, and not this node, has refused the connection."""
        error = channel.close_error
        is_refused = error is not None and error.reason == "blocked"
        if is_refused and not self.membership.get_refusal(channel.peer_identity):
            self.refusal_message = f"peer {channel.peer_id} refuses this node: {error}"

    def _build_hello(self, channel: PeerChannel) -> HelloMessage:
        should_send_hosts = channel.is_bluetooth and channel.peer_id not in self._blocked_peer_ids
        hosts = self._local_hosts[: limits.MAX_HOSTS] if should_send_hosts else ()
        return HelloMessage(port=self._transport.port or DEFAULT_PEER_PORT, hosts=hosts)

    def _build_profile(self, channel: PeerChannel) -> NodeProfile:
        """Return this node's profile, reduced to its name and run ID for a blocked peer."""
        profile = self._get_profile()
        if channel.peer_id in self._blocked_peer_ids:
            return NodeProfile(name=profile.name, run=profile.run, blocks_receiver=True)
        return profile

    def _handle_hello(self, channel: PeerChannel, hello: HelloMessage) -> None:
        """Report the IP addresses that a peer has sent over Bluetooth as a candidate."""
        if not channel.is_bluetooth:
            return
        hosts = tuple(filter(_is_remote_unicast, hello.hosts))
        endpoint = DiscoveredEndpoint("ble", hosts, hello.port, channel.peer_id) if hosts else None
        self.on_discovery(_format_bluetooth_key(channel), endpoint)


def _format_bluetooth_key(channel: PeerChannel) -> str:
    return f"{channel.peer_id} over Bluetooth"


def _is_remote_unicast(host: str) -> bool:
    try:
        ip = ip_address(host)
    except ValueError:
        return False
    return not (ip.is_loopback or ip.is_unspecified or ip.is_multicast)


async def _close_channel_and_tunnel(channel: PeerChannel, cause: BaseException) -> None:
    error = cause if isinstance(cause, SessionClosedError) else SessionClosedError("done", "")
    try:
        await channel.close(error)
    finally:
        if channel.tunnel:
            channel.tunnel.close()
