"""Sensor readings from emulated sysfs trees and cgroups."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from opl.hwprobe.board import BatteryState, SensorReading
from opl.hwprobe.probe import SENSOR_RESCAN_SECONDS, HardwareProbe
from opl.hwprobe.settings import MEGABYTE, HardwareSettings
from tests.hwprobe.board_emulation import (
    EmulatedZone,
    build_zone_files,
    write_emulated_board,
    write_files,
)

MB = MEGABYTE


class FakePsutil:
    """A fake psutil, for a board with four cores and 4 GB."""

    def __init__(self, available_bytes=3000 * MB, battery=None):
        self.virtual_memory = lambda: SimpleNamespace(total=4096 * MB, available=available_bytes)
        self.sensors_battery = lambda: battery
        self.Process = lambda: SimpleNamespace(cpu_affinity=lambda: [0, 1, 2, 3])


def create_probe(root, system=None, clock=lambda: 0.0, **settings):
    return HardwareProbe(
        HardwareSettings(sysfs_root=root, **settings),
        clock=clock,
        cgroup_file=root / "membership",
        system=system or FakePsutil(),
    )


@pytest.mark.parametrize(
    ("kind", "throttle_celsius", "throttled", "under_voltage"),
    [
        ("pi4", 80, False, False),
        ("pi5", 80, None, False),
        ("nano", 97, None, None),
        ("orin", 99, None, None),
    ],
)
def test_emulated_board_reports_temperature_and_flags(
    tmp_path, kind, throttle_celsius, throttled, under_voltage
):
    board = write_emulated_board(tmp_path, kind, celsius=47.5)
    probe = create_probe(tmp_path)
    reading = probe.read_sensors()
    assert (reading.temperature_celsius, reading.throttle_celsius) == (47.5, throttle_celsius)
    assert (reading.throttled, reading.under_voltage) == (throttled, under_voltage)
    board.set_temperature(71.25)
    assert probe.read_sensors().temperature_celsius == 71.25


def test_zone_that_returns_eagain_is_skipped_until_it_wakes(tmp_path):
    gpu_sensor_path = write_emulated_board(tmp_path, "orin", celsius=50).get_sensor_path(1)
    writer_descriptor = os.open(gpu_sensor_path, os.O_RDWR | os.O_NONBLOCK)
    try:
        with pytest.raises(BlockingIOError):
            os.read(writer_descriptor, 1)
        probe = create_probe(tmp_path)
        assert probe.read_sensors().temperature_celsius == 50
        os.write(writer_descriptor, b"88000\n")
        assert probe.read_sensors().temperature_celsius == 88
    finally:
        os.close(writer_descriptor)


@pytest.mark.parametrize("content", [b"", b"hot", b"\xff\xfe", b"-256000", b"9" * 400])
def test_failing_sensor_reads_as_none(tmp_path, content):
    write_emulated_board(tmp_path, "pi4").get_sensor_path(0).write_bytes(content)
    reading = create_probe(tmp_path).read_sensors()
    assert (reading.temperature_celsius, reading.throttle_celsius) == (None, None)


@pytest.mark.parametrize(
    ("zone", "throttle_celsius"),
    [
        (EmulatedZone("soc", (("passive", 70), ("passive", 85), ("critical", 115))), 85),
        (EmulatedZone("soc", (("active", 65), ("critical", 105))), 95),
        (EmulatedZone("soc", (("passive", 99), ("critical", 100))), 90),
        (EmulatedZone("soc", (("passive", -274), ("passive", 0), ("critical", 2_147_483))), 80),
        (EmulatedZone("x86_pkg_temp", (("passive", 0),)), 100),
    ],
)
def test_unknown_board_takes_limits_from_valid_trip_points(tmp_path, zone, throttle_celsius):
    write_files(tmp_path, build_zone_files(0, zone, 40))
    assert create_probe(tmp_path).read_sensors().throttle_celsius == throttle_celsius


def test_zone_with_lowest_headroom_is_reported(tmp_path):
    write_files(tmp_path, build_zone_files(0, EmulatedZone("cpu", (("passive", 100),)), 80))
    write_files(tmp_path, build_zone_files(1, EmulatedZone("modem", (("passive", 75),)), 70))
    reading = create_probe(tmp_path).read_sensors()
    assert (reading.temperature_celsius, reading.throttle_celsius) == (70, 75)


def test_lowered_shutdown_trip_overrides_known_board_limits(tmp_path):
    write_emulated_board(tmp_path, "orin")
    write_files(
        tmp_path, build_zone_files(0, EmulatedZone("cpu", (("passive", 82), ("critical", 97))), 50)
    )
    limits = create_probe(tmp_path).read_sensors().thermal_limits
    assert (limits.throttle_celsius, limits.critical_celsius) == (82, 85)


def test_throttle_override_shifts_both_limits(tmp_path):
    write_emulated_board(tmp_path, "pi4")
    limits = create_probe(tmp_path, throttle_celsius=65).read_sensors().thermal_limits
    assert (limits.throttle_celsius, limits.critical_celsius) == (65, 70)


@pytest.mark.parametrize(
    ("kind", "firmware_flags", "expected_flags"),
    [
        ("pi4", 0x50005, (True, True)),
        ("pi4", 0x20002, (True, False)),
        ("pi4", 0xF0000, (False, False)),
        ("pi4", 0x80008, (False, False)),
        ("pi5", 0x50005, (None, True)),
    ],
)
def test_past_and_soft_limit_firmware_flags_are_ignored(
    tmp_path, kind, firmware_flags, expected_flags
):
    write_emulated_board(tmp_path, kind).set_flags(firmware_flags)
    reading = create_probe(tmp_path).read_sensors()
    assert (reading.throttled, reading.under_voltage) == expected_flags


def test_late_sensor_is_found_at_next_rescan(tmp_path):
    clock = SimpleNamespace(now=0.0)
    probe = create_probe(tmp_path, clock=lambda: clock.now)
    write_files(tmp_path, build_zone_files(0, EmulatedZone("cpu"), 55))
    assert probe.read_sensors().temperature_celsius is None
    clock.now = SENSOR_RESCAN_SECONDS
    assert probe.read_sensors().temperature_celsius == 55


@pytest.mark.parametrize(
    ("scope", "is_plugged", "battery"),
    [
        ("System", False, BatteryState(15, discharging=True)),
        ("System", True, BatteryState(15, discharging=False)),
        ("System", None, BatteryState(15, discharging=False)),
        ("Device", False, None),
    ],
)
def test_peripheral_battery_is_ignored(tmp_path, scope, is_plugged, battery):
    write_files(tmp_path / "class/power_supply/battery", {"type": "Battery", "scope": scope})
    system = FakePsutil(battery=SimpleNamespace(percent=15, power_plugged=is_plugged))
    assert create_probe(tmp_path, system).read_sensors().battery == battery


def test_psutil_errors_give_default_reading(tmp_path):
    def raise_missing_file():
        raise FileNotFoundError("/proc/meminfo")

    write_files(tmp_path, {"class/power_supply/BAT0/type": "Battery"})
    system = SimpleNamespace(
        virtual_memory=raise_missing_file,
        sensors_battery=raise_missing_file,
        Process=raise_missing_file,
    )
    assert create_probe(tmp_path, system).read_sensors() == SensorReading()


def build_cgroup_v2_files(limit, used_bytes, cache_bytes=0, limit_filename="memory.max"):
    stat = f"anon 1\nfile {used_bytes}\nshmem 9\n"
    stat += f"inactive_file {cache_bytes // 4}\nactive_file {cache_bytes * 3 // 4}"
    return {limit_filename: limit, "memory.current": used_bytes, "memory.stat": stat}


def build_cgroup_v1_files(limit, used_bytes, cache_bytes=0):
    stat = f"inactive_file 7\ntotal_inactive_file {cache_bytes // 2}\n"
    stat += f"total_active_file {cache_bytes // 2}"
    return {
        "memory.limit_in_bytes": limit,
        "memory.usage_in_bytes": used_bytes,
        "memory.stat": stat,
    }


def write_cgroups(root, membership, groups):
    write_files(root, {"membership": membership})
    for directory, files in groups.items():
        write_files(root / "fs/cgroup" / directory, files)


MEMORY_CASES = {
    "no limit": ("0::/a", {"a": build_cgroup_v2_files("max", 80 * MB)}, 4096, 3000),
    "service": ("0::/a/b", {"a/b": build_cgroup_v2_files(512 * MB, 500 * MB, 420 * MB)}, 512, 432),
    "memory.high": (
        "0::/a",
        {"a": build_cgroup_v2_files(300 * MB, 80 * MB, limit_filename="memory.high")},
        300,
        220,
    ),
    "over the limit": ("0::/a", {"a": build_cgroup_v2_files(300 * MB, 320 * MB)}, 300, 0),
    "fuller ancestor": (
        "0::/a/b",
        {
            "a": build_cgroup_v2_files(1024 * MB, 924 * MB),
            "a/b": build_cgroup_v2_files(512 * MB, 80 * MB),
        },
        512,
        100,
    ),
    "sibling": ("0::/a", {"b": build_cgroup_v2_files(512 * MB, 80 * MB)}, 4096, 3000),
    "limit above the board": ("0::/", {"": build_cgroup_v2_files(8192 * MB, 80 * MB)}, 4096, 3000),
    "container": ("0::/", {"": build_cgroup_v2_files(512 * MB, 80 * MB)}, 512, 432),
    "outside the namespace": ("0::/../a", {"../a": build_cgroup_v2_files(512 * MB, 0)}, 4096, 3000),
    "v1": (
        "4:memory:/a\n0::/",
        {"memory/a": build_cgroup_v1_files(512 * MB, 180 * MB, 100 * MB)},
        512,
        432,
    ),
    "v1 no limit": (
        "4:memory:/",
        {"memory": build_cgroup_v1_files(2**63 - 4096, 80 * MB)},
        4096,
        3000,
    ),
    "v1 container": (
        "4:memory:/docker/1f",
        {"memory": build_cgroup_v1_files(512 * MB, 80 * MB)},
        512,
        432,
    ),
}


@pytest.mark.parametrize("case", MEMORY_CASES)
def test_memory_respects_cgroup_limits(tmp_path, case):
    membership, groups, total_mb, available_mb = MEMORY_CASES[case]
    write_cgroups(tmp_path, membership, groups)
    reading = create_probe(tmp_path).read_sensors()
    assert reading.memory_total_bytes == total_mb * MB
    assert reading.memory_available_bytes == available_mb * MB


def test_low_system_memory_overrides_larger_cgroup_allowance(tmp_path):
    write_cgroups(tmp_path, "0::/", {"": build_cgroup_v2_files(512 * MB, 80 * MB)})
    probe = create_probe(tmp_path, FakePsutil(available_bytes=50 * MB))
    assert probe.read_sensors().memory_available_bytes == 50 * MB


@pytest.mark.parametrize(
    ("membership", "groups", "core_count"),
    [
        ("0::/a", {"a": {"cpu.max": "max 100000"}}, 4),
        ("0::/a", {"a": {"cpu.max": "800000 100000"}}, 4),
        ("0::/a", {"a": {"cpu.max": "20000 100000"}}, 1),
        ("0::/a/b", {"a": {"cpu.max": "250000 100000"}, "a/b": {"cpu.max": "max 100000"}}, 2),
        ("2:cpu,cpuacct:/a", {"cpu/a": {"cpu.cfs_quota_us": 300, "cpu.cfs_period_us": 100}}, 3),
        ("2:cpu,cpuacct:/a", {"cpu/a": {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100}}, 4),
    ],
)
def test_core_count_respects_cpu_quota(tmp_path, membership, groups, core_count):
    write_cgroups(tmp_path, membership, groups)
    probe = create_probe(tmp_path)
    assert probe.core_count == probe.read_sensors().core_count == core_count


def test_probe_works_with_real_psutil(tmp_path):
    probe = HardwareProbe(HardwareSettings(sysfs_root=tmp_path))
    assert probe.core_count == len(os.sched_getaffinity(0))
    assert probe.read_sensors().memory_total_bytes == psutil.virtual_memory().total


def test_import_loads_neither_numpy_nor_daemon():
    script = "import sys, opl.hwprobe.guard, opl.hwprobe.probe; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "opl.hwprobe.guard" in modules
    assert not {"numpy", "opl.daemon"} & set(modules)
