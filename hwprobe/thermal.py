"""Thermal control: the thermal state, and the duty cycle that keeps a board from throttling.

Headroom is the number of °C by which the temperature is below the throttle point.
"""

import math
from typing import Literal

from opl.hwprobe.board import SensorReading

ThermalState = Literal["nominal", "fair", "serious", "critical"]

TARGET_HEADROOM_CELSIUS = 1.5  # each additional degree costs 3 to 5% of the throughput
# From full duty cycle to zero. In a narrower band, the die's fast response causes oscillation.
PROPORTIONAL_BAND_CELSIUS = 10.5
MIN_DUTY_CYCLE = 0.02  # above zero, so that sessions can finish
RISE_INTEGRAL_SECONDS = 40.0  # below the target: long, because the heat sink warms slowly
FALL_INTEGRAL_SECONDS = 6.0  # above the target: short, as overshoot costs more than undershoot
# The nodes of one board see the same error, so only this decay makes their integrals converge.
# Without it, the first to work would keep the whole thermal capacity.
INTEGRAL_DECAY_SECONDS = 600.0
MAX_STEP_SECONDS = 2.0  # a late reading says little about the interval before it
LOAD_AVERAGE_SECONDS = 10.0  # spans many time slices and network waits
MAX_DUTY_CYCLE_PER_LOAD = 1.4  # a computing worker keeps at least about 70% of the cores busy

# The headroom at which each state is entered and exited. "fair" begins where the controller starts
# to reduce the duty cycle. "serious" begins beyond the controller's target, so that a regulated
# board keeps accepting. "critical" begins at the board's own critical temperature.
FAIR_ENTRY_HEADROOM_CELSIUS = TARGET_HEADROOM_CELSIUS + PROPORTIONAL_BAND_CELSIUS
FAIR_EXIT_HEADROOM_CELSIUS = FAIR_ENTRY_HEADROOM_CELSIUS + 3
SERIOUS_ENTRY_HEADROOM_CELSIUS = 0.0
SERIOUS_EXIT_HEADROOM_CELSIUS = 2.0
CRITICAL_EXIT_HEADROOM_CELSIUS = 0.5

SMOOTHING_SECONDS = 1.5  # a Pi's sensor jitters by a degree, in steps of half a degree
NOISE_CELSIUS = 2.0  # a larger change is not noise, and is not smoothed
MAX_STALE_READING_SECONDS = 30.0  # how long the last temperature is used while a sensor fails


class ThermalTracker:
    """Derives the smoothed headroom and the thermal state, with hysteresis, from readings."""

    def __init__(self) -> None:
        self.state: ThermalState = "nominal"
        self._headroom_celsius = math.inf
        self._stale_seconds = 0.0

    @property
    def effective_headroom_celsius(self) -> float:
        """The headroom, reduced while "serious" so that the controller cools enough to exit it."""
        if self.state == "serious":
            return self._headroom_celsius - SERIOUS_EXIT_HEADROOM_CELSIUS
        return self._headroom_celsius

    def update_state(self, reading: SensorReading, elapsed_seconds: float) -> None:
        """Update `state` with `reading`, taken `elapsed_seconds` after the previous one."""
        is_overheated = False
        limits = reading.thermal_limits
        if reading.temperature_celsius is not None and limits:
            self._stale_seconds = 0.0
            measured_celsius = limits.throttle_celsius - reading.temperature_celsius
            self._smooth_headroom(measured_celsius, elapsed_seconds)
            is_overheated = reading.temperature_celsius >= limits.critical_celsius
        else:
            self._stale_seconds += elapsed_seconds
            if self._stale_seconds >= MAX_STALE_READING_SECONDS:
                self._headroom_celsius = math.inf
        # The firmware also throttles for low voltage, which does not indicate heat.
        is_throttled_by_heat = bool(reading.throttled) and not reading.under_voltage
        self.state = self._compute_next_state(is_overheated, is_throttled_by_heat)

    def _smooth_headroom(self, measured_celsius: float, elapsed_seconds: float) -> None:
        if math.isinf(self._headroom_celsius):
            self._headroom_celsius = measured_celsius
            return
        decay = math.exp(-elapsed_seconds / SMOOTHING_SECONDS)
        lag_celsius = (self._headroom_celsius - measured_celsius) * decay
        lag_celsius = max(-NOISE_CELSIUS, min(lag_celsius, NOISE_CELSIUS))
        self._headroom_celsius = measured_celsius + lag_celsius

    def _compute_next_state(self, is_overheated: bool, is_throttled: bool) -> ThermalState:
        if is_overheated:
            return "critical"
        if self.state == "critical" and self._headroom_celsius < CRITICAL_EXIT_HEADROOM_CELSIUS:
            return "critical"

        serious_threshold_celsius = SERIOUS_ENTRY_HEADROOM_CELSIUS
        if self.state in ("serious", "critical"):
            serious_threshold_celsius = SERIOUS_EXIT_HEADROOM_CELSIUS
        if is_throttled or self._headroom_celsius <= serious_threshold_celsius:
            return "serious"

        fair_threshold_celsius = FAIR_ENTRY_HEADROOM_CELSIUS
        if self.state != "nominal":
            fair_threshold_celsius = FAIR_EXIT_HEADROOM_CELSIUS
        return "fair" if self._headroom_celsius <= fair_threshold_celsius else "nominal"


class DutyCycleController:
    """A proportional-integral controller that holds the headroom at TARGET_HEADROOM_CELSIUS.

    The proportional term alone is safe on any board, since it reaches zero at the target. The
    integral term converges to the duty cycle that the board sustains. It is bounded by the
    worker's measured load. Otherwise it would wind up on a board that is warm from light work,
    and the temperature would overshoot when heavy work began.
    """

    def __init__(self) -> None:
        self._integral = 0.0
        self._average_load = 0.0

    def update_duty_cycle(
        self, headroom_celsius: float, max_duty_cycle: float, load: float, elapsed_seconds: float
    ) -> float:
        """Return the next duty cycle, which is at most `max_duty_cycle`.

        `headroom_celsius` is infinite when unknown. `load` is the fraction of all cores that the
        worker used over the last `elapsed_seconds`.
        """
        decay = math.exp(-elapsed_seconds / LOAD_AVERAGE_SECONDS)
        self._average_load = load + (self._average_load - load) * decay

        error = min((headroom_celsius - TARGET_HEADROOM_CELSIUS) / PROPORTIONAL_BAND_CELSIUS, 1.0)
        integral_seconds = RISE_INTEGRAL_SECONDS if error > 0 else FALL_INTEGRAL_SECONDS
        gain = min(elapsed_seconds, MAX_STEP_SECONDS) / integral_seconds
        max_integral = min(
            max_duty_cycle - max(error, 0.0), MAX_DUTY_CYCLE_PER_LOAD * self._average_load
        )
        self._integral *= math.exp(-elapsed_seconds / INTEGRAL_DECAY_SECONDS)
        self._integral = max(0.0, min(self._integral + error * gain, max_integral))
        return min(max(self._integral + error, MIN_DUTY_CYCLE), max_duty_cycle)
