"""The state of the board's Bluetooth adapters, read without importing a Bluetooth library."""

import os
from pathlib import Path

from opl.daemon.config.settings import NetworkSettings
from opl.hwprobe.sysfs import find_paths, read_int, read_text
from opl.protocol.errors import UnavailableError

_SYSTEM_BUS_PATH = Path("/run/dbus/system_bus_socket")


class BluetoothUnavailableError(UnavailableError):
    """Bluetooth cannot be used at present. Any advice in the message follows a semicolon."""


def get_disabled_reason(settings: NetworkSettings) -> str:
    """Return which of `settings` turns Bluetooth off, or "" if none does."""
    if settings.bluetooth == "off":
        return "network.bluetooth is off"
    if settings.bluetooth == "auto" and settings.interfaces:
        return "network.interfaces is set, and network.bluetooth is not on"
    return ""


def get_unavailable_reason(sysfs_root: Path) -> str:
    """Return why this host cannot use Bluetooth, or "" if BlueZ may be reachable."""
    if "DBUS_SYSTEM_BUS_ADDRESS" in os.environ:  # BlueZ may then be on another host
        return ""
    if not list_adapters(sysfs_root):
        return "there is no adapter"
    if not _SYSTEM_BUS_PATH.exists():
        return f"there is no system D-Bus at {_SYSTEM_BUS_PATH} through which to reach BlueZ"
    return ""


def list_adapters(sysfs_root: Path) -> dict[str, str]:
    """Return the name of each adapter, with why it is blocked or with "" if it is not."""
    rfkill_paths = {
        read_text(path / "name"): path for path in find_paths(sysfs_root / "class/rfkill", "*")
    }
    return {
        path.name: _get_block_reason(rfkill_paths.get(path.name))
        for path in find_paths(sysfs_root / "class/bluetooth", "hci*")
        if ":" not in path.name  # a connection is listed too, as hci0:64
    }


def _get_block_reason(rfkill_path: Path | None) -> str:
    if rfkill_path and read_int(rfkill_path / "hard"):
        return "blocked in hardware; turn on its switch, or enable it in the firmware"
    if rfkill_path and read_int(rfkill_path / "soft"):
        return "blocked by rfkill; run `rfkill unblock bluetooth`"
    return ""
