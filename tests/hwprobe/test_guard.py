"""The guard's decisions for given sequences of readings."""

import random
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import pairwise

import pytest

from opl.hwprobe.board import BatteryState, SensorReading, ThermalLimits
from opl.hwprobe.guard import DailyUsage, ResourceGuard, ResourceUsage
from opl.hwprobe.settings import MEGABYTE, HardwareSettings

MB = MEGABYTE
HOUR_SECONDS = 3600
NOON = datetime(2026, 6, 1, 12)
HEALTHY_READING = SensorReading(
    temperature_celsius=45,
    thermal_limits=ThermalLimits(80, 85),
    throttled=False,
    under_voltage=False,
    memory_total_bytes=4096 * MB,
    memory_available_bytes=3000 * MB,
)


class GuardHarness:
    """A guard on a healthy Pi, with a manual clock."""

    def __init__(self, daily_usage=None, **settings):
        self.guard = ResourceGuard(HardwareSettings(**settings), daily_usage)
        self.now = 1000.0

    def evaluate_reading(self, elapsed_seconds=5.0, usage=None, local_time=NOON, **changes):
        self.now += elapsed_seconds
        reading = replace(HEALTHY_READING, **changes)
        return self.guard.evaluate_reading(reading, usage or ResourceUsage(), self.now, local_time)

    def evaluate_in_512_mb(self, available_mb, resident_mb=0):
        return self.evaluate_reading(
            usage=ResourceUsage(resident_mb * MB),
            memory_total_bytes=512 * MB,
            memory_available_bytes=available_mb * MB,
        )


@pytest.mark.parametrize("reading", [HEALTHY_READING, SensorReading()])
def test_healthy_or_sensorless_board_is_unrestricted(reading):
    decision = ResourceGuard(HardwareSettings()).evaluate_reading(reading, ResourceUsage(), 0, NOON)
    assert (decision.thermal_state, decision.accepting, decision.duty_cycle) == ("nominal", True, 1)
    assert decision.memory_budget_bytes >= 256 * MB


def test_each_thermal_state_restricts_work_further():
    harness = GuardHarness()
    fair, serious, critical = (
        harness.evaluate_reading(temperature_celsius=celsius) for celsius in (74, 82, 85)
    )
    assert (fair.thermal_state, fair.accepting) == ("fair", True)
    assert (serious.thermal_state, serious.cause, serious.should_stop) == ("serious", "hot", False)
    assert (critical.thermal_state, critical.cause) == ("critical", "hot")
    assert critical.should_stop is True
    assert 1 > fair.duty_cycle > serious.duty_cycle > critical.duty_cycle == 0
    assert "85 °C" in critical.reason


def test_one_reading_is_enough_for_critical_state():
    harness = GuardHarness()
    harness.evaluate_reading()
    assert harness.evaluate_reading(elapsed_seconds=0.01, temperature_celsius=85).should_stop


def test_thermal_states_have_hysteresis():
    harness = GuardHarness()
    transitions = [
        *[(67, "nominal"), (69, "fair"), (79, "fair"), (81, "serious"), (84, "serious")],
        *[(86, "critical"), (81, "critical"), (79, "serious"), (77, "fair"), (66, "fair")],
        (64, "nominal"),
    ]
    for celsius, expected_state in transitions:
        assert (
            harness.evaluate_reading(temperature_celsius=celsius).thermal_state == expected_state
        ), celsius


def test_thresholds_follow_the_board_limits():
    orin_limits = ThermalLimits(99, 102)
    states = [
        GuardHarness()
        .evaluate_reading(temperature_celsius=celsius, thermal_limits=orin_limits)
        .thermal_state
        for celsius in (85, 90, 100, 102)
    ]
    assert states == ["nominal", "fair", "serious", "critical"]


@pytest.mark.parametrize("threshold_celsius", [68, 80, 85])
def test_noise_at_threshold_does_not_flap(threshold_celsius):
    rng = random.Random(threshold_celsius)
    harness = GuardHarness()
    states = [
        harness.evaluate_reading(
            elapsed_seconds=0.5, temperature_celsius=threshold_celsius + rng.uniform(-1, 1)
        ).thermal_state
        for _ in range(400)
    ]
    assert sum(previous != current for previous, current in pairwise(states)) <= 1


