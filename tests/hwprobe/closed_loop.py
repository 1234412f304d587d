"""A guard, a worker and a thermal model on virtual time.

`python -m tests.hwprobe.closed_loop` prints the figures in benchmarks/README.md.
"""

from dataclasses import dataclass
from datetime import datetime

from opl.hwprobe.board import SensorReading, ThermalLimits
from opl.hwprobe.guard import GuardDecision, ResourceGuard, ResourceUsage
from opl.hwprobe.settings import HardwareSettings
from tests.hwprobe.thermal_model import THERMAL_PROFILES, ThermalModel

CORE_COUNT = 4
BUSY_INTERVAL_SECONDS = 0.5
IDLE_INTERVAL_SECONDS = 5.0
NOON = datetime(2026, 6, 1, 12)


@dataclass(frozen=True)
class ControlLoopSample:
    temperature_celsius: float
    work_fraction: float  # the fraction of time spent computing
    decision: GuardDecision


class ClosedLoopSimulation:
    def __init__(self, profile, seed=0):
        self.model = ThermalModel(profile, seed)
        self._limits = ThermalLimits(profile.throttle_celsius, profile.throttle_celsius + 5)
        self._guard = ResourceGuard(HardwareSettings())
        self._now = 0.0
        self._cpu_seconds = 0.0

    def run(self, seconds, demand=1.0, other_load=0.0):
        """Simulate `seconds`, and return a sample for each reading.

        The worker has work for the fraction `demand` of the time. Another program uses the
        fraction `other_load` of the cores.
        """
        interval_seconds = BUSY_INTERVAL_SECONDS if demand else IDLE_INTERVAL_SECONDS
        samples = []
        for _ in range(round(seconds / interval_seconds)):
            reading = SensorReading(self.model.read_sensor(), self._limits, core_count=CORE_COUNT)
            decision = self._guard.evaluate_reading(
                reading, ResourceUsage(0, self._cpu_seconds), self._now, NOON
            )
            work_fraction = min(decision.duty_cycle, demand)
            load = work_fraction * (1 - other_load)
            self.model.advance_time(interval_seconds, load + other_load)
            self._now += interval_seconds
            self._cpu_seconds += load * CORE_COUNT * interval_seconds
            samples.append(
                ControlLoopSample(self.model.temperature_celsius, work_fraction, decision)
            )
        return samples


def get_peak_temperature(samples):
    return max(sample.temperature_celsius for sample in samples)


def compute_mean_work_fraction(samples):
    return sum(sample.work_fraction for sample in samples) / len(samples)


def print_table(seconds=3600, seeds=range(5)):
    print("| Emulated board | Throttles at | Peak | Work, whole hour | Work, settled | Accepting |")
    print("|---|---|---|---|---|---|")
    for name, profile in THERMAL_PROFILES.items():
        runs = [ClosedLoopSimulation(profile, seed).run(seconds) for seed in seeds]
        overall_work = min(map(compute_mean_work_fraction, runs))
        overall_ratio = overall_work / profile.compute_max_constant_duty_cycle(seconds)
        settled_work = min(compute_mean_work_fraction(run[len(run) // 2 :]) for run in runs)
        accepting_fraction = min(
            sum(sample.decision.accepting for sample in run) / len(run) for run in runs
        )
        print(
            f"| {name} | {profile.throttle_celsius} °C "
            f"| {max(map(get_peak_temperature, runs)):.1f} °C | {overall_ratio:.0%} "
            f"| {settled_work / profile.compute_max_constant_duty_cycle():.0%} "
            f"| {accepting_fraction:.1%} |"
        )


def print_disturbance_cases():
    """Print two cases: a competing load of 60% of the sustainable load, and a step from 90%."""
    for name, profile in THERMAL_PROFILES.items():
        sustainable_load = profile.compute_max_constant_duty_cycle()
        other_load = 0.6 * sustainable_load
        samples = ClosedLoopSimulation(profile).run(2400, other_load=other_load)[2400:]
        max_duty_cycle = profile.compute_max_constant_duty_cycle(other_load=other_load)
        work_ratio = compute_mean_work_fraction(samples) / max_duty_cycle
        simulation = ClosedLoopSimulation(profile)
        simulation.run(900, demand=0.9 * sustainable_load)
        overshoot_celsius = get_peak_temperature(simulation.run(200)) - profile.throttle_celsius
        print(
            f"{name}: {work_ratio:.0%} beside another program, "
            f""
            f"{overshoot_celsius:+.1f} °C on a sudden load"
        )


if __name__ == "__main__":
    print_table()
    print_disturbance_cases()
