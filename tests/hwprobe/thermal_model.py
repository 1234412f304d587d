"""An emulated board's temperature, for a test on virtual time or a benchmark on real time.

model = ThermalModel(THERMAL_PROFILES["pi4 bare"])
model.advance_time(seconds, load)  # load: the fraction of all cores in use
board.set_temperature(model.read_sensor())
"""

import math
import random
from dataclasses import dataclass


@dataclass(frozen=True)
class ThermalProfile:
    """Two first-order lags in series: the die's, and that of the board and its heat sink.

    The figures are plausible estimates, not measurements.
    """

    kind: str  # a key of SYSFS_LAYOUTS
    throttle_celsius: float
    idle_celsius: float  # °C without load, including the ambient temperature
    die_rise_celsius: float  # at full load
    die_seconds: float
    sink_rise_celsius: float  # at full load
    sink_seconds: float
    noise_celsius: float = 0.4  # standard deviation
    resolution_celsius: float = 0.5

    def compute_max_constant_duty_cycle(self, seconds=math.inf, other_load=0.0):
        """Return the highest duty cycle that avoids throttling for `seconds`, from idle."""
        rise_celsius = self.die_rise_celsius * -math.expm1(-seconds / self.die_seconds)
        rise_celsius += self.sink_rise_celsius * -math.expm1(-seconds / self.sink_seconds)
        load = (self.throttle_celsius - self.idle_celsius) / rise_celsius
        return min(1.0, (load - other_load) / (1 - other_load))


THERMAL_PROFILES = {
    "pi4 bare": ThermalProfile("pi4", 80, 50, 8, 2, 32, 90),
    "pi4 in a case": ThermalProfile("pi4", 80, 58, 8, 2, 34, 240),
    "pi4 in the sun": ThermalProfile("pi4", 80, 66, 8, 2, 34, 240),
    "pi4 noisy sensor": ThermalProfile(
        "pi4", 80, 50, 8, 2, 32, 90, noise_celsius=0.8, resolution_celsius=1
    ),
    "pi5 bare": ThermalProfile("pi5", 80, 55, 14, 1, 46, 60, resolution_celsius=0.55),
    "pi5 heat sink": ThermalProfile("pi5", 80, 46, 12, 1, 34, 300, resolution_celsius=0.55),
    "pi5 fan": ThermalProfile("pi5", 80, 40, 12, 1, 12, 40, resolution_celsius=0.55),
    "small and quick": ThermalProfile("pi4", 80, 45, 10, 1, 50, 15),
    "nano enclosed": ThermalProfile("nano", 97, 55, 7, 3, 55, 400, noise_celsius=0.25),
    "orin fanless": ThermalProfile(
        "orin", 99, 68, 6, 2, 50, 500, noise_celsius=0.1, resolution_celsius=0.03
    ),
}


class ThermalModel:
    """The temperature of a board with a given `ThermalProfile`, as its load varies."""

    def __init__(self, profile, seed=0):
        self.profile = profile
        self.ambient_shift_celsius = 0.0  # it reaches the die through the heat sink
        self._die_celsius = 0.0
        self._sink_celsius = 0.0
        self._random = random.Random(seed)

    @property
    def temperature_celsius(self):
        """The true temperature of the die."""
        return self.profile.idle_celsius + self._die_celsius + self._sink_celsius

    def advance_time(self, seconds, load):
        """Apply a constant `load` for `seconds`. The result is exact for any step size."""
        profile = self.profile
        die_target_celsius = profile.die_rise_celsius * load
        sink_target_celsius = profile.sink_rise_celsius * load + self.ambient_shift_celsius
        die_decay = math.exp(-seconds / profile.die_seconds)
        sink_decay = math.exp(-seconds / profile.sink_seconds)
        self._die_celsius = (
            die_target_celsius + (self._die_celsius - die_target_celsius) * die_decay
        )
        self._sink_celsius = (
            sink_target_celsius + (self._sink_celsius - sink_target_celsius) * sink_decay
        )

    def read_sensor(self):
        """Return the temperature with the sensor's noise and quantisation."""
        noisy_celsius = self._random.gauss(self.temperature_celsius, self.profile.noise_celsius)
        return (
            round(noisy_celsius / self.profile.resolution_celsius) * self.profile.resolution_celsius
        )
