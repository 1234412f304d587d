"""Discovery of peers on IP links, by mDNS adverts and by broadcast beacons.

mDNS stops sending soon after it starts, so it would never connect two boards that move into range
later. A beacon is a datagram to every host on a link, and a whole fleet sends about one a second.
Beacons also pass most access points that drop multicast.
"""

import asyncio
import logging
import random
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from zeroconf import Error as ZeroconfError
from zeroconf import ServiceStateChange, Zeroconf
from zeroconf.asyncio import AsyncServiceBrowser, AsyncServiceInfo, AsyncZeroconf

from opl.daemon.config.addresses import DEFAULT_PEER_PORT
from opl.daemon.config.credentials import NodeCredentials
from opl.daemon.network.connector import to_socket_address
from opl.daemon.network.interfaces import InterfaceAddress, format_host
from opl.daemon.network.peer_candidates import DiscoveredEndpoint, DiscoveryCallback
from opl.daemon.runtime.concurrency import await_shielded
from opl.protocol.advert import (
    BEACON_BYTES,
    MDNS_SERVICE_TYPE,
    MdnsAdvert,
    decode_beacon,
    encode_beacon,
)
from opl.protocol.errors import OplError
from opl.protocol.limits import MAX_HOSTS

MDNS_ERRORS = (OSError, RuntimeError, ZeroconfError)

_logger = logging.getLogger("opl")

_RESOLVE_TIMEOUT_MILLISECONDS = 3000
_MAX_CONCURRENT_RESOLUTIONS = 512  # any host on the link can advertise any number of names
_MIN_BEACON_INTERVAL_SECONDS = 1.0  # for a node with no peer
_MAX_BEACON_INTERVAL_SECONDS = 60.0


class MdnsService:
    """Publishes this node's advert and browses for others, on one fixed set of `addresses`."""

    def __init__(
        self, addresses: set[InterfaceAddress], instance_name: str, on_discovery: DiscoveryCallback
    ) -> None:
        self._local_ips = sorted({address.ip for address in addresses})
        self._instance_name = instance_name
        self._service_name = f"{instance_name}.{MDNS_SERVICE_TYPE}"
        self._on_discovery = on_discovery
        self._zeroconf = AsyncZeroconf(interfaces=_select_mdns_interfaces(addresses))
        self._browser = AsyncServiceBrowser(
            self._zeroconf.zeroconf, MDNS_SERVICE_TYPE, [self._handle_service_change]
        )
        self._resolution_tasks: dict[str, asyncio.Task[None]] = {}  # by service name
        self._is_registered = False
        # Cancelling one wait for the start would cancel it for all waiters, the browser included.
        self._start_task = asyncio.create_task(self._zeroconf.zeroconf.async_wait_for_start())

    async def publish_advert(self, advert: MdnsAdvert, port: int) -> None:
        await await_shielded(self._start_task)
        service_info = AsyncServiceInfo(
            MDNS_SERVICE_TYPE,
            self._service_name,
            port,
            properties=advert.to_txt(),
            # Under the host's own name, Avahi would detect a conflict and rename the host.
            server=f"{self._instance_name}.local.",
            parsed_addresses=self._local_ips,
        )
        if self._is_registered:
            await self._zeroconf.async_update_service(service_info)
        else:
            # The name is unique by construction, so the second of probing for it is skipped.
            await self._zeroconf.async_register_service(service_info, cooperating_responders=True)
            self._is_registered = True

    async def close(self) -> None:
        await asyncio.gather(self._start_task, return_exceptions=True)
        await self._browser.async_cancel()
        for task in self._resolution_tasks.values():
            task.cancel()
        with suppress(OSError):
            await self._zeroconf.async_close()

    def _handle_service_change(
        self, zeroconf: Zeroconf, service_type: str, name: str, state_change: ServiceStateChange
    ) -> None:
        if name == self._service_name:
            return
        tasks = self._resolution_tasks
        if state_change is ServiceStateChange.Removed:
            if task := tasks.pop(name, None):
                task.cancel()
            self._on_discovery(name, None)
        elif name not in tasks and len(tasks) < _MAX_CONCURRENT_RESOLUTIONS:
            tasks[name] = asyncio.create_task(self._resolve_service(name))

    async def _resolve_service(self, name: str) -> None:
        try:
            service_info = AsyncServiceInfo(MDNS_SERVICE_TYPE, name)
            is_resolved = await service_info.async_request(
                self._zeroconf.zeroconf, _RESOLVE_TIMEOUT_MILLISECONDS
            )
            if is_resolved and service_info.port:
                advert = MdnsAdvert.from_txt(service_info.decoded_properties)
                hosts = tuple(service_info.parsed_addresses()[:MAX_HOSTS])
                endpoint = DiscoveredEndpoint("mdns", hosts, service_info.port, advert.id, advert)
                self._on_discovery(name, endpoint)
        except (OplError, ZeroconfError) as error:
            _logger.debug("ignored the mDNS service %r: %s", name, error)
        finally:
            if self._resolution_tasks.get(name) is asyncio.current_task():
                del self._resolution_tasks[name]


