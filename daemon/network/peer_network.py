"""A node's whole network stack, which outlives a reload unless its own settings change."""

import asyncio
import math
import secrets
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from opl.daemon.config.credentials import NodeCredentials
from opl.daemon.config.member_file import MemberRecord
from opl.daemon.config.settings import NetworkSettings, Settings
from opl.daemon.network.bluetooth.service import BluetoothService
from opl.daemon.network.channel import PeerChannel
from opl.daemon.network.ip_service import IpNetworkService
from opl.daemon.network.membership import FleetMembership
from opl.daemon.network.peer_registry import PeerRegistry
from opl.daemon.network.presence import AnnouncementExchange, PresenceService
from opl.daemon.network.status_registry import FleetStatusRegistry
from opl.daemon.network.transport import PeerTransport
from opl.daemon.runtime.backoff import Backoff
from opl.daemon.runtime.concurrency import ChangeNotifier, run_concurrently
from opl.protocol.errors import OplError, SessionClosedError
from opl.protocol.fleet_status import PublicStatus
from opl.protocol.identity import MemberIdentity
from opl.protocol.limits import SESSION_HEARTBEAT_SECONDS
from opl.protocol.messages import NodeProfile, SessionOpeningMessage

# After these times, a duplicate checks whether the other node still runs.
_INITIAL_SUSPENSION_SECONDS = 600.0
_MAX_SUSPENSION_SECONDS = 86_400.0
_CONFLICT_WINDOW_SECONDS = 120.0
_MAX_CONFLICT_COUNT = 6  # in one window; a restored database causes one or two


class DuplicateIdentityError(OplError):
    """Another running node has this node's key, and this node is the one that must change."""


@dataclass(frozen=True)
class PeerNetworkConfig:
    """All that the network stack is built from. A reload keeps the stack while this is equal."""

    settings: NetworkSettings
    sysfs_root: Path
    member: MemberRecord
    can_replace_key: bool

    @classmethod
    def from_settings(cls, settings: Settings, credentials: NodeCredentials) -> "PeerNetworkConfig":
        sysfs_root = settings.hardware.sysfs_root
        return cls(settings.network, sysfs_root, credentials.member, credentials.can_replace_key)


class NetworkHost(Protocol):
    """The node behind the network stack. A reload may change any of its answers."""

    @property
    def settings(self) -> Settings: ...

    def build_profile(self) -> NodeProfile: ...

    def build_public_status(self) -> PublicStatus: ...

    def get_announcement_exchange(self) -> AnnouncementExchange: ...

    async def serve_session(self, channel: PeerChannel, opening: SessionOpeningMessage) -> None: ...


class PeerNetwork:
    """Finds peers over IP and Bluetooth, keeps a connection to each, and accepts their sessions."""

    def __init__(
        self, config: PeerNetworkConfig, credentials: NodeCredentials, host: NetworkHost
    ) -> None:
        self.config = config
        self.membership = FleetMembership(credentials)
        self._node_id = credentials.id
        # This tells a clone from a connection to itself. The greater one is the duplicate.
        self._run_id_prefix = ("x" if credentials.is_moved else "") + secrets.token_hex(4)
        max_conflict_count = _MAX_CONFLICT_COUNT // (2 if credentials.is_moved else 1)
        self._conflict_times = deque([-math.inf], maxlen=max_conflict_count)
        self._suspension: SessionClosedError | None = None
        # The host fires this whenever its profile may have changed, and so after each reload.
        self.profile_changed = ChangeNotifier()
        self._host = host
        self._duplicate_found = asyncio.Event()
        self._transport = PeerTransport(credentials)
        self._transport.get_refusal = self._get_refusal
        self.peer_registry = PeerRegistry(credentials, self._transport, self._on_duplicate_identity)
        self.status_registry = FleetStatusRegistry(
            credentials,
            self.membership,
            self.peer_registry,
            config.settings.blocked,
            host.build_public_status,
        )
        self._presence = presence = PresenceService(
            self._transport,
            self.peer_registry,
            host.build_profile,
            host.get_announcement_exchange,
            config.settings.blocked,
            self.profile_changed,
            self.membership,
            self.status_registry,
        )
        self._ip_service = IpNetworkService(
            config.settings,
            credentials,
            self._transport,
            self.peer_registry,
            presence,
            host.build_profile,
            self.profile_changed,
        )
        self._bluetooth_service = BluetoothService(
            lambda: host.settings,
            credentials,
            self._transport,
            self.peer_registry,
            presence,
            host.build_profile,
            self.profile_changed,
        )

    @property
    def port(self) -> int:
        return self._transport.port

    @property
    def bluetooth_state(self) -> str:
        return self._bluetooth_service.state

    @property
    def error_message(self) -> str:
        own_error_message = str(self._suspension or "") or self._ip_service.error_message
        return own_error_message or self._presence.refusal_message

    def create_run_id(self) -> str:
        """Return a new `NodeProfile.run`, which ends the backoff that peers keep for this node.

        All results share a prefix, so that one from before a reload is not taken for a clone's.
        """
        return self._run_id_prefix + secrets.token_hex(4)

    def record_announcement_conflict(self) -> None:
        """Count an announcement under this node's key that it does not remember signing.

        If that keeps happening, a duplicate is running out of range.
        """
        self._conflict_times.append(now := time.monotonic())
        if now - self._conflict_times[0] < _CONFLICT_WINDOW_SECONDS:
            self._duplicate_found.set()

    async def wait_until_listening(self) -> None:
        await self._ip_service.wait_until_listening()

    async def run(self) -> None:
        """Run until cancelled. Raise `ListenError` or `DuplicateIdentityError` to be replaced."""
        async with self._transport:
            await run_concurrently(
                self._ip_service.run(self._accept_session),
                self._bluetooth_service.run(),
                self.status_registry.run(),
                self._handle_duplicates(),
                self._enforce_revocations(),
            )

    async def _accept_session(self, channel: PeerChannel) -> None:
        timeout_seconds = channel.read_timeout_seconds + SESSION_HEARTBEAT_SECONDS
        opening, _ = await channel.expect_message(SessionOpeningMessage, timeout_seconds)
        await self._host.serve_session(channel, opening)

    def _on_duplicate_identity(self, other_run_id: str) -> None:
        if other_run_id < self._run_id_prefix:
            self._duplicate_found.set()

    def _get_refusal(self, peer: MemberIdentity) -> SessionClosedError | None:
        return self._suspension or self.membership.get_refusal(peer)

    async def _enforce_revocations(self) -> None:
        while True:
            change_event = self.membership.changed.get_next_event()
            self._transport.close_refused_channels()
            await change_event.wait()

    async def _handle_duplicates(self) -> None:
        """Get a new key if the node can issue one, and otherwise leave the ID to the other node."""
        backoff = Backoff(_INITIAL_SUSPENSION_SECONDS, _MAX_SUSPENSION_SECONDS)
        while True:
            await self._duplicate_found.wait()
            cause = f"another node is running with the key {self._node_id}"
            if self.config.can_replace_key:
                raise DuplicateIdentityError(cause)
            self._suspension = SessionClosedError(
                "unsupported",
                f"{cause}, so this copy refuses all peers; "
                "`opl-cli fleet join --new-key` gives it its own key",
            )
            self._transport.close_refused_channels()
            await asyncio.sleep(backoff.record_failure())
            self._suspension = None
            self._duplicate_found.clear()
