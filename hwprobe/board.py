"""Identification of the board, and the types that describe its limits and sensor readings."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from opl.hwprobe.sysfs import find_paths, read_int, read_text

BoardFamily = Literal["pi", "jetson", "other"]


@dataclass(frozen=True)
class ThermalLimits:
    """The temperatures at which the board starts to slow its clocks, and work must stop."""

    throttle_celsius: float
    critical_celsius: float


@dataclass(frozen=True)
class BatteryState:
    """The charge of the board's own battery."""

    percent: float
    discharging: bool


@dataclass(frozen=True)
class SensorReading:
    """The sensors' values at one moment. A missing or failing sensor is None."""

    temperature_celsius: float | None = None  # of the zone that is nearest to throttling
    thermal_limits: ThermalLimits | None = None  # of that zone
    throttled: bool | None = None
    under_voltage: bool | None = None
    memory_total_bytes: int | None = None
    memory_available_bytes: int | None = None
    battery: BatteryState | None = None
    core_count: int = 1  # that this process may use

    @property
    def throttle_celsius(self) -> float | None:
        return self.thermal_limits.throttle_celsius if self.thermal_limits else None


@dataclass(frozen=True)
class BoardInfo:
    """The hardware that a node runs on."""

    name: str
    family: BoardFamily
    serial: str  # distinguishes this hardware from a board with a cloned SD card; "" if unknown
    thermal_limits: ThermalLimits | None  # None to derive them from the kernel's trip points


# Keyed by substrings of the device tree's `compatible` or model; the first match applies. These
# boards' trip points are misleading: a Pi throttles in firmware, and an Orin has a passive trip at
# 70 °C that only warns of a hot surface.
_KNOWN_BOARDS: tuple[tuple[tuple[str, ...], BoardFamily, ThermalLimits | None], ...] = (
    (("raspberrypi,", "raspberry pi"), "pi", ThermalLimits(80, 85)),  # throttles hard at 85
    (("nvidia,tegra234", " orin"), "jetson", ThermalLimits(99, 102)),  # shuts down at 104.5
    (("nvidia,tegra210", "jetson nano"), "jetson", ThermalLimits(97, 100)),  # shuts down at 102
    (("nvidia,tegra", "jetson"), "jetson", None),
)

# The DMI tables of many boards have this default, so it identifies none of them.
_PLACEHOLDER_UUID = "03000200-0400-0500-0006-000700080009"
_NET_ADDR_PERM = 0  # the kernel's addr_assign_type for a permanent address
# A MAC address that is not all zeros, with the multicast and locally administered bits clear.
_FACTORY_MAC_PATTERN = re.compile(r"(?![0:]+$)[0-9a-f][048c](:[0-9a-f]{2}){5}")
_USB_BUS_PATTERN = re.compile(r"usb\d+")


def identify_board(sysfs_root: Path) -> BoardInfo:
    """Read the board's name and serial number. An unrecognised board has the family "other"."""
    device_tree = sysfs_root / "firmware/devicetree/base"
    dmi = sysfs_root / "class/dmi/id"
    name = read_text(device_tree / "model") or read_text(dmi / "product_name") or "unknown board"
    # Only root may read the DMI UUID. It comes last, so that every user finds the same serial.
    serial = (
        _read_firmware_serial(device_tree / "serial-number")
        or _read_factory_mac_address(sysfs_root)
        or _read_firmware_serial(dmi / "product_uuid")
    )
    description = f"{read_text(device_tree / 'compatible')} {name}".lower()
    for substrings, family, limits in _KNOWN_BOARDS:
        if any(substring in description for substring in substrings):
            return BoardInfo(name, family, serial, limits)
    return BoardInfo(name, "other", serial, None)


def _read_firmware_serial(path: Path) -> str:
    """Return the serial number at `path`, or "" if it is missing or a placeholder."""
    serial = read_text(path).lower()
    return serial if serial.strip("0f-") and serial != _PLACEHOLDER_UUID else ""


def _read_factory_mac_address(sysfs_root: Path) -> str:
    """Return the factory MAC address of a wired port, or "". Removable USB adapters are skipped."""
    for device in find_paths(sysfs_root / "class/net", "e*/device"):
        address = read_text(device.with_name("address"))
        if (
            _FACTORY_MAC_PATTERN.fullmatch(address)
            and read_int(device.with_name("addr_assign_type")) == _NET_ADDR_PERM
            and not any(_USB_BUS_PATTERN.fullmatch(part) for part in device.resolve().parts)
        ):
            return address
    return ""
