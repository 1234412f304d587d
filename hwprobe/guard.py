"""The guard's policy: what a node may do, given a sensor reading and its usage. It does no I/O."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from pydantic import Field

from opl.hwprobe.board import SensorReading
from opl.hwprobe.settings import MEGABYTE, SECONDS_PER_DAY, HardwareSettings, QuietHours
from opl.hwprobe.thermal import DutyCycleController, ThermalState, ThermalTracker
from opl.protocol.base_models import FrozenModel

REDUCED_DUTY_CYCLE = 0.5  # of the CPU share, while the board is throttling or under-voltage
MEMORY_RESERVE_FRACTION = 0.1  # of total memory, within the next two bounds
MIN_MEMORY_RESERVE_BYTES = 64 * MEGABYTE
MAX_MEMORY_RESERVE_BYTES = 512 * MEGABYTE
STOP_RESERVE_FRACTION = 0.5  # of the reserve; with less available, an OOM kill is imminent
MIN_MEMORY_BUDGET_BYTES = 64 * MEGABYTE  # the least that a worker needs
MEMORY_HYSTERESIS_BYTES = 16 * MEGABYTE  # above the fluctuation of the daemon's own buffers
FALLBACK_MEMORY_BUDGET_BYTES = 256 * MEGABYTE  # if memory is unknown: half of the smallest board
BATTERY_HYSTERESIS_PERCENT = 5  # a gauge recovers a little once the load is removed
UNDER_VOLTAGE_HOLD_SECONDS = 60.0  # the flag itself clears as soon as the load drops

# How long a refused peer should wait before it retries.
SERIOUS_RETRY_SECONDS = 30.0
CRITICAL_RETRY_SECONDS = 120.0
MEMORY_RETRY_SECONDS = 15.0
BATTERY_RETRY_SECONDS = 600.0
MAX_RETRY_SECONDS = 3600.0  # the clock may be corrected, or the settings changed, before then

RefusalCause = Literal["hot", "memory", "power", "quiet", "budget"]


class DailyUsage(FrozenModel):
    """The usage that counts against the daily budgets. It is stored across restarts.

    A day is 24 hours of running time by the monotonic clock, because a board's wall clock may be
    wrong by years and may jump.
    """

    seconds_into_day: float = Field(default=0.0, ge=0, lt=SECONDS_PER_DAY)
    cpu_seconds: float = Field(default=0.0, ge=0)
    bytes_moved: int = Field(default=0, ge=0)

    @property
    def remaining_seconds(self) -> float:
        return SECONDS_PER_DAY - self.seconds_into_day

    def add_usage(
        self, elapsed_seconds: float, cpu_seconds: float, transferred_bytes: int
    ) -> "DailyUsage":
        """Return the usage with these increments added. A new day starts from zero."""
        day_count, seconds_into_day = divmod(
            self.seconds_into_day + elapsed_seconds, SECONDS_PER_DAY
        )
        base_usage = DailyUsage() if day_count else self
        return DailyUsage(
            seconds_into_day=seconds_into_day,
            cpu_seconds=base_usage.cpu_seconds + cpu_seconds,
            bytes_moved=base_usage.bytes_moved + transferred_bytes,
        )


@dataclass(frozen=True)
class ResourceUsage:
    """The worker's current memory, and two counters that are cumulative since the guard's start."""

    resident_bytes: int = 0
    cpu_seconds: float = 0.0
    transferred_bytes: int = 0


@dataclass(frozen=True)
class GuardDecision:
    """What the node may do until the next reading."""

    thermal_state: ThermalState
    accepting: bool
    duty_cycle: float  # the fraction of time that the worker may compute; 0 pauses it
    should_stop: bool  # whether to kill the worker immediately, and notify the peers
    memory_budget_bytes: int  # for all jobs, including the worker's resident memory
    cause: RefusalCause | None  # None exactly when `accepting`
    reason: str
    retry_after_seconds: float


@dataclass(frozen=True)
class _Restriction:
    """One reason to refuse invitations, and its effect on work in progress."""

    cause: RefusalCause
    reason: str
    retry_after_seconds: float
    duty_cycle: float = 0.0
    should_stop: bool = False


class ResourceGuard:
    """Turns readings into decisions. Store `daily_usage`, and pass it on after a restart."""

    def __init__(self, settings: HardwareSettings, daily_usage: DailyUsage | None = None) -> None:
        self.daily_usage = daily_usage or DailyUsage()
        self._settings = settings
        self._quiet_hours = QuietHours.from_text(settings.quiet_hours)
        self._thermal_tracker = ThermalTracker()
        self._duty_cycle_controller = DutyCycleController()
        self._last_evaluation_time: float | None = None
        self._last_usage = ResourceUsage()
        self._is_memory_low = False
        self._is_battery_low = False
        self._under_voltage_hold_seconds = 0.0

    def evaluate_reading(
        self, reading: SensorReading, usage: ResourceUsage, now: float, local_time: datetime
    ) -> GuardDecision:
        """Decide what the node may do. `now` is monotonic, and calls may come at any rate."""
        elapsed_seconds, busy_core_count = self._record_usage(usage, now)
        self._thermal_tracker.update_state(reading, elapsed_seconds)
        memory_budget_bytes = self._compute_memory_budget(reading, usage)
        restrictions = [
            *self._check_temperature(reading),
            *self._check_memory(reading, memory_budget_bytes),
            *self._check_voltage(reading, elapsed_seconds),
            *self._check_battery(reading),
            *self._check_quiet_hours(local_time),
            *self._check_daily_budgets(),
        ]
        duty_cycle_limit = min(
            (restriction.duty_cycle for restriction in restrictions), default=1.0
        )
        duty_cycle = self._duty_cycle_controller.update_duty_cycle(
            headroom_celsius=self._thermal_tracker.effective_headroom_celsius,
            max_duty_cycle=self._settings.cpu_share * duty_cycle_limit,
            load=busy_core_count / reading.core_count,
            elapsed_seconds=elapsed_seconds,
        )
        strictest = min(
            restrictions,
            key=lambda restriction: (not restriction.should_stop, restriction.duty_cycle),
            default=None,
        )
        retry_after_seconds = max(
            (restriction.retry_after_seconds for restriction in restrictions), default=0.0
        )
        return GuardDecision(
            thermal_state=self._thermal_tracker.state,
            accepting=not restrictions,
            duty_cycle=duty_cycle,
            should_stop=any(restriction.should_stop for restriction in restrictions),
            memory_budget_bytes=memory_budget_bytes,
            cause=strictest.cause if strictest else None,
            reason=strictest.reason if strictest else "",
            retry_after_seconds=min(retry_after_seconds, MAX_RETRY_SECONDS),
        )

    def _record_usage(self, usage: ResourceUsage, now: float) -> tuple[float, float]:
        """Add the usage since the last call. Return the elapsed seconds and the mean busy cores."""
        elapsed_seconds = 0.0
        if self._last_evaluation_time is not None:
            elapsed_seconds = max(0.0, now - self._last_evaluation_time)
        cpu_seconds = max(0.0, usage.cpu_seconds - self._last_usage.cpu_seconds)
        transferred_bytes = max(0, usage.transferred_bytes - self._last_usage.transferred_bytes)
        self.daily_usage = self.daily_usage.add_usage(
            elapsed_seconds, cpu_seconds, transferred_bytes
        )
        self._last_evaluation_time = now
        self._last_usage = usage
        busy_core_count = cpu_seconds / elapsed_seconds if elapsed_seconds else 0.0
        return elapsed_seconds, busy_core_count

    def _compute_memory_reserve(self, reading: SensorReading) -> int:
        if self._settings.memory_reserve_megabytes:
            return self._settings.memory_reserve_megabytes * MEGABYTE
        reserve_bytes = int(MEMORY_RESERVE_FRACTION * (reading.memory_total_bytes or 0))
        return max(MIN_MEMORY_RESERVE_BYTES, min(reserve_bytes, MAX_MEMORY_RESERVE_BYTES))

    def _compute_memory_budget(self, reading: SensorReading, usage: ResourceUsage) -> int:
        if reading.memory_available_bytes is None:
            return FALLBACK_MEMORY_BUDGET_BYTES
        usable_bytes = reading.memory_available_bytes + usage.resident_bytes
        if reading.memory_total_bytes:
            # Mapped files are both resident and reclaimable, so the sum can exceed the total.
            usable_bytes = min(usable_bytes, reading.memory_total_bytes)
        return max(0, usable_bytes - self._compute_memory_reserve(reading))

    def _check_temperature(self, reading: SensorReading) -> Iterator[_Restriction]:
        celsius = reading.temperature_celsius
        suffix = "" if celsius is None else f" ({celsius:.0f} °C)"
        if self._thermal_tracker.state == "critical":
            reason = f"the board is too hot{suffix}"
            yield _Restriction("hot", reason, CRITICAL_RETRY_SECONDS, should_stop=True)
        elif self._thermal_tracker.state == "serious":
            reason = f"the board is hot{suffix}"
            yield _Restriction("hot", reason, SERIOUS_RETRY_SECONDS, REDUCED_DUTY_CYCLE)

    def _check_memory(self, reading: SensorReading, budget_bytes: int) -> Iterator[_Restriction]:
        available_bytes = reading.memory_available_bytes
        if available_bytes is None:
            return
        reserve_bytes = self._compute_memory_reserve(reading)
        margin_bytes = MEMORY_HYSTERESIS_BYTES if self._is_memory_low else 0
        is_budget_too_small = budget_bytes < MIN_MEMORY_BUDGET_BYTES + margin_bytes
        self._is_memory_low = is_budget_too_small or available_bytes < reserve_bytes + margin_bytes
        suffix = f" ({available_bytes // MEGABYTE} MB free)"
        if available_bytes < STOP_RESERVE_FRACTION * reserve_bytes:
            reason = f"memory is running out{suffix}"
            yield _Restriction("memory", reason, MEMORY_RETRY_SECONDS, should_stop=True)
        elif self._is_memory_low:
            # If the worker itself fills the memory, only finishing its jobs will free any.
            duty_cycle = 0.0 if is_budget_too_small else 1.0
            reason = f"memory is short{suffix}"
            yield _Restriction("memory", reason, MEMORY_RETRY_SECONDS, duty_cycle)

    def _check_voltage(
        self, reading: SensorReading, elapsed_seconds: float
    ) -> Iterator[_Restriction]:
        if reading.under_voltage:
            self._under_voltage_hold_seconds = UNDER_VOLTAGE_HOLD_SECONDS
        else:
            self._under_voltage_hold_seconds -= elapsed_seconds
        if self._under_voltage_hold_seconds > 0:
            reason = "the power supply's voltage is too low"
            yield _Restriction(
                "power", reason, self._under_voltage_hold_seconds, REDUCED_DUTY_CYCLE
            )

    def _check_battery(self, reading: SensorReading) -> Iterator[_Restriction]:
        battery = reading.battery
        min_percent = self._settings.battery_floor
        if self._is_battery_low:
            min_percent += BATTERY_HYSTERESIS_PERCENT
        self._is_battery_low = False
        if battery and battery.discharging and battery.percent < min_percent:
            self._is_battery_low = True
            reason = f"the battery is low ({battery.percent:.0f}%)"
            yield _Restriction("power", reason, BATTERY_RETRY_SECONDS)

    def _check_quiet_hours(self, local_time: datetime) -> Iterator[_Restriction]:
        if remaining_seconds := self._quiet_hours.compute_remaining_seconds(local_time):
            reason = f"these are quiet hours ({self._settings.quiet_hours})"
            yield _Restriction("quiet", reason, remaining_seconds)

    def _check_daily_budgets(self) -> Iterator[_Restriction]:
        usage = self.daily_usage
        for used_amount, budget, unit in (
            (usage.cpu_seconds / 60, self._settings.daily_cpu_minutes, "CPU minutes"),
            (usage.bytes_moved / MEGABYTE, self._settings.daily_megabytes, "MB"),
        ):
            if used_amount >= budget:
                reason = f"today's budget of {budget:g} {unit} is spent"
                yield _Restriction("budget", reason, usage.remaining_seconds)
