"""One Bluetooth adapter through BlueZ's D-Bus interface, and the constants of the GATT service."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

from dbus_fast import BusType, Message, MessageFlag, MessageType, unpack_variants
from dbus_fast.aio import MessageBus

from opl.daemon.network.bluetooth.adapters import BluetoothUnavailableError, list_adapters
from opl.daemon.runtime.concurrency import await_with_timeout, run_concurrently, wait_up_to
from opl.protocol.errors import format_error

SERVICE_UUID = "6f706c00-7d3a-4c55-9b1e-52a8c0de0001"
CHARACTERISTIC_UUID = "6f706c01-7d3a-4c55-9b1e-52a8c0de0001"  # the service's only characteristic
MAX_GATT_VALUE_BYTES = 512
# A central's first write, because a connection can outlive the process that opened it.
RESET_PACKET = b"\0"

ADAPTER_INTERFACE = "org.bluez.Adapter1"
DEVICE_INTERFACE = "org.bluez.Device1"
ADVERTISING_MANAGER_INTERFACE = "org.bluez.LEAdvertisingManager1"

_BLUEZ_NAME = "org.bluez"
_DBUS_NAME = "org.freedesktop.DBus"
_DBUS_PATH = "/org/freedesktop/DBus"
_OBJECT_MANAGER_INTERFACE = f"{_DBUS_NAME}.ObjectManager"
_SIGNAL_RULES = (
    f"sender='{_DBUS_NAME}',member='NameOwnerChanged',arg0='{_BLUEZ_NAME}'",
    f"sender='{_BLUEZ_NAME}',interface='{_OBJECT_MANAGER_INTERFACE}'",
    f"sender='{_BLUEZ_NAME}',member='PropertiesChanged',arg0='{ADAPTER_INTERFACE}'",
    f"sender='{_BLUEZ_NAME}',member='PropertiesChanged',arg0='{DEVICE_INTERFACE}'",
)
_MESSAGES_BY_ERROR_NAME = {
    f"{_DBUS_NAME}.Error.NameHasNoOwner": "BlueZ is not running; start bluetooth.service",
    f"{_DBUS_NAME}.Error.AccessDenied": (
        "D-Bus denies this user access to BlueZ; add the user to the bluetooth group"
    ),
}
_DBUS_TIMEOUT_SECONDS = 10.0
_ADAPTER_POLL_SECONDS = 30.0


class BluezAdapter:
    """The adapter that `wait_until_available` selects, for as long as it stays usable."""

    def __init__(self, bus: MessageBus) -> None:
        self.bus = bus
        self.name = ""
        self.outgoing_device_paths: set[str] = set()  # of the devices that this node connects to
        # Takes a device's path, its changed properties or None once removed, and whether it is new.
        self.on_device_change: Callable[[str, dict[str, Any] | None, bool], None] = lambda *_: None
        self._adapter_changed = asyncio.Event()  # before the selection, any adapter sets it

    @property
    def path(self) -> str:
        return f"/org/bluez/{self.name}"

    async def wait_until_available(
        self, adapter_setting: str, sysfs_root: Path, on_unavailable: Callable[[str], None]
    ) -> None:
        """Wait for a powered adapter that `adapter_setting` allows, and set `name`.

        `on_unavailable` receives the reason each time that there is none.
        """
        await self._subscribe_to_signals()
        while True:
            self._adapter_changed.clear()
            try:
                name = await self._select_adapter(adapter_setting, sysfs_root)
                if not self._adapter_changed.is_set():
                    self.name = name
                    return
            except BluetoothUnavailableError as error:
                on_unavailable(str(error))
            await wait_up_to(self._adapter_changed.wait(), _ADAPTER_POLL_SECONDS)

    async def raise_when_lost(self) -> None:
        """Raise once the adapter is powered off or removed, or BlueZ stops."""
        await self._adapter_changed.wait()
        raise BluetoothUnavailableError(f"{self.name} has stopped")

    async def call_method(
        self, interface: str, member: str, signature: str, *arguments: object
    ) -> None:
        """Call a D-Bus method of the adapter's object."""
        body = list(arguments)
        await self._send_call(
            Message(_BLUEZ_NAME, self.path, interface, member, signature=signature, body=body)
        )

    async def get_managed_objects(self, interface: str) -> dict[str, dict[str, Any]]:
        """Return the properties of each BlueZ object that has `interface`, by object path."""
        reply_body = await self._send_call(
            Message(_BLUEZ_NAME, "/", _OBJECT_MANAGER_INTERFACE, "GetManagedObjects")
        )
        return {
            path: unpack_variants(interfaces[interface])
            for path, interfaces in reply_body[0].items()
            if interface in interfaces
        }

    async def remove_device(self, device_path: str) -> None:
        """Remove an unpaired device, which BlueZ would keep on disk and list as if in range."""
        with suppress(BluetoothUnavailableError):
            device = (await self.get_managed_objects(DEVICE_INTERFACE)).get(device_path)
            # A pairing belongs to the user, and anyone can advertise a paired device's address.
            if device and not device["Paired"]:
                await self.call_method(ADAPTER_INTERFACE, "RemoveDevice", "o", device_path)

    async def disconnect_device(self, device_path: str) -> None:
        await self._send_call(Message(_BLUEZ_NAME, device_path, DEVICE_INTERFACE, "Disconnect"))

    async def _subscribe_to_signals(self) -> None:
        self.bus.add_message_handler(self._handle_signal)
        for rule in _SIGNAL_RULES:
            body = [f"type='signal',{rule}"]
            await self._send_call(
                Message(_DBUS_NAME, _DBUS_PATH, _DBUS_NAME, "AddMatch", signature="s", body=body)
            )

    def _handle_signal(self, message: Message) -> None:
        if message.message_type is not MessageType.SIGNAL:
            return
        member = message.member
        body = message.body
        adapter_path = None
        if member in ("InterfacesAdded", "InterfacesRemoved") and ADAPTER_INTERFACE in body[1]:
            adapter_path = body[0]
        elif member == "PropertiesChanged" and "Powered" in body[1]:
            adapter_path = message.path
        is_relevant_adapter = adapter_path and (adapter_path == self.path or not self.name)
        if member == "NameOwnerChanged" or is_relevant_adapter:
            self._adapter_changed.set()
        elif member == "PropertiesChanged" and body[0] == DEVICE_INTERFACE:
            self._report_device(message.path or "", body[1], is_new=False)
        elif member == "InterfacesAdded" and DEVICE_INTERFACE in body[1]:
            self._report_device(body[0], body[1][DEVICE_INTERFACE], is_new=True)
        elif member == "InterfacesRemoved" and DEVICE_INTERFACE in body[1]:
            self._report_device(body[0], None, is_new=False)

    def _report_device(self, path: str, properties: dict[str, Any] | None, is_new: bool) -> None:
        if path.startswith(f"{self.path}/"):
            self.on_device_change(path, properties and unpack_variants(properties), is_new)

    async def _select_adapter(self, adapter_setting: str, sysfs_root: Path) -> str:
        adapters = await self.get_managed_objects(ADAPTER_INTERFACE)
        properties_by_name = {Path(path).name: properties for path, properties in adapters.items()}
        is_any_allowed = adapter_setting in ("auto", "on")
        names = [
            name for name in sorted(properties_by_name) if is_any_allowed or name == adapter_setting
        ]
        if not names:
            subject = "adapter" if is_any_allowed else f"adapter {adapter_setting}"
            raise BluetoothUnavailableError(f"there is no {subject}")
        for name in names:
            if properties_by_name[name]["Powered"]:
                return name
        block_reason = list_adapters(sysfs_root).get(names[0])
        reason = block_reason or "powered off; run `bluetoothctl power on`"
        raise BluetoothUnavailableError(f"{names[0]} is {reason}")

    async def _send_call(self, call: Message) -> list[Any]:
        """Send the method `call`, and return the body of its reply."""
        call.flags = MessageFlag.NO_AUTOSTART  # the user may have stopped BlueZ on purpose
        try:
            reply = await await_with_timeout(self.bus.call(call), _DBUS_TIMEOUT_SECONDS)
        except TimeoutError:
            raise BluetoothUnavailableError(
                f"BlueZ did not answer {call.member} in {_DBUS_TIMEOUT_SECONDS:g} s"
            ) from None
        if reply.message_type is MessageType.ERROR:
            cause = reply.body[0] if reply.body else reply.error_name
            known_message = _MESSAGES_BY_ERROR_NAME.get(reply.error_name or "")
            raise BluetoothUnavailableError(known_message or f"{call.member} failed: {cause}")
        return reply.body


async def run_with_bluez(callback: Callable[[BluezAdapter], Coroutine[Any, Any, None]]) -> None:
    """Run `callback` on a new connection to the system D-Bus, until either of them fails.

    Closing the connection makes BlueZ unregister this node's advert and GATT service.
    """
    bus = MessageBus(bus_type=BusType.SYSTEM)
    try:
        try:
            await await_with_timeout(bus.connect(), _DBUS_TIMEOUT_SECONDS)
        except OSError as error:
            cause = format_error(error) or f"no answer in {_DBUS_TIMEOUT_SECONDS:g} s"
            raise BluetoothUnavailableError(
                f"cannot connect to the system D-Bus ({cause})"
            ) from None
        await run_concurrently(callback(BluezAdapter(bus)), _raise_on_disconnect(bus))
    finally:
        bus.disconnect()


async def _raise_on_disconnect(bus: MessageBus) -> None:
    with suppress(EOFError, OSError):
        await bus.wait_for_disconnect()  # type: ignore[no-untyped-call]
    raise BluetoothUnavailableError("the system D-Bus has stopped")
