"""Energy measurement with emulated power monitors."""

import time

import pytest

from opl.hwprobe.energy import EnergyMeter, find_power_rails
from tests.hwprobe.board_emulation import write_files


def build_ina3221_files(device_index, **watts_by_rail):
    files = {"name": "ina3221"}
    for channel, (rail, watts) in enumerate(watts_by_rail.items(), 1):
        files |= {
            f"in{channel}_label": rail,
            f"in{channel}_input": "5000",
            f"curr{channel}_input": str(watts * 200),
        }
    return {f"class/hwmon/hwmon{device_index}/{name}": text for name, text in files.items()}


def build_monitor_files(name, watts):
    return {"class/hwmon/hwmon0/name": name, "class/hwmon/hwmon0/power1_input": f"{watts}000000"}


@pytest.mark.parametrize(
    ("files", "watts"),
    [
        (build_ina3221_files(1, VDD_IN=7, VDD_CPU_GPU_CV=3, VDD_SOC=2), 7),
        (
            build_ina3221_files(0, VDD_GPU_SOC=3, VDD_CPU_CV=4, VIN_SYS_5V0=5)
            | build_ina3221_files(1, VDDQ_VDD2_1V8AO=1),
            12,
        ),
        (build_monitor_files("ina219", 4), 4),
    ],
)
def test_overlapping_rails_are_counted_once(tmp_path, files, watts):
    write_files(tmp_path, files)
    now = 100.0
    meter = EnergyMeter(tmp_path, lambda: now)
    meter.sample_power(find_power_rails(tmp_path))
    now += 2
    assert meter.joules == pytest.approx(2 * watts)


def test_failed_reading_keeps_the_previous_power(tmp_path):
    now = 0.0
    meter = EnergyMeter(tmp_path, lambda: now)
    for watts in (4, "failed", 10):
        write_files(tmp_path, build_monitor_files("ina226", watts))
        meter.sample_power(find_power_rails(tmp_path))
        now += 1
    assert meter.joules == pytest.approx(18)


def test_component_sensor_is_not_used_as_board_monitor(tmp_path):
    write_files(tmp_path, build_monitor_files("amdgpu", 30))
    assert find_power_rails(tmp_path) == []
    assert EnergyMeter(tmp_path).joules is None


def test_meter_samples_in_background_once_entered(tmp_path):
    write_files(tmp_path, build_monitor_files("ina219", 4))
    with EnergyMeter(tmp_path) as meter:
        while not meter.joules:
            time.sleep(0.01)
    assert meter.joules > 0