def test_last_temperature_is_used_briefly_after_sensor_failure():
    harness = GuardHarness()
    harness.evaluate_reading(temperature_celsius=90)
    assert harness.evaluate_reading(temperature_celsius=None, thermal_limits=None).should_stop
    assert harness.evaluate_reading(
        elapsed_seconds=60, temperature_celsius=None, thermal_limits=None
    ).accepting


def test_firmware_throttle_flag_gives_serious_state():
    decision = GuardHarness().evaluate_reading(temperature_celsius=60, throttled=True)
    assert (decision.thermal_state, decision.cause, decision.duty_cycle) == ("serious", "hot", 0.5)


def test_under_voltage_reduces_duty_cycle_for_a_minute_without_thermal_state():
    harness = GuardHarness()
    decision = harness.evaluate_reading(throttled=True, under_voltage=True)
    assert (decision.thermal_state, decision.cause, decision.duty_cycle) == (
        "nominal",
        "power",
        0.5,
    )
    assert harness.evaluate_reading(elapsed_seconds=50).retry_after_seconds == 10
    assert harness.evaluate_reading(elapsed_seconds=10).accepting


def test_cpu_share_caps_the_duty_cycle():
    assert GuardHarness(cpu_share=0.3).evaluate_reading().duty_cycle == 0.3


def test_memory_budget_is_independent_of_worker_resident_size():
    for resident_mb in (0, 100, 300):
        decision = GuardHarness().evaluate_in_512_mb(432 - resident_mb, resident_mb)
        assert (decision.accepting, decision.memory_budget_bytes) == (True, 368 * MB)


def test_worker_that_fills_memory_runs_until_half_the_reserve_is_left():
    harness = GuardHarness()
    decision = harness.evaluate_in_512_mb(50, resident_mb=382)
    assert (decision.cause, decision.duty_cycle, decision.should_stop) == ("memory", 1, False)
    assert harness.evaluate_in_512_mb(30, resident_mb=402).should_stop
    assert harness.evaluate_in_512_mb(432).accepting


def test_memory_used_by_other_programs_pauses_work_with_hysteresis():
    harness = GuardHarness()
    decisions = [harness.evaluate_in_512_mb(available_mb) for available_mb in (135, 120, 135, 150)]
    assert [(decision.cause, decision.duty_cycle) for decision in decisions] == [
        (None, 1),
        ("memory", 0),
        ("memory", 0),
        (None, 1),
    ]


def test_memory_reserve_setting_reduces_the_budget():
    assert (
        GuardHarness(memory_reserve_megabytes=1000).evaluate_reading().memory_budget_bytes
        == 2000 * MB
    )


def test_low_battery_pauses_work_until_recharged_or_plugged_in():
    harness = GuardHarness(battery_floor=30)
    steps = [(31, True), (29, True), (32, True), (36, True), (10, True), (10, False)]
    duty_cycles = [
        harness.evaluate_reading(battery=BatteryState(*step)).duty_cycle for step in steps
    ]
    assert duty_cycles == [1, 0, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("hours", "hour_and_minute", "retry_after_seconds"),
    [
        ("22:00-07:00", (21, 59), 0),
        ("22:00-07:00", (22, 0), HOUR_SECONDS),
        ("22:00-07:00", (6, 50), 600),
        ("22:00-07:00", (7, 0), 0),
        ("9:00 - 17:30", (17, 29), 60),
        ("9:00 - 17:30", (3, 0), 0),
    ],
)
def test_quiet_hours_pause_work_until_their_end(hours, hour_and_minute, retry_after_seconds):
    decision = GuardHarness(quiet_hours=hours).evaluate_reading(
        local_time=datetime(2026, 6, 1, *hour_and_minute)
    )
    assert decision.retry_after_seconds == retry_after_seconds
    assert (decision.cause, decision.duty_cycle) == (
        ("quiet", 0) if retry_after_seconds else (None, 1)
    )


