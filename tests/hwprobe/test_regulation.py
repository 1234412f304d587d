"""The guard against emulated boards, on virtual time."""

import random
from dataclasses import replace
from statistics import pstdev

import pytest

from opl.hwprobe.board import SensorReading, ThermalLimits
from opl.hwprobe.guard import ResourceGuard, ResourceUsage
from opl.hwprobe.settings import HardwareSettings
from tests.hwprobe.closed_loop import (
    NOON,
    ClosedLoopSimulation,
    compute_mean_work_fraction,
    get_peak_temperature,
)
from tests.hwprobe.thermal_model import THERMAL_PROFILES, ThermalModel

PI4 = THERMAL_PROFILES["pi4 bare"]
PI5 = THERMAL_PROFILES["pi5 bare"]


def is_always_accepting(samples):
    return all(sample.decision.accepting for sample in samples)


def test_max_constant_duty_cycle_just_reaches_the_throttle_point():
    model = ThermalModel(PI5)
    for _ in range(100):
        model.advance_time(1, PI5.compute_max_constant_duty_cycle(100))
    assert model.temperature_celsius == pytest.approx(PI5.throttle_celsius)


@pytest.mark.parametrize("name", THERMAL_PROFILES)
def test_temperature_settles_just_below_the_throttle_point(name):
    profile = THERMAL_PROFILES[name]
    seconds = max(600, 3 * profile.sink_seconds)
    samples = ClosedLoopSimulation(profile).run(seconds)
    settled_samples = samples[-300:]
    assert get_peak_temperature(samples) < profile.throttle_celsius
    assert is_always_accepting(samples)
    max_duty_cycle = profile.compute_max_constant_duty_cycle(seconds)
    assert compute_mean_work_fraction(samples) >= 0.93 * max_duty_cycle
    assert (
        compute_mean_work_fraction(settled_samples)
        >= 0.85 * profile.compute_max_constant_duty_cycle()
    )
    assert pstdev(sample.temperature_celsius for sample in settled_samples) < 0.5


@pytest.mark.parametrize("profile", [PI4, PI5])
def test_idle_periods_cause_no_integral_windup(profile):
    rng = random.Random(1)
    simulation = ClosedLoopSimulation(profile)
    simulation.run(300)
    for _ in range(10):
        simulation.run(rng.choice([5, 20, 600]), demand=0)
        assert get_peak_temperature(simulation.run(rng.choice([5, 60]))) < profile.throttle_celsius


@pytest.mark.parametrize("name", ["pi4 in the sun", "pi5 bare"])
def test_light_work_causes_no_integral_windup(name):
    profile = THERMAL_PROFILES[name]
    simulation = ClosedLoopSimulation(profile)
    simulation.run(900, demand=0.8 * profile.compute_max_constant_duty_cycle())
    assert get_peak_temperature(simulation.run(60)) < profile.throttle_celsius


def test_duty_cycle_yields_to_another_program_and_recovers():
    simulation = ClosedLoopSimulation(PI4)
    simulation.run(300)
    contended_samples = simulation.run(300, other_load=0.25)
    uncontended_samples = simulation.run(400)
    assert get_peak_temperature(contended_samples + uncontended_samples) < PI4.throttle_celsius
    max_duty_cycle = PI4.compute_max_constant_duty_cycle(other_load=0.25)
    assert compute_mean_work_fraction(contended_samples[-200:]) >= 0.85 * max_duty_cycle
    assert (
        compute_mean_work_fraction(uncontended_samples[-200:])
        >= 0.93 * PI4.compute_max_constant_duty_cycle()
    )


def test_duty_cycle_tracks_rising_ambient_temperature():
    simulation = ClosedLoopSimulation(PI5)
    simulation.run(300)
    simulation.model.ambient_shift_celsius = 10
    samples = simulation.run(300)
    assert get_peak_temperature(samples) < PI5.throttle_celsius
    assert is_always_accepting(samples)


def test_overheated_board_accepts_again_while_under_load():
    simulation = ClosedLoopSimulation(replace(PI5, noise_celsius=0, resolution_celsius=0.01))
    simulation.run(200)
    simulation.model.ambient_shift_celsius = 30
    assert not is_always_accepting(simulation.run(200))
    # Cool slowly, so that an undershoot cannot be what ends the "serious" state.
    while simulation.model.ambient_shift_celsius > 15:
        simulation.model.ambient_shift_celsius -= 0.1
        simulation.run(10)
    assert is_always_accepting(simulation.run(100))


@pytest.mark.parametrize("name", ["pi4 in the sun", "pi5 bare", "orin fanless"])
def test_two_nodes_on_one_board_stay_below_the_throttle_point(name):
    """Each has its own guard. The second starts to work on a board that the first has warmed."""
    profile = THERMAL_PROFILES[name]
    model = ThermalModel(profile)
    limits = ThermalLimits(profile.throttle_celsius, profile.throttle_celsius + 5)
    guards = [ResourceGuard(HardwareSettings()) for _ in range(2)]
    cpu_seconds = [0.0, 0.0]
    for step in range(4800):
        reading = SensorReading(model.read_sensor(), limits)
        first, second = (
            guard.evaluate_reading(reading, ResourceUsage(0, used), step / 2, NOON).duty_cycle
            for guard, used in zip(guards, cpu_seconds, strict=True)
        )
        second *= step >= 1800
        overlap = first * second  # the fraction of time in which they share the cores
        cpu_seconds[0] += (first - overlap / 2) / 2
        cpu_seconds[1] += (second - overlap / 2) / 2
        model.advance_time(0.5, first + second - overlap)
        assert model.temperature_celsius < profile.throttle_celsius
    assert cpu_seconds[1] > 0.1 * cpu_seconds[0]
