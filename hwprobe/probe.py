"""Reads the board's sensors, cheaply enough to do so twice a second.

Temperatures come directly from the kernel's thermal zones, because psutil raises on a sleeping
zone, and hides every zone once a hwmon device exists.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from opl.hwprobe.board import BatteryState, SensorReading, ThermalLimits, identify_board
from opl.hwprobe.cgroups import CgroupHierarchy
from opl.hwprobe.settings import HardwareSettings
from opl.hwprobe.sysfs import find_paths, read_int, read_text

SENSOR_RESCAN_SECONDS = 60  # a driver may load late, and a limit may change, but seldom

VALID_SENSOR_RANGE_CELSIUS = (-60, 150)  # a sensor outside is off or faulty; Jetsons report -256
VALID_TRIP_RANGE_CELSIUS = (60, 130)  # unset trip points read as 0, -274 or millions
CRITICAL_MARGIN_CELSIUS = 3  # above the throttle point, but below any shutdown
SHUTDOWN_MARGIN_CELSIUS = 10  # how far below its shutdown a zone is assumed to throttle
DEFAULT_THROTTLE_CELSIUS = 80  # the lowest among the known boards
INTEL_THROTTLE_CELSIUS = 100  # the usual junction limit, which its zone does not publish
_CONSTANT_ZONE_TYPES = {"PMIC-Die"}  # always 100 °C on a Jetson Nano

# Bits of a Raspberry Pi's `get_throttled`. Those from 16 up record past events, and bit 3 is the
# soft limit that a Pi 3B+ reaches at 60 °C in ordinary use.
UNDER_VOLTAGE_MASK = 0b001
THROTTLED_MASK = 0b110

# What psutil raises when /proc or /sys is hidden, or has unexpected content.
_PSUTIL_ERRORS = (OSError, psutil.Error, ArithmeticError, LookupError, TypeError, ValueError)


class HardwareProbe:
    """The sensors of one board. `board` and `core_count` are available without a reading.

    `system` provides psutil's interface.
    """

    def __init__(
        self,
        settings: HardwareSettings,
        *,
        clock: Callable[[], float] = time.monotonic,
        cgroup_file: Path = Path("/proc/self/cgroup"),
        system: Any = psutil,
    ) -> None:
        self._settings = settings
        self._clock = clock
        self._cgroup_file = cgroup_file
        self._system = system
        self.board = identify_board(settings.sysfs_root)
        self._scan_sensors()

    def read_sensors(self) -> SensorReading:
        if self._clock() - self._last_scan_time >= SENSOR_RESCAN_SECONDS:
            self._scan_sensors()
        temperature_celsius, thermal_limits = read_lowest_headroom_zone(self._zones) or (None, None)
        is_throttled, is_under_voltage = self._flag_reader.read_flags()
        total_bytes, available_bytes = self._read_memory()
        return SensorReading(
            temperature_celsius=temperature_celsius,
            thermal_limits=thermal_limits,
            throttled=is_throttled,
            under_voltage=is_under_voltage,
            memory_total_bytes=total_bytes,
            memory_available_bytes=available_bytes,
            battery=self._battery,
            core_count=self.core_count,
        )

    def _scan_sensors(self) -> None:
        """Find the sensors and limits, and cache the values that are slow to read and to change."""
        sysfs_root = self._settings.sysfs_root
        cgroups = CgroupHierarchy(sysfs_root, self._cgroup_file)
        self._last_scan_time = self._clock()
        self._zones = find_thermal_zones(
            sysfs_root, self.board.thermal_limits, self._settings.throttle_celsius
        )
        self._flag_reader = FirmwareFlagReader(sysfs_root)
        self._memory_limits = cgroups.read_memory_limits()
        self._battery = self._read_battery()
        core_limit = min([self._count_usable_cpus(), *cgroups.read_cpu_quotas()])
        # Rounded down, because threads beyond the quota stall each other.
        self.core_count: int = max(1, math.floor(core_limit))

    def _count_usable_cpus(self) -> int:
        try:
            return len(self._system.Process().cpu_affinity())
        except _PSUTIL_ERRORS:
            return 1

    def _read_memory(self) -> tuple[int | None, int | None]:
        """Return the total and the available bytes, each under the tightest limit."""
        total_sizes = [limit.total_bytes for limit in self._memory_limits]
        available_sizes = [limit.read_available_bytes() for limit in self._memory_limits]
        with suppress(*_PSUTIL_ERRORS):
            memory = self._system.virtual_memory()
            total_sizes.append(memory.total)
            available_sizes.append(memory.available)
        return min(total_sizes, default=None), min(available_sizes, default=None)

    def _read_battery(self) -> BatteryState | None:
        # psutil would report a wireless mouse's battery as the board's.
        has_system_battery = any(
            read_text(supply / "type") == "Battery" and read_text(supply / "scope") != "Device"
            for supply in find_paths(self._settings.sysfs_root / "class/power_supply", "*")
        )
        if not has_system_battery:
            return None
        try:
            battery = self._system.sensors_battery()
        except _PSUTIL_ERRORS:
            return None
        if not battery:
            return None
        return BatteryState(battery.percent, discharging=battery.power_plugged is False)


class FirmwareFlagReader:
    """Reads a Raspberry Pi's throttle and under-voltage flags.

    A Pi 5, and any Pi on a mainline kernel, has only the hwmon under-voltage alarm.
    """

    def __init__(self, sysfs_root: Path) -> None:
        self._flag_paths = find_paths(
            sysfs_root / "devices/platform", "soc*/*firmware/get_throttled"
        )
        self._alarm_paths = [
            monitor / "in0_lcrit_alarm"
            for monitor in find_paths(sysfs_root / "class/hwmon", "hwmon*")
            if read_text(monitor / "name") == "rpi_volt"
        ]

    def read_flags(self) -> tuple[bool | None, bool | None]:
        """Return whether the board is throttled and whether its voltage is low. None is unknown."""
        flags = read_int(self._flag_paths[0], base=16) if self._flag_paths else None
        alarm = read_int(self._alarm_paths[0]) if self._alarm_paths else None
        if flags is not None:
            return bool(flags & THROTTLED_MASK), bool(alarm or flags & UNDER_VOLTAGE_MASK)
        if alarm is not None:
            return None, bool(alarm)
        return None, None


@dataclass(frozen=True)
class ThermalZone:
    """A temperature sensor, and the limits that apply to it."""

    sensor_path: Path
    limits: ThermalLimits


def find_thermal_zones(
    sysfs_root: Path, board_limits: ThermalLimits | None, throttle_override_celsius: float | None
) -> list[ThermalZone]:
    """Return every zone that has a real sensor, including sleeping ones, which wake under load."""
    zones = []
    for directory in find_paths(sysfs_root / "class/thermal", "thermal_zone*"):
        if read_text(directory / "type") in _CONSTANT_ZONE_TYPES:
            continue
        limits = _read_zone_limits(directory, board_limits)
        if throttle_override_celsius is not None:
            margin_celsius = limits.critical_celsius - limits.throttle_celsius
            limits = ThermalLimits(
                throttle_override_celsius, throttle_override_celsius + margin_celsius
            )
        zones.append(ThermalZone(directory / "temp", limits))
    return zones


def read_lowest_headroom_zone(zones: list[ThermalZone]) -> tuple[float, ThermalLimits] | None:
    """Return the temperature and limits of the zone that is nearest to throttling."""
    lowest_headroom_celsius = math.inf
    reading = None
    for zone in zones:
        celsius = _read_celsius(zone.sensor_path, VALID_SENSOR_RANGE_CELSIUS)
        if celsius is not None and zone.limits.throttle_celsius - celsius < lowest_headroom_celsius:
            lowest_headroom_celsius = zone.limits.throttle_celsius - celsius
            reading = (celsius, zone.limits)
    return reading


def _read_zone_limits(directory: Path, board_limits: ThermalLimits | None) -> ThermalLimits:
    shutdown_celsius = min(_read_trip_points(directory, "critical"), default=None)
    # A custom device tree may shut a known board down at a lower temperature than the vendor's.
    if board_limits and (not shutdown_celsius or board_limits.critical_celsius < shutdown_celsius):
        return board_limits
    # Lower passive trips only raise an alert or wake the governor; the highest one throttles.
    passive_celsius = max(_read_trip_points(directory, "passive"), default=None)
    if passive_celsius and (
        not shutdown_celsius or passive_celsius + CRITICAL_MARGIN_CELSIUS < shutdown_celsius
    ):
        throttle_celsius = passive_celsius
    elif shutdown_celsius:
        throttle_celsius = shutdown_celsius - SHUTDOWN_MARGIN_CELSIUS
    elif read_text(directory / "type") == "x86_pkg_temp":
        throttle_celsius = INTEL_THROTTLE_CELSIUS
    else:
        throttle_celsius = DEFAULT_THROTTLE_CELSIUS
    return ThermalLimits(throttle_celsius, throttle_celsius + CRITICAL_MARGIN_CELSIUS)


def _read_trip_points(directory: Path, trip_type: str) -> list[float]:
    temperatures = (
        _read_celsius(path.with_name(path.name.replace("_type", "_temp")), VALID_TRIP_RANGE_CELSIUS)
        for path in find_paths(directory, "trip_point_*_type")
        if read_text(path) == trip_type
    )
    return [celsius for celsius in temperatures if celsius is not None]


def _read_celsius(path: Path, valid_range: tuple[int, int]) -> float | None:
    min_celsius, max_celsius = valid_range
    millidegrees = read_int(path)
    if millidegrees is None or not min_celsius * 1000 <= millidegrees <= max_celsius * 1000:
        return None
    return millidegrees / 1000
