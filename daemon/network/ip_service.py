"""Listening, advertising and discovery on a node's IP links, as its addresses change."""

import asyncio
from collections.abc import Callable

from opl.daemon.config.addresses import parse_address
from opl.daemon.config.credentials import NodeCredentials
from opl.daemon.config.settings import NetworkSettings
from opl.daemon.network.discovery import MDNS_ERRORS, BeaconBroadcaster, MdnsService
from opl.daemon.network.interfaces import (
    InterfaceAddress,
    list_local_addresses,
    watch_address_changes,
)
from opl.daemon.network.listener import ListenError, select_bind_hosts
from opl.daemon.network.peer_candidates import DiscoveredEndpoint
from opl.daemon.network.peer_connector import PeerConnector
from opl.daemon.network.peer_registry import PeerRegistry
from opl.daemon.network.presence import PresenceService
from opl.daemon.network.transport import PRESENCE_PATH, SESSION_PATH, ChannelHandler, PeerTransport
from opl.daemon.runtime.concurrency import ChangeNotifier, await_shielded, run_concurrently
from opl.protocol.advert import MdnsAdvert, build_label_sketch
from opl.protocol.messages import NodeProfile

_MDNS_RETRY_SECONDS = 5.0
_ADDRESS_DEBOUNCE_SECONDS = 0.02  # the kernel reports one change in several notifications


