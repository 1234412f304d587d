"""Forecasting a client's cost for a round from its recent rounds in the same thermal state."""

from collections import deque
from dataclasses import dataclass, replace
from itertools import combinations
from statistics import median, median_low

from opl.hwprobe.thermal import ThermalState

# Compute time relative to "nominal". Used only until a client has been measured in that state.
_THERMAL_SLOWDOWN: dict[ThermalState, float] = {
    "nominal": 1.0,
    "fair": 1.25,
    "serious": 2.0,
    "critical": 4.0,
}
_DEFAULT_WATTS = 6.0  # a Pi 4 under load; for a board without a power monitor
_MIN_WATTS = 0.001  # energy budgets are divided by the power, whatever a client reports
_HISTORY_LENGTH = 8  # measurements in each thermal state
_RECENT_ROUND_COUNT = 3  # their median ignores one outlier, and follows a change after two rounds
_MIN_STEP_RATIO = 1.5  # two rounds with closer step counts cannot determine the fixed time
_MAX_FIXED_FRACTION = 0.9  # of the shortest round
_MAX_MARGIN = 1.5
_TIMEOUT_FACTOR = 1.5  # a round that timed out is assumed to need this multiple of its time


@dataclass(frozen=True)
class RoundMeasurement:
    """The measured cost of one round for one client."""

    steps: int
    full_steps: int  # of a round that is not shortened
    sample_count: int
    compute_seconds: float
    thermal: ThermalState = "nominal"
    download_seconds: float = 0.0  # transfer time that overlaps with other clients' transfers
    upload_seconds: float = 0.0  # transfer time that is sequential with theirs
    memory_bytes: int = 0
    joules: float | None = None


@dataclass(frozen=True)
class CostForecast:
    """A client's predicted cost. The compute time is linear in the step count."""

    full_steps: int
    sample_count: int
    fixed_seconds: float
    step_seconds: float
    download_seconds: float = 0.0
    upload_seconds: float = 0.0
    memory_bytes: int = 0
    watts: float = _DEFAULT_WATTS
    margin: float = 1.0  # the factor by which recent rounds exceeded their forecasts

    def predict_seconds(self, steps: int) -> float:
        """Return the compute time for `steps`, without transfers."""
        return self.fixed_seconds + self.step_seconds * steps

    def predict_joules(self, steps: int) -> float:
        return self.watts * self.predict_seconds(steps)

    def compute_max_steps(self, seconds: float, joules: float) -> int:
        """Return the largest step count within both budgets, up to `full_steps`."""
        available_seconds = min(seconds, joules / self.watts) - self.fixed_seconds
        return int(max(0, min(self.full_steps, available_seconds / self.step_seconds + 1e-9)))

    def apply_margin(self) -> "CostForecast":
        """Return a forecast whose compute time includes `margin`."""
        return replace(
            self,
            fixed_seconds=self.margin * self.fixed_seconds,
            step_seconds=self.margin * self.step_seconds,
            margin=1.0,
        )


class ClientCostHistory:
    """The measurements of one client, for one model and batch size."""

    def __init__(self, first: RoundMeasurement) -> None:
        self._by_thermal_state = {first.thermal: deque([first], _HISTORY_LENGTH)}
        self._recent = deque([first], _RECENT_ROUND_COUNT)
        self._overrun_ratios = deque([1.0], _HISTORY_LENGTH)

    def record_measurement(self, measurement: RoundMeasurement) -> None:
        thermal = measurement.thermal
        expected_seconds = self.forecast_cost(thermal).predict_seconds(measurement.steps)
        self._overrun_ratios.append(measurement.compute_seconds / expected_seconds)
        history = self._by_thermal_state.setdefault(thermal, deque(maxlen=_HISTORY_LENGTH))
        history.append(measurement)
        self._recent.append(measurement)

    def record_timeout(self, steps: int, seconds: float, thermal: ThermalState) -> None:
        """Record that `steps` need over `seconds`, which replaces the history for `thermal`."""
        estimate = replace(
            self._recent[-1],
            steps=steps,
            compute_seconds=_TIMEOUT_FACTOR * seconds,
            thermal=thermal,
            joules=None,
        )
        self._by_thermal_state[thermal] = deque([estimate], _HISTORY_LENGTH)
        self._recent.append(estimate)

    def forecast_cost(self, thermal: ThermalState) -> CostForecast:
        """Forecast a round in `thermal`, scaled from the latest state if it is unmeasured."""
        recent = self._recent
        latest = recent[-1]
        measured_state = thermal if thermal in self._by_thermal_state else latest.thermal
        fixed_seconds, step_seconds = _fit_time_model(list(self._by_thermal_state[measured_state]))
        slowdown = _THERMAL_SLOWDOWN[thermal] / _THERMAL_SLOWDOWN[measured_state]
        measured_watts = [
            measurement.joules / measurement.compute_seconds
            for measurement in recent
            if measurement.joules and measurement.compute_seconds
        ]
        overrun_ratios = sorted(self._overrun_ratios)
        overrun_80th_percentile = overrun_ratios[len(overrun_ratios) * 4 // 5]
        return CostForecast(
            full_steps=latest.full_steps,
            sample_count=latest.sample_count,
            fixed_seconds=slowdown * fixed_seconds,
            step_seconds=slowdown * step_seconds,
            download_seconds=median_low(measurement.download_seconds for measurement in recent),
            upload_seconds=median_low(measurement.upload_seconds for measurement in recent),
            # The minimum, because the worker's peak also includes concurrent jobs.
            memory_bytes=min(measurement.memory_bytes for measurement in recent),
            watts=max(_MIN_WATTS, median(measured_watts or [_DEFAULT_WATTS])),
            margin=min(max(1.0, overrun_80th_percentile), _MAX_MARGIN),
        )


def _fit_time_model(measurements: list[RoundMeasurement]) -> tuple[float, float]:
    """Return the fixed and per-step seconds, by Theil-Sen regression, which tolerates outliers."""
    by_steps = sorted(measurements, key=lambda measurement: measurement.steps)
    slopes = [
        (longer.compute_seconds - shorter.compute_seconds) / (longer.steps - shorter.steps)
        for shorter, longer in combinations(by_steps, 2)
        if longer.steps >= _MIN_STEP_RATIO * shorter.steps
    ]
    fixed_seconds = 0.0
    if slopes:
        slope = median(slopes)
        intercept = median(
            measurement.compute_seconds - slope * measurement.steps for measurement in measurements
        )
        shortest_seconds = min(measurement.compute_seconds for measurement in measurements)
        fixed_seconds = max(0.0, min(intercept, _MAX_FIXED_FRACTION * shortest_seconds))
    step_seconds = median(
        (measurement.compute_seconds - fixed_seconds) / measurement.steps
        for measurement in measurements[-_RECENT_ROUND_COUNT:]
    )
    return fixed_seconds, max(1e-9, step_seconds)
