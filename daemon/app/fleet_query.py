"""The fleet's status for a node whose daemon is not running, such as a laptop."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from opl.daemon.api_types import FleetNodeReport
from opl.daemon.app.fleet_reports import build_fleet_reports
from opl.daemon.config.credentials import NodeCredentials
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings import Settings
from opl.daemon.network.channel import PeerChannel
from opl.daemon.network.peer_network import PeerNetwork, PeerNetworkConfig
from opl.daemon.network.presence import AnnouncementExchange
from opl.daemon.runtime.concurrency import run_concurrently, wait_up_to
from opl.protocol.errors import SessionClosedError, StorageError
from opl.protocol.fleet_status import PublicStatus
from opl.protocol.messages import NodeProfile, SessionOpeningMessage
from opl.protocol.relay import AnnouncementMessage, DataAnnouncement

_DISCOVERY_TIMEOUT_SECONDS = 3.0  # for the first advert or beacon
_QUERY_TIMEOUT_SECONDS = 20.0
_QUIET_SECONDS = 0.15  # without a new peer or record, after which the result is complete
_MAX_DISCOVERY_SECONDS = 0.3  # for further peers, after the first one's offer
_POLL_SECONDS = 0.02


def query_fleet(directory: NodeDirectory, settings: Settings) -> list[FleetNodeReport]:
    """Connect to the peers on IP, exchange statuses and the fleet's log, and disconnect.

    Raise `UnavailableError` if a daemon holds the node's lock.
    """
    network_settings = settings.network.model_copy(update={"bluetooth": "off", "port": 0})
    with directory.lock_for_daemon():
        try:
            credentials = NodeCredentials.load(directory)
        except PermissionError:
            raise StorageError(
                f"the node is not running; start it with `{directory.start_command}`, or use sudo"
            ) from None
        settings = settings.model_copy(update={"network": network_settings})
        return asyncio.run(_FleetQuery(settings, credentials).fetch_reports())


class _QueryCompleteError(Exception):
    """Stops the network."""


class _FleetQuery:
    """A `NetworkHost` that offers no data, relays none, and refuses every session."""

    def __init__(self, settings: Settings, credentials: NodeCredentials) -> None:
        self.settings = settings
        self._credentials = credentials
        self._run_id = ""
        self._reports: list[FleetNodeReport] = []

    async def fetch_reports(self) -> list[FleetNodeReport]:
        config = PeerNetworkConfig.from_settings(self.settings, self._credentials)
        network = PeerNetwork(config, self._credentials, self)
        self._run_id = network.create_run_id()
        with suppress(_QueryCompleteError):
            await run_concurrently(network.run(), self._collect_reports(network))
        return self._reports

    def build_profile(self) -> NodeProfile:
        return NodeProfile(name=self.settings.name, run=self._run_id)

    def build_public_status(self) -> PublicStatus:
        return PublicStatus(name=self.settings.name, is_running=False)

    def get_announcement_exchange(self) -> AnnouncementExchange:
        return self

    def iter_newer_announcements(
        self, peer_id: str, known_counters: Mapping[str, int]
    ) -> Iterable[tuple[DataAnnouncement, AnnouncementMessage]]:
        return ()

    async def receive_announcement(self, message: AnnouncementMessage) -> None:
        """No peer sends one, since the profile has no `origins`."""

    async def serve_session(self, channel: PeerChannel, opening: SessionOpeningMessage) -> None:
        raise SessionClosedError("gone", f"the daemon of {self.settings.name} is not running")

    async def _collect_reports(self, network: PeerNetwork) -> None:
        await network.wait_until_listening()
        await wait_up_to(_wait_for_records(network), _QUERY_TIMEOUT_SECONDS)
        self._reports = await build_fleet_reports(network.status_registry)
        if error_message := network.error_message:
            own_report = next(report for report in self._reports if report["is_local"])
            own_report["notices"].append(error_message)
        raise _QueryCompleteError


async def _wait_for_answer(network: PeerNetwork) -> bool:
    """Return True once a peer has offered its records or has none, and False if none is near."""
    peer_registry = network.peer_registry
    deadline = time.monotonic() + _DISCOVERY_TIMEOUT_SECONDS
    while peer_registry.peers or peer_registry.is_connecting or time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
        connections = [peer.connection for peer in peer_registry.peers.values()]
        if network.status_registry.offering_peer_ids or (
            connections and not any(connection.has_statuses for connection in connections)
        ):
            return True
    return False


async def _wait_for_records(network: PeerNetwork) -> None:
    """Return once no record is on its way, and no further peer is likely to add one."""
    if not await _wait_for_answer(network):
        return
    registry = network.status_registry
    started_at = changed_at = time.monotonic()
    previous_counts = None
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        now = time.monotonic()
        counts = len(registry.records), len(registry.offering_peer_ids)
        if counts != previous_counts:
            previous_counts, changed_at = counts, now
        is_quiet = now - changed_at > _QUIET_SECONDS and not network.peer_registry.is_connecting
        is_late = now - started_at > _MAX_DISCOVERY_SECONDS
        if (is_quiet or is_late) and not registry.has_pending_requests():
            return
