"""The devices that are connected to this node's adapter, and the disconnection of silent ones.

A controller stops advertising when it accepts a connection, and some cannot advertise again until
that ends. BlueZ does not say which side opened a connection, or for which program.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from opl.daemon.network.bluetooth.adapters import BluetoothUnavailableError
from opl.daemon.network.bluetooth.bluez import (
    ADVERTISING_MANAGER_INTERFACE,
    DEVICE_INTERFACE,
    BluezAdapter,
)
from opl.daemon.runtime.concurrency import ChangeNotifier, wait_up_to
from opl.protocol.advert import BluetoothAdvert

# Without a tunnel. Service discovery, which comes before the first write, takes a few seconds.
SILENT_CALLER_SECONDS = 12.0

_CHECK_INTERVAL_SECONDS = 1.0  # while any device is connected


class BluetoothCallerMonitor:
    """`changed` fires when a device connects or disconnects. `has_tunnel` takes a device's path."""

    def __init__(self, adapter: BluezAdapter, has_tunnel: Callable[[str], bool]) -> None:
        self.changed = ChangeNotifier()
        self._adapter = adapter
        self._has_tunnel = has_tunnel
        self._last_active_at: dict[str, float] = {}  # by the path of each connected device
        # No scan has found these, so no program on this board can have connected to them.
        self._unscanned_paths: set[str] = set()
        self._tunnel_user_paths: set[str] = set()  # since they connected
        adapter.on_device_change = self._handle_device_change

    async def run(self) -> None:
        while True:
            change_event = self.changed.get_next_event()
            now = time.monotonic()
            for path, last_active_at in list(self._last_active_at.items()):
                if path not in self._last_active_at:
                    continue
                if self._has_tunnel(path):
                    self._tunnel_user_paths.add(path)
                    self._last_active_at[path] = now
                elif now - last_active_at > SILENT_CALLER_SECONDS:
                    self._last_active_at[path] = now
                    with suppress(BluetoothUnavailableError):  # it may have left by itself
                        if await self._is_caller(path):
                            await self._adapter.disconnect_device(path)
            timeout_seconds = _CHECK_INTERVAL_SECONDS if self._last_active_at else None
            await wait_up_to(change_event.wait(), timeout_seconds)

    async def _is_caller(self, path: str) -> bool:
        """Return whether the device answered this node's advert, and is not another program's."""
        device = (await self._adapter.get_managed_objects(DEVICE_INTERFACE)).get(path)
        if not device or device["Paired"] or device["Trusted"]:
            return False
        if path in self._adapter.outgoing_device_paths:
            return False
        if path in self._tunnel_user_paths:
            return True
        managers = await self._adapter.get_managed_objects(ADVERTISING_MANAGER_INTERFACE)
        if managers.get(self._adapter.path, {}).get("ActiveInstances", 0) > 1:
            return False
        is_node = BluetoothAdvert.from_service_data(device.get("ServiceData", {})) is not None
        is_classic = bool(device.get("Class"))  # which only BR/EDR reports
        return is_node or (path in self._unscanned_paths and not is_classic)

    def _handle_device_change(
        self, path: str, properties: dict[str, Any] | None, is_new: bool
    ) -> None:
        """`properties` are those that changed, or None if the device was removed."""
        if properties is None or properties.get("RSSI"):
            self._unscanned_paths.discard(path)
        elif is_new:
            self._unscanned_paths.add(path)
        was_connected = path in self._last_active_at
        is_connected = properties is not None and properties.get("Connected", was_connected)
        if is_connected == was_connected:
            return
        if is_connected:
            self._last_active_at[path] = time.monotonic()
        else:
            del self._last_active_at[path]
            self._tunnel_user_paths.discard(path)
        self.changed.notify_all()
