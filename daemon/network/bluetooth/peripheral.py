"""The GATT server: this node's advert, and the characteristic that carries tunnels.

A central writes its packets and polls for this node's, because BlueZ would send a notification to
every connected central at once.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated

from dbus_fast import DBusError, PropertyAccess, Variant
from dbus_fast.annotations import (
    DBusBool,
    DBusBytes,
    DBusDict,
    DBusObjectPath,
    DBusSignature,
    DBusStr,
)
from dbus_fast.service import ServiceInterface, dbus_method, dbus_property

from opl.daemon.network.bluetooth.adapters import BluetoothUnavailableError
from opl.daemon.network.bluetooth.bluez import (
    ADVERTISING_MANAGER_INTERFACE,
    CHARACTERISTIC_UUID,
    MAX_GATT_VALUE_BYTES,
    RESET_PACKET,
    SERVICE_UUID,
    BluezAdapter,
)
from opl.daemon.network.bluetooth.callers import BluetoothCallerMonitor
from opl.daemon.network.tunnel import PacketTunnel, StreamCallback
from opl.daemon.runtime.concurrency import ChangeNotifier, run_concurrently, wait_up_to

_ADVERT_PATH = "/opl/advert"
_APPLICATION_PATH = "/opl/gatt"
_SERVICE_PATH = f"{_APPLICATION_PATH}/service0"
_CHARACTERISTIC_PATH = f"{_SERVICE_PATH}/char0"
_GATT_MANAGER_INTERFACE = "org.bluez.GattManager1"

_MAX_CENTRALS = 8
_TUNNEL_TIMEOUT_SECONDS = 8.0  # without a poll, or without a stream
_MIN_ADVERT_UPDATE_SECONDS = 1.0  # between two changes of the advert
_ADVERT_RETRY_SECONDS = 30.0
_MIN_MTU_BYTES = 23

_read_only_property = dbus_property(PropertyAccess.READ)


class BluetoothPeripheral:
    """Advertises this node, and passes each stream that a central opens to `on_stream`."""

    def __init__(self, adapter: BluezAdapter, on_stream: StreamCallback) -> None:
        self._adapter = adapter
        self._characteristic = TunnelCharacteristic(on_stream)
        self._advertisement = _LeAdvertisement()
        self._callers = BluetoothCallerMonitor(adapter, self._characteristic.has_tunnel)

    async def run(
        self,
        get_service_data: Callable[[], dict[str, bytes]],
        profile_changed: ChangeNotifier,
        on_advertising_status: Callable[[str], None],
    ) -> None:
        """Run until cancelled. `on_advertising_status` gets each error, or "" on success."""
        try:
            await run_concurrently(
                self._maintain_advert(get_service_data, profile_changed, on_advertising_status),
                self._characteristic.expire_idle_tunnels(),
                self._callers.run(),
            )
        finally:
            self._characteristic.close()

    async def _maintain_advert(
        self,
        get_service_data: Callable[[], dict[str, bytes]],
        profile_changed: ChangeNotifier,
        on_advertising_status: Callable[[str], None],
    ) -> None:
        bus = self._adapter.bus
        bus.export(_SERVICE_PATH, _GattService())
        bus.export(_CHARACTERISTIC_PATH, self._characteristic)
        bus.export(_ADVERT_PATH, self._advertisement)
        is_application_registered = False
        inputs_changed = ChangeNotifier(profile_changed, self._callers.changed)
        connection_event = self._callers.changed.get_next_event()
        while True:
            change_event = inputs_changed.get_next_event()
            # The controller has stopped the advert for a new connection, and Linux leaves it so.
            has_connection_change = connection_event.is_set()
            connection_event = self._callers.changed.get_next_event()
            try:
                if not is_application_registered:
                    await self._register_application()
                    is_application_registered = True
                service_data = get_service_data()
                if has_connection_change or service_data != self._advertisement.service_data:
                    await self._replace_advert(service_data)
                    on_advertising_status("")
            except BluetoothUnavailableError as error:
                # Some kernels cannot advertise, and the central still works on them. Some
                # controllers cannot while they are connected.
                self._advertisement.service_data = {}
                on_advertising_status(str(error))
                await wait_up_to(connection_event.wait(), _ADVERT_RETRY_SECONDS)
            else:
                await asyncio.sleep(_MIN_ADVERT_UPDATE_SECONDS)
                await change_event.wait()

    async def _register_application(self) -> None:
        await self._adapter.call_method(
            _GATT_MANAGER_INTERFACE, "RegisterApplication", "oa{sv}", _APPLICATION_PATH, {}
        )

    async def _replace_advert(self, service_data: dict[str, bytes]) -> None:
        with suppress(BluetoothUnavailableError):  # none is registered the first time
            await self._adapter.call_method(
                ADVERTISING_MANAGER_INTERFACE, "UnregisterAdvertisement", "o", _ADVERT_PATH
            )
        self._advertisement.service_data = service_data
        await self._adapter.call_method(
            ADVERTISING_MANAGER_INTERFACE, "RegisterAdvertisement", "oa{sv}", _ADVERT_PATH, {}
        )


class _LeAdvertisement(ServiceInterface):
    def __init__(self) -> None:
        super().__init__("org.bluez.LEAdvertisement1")
        self.service_data: dict[str, bytes] = {}

    @_read_only_property
    def Type(self) -> DBusStr:
        return "peripheral"

    @_read_only_property
    def Discoverable(self) -> DBusBool:
        # BlueZ then also sets the flag "BR/EDR not supported", so that centrals connect over LE.
        return True

    @_read_only_property
    def ServiceData(self) -> DBusDict:
        return {uuid: Variant("ay", content) for uuid, content in self.service_data.items()}

    @dbus_method()
    def Release(self) -> None:
        self.service_data = {}


class _GattService(ServiceInterface):
    def __init__(self) -> None:
        super().__init__("org.bluez.GattService1")

    @_read_only_property
    def UUID(self) -> DBusStr:
        return SERVICE_UUID

    @_read_only_property
    def Primary(self) -> DBusBool:
        return True


@dataclass
class _IncomingGattConnection:
    tunnel: PacketTunnel
    last_used_at: float = field(default_factory=time.monotonic)


class TunnelCharacteristic(ServiceInterface):
    """The GATT characteristic, which keeps a separate tunnel for each central."""

    def __init__(self, on_stream: StreamCallback) -> None:
        super().__init__("org.bluez.GattCharacteristic1")
        self._on_stream = on_stream
        self._connections: dict[str, _IncomingGattConnection] = {}  # by device path
        self._tunnel_opened = asyncio.Event()

    @_read_only_property
    def UUID(self) -> DBusStr:
        return CHARACTERISTIC_UUID

    @_read_only_property
    def Service(self) -> DBusObjectPath:
        return _SERVICE_PATH

    @_read_only_property
    def Flags(self) -> Annotated[list[str], DBusSignature("as")]:
        return ["read", "write"]

    @dbus_method()
    def ReadValue(self, options: DBusDict) -> DBusBytes:
        tunnel = self._use_tunnel(options["device"].value)
        if "offset" in options and options["offset"].value:
            return b""
        mtu_bytes = options["mtu"].value if "mtu" in options else _MIN_MTU_BYTES
        # A value of `mtu_bytes - 1` fills the response, and would make the central read on.
        return tunnel.pop_outgoing_packet(min(mtu_bytes - 2, MAX_GATT_VALUE_BYTES))

    @dbus_method()
    def WriteValue(self, value: DBusBytes, options: DBusDict) -> None:
        device_path = options["device"].value
        if value == RESET_PACKET:
            self._open_tunnel(device_path)
        else:
            self._use_tunnel(device_path).feed_incoming_packet(bytes(value))

    def has_tunnel(self, device_path: str) -> bool:
        return device_path in self._connections

    async def expire_idle_tunnels(self) -> None:
        """Close each tunnel whose central stops polling or has no stream. Runs until cancelled."""
        while True:
            self._tunnel_opened.clear()
            check_interval_seconds = _TUNNEL_TIMEOUT_SECONDS / 4 if self._connections else None
            await wait_up_to(self._tunnel_opened.wait(), check_interval_seconds)
            for device_path, connection in list(self._connections.items()):
                if time.monotonic() - connection.last_used_at > _TUNNEL_TIMEOUT_SECONDS:
                    self._close_tunnel(device_path)

    def close(self) -> None:
        for device_path in list(self._connections):
            self._close_tunnel(device_path)

    def _open_tunnel(self, device_path: str) -> None:
        self._close_tunnel(device_path)
        if len(self._connections) >= _MAX_CENTRALS:
            raise DBusError(
                "org.bluez.Error.Failed", f"too many centrals: the limit is {_MAX_CENTRALS}"
            )
        address = _parse_device_address(device_path)
        tunnel = PacketTunnel(address, is_initiator=False, on_stream=self._on_stream)
        self._connections[device_path] = _IncomingGattConnection(tunnel)
        self._tunnel_opened.set()

    def _use_tunnel(self, device_path: str) -> PacketTunnel:
        """Return the device's open tunnel, and restart its timeout if it has a stream."""
        connection = self._connections.get(device_path)
        if connection is None or connection.tunnel.is_closed:
            address = _parse_device_address(device_path)
            raise DBusError("org.bluez.Error.NotPermitted", f"device {address} has no open tunnel")
        if connection.tunnel.stream_count:
            connection.last_used_at = time.monotonic()
        return connection.tunnel

    def _close_tunnel(self, device_path: str) -> None:
        if connection := self._connections.pop(device_path, None):
            connection.tunnel.close()


def _parse_device_address(device_path: str) -> str:
    """Return the address in a path such as /org/bluez/hci0/dev_02_00_00_00_00_01."""
    return device_path.rpartition("dev_")[2].replace("_", ":")