class IpNetworkService:
    """Runs the listener, mDNS, beacons, the peer connector and presence on the local addresses."""

    def __init__(
        self,
        settings: NetworkSettings,
        credentials: NodeCredentials,
        transport: PeerTransport,
        peer_registry: PeerRegistry,
        presence: PresenceService,
        get_profile: Callable[[], NodeProfile],
        profile_changed: ChangeNotifier,
    ) -> None:
        self._settings = settings
        self._credentials = credentials
        self._transport = transport
        self._peer_registry = peer_registry
        self._presence = presence
        self._get_profile = get_profile
        self._profile_or_addresses_changed = ChangeNotifier(profile_changed)
        self._peer_connector = PeerConnector(presence, peer_registry)
        self._listening_started = asyncio.Event()
        self._addresses: set[InterfaceAddress] | None = None  # None before the first bind
        self._beacon_broadcaster: BeaconBroadcaster | None = None
        self._mdns_service: MdnsService | None = None
        self._advert: MdnsAdvert | None = None
        self._advert_inputs: tuple[str, bool, dict[str, int]] | None = None
        self._listen_error = ""
        self._mdns_error = ""

    @property
    def error_message(self) -> str:
        """Why the node is not fully reachable over IP. Empty if it is."""
        if self._addresses == set():
            return f"no address on {', '.join(self._settings.interfaces) or 'any interface'} yet"
        return self._listen_error or self._mdns_error

    async def wait_until_listening(self) -> None:
        await self._listening_started.wait()

    async def run(self, serve_session: ChannelHandler) -> None:
        """Run until cancelled. Raise `ListenError` if the first bind fails."""
        self._transport.set_handlers(
            {PRESENCE_PATH: self._presence.accept_connection, SESSION_PATH: serve_session}
        )
        addresses_changed = asyncio.Event()
        try:
            with watch_address_changes(addresses_changed.set):
                await self._update_addresses()
                self._listening_started.set()
                self._add_static_candidates()
                await run_concurrently(
                    self._follow_address_changes(addresses_changed),
                    self._maintain_advert(),
                    self._presence.run(),
                )
        finally:
            if self._beacon_broadcaster:
                self._beacon_broadcaster.close()
            await asyncio.gather(self._peer_connector.close(), self._stop_mdns())

    def _add_static_candidates(self) -> None:
        for address in self._settings.peers:
            host, port = parse_address(address)
            endpoint = DiscoveredEndpoint("static", (host,), port)
            self._peer_connector.update_candidate(address, endpoint)

    async def _follow_address_changes(self, addresses_changed: asyncio.Event) -> None:
        while True:
            await addresses_changed.wait()
            await asyncio.sleep(_ADDRESS_DEBOUNCE_SECONDS)
            addresses_changed.clear()
            await self._update_addresses()

    async def _update_addresses(self) -> None:
        addresses = list_local_addresses(self._settings.interfaces)
        if addresses == self._addresses:
            return
        previous_ips = {address.ip for address in self._addresses or () if not address.is_loopback}
        current_ips = {address.ip for address in addresses}
        self._transport.abort_channels_on_addresses(previous_ips - current_ips)
        await self._bind_listener(addresses)
        self._addresses = addresses
        self._presence.set_local_hosts(
            tuple(address.ip for address in sorted(addresses) if not address.is_loopback)
        )
        self._peer_connector.set_local_addresses(addresses)
        self._restart_beacons(addresses)
        self._profile_or_addresses_changed.notify_all()

    async def _bind_listener(self, addresses: set[InterfaceAddress]) -> None:
        hosts = select_bind_hosts(self._settings, addresses)
        try:
            await self._transport.bind_hosts(hosts, self._settings.port)
        except ListenError as error:
            if self._addresses is None:
                raise
            self._listen_error = str(error)  # the node can still connect out from a new address
        else:
            self._listen_error = ""

    def _restart_beacons(self, addresses: set[InterfaceAddress]) -> None:
        if self._beacon_broadcaster:
            self._beacon_broadcaster.close()
        if self._settings.mdns:
            self._beacon_broadcaster = BeaconBroadcaster(
                addresses,
                self._credentials,
                self._transport.port,
                self._peer_registry.count_ip_peers,
                self._peer_connector.update_candidate,
            )

    async def _maintain_advert(self) -> None:
        """Keep mDNS running on the current addresses, with an advert of the current profile."""
        mdns_addresses = None
        while True:
            change_event = self._profile_or_addresses_changed.get_next_event()
            try:
                if self._addresses != mdns_addresses or self._mdns_error:
                    await self._stop_mdns()
                    mdns_addresses = self._addresses or set()
                    self._start_mdns(mdns_addresses)
                await self._publish_advert()
            except MDNS_ERRORS as error:
                cause = str(error) or type(error).__name__
                self._mdns_error = f"mDNS is off ({cause}), so peers are found by broadcast only"
                await asyncio.sleep(_MDNS_RETRY_SECONDS)
            else:
                await change_event.wait()

    def _start_mdns(self, addresses: set[InterfaceAddress]) -> None:
        self._mdns_error = ""
        if self._settings.mdns and addresses:
            instance_name = f"{self._credentials.id}-{self._get_profile().run}"
            self._mdns_service = MdnsService(
                addresses, instance_name, self._peer_connector.update_candidate
            )

    async def _stop_mdns(self) -> None:
        mdns_service, self._mdns_service = self._mdns_service, None
        self._advert = None
        self._advert_inputs = None
        if mdns_service:
            await await_shielded(mdns_service.close())
            self._peer_connector.withdraw_mdns_candidates()

    async def _publish_advert(self) -> None:
        profile = self._get_profile()
        data_kind = profile.data.kind if profile.data else ""
        advert_inputs = (data_kind, profile.accepting, profile.labels)
        if self._mdns_service is None or advert_inputs == self._advert_inputs:
            return
        self._advert_inputs = advert_inputs
        fleet = self._credentials.fleet
        advert = MdnsAdvert(
            id=self._credentials.id,
            fleet=fleet.tag,
            counter=self._advert.counter if self._advert else 0,
            kind=data_kind,
            accepting=profile.accepting,
            sketch=build_label_sketch(fleet, profile.labels),
        )
        if advert != self._advert:  # the sketch is coarse, so most new samples do not change it
            self._advert = advert.model_copy(update={"counter": advert.counter + 1})
            await self._mdns_service.publish_advert(self._advert, self._transport.port)
