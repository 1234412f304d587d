"""The GATT client: it connects to the nodes that the selector picks, and drives their tunnels."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from bleak import BleakClient
from bleak.backends.device import BLEDevice

from opl.daemon.network.bluetooth.bluez import (
    CHARACTERISTIC_UUID,
    DEVICE_INTERFACE,
    MAX_GATT_VALUE_BYTES,
    RESET_PACKET,
    SERVICE_UUID,
    BluezAdapter,
)
from opl.daemon.network.bluetooth.peer_selector import BluetoothPeerSelector
from opl.daemon.network.bluetooth.scanner import (
    MAX_BLUETOOTH_CANDIDATES,
    BluetoothScanner,
    BluetoothScanSchedule,
    ReceivedAdvert,
)
from opl.daemon.network.peer_candidates import BluetoothCandidate
from opl.daemon.network.peer_registry import PeerRegistry
from opl.daemon.network.presence import PresenceService
from opl.daemon.network.transport import PeerTransport
from opl.daemon.network.tunnel import PacketTunnel
from opl.daemon.runtime.concurrency import (
    BackgroundTasks,
    ChangeNotifier,
    await_with_timeout,
    run_concurrently,
    wait_up_to,
)
from opl.protocol.advert import BluetoothAdvert, shorten_node_id
from opl.protocol.errors import SessionClosedError

MAX_OUTGOING_CONNECTIONS = 3
IDLE_EVICTION_SECONDS = 20.0  # for which an idle connection is kept while other candidates wait

_SELECTION_INTERVAL_SECONDS = 1.0  # while there is any candidate
_CONNECT_TIMEOUT_SECONDS = 15.0
_DISCONNECT_TIMEOUT_SECONDS = 5.0  # BlueZ waits 2 s before it starts to disconnect
_GATT_TIMEOUT_SECONDS = 8.0
# The interval between reads grows by a quarter of the time for which the link has been idle.
_MIN_POLL_SECONDS = 0.01
_MAX_POLL_SECONDS = 0.5
_POLL_GROWTH_RATE = 0.25


@dataclass
class _OutgoingGattConnection:
    tunnel: PacketTunnel
    is_link_established: bool = False
    is_peer_registered: bool = False
    last_session_at: float = field(default_factory=time.monotonic)


class BluetoothCentral:
    """Maintains `peer_registry.bluetooth_candidates`, and the outgoing connections to them."""

    def __init__(
        self,
        adapter: BluezAdapter,
        selector: BluetoothPeerSelector,
        transport: PeerTransport,
        peer_registry: PeerRegistry,
        presence: PresenceService,
    ) -> None:
        self._adapter = adapter
        self._selector = selector
        self._transport = transport
        self._peer_registry = peer_registry
        self._candidates = peer_registry.bluetooth_candidates
        self._presence = presence
        self._connections: dict[str, _OutgoingGattConnection] = {}  # by short ID
        self._connection_tasks = BackgroundTasks()
        self._selection_requested = asyncio.Event()
        self._scanner = BluetoothScanner(
            adapter.name, BluetoothScanSchedule(), self._selection_requested.set
        )

    async def run(self, options_changed: ChangeNotifier) -> None:
        """Run until cancelled. `options_changed` fires if the learning options may have changed."""
        await self._remove_stale_devices()
        try:
            await run_concurrently(
                self._scanner.run(),
                self._maintain_connections(),
                self._follow_learning_options(options_changed),
            )
        finally:
            self._candidates.clear()
            self._peer_registry.changed.notify_all()
            await self._connection_tasks.close()

    async def _remove_stale_devices(self) -> None:
        """Drop the connections that a killed daemon has left open."""
        for path, device in (await self._adapter.get_managed_objects(DEVICE_INTERFACE)).items():
            is_on_adapter = device["Adapter"] == self._adapter.path
            if is_on_adapter and BluetoothAdvert.from_service_data(device.get("ServiceData", {})):
                await self._adapter.remove_device(path)

    async def _follow_learning_options(self, options_changed: ChangeNotifier) -> None:
        """Treat each skipped candidate as newly discovered when the learning options change."""
        previous_options = self._selector.get_learning_options()
        while True:
            await options_changed.get_next_event().wait()
            options = self._selector.get_learning_options()
            if options == previous_options:
                continue
            previous_options = options
            for candidate in self._candidates.values():
                if candidate.skip_reason:
                    candidate.has_been_attempted = False
                    candidate.discovered_at = time.monotonic()
            self._selection_requested.set()

    async def _maintain_connections(self) -> None:
        while True:
            self._selection_requested.clear()
            was_connecting = self._peer_registry.is_connecting
            adverts = self._scanner.get_recent_adverts()
            self._update_candidates(adverts)
            self._connect_next_peer(adverts)
            if was_connecting != self._peer_registry.is_connecting:
                self._peer_registry.changed.notify_all()
            timeout_seconds = _SELECTION_INTERVAL_SECONDS if self._candidates else None
            await wait_up_to(self._selection_requested.wait(), timeout_seconds)

    def _update_candidates(self, adverts: Mapping[str, ReceivedAdvert]) -> None:
        for short_id, received in adverts.items():
            if short_id not in self._candidates:
                if len(self._candidates) >= MAX_BLUETOOTH_CANDIDATES:
                    continue
                self._candidates[short_id] = BluetoothCandidate(
                    received.advert, received.device.address
                )
            candidate = self._candidates[short_id]
            candidate.advert = received.advert
            candidate.address = received.device.address
            if received.rssi_dbm is not None:
                candidate.rssi_dbm = received.rssi_dbm

        peers = {shorten_node_id(peer.id): peer for peer in self._peer_registry.peers.values()}
        for short_id, candidate in list(self._candidates.items()):
            peer = peers.get(short_id)
            candidate.skip_reason = self._selector.get_skip_reason(candidate.advert)
            if candidate.skip_reason or peer:
                candidate.has_been_attempted = True
            has_bluetooth_link = short_id in self._connections or (peer and peer.is_bluetooth)
            if short_id not in adverts and not has_bluetooth_link:
                del self._candidates[short_id]

    def _connect_next_peer(self, adverts: Mapping[str, ReceivedAdvert]) -> None:
        """Start a connection to the selected candidate, or evict an idle one to free a slot."""
        now = time.monotonic()
        connections = self._connections.values()
        for connection in connections:
            has_session = connection.tunnel.stream_count > 1  # one stream is for presence
            if has_session or not connection.is_peer_registered:
                connection.last_session_at = now
        connectable_ids = adverts.keys() - self._connections.keys()
        discovery_times = {
            candidate.advert: candidate.discovered_at
            for candidate in self._peer_registry.get_unconnected_bluetooth_candidates()
            if candidate.advert.short_id in connectable_ids
        }
        advert = self._selector.select_next_peer(discovery_times, now)
        # BlueZ establishes one link at a time.
        if advert is None or not all(connection.is_link_established for connection in connections):
            return
        if len(connections) < MAX_OUTGOING_CONNECTIONS:
            self._start_connection(advert.short_id, adverts[advert.short_id].device)
            return
        longest_idle = min(connections, key=lambda connection: connection.last_session_at)
        if now - longest_idle.last_session_at > IDLE_EVICTION_SECONDS:
            longest_idle.tunnel.close()

    def _start_connection(self, short_id: str, device: BLEDevice) -> None:
        tunnel = PacketTunnel(
            device.address, is_initiator=True, on_stream=self._transport.accept_stream
        )
        self._connections[short_id] = _OutgoingGattConnection(tunnel)
        self._connection_tasks.start_task(self._run_connection(self._candidates[short_id], device))

    async def _run_connection(self, candidate: BluetoothCandidate, device: BLEDevice) -> None:
        short_id = candidate.advert.short_id
        connection = self._connections[short_id]
        client = BleakClient(device, services=[SERVICE_UUID], timeout=_CONNECT_TIMEOUT_SECONDS)
        self._adapter.outgoing_device_paths.add(device.details["path"])
        try:
            await await_with_timeout(
                client.connect(), _CONNECT_TIMEOUT_SECONDS + _DISCONNECT_TIMEOUT_SECONDS
            )
            connection.is_link_established = True
            self._selection_requested.set()
            await run_concurrently(
                _exchange_packets(client, connection.tunnel),
                self._open_presence(connection, candidate),
            )
        except Exception as error:  # a radio link fails with many types, and all are retried
            error_message = str(error) or f"{device.address} does not answer"
            candidate.last_error = "" if connection.is_peer_registered else error_message
        finally:
            connection.tunnel.close()
            await self._disconnect_device(client, device)
            self._adapter.outgoing_device_paths.discard(device.details["path"])
            self._scanner.request_rescan(short_id)
            self._selector.record_attempt(short_id, connection.is_peer_registered, time.monotonic())
            self._mark_attempted(candidate)
            del self._connections[short_id]
            self._selection_requested.set()

    async def _open_presence(
        self, connection: _OutgoingGattConnection, candidate: BluetoothCandidate
    ) -> None:
        tunnel = connection.tunnel
        discovered_at = (
            time.monotonic() if candidate.has_been_attempted else candidate.discovered_at
        )
        await self._presence.open_connection(
            tunnel.open_stream(), port=0, discovered_at=discovered_at, tunnel=tunnel
        )
        connection.is_peer_registered = True
        candidate.last_error = ""
        self._mark_attempted(candidate)

    def _mark_attempted(self, candidate: BluetoothCandidate) -> None:
        if not candidate.has_been_attempted:
            candidate.has_been_attempted = True
            self._peer_registry.changed.notify_all()

    async def _disconnect_device(self, client: BleakClient, device: BLEDevice) -> None:
        with suppress(Exception):
            await await_with_timeout(client.disconnect(), _DISCONNECT_TIMEOUT_SECONDS)
        with suppress(Exception):
            await await_with_timeout(
                self._adapter.remove_device(device.details["path"]), _DISCONNECT_TIMEOUT_SECONDS
            )


async def _exchange_packets(client: BleakClient, tunnel: PacketTunnel) -> None:
    """Move packets both ways until `tunnel` closes. Each is acknowledged, so none is lost."""
    characteristic = client.services.get_characteristic(CHARACTERISTIC_UUID)
    if characteristic is None:
        raise SessionClosedError("gone", f"the device {tunnel.address} has no opl GATT service")

    async def write_packet(packet: bytes) -> None:
        await await_with_timeout(
            client.write_gatt_char(characteristic, packet, response=True), _GATT_TIMEOUT_SECONDS
        )

    async def read_packet() -> bytes:
        return bytes(
            await await_with_timeout(client.read_gatt_char(characteristic), _GATT_TIMEOUT_SECONDS)
        )

    max_packet_bytes = min(characteristic.max_write_without_response_size, MAX_GATT_VALUE_BYTES)
    await write_packet(RESET_PACKET)
    incoming_packet = b""
    last_traffic_at = time.monotonic()
    last_read_at = 0.0
    while not tunnel.is_closed:
        if outgoing_packet := tunnel.pop_outgoing_packet(max_packet_bytes):
            await write_packet(outgoing_packet)
        # Reading after every write would halve the speed of a long upload.
        is_uploading = outgoing_packet and not incoming_packet
        if not is_uploading or time.monotonic() - last_read_at > _MAX_POLL_SECONDS:
            incoming_packet = await read_packet()
            last_read_at = time.monotonic()
            tunnel.feed_incoming_packet(incoming_packet)
        if incoming_packet or outgoing_packet:
            last_traffic_at = time.monotonic()
        else:
            idle_seconds = time.monotonic() - last_traffic_at
            poll_seconds = _MIN_POLL_SECONDS + _POLL_GROWTH_RATE * idle_seconds
            await tunnel.wait_for_outgoing_data(min(poll_seconds, _MAX_POLL_SECONDS))
    raise SessionClosedError("done", f"the Bluetooth link to {tunnel.address} was closed")
