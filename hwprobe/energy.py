"""Measurement of the whole board's energy use, with a power monitor of the kernel's hwmon class."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from opl.hwprobe.sysfs import find_paths, read_int, read_text

_SAMPLE_INTERVAL_SECONDS = 0.1  # each reading is a transfer on a slow bus
# These report microwatts. Other hwmon devices with `power1_input` measure a single component.
_SINGLE_RAIL_MONITORS = ("ina219", "ina220", "ina226", "ina230", "ina231", "ina238", "ina260")
# The rails of a Jetson's INA3221 that add up to the module. Its other rails are parts of these.
_JETSON_RAIL_GROUPS = (("VDD_IN",), ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"))

PowerRail = tuple[Path, ...]  # attributes whose product is the power in microwatts


def find_power_rails(sysfs_root: Path) -> list[PowerRail]:
    """Return the rails whose sum is the board's power, or no rails if it has no monitor."""
    devices = find_paths(sysfs_root / "class/hwmon", "hwmon*")
    rails_by_label = {}
    for device in devices:
        for channel in (1, 2, 3):
            label_path = device / f"in{channel}_label"
            if label_path.exists():
                rail = (device / f"in{channel}_input", device / f"curr{channel}_input")
                rails_by_label[read_text(label_path)] = rail
    for labels in _JETSON_RAIL_GROUPS:
        if rails_by_label.keys() >= set(labels):
            return [rails_by_label[label] for label in labels]
    for device in devices:
        if read_text(device / "name") in _SINGLE_RAIL_MONITORS:
            return [(device / "power1_input",)]
    return []


@dataclass(frozen=True)
class _PowerSample:
    timestamp: float
    watts: float
    total_joules: float  # up to `timestamp`


class EnergyMeter:
    """A context manager that integrates the board's power in a background thread."""

    def __init__(self, sysfs_root: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._sysfs_root = sysfs_root
        self._clock = clock
        self._stop_event = threading.Event()
        self._last_sample: _PowerSample | None = None

    def __enter__(self) -> "EnergyMeter":
        threading.Thread(target=self._sample_until_stopped, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()

    @property
    def joules(self) -> float | None:
        """The energy since the first successful reading, or None if there has been none."""
        sample = self._last_sample
        if sample is None:
            return None
        return sample.total_joules + sample.watts * (self._clock() - sample.timestamp)

    def sample_power(self, rails: list[PowerRail]) -> None:
        """Read the power of `rails`. If an attribute fails, keep the previous reading."""
        microwatts = 0
        for rail in rails:
            factors = [value for value in map(read_int, rail) if value is not None]
            if len(factors) < len(rail):
                return
            microwatts += math.prod(factors)
        self._last_sample = _PowerSample(
            total_joules=self.joules or 0.0, timestamp=self._clock(), watts=microwatts / 1e6
        )

    def _sample_until_stopped(self) -> None:
        rails = find_power_rails(self._sysfs_root)
        while rails and not self._stop_event.is_set():
            self.sample_power(rails)
            self._stop_event.wait(_SAMPLE_INTERVAL_SECONDS)