@pytest.mark.parametrize(
    "usage", [ResourceUsage(cpu_seconds=600), ResourceUsage(transferred_bytes=100 * MB)]
)
def test_daily_budget_resets_by_the_monotonic_clock(usage):
    harness = GuardHarness(daily_cpu_minutes=10, daily_megabytes=100)
    assert harness.evaluate_reading().accepting
    for days in (0, 1, -20_000, 400):
        decision = harness.evaluate_reading(
            elapsed_seconds=HOUR_SECONDS, usage=usage, local_time=NOON + timedelta(days)
        )
        assert (decision.cause, decision.duty_cycle) == ("budget", 0)
    assert (
        harness.evaluate_reading(
            elapsed_seconds=20 * HOUR_SECONDS - 90, usage=usage
        ).retry_after_seconds
        == 90
    )
    assert harness.evaluate_reading(elapsed_seconds=90, usage=usage).accepting


def test_daily_usage_survives_restart():
    before_restart = GuardHarness(daily_cpu_minutes=10)
    before_restart.evaluate_reading()
    before_restart.evaluate_reading(
        elapsed_seconds=23 * HOUR_SECONDS, usage=ResourceUsage(cpu_seconds=400)
    )
    usage_json = before_restart.guard.daily_usage.model_dump_json()
    after_restart = GuardHarness(DailyUsage.model_validate_json(usage_json), daily_cpu_minutes=10)
    after_restart.now = 0  # the monotonic clock starts again at boot
    assert after_restart.evaluate_reading(usage=ResourceUsage(cpu_seconds=100)).accepting
    assert after_restart.evaluate_reading(usage=ResourceUsage(cpu_seconds=200)).cause == "budget"
    assert after_restart.evaluate_reading(
        elapsed_seconds=HOUR_SECONDS, usage=ResourceUsage(cpu_seconds=200)
    ).accepting


def test_decision_has_strictest_cause_and_longest_retry_delay():
    decision = GuardHarness().evaluate_reading(
        temperature_celsius=82, memory_available_bytes=MB, battery=BatteryState(5, True)
    )
    assert (decision.cause, decision.retry_after_seconds) == ("memory", 600)
    assert decision.should_stop is True


@pytest.mark.parametrize("seed", range(8))
def test_random_readings_give_consistent_decisions_and_recovery(seed):
    rng = random.Random(seed)
    cpu_share = rng.choice([0.01, 0.4, 1.0])
    harness = GuardHarness(cpu_share=cpu_share, quiet_hours="23:00-01:00", daily_cpu_minutes=30)
    celsius = 70.0
    usage = ResourceUsage()
    states = set()
    for _ in range(500):
        celsius = rng.uniform(55, 90) if rng.random() < 0.1 else celsius + rng.gauss(0, 1)
        measured_celsius = None if rng.random() < 0.1 else celsius
        available_bytes = rng.choice([None, 3000 * MB, 3000 * MB, rng.randrange(600 * MB)])
        usage = ResourceUsage(rng.randrange(900 * MB), usage.cpu_seconds + rng.uniform(0, 8))
        decision = harness.evaluate_reading(
            elapsed_seconds=rng.choice([0, 0.5, 0.5, 5, 300]),
            usage=usage,
            local_time=NOON + timedelta(hours=rng.uniform(0, 24)),
            temperature_celsius=measured_celsius,
            memory_available_bytes=available_bytes,
            under_voltage=rng.random() < 0.01,
            battery=rng.choice([None, BatteryState(rng.uniform(0, 100), True)]),
        )
        states.add(decision.thermal_state)
        assert 0 <= decision.duty_cycle <= cpu_share
        assert 0 <= decision.memory_budget_bytes <= HEALTHY_READING.memory_total_bytes
        assert decision.accepting == (not decision.cause) == (not decision.reason)
        assert decision.accepting == (decision.retry_after_seconds == 0)
        if decision.accepting:
            assert decision.duty_cycle > 0 and decision.thermal_state in ("nominal", "fair")
            assert decision.thermal_state == "fair" or decision.duty_cycle == cpu_share
        if decision.should_stop:
            assert decision.duty_cycle == 0 and decision.cause in ("hot", "memory")
        if measured_celsius is not None:
            assert measured_celsius < 85 or decision.should_stop
            assert measured_celsius < 82 or not decision.accepting
            assert measured_celsius > 62 or decision.thermal_state == "nominal"
    assert len(states) == 4
    assert (
        harness.evaluate_reading(elapsed_seconds=24 * HOUR_SECONDS, usage=usage).duty_cycle
        == cpu_share
    )