def _select_mdns_interfaces(addresses: set[InterfaceAddress]) -> list[str | int]:
    """Return each IPv4 address, and the index of each interface that has only IPv6.

    Using both versions on one link would double the traffic. Beacons cover a mixed link.
    """
    ipv4_addresses = [address for address in addresses if not address.is_ipv6]
    ipv6_only_interfaces = {address.interface for address in addresses}.difference(
        address.interface for address in ipv4_addresses
    )
    return [
        *(address.ip for address in ipv4_addresses),
        *map(socket.if_nametoindex, ipv6_only_interfaces),
    ]


class BeaconBroadcaster:
    """Sends and receives beacons on the links of one fixed set of `addresses`.

    The interval grows with `count_peers()`, because any peer's beacon reaches a new node.
    """

    def __init__(
        self,
        addresses: set[InterfaceAddress],
        credentials: NodeCredentials,
        port: int,
        count_peers: Callable[[], int],
        on_discovery: DiscoveryCallback,
    ) -> None:
        self._fleet = credentials.fleet
        self._own_beacon = encode_beacon(credentials.fleet, credentials.id, port)
        self._count_peers = count_peers
        self._on_discovery = on_discovery
        self._loop = asyncio.get_running_loop()
        self._exit_stack = ExitStack()
        self._destinations: dict[socket.socket, Any] = {}  # each socket's broadcast address
        self._timer: asyncio.TimerHandle | None = None
        for broadcast_host in {address.broadcast_address for address in addresses} - {""}:
            with suppress(OSError):  # the link is down again, so another address change follows
                self._open_socket(broadcast_host)
        if self._destinations:
            self._send_beacons()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._exit_stack.close()

    def _open_socket(self, broadcast_host: str) -> None:
        family, address = to_socket_address(broadcast_host, DEFAULT_PEER_PORT)
        udp_socket = self._exit_stack.enter_context(socket.socket(family, socket.SOCK_DGRAM))
        udp_socket.setblocking(False)
        for option in (socket.SO_REUSEADDR, socket.SO_BROADCAST):
            udp_socket.setsockopt(socket.SOL_SOCKET, option, 1)
        udp_socket.bind(address)  # receives only this link's broadcasts, and nothing routed
        self._loop.add_reader(udp_socket, self._receive_beacon, udp_socket)
        self._exit_stack.callback(self._loop.remove_reader, udp_socket)
        self._destinations[udp_socket] = address

    def _send_beacons(self) -> None:
        for udp_socket, address in self._destinations.items():
            with suppress(OSError):
                udp_socket.sendto(self._own_beacon, address)
        interval_seconds = min(
            _MIN_BEACON_INTERVAL_SECONDS * (1 + self._count_peers()), _MAX_BEACON_INTERVAL_SECONDS
        )
        delay_seconds = interval_seconds * random.uniform(0.75, 1)
        self._timer = self._loop.call_later(delay_seconds, self._send_beacons)

    def _receive_beacon(self, udp_socket: socket.socket) -> None:
        with suppress(OSError):
            packet, sender = udp_socket.recvfrom(BEACON_BYTES + 1)
            if packet == self._own_beacon:
                return
            if beacon := decode_beacon(self._fleet, packet):
                peer_id, port = beacon
                host = format_host(sender)
                endpoint = DiscoveredEndpoint("beacon", (host,), port, peer_id)
                self._on_discovery(f"{peer_id} at {host}", endpoint)
