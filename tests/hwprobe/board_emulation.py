"""Emulated sysfs trees, written from each board's documentation and from published listings.

board = write_emulated_board(directory, "pi4")
board.set_temperature(82)
HardwareProbe(HardwareSettings(sysfs_root=board.root))
"""

import os
from dataclasses import dataclass, field
from pathlib import Path

SERIAL = "10000000a3f1c2d4"
THROTTLED_FILE = "devices/platform/soc/soc:firmware/get_throttled"
ALARM_FILE = "class/hwmon/hwmon1/in0_lcrit_alarm"


@dataclass(frozen=True)
class EmulatedZone:
    name: str
    trip_points: tuple[tuple[str, float], ...] = ()
    offset_celsius: float = 0  # relative to the board's temperature
    constant_celsius: float | None = None
    is_asleep: bool = False


@dataclass(frozen=True)
class SysfsLayout:
    model: str
    compatible: tuple[str, ...]
    zones: tuple[EmulatedZone, ...]
    files: dict[str, str] = field(default_factory=dict)


_PI_MONITORS = {
    "class/hwmon/hwmon0/name": "cpu_thermal",
    "class/hwmon/hwmon1/name": "rpi_volt",
    ALARM_FILE: "0",
}
_PI5_FAN_TRIPS = tuple(("active", celsius) for celsius in (50, 60, 67.5, 75))
_ORIN_TRIPS = (("passive", 99), ("critical", 104.5), ("passive", 70))

SYSFS_LAYOUTS = {
    "pi4": SysfsLayout(
        "Raspberry Pi 4 Model B Rev 1.4",
        ("raspberrypi,4-model-b", "brcm,bcm2711"),
        (EmulatedZone("cpu-thermal", (("critical", 110),)),),
        {**_PI_MONITORS, THROTTLED_FILE: "0"},
    ),
    "pi5": SysfsLayout(
        "Raspberry Pi 5 Model B Rev 1.0",
        ("raspberrypi,5-model-b", "brcm,bcm2712"),
        (EmulatedZone("cpu-thermal", (("critical", 110), *_PI5_FAN_TRIPS)),),
        _PI_MONITORS,
    ),
    "nano": SysfsLayout(
        "NVIDIA Jetson Nano Developer Kit",
        ("nvidia,p3449-0000-b00+p3448-0000-b00", "nvidia,jetson-nano", "nvidia,tegra210"),
        (
            EmulatedZone("AO-therm"),
            EmulatedZone("CPU-therm", (("critical", 102), ("passive", 97)), offset_celsius=-1),
            EmulatedZone("GPU-therm", (("critical", 102.5), ("passive", 97.5)), offset_celsius=-2),
            EmulatedZone("PLL-therm", offset_celsius=-3),
            EmulatedZone("PMIC-Die", constant_celsius=100),
            EmulatedZone("thermal-fan-est", (("active", 51), ("active", 61)), offset_celsius=-1.5),
        ),
    ),
    "orin": SysfsLayout(
        "NVIDIA Jetson Orin Nano Developer Kit",
        ("nvidia,p3768-0000+p3767-0005", "nvidia,p3767-0005", "nvidia,tegra234"),
        (
            EmulatedZone("cpu-thermal", _ORIN_TRIPS, offset_celsius=-0.5),
            EmulatedZone("gpu-thermal", _ORIN_TRIPS, is_asleep=True),
            EmulatedZone("cv0-thermal", _ORIN_TRIPS, is_asleep=True),
            EmulatedZone("cv1-thermal", _ORIN_TRIPS, is_asleep=True),
            # JetPack 5 reports a sleeping zone as -256 °C.
            EmulatedZone("cv2-thermal", _ORIN_TRIPS, constant_celsius=-256),
            *(
                EmulatedZone(f"soc{index}-thermal", _ORIN_TRIPS, offset_celsius=-2)
                for index in range(3)
            ),
            EmulatedZone("tj-thermal", (("active", 35), ("active", 74), ("critical", 104.5))),
        ),
        {"class/hwmon/hwmon0/name": "pwmfan", "class/hwmon/hwmon1/name": "ina3221"},
    ),
}


def write_files(root, files):
    """Write each file atomically, so that a running daemon never reads a partial one."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_name(".temporary")
        temporary_path.write_text(f"{content}\n")
        temporary_path.replace(path)


def build_zone_files(index, zone, celsius):
    directory = f"class/thermal/thermal_zone{index}"
    files = {f"{directory}/type": zone.name, f"{directory}/temp": round(celsius * 1000)}
    for trip_index, (trip_type, trip_celsius) in enumerate(zone.trip_points):
        files[f"{directory}/trip_point_{trip_index}_type"] = trip_type
        files[f"{directory}/trip_point_{trip_index}_temp"] = round(trip_celsius * 1000)
    return files


@dataclass(frozen=True)
class EmulatedBoard:
    """An emulated sysfs tree whose sensor values can be changed."""

    root: Path
    layout: SysfsLayout

    def get_sensor_path(self, index):
        return self.root / f"class/thermal/thermal_zone{index}/temp"

    def set_temperature(self, celsius):
        """Set the hottest real zone to `celsius`, and the others a little lower."""
        for index, zone in enumerate(self.layout.zones):
            if zone.constant_celsius is None and not zone.is_asleep:
                millidegrees = round((celsius + zone.offset_celsius) * 1000)
                write_files(self.root, {self.get_sensor_path(index): millidegrees})

    def set_flags(self, flags):
        """Set a Pi's firmware flags, in the bits of `vcgencmd get_throttled`."""
        files = {THROTTLED_FILE: f"{flags:x}", ALARM_FILE: flags & 1}
        write_files(self.root, {name: files[name] for name in files if name in self.layout.files})

    def set_serial(self, serial):
        (self.root / "firmware/devicetree/base/serial-number").write_text(f"{serial}\0")


def write_emulated_board(root, kind, celsius=45.0, serial=SERIAL):
    """Write the sysfs tree of a "pi4", "pi5", "nano" or "orin" into `root`."""
    layout = SYSFS_LAYOUTS[kind]
    board = EmulatedBoard(Path(root), layout)
    device_tree = board.root / "firmware/devicetree/base"
    device_tree.mkdir(parents=True, exist_ok=True)
    (device_tree / "model").write_text(f"{layout.model}\0")
    (device_tree / "compatible").write_text("".join(f"{name}\0" for name in layout.compatible))
    write_files(board.root, layout.files)
    for index, zone in enumerate(layout.zones):
        write_files(board.root, build_zone_files(index, zone, zone.constant_celsius or celsius))
        if zone.is_asleep:
            # A named pipe reads as empty, or fails with EAGAIN while a writer holds it open.
            board.get_sensor_path(index).unlink()
            os.mkfifo(board.get_sensor_path(index))
    board.set_temperature(celsius)
    board.set_serial(serial)
    return board
