"""The self-test of `opl-cli doctor --benchmark`.

Its report is meant to be published. It has no name, address, serial number, label or sample.
"""

import json
import platform
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, get_args

from opl.cli.diagnostics import board_checks
from opl.cli.diagnostics.findings import DiagnosticContext
from opl.daemon.client import Client
from opl.hwprobe.guard import ResourceGuard, ResourceUsage
from opl.hwprobe.probe import HardwareProbe
from opl.hwprobe.settings import MEGABYTE
from opl.hwprobe.sysfs import find_paths, read_int, read_text
from opl.protocol.errors import OplError, UnavailableError, format_error
from opl.protocol.schema import DataKind
from opl.trainers.models.hub import download_model
from opl.trainers.models.options import HUB_PREFIX, get_default_model_source

Report = dict[str, Any]

_LIBRARY_NAMES = ("opl", "onnxruntime", "onnxruntime-gpu", "numpy", "bleak")
# The first two are fractions of the benchmark's duration. Training gets the time that is left.
_MODEL_TIMING_FRACTION = 1 / 60
_MIN_TRAINING_FRACTION = 1 / 3
_READING_INTERVAL_SECONDS = 1.0
_PROBE_TIMEOUT_SECONDS = 120  # beyond the time that a probe is given


def run_benchmark(
    context: DiagnosticContext, duration_seconds: float, report_progress: Callable[[str], None]
) -> Report:
    """Measure the board for about `duration_seconds`, after downloading the default models."""
    report_progress("Fetching the default models…")
    models = {kind: _fetch_default_model(kind) for kind in get_args(DataKind)}
    deadline = time.monotonic() + duration_seconds
    probe = HardwareProbe(context.settings.hardware)
    report = {
        "system": _describe_system(context, probe),
        "sensors": _describe_sensors(context, probe),
        "engine": [asdict(finding) for finding in board_checks.check_engine(context)],
        "radios": _describe_radios(context),
        "models": models,
    }
    for kind, figures in models.items():
        if "error" not in figures:
            report_progress(f"Timing {figures['source']}…")
            figures |= _measure_model(
                context, probe, kind, _MODEL_TIMING_FRACTION * duration_seconds
            )
    training_seconds = max(deadline - time.monotonic(), _MIN_TRAINING_FRACTION * duration_seconds)
    report_progress(f"Training at full load for {training_seconds:.0f} s…")
    report["heat"] = _measure_heat(context, probe, training_seconds)
    return _remove_paths(report, context)


def _fetch_default_model(kind: DataKind) -> Report:
    source = get_default_model_source(kind)
    try:
        if source.startswith(HUB_PREFIX):
            download_model(source)
    except OplError as error:
        return {"source": source, "error": format_error(error)}
    return {"source": source}


def _describe_system(context: DiagnosticContext, probe: HardwareProbe) -> Report:
    system = {
        "board": probe.board.name,
        "architecture": platform.machine(),
        "kernel": platform.release(),
        "python": platform.python_version(),
        "usable_cores": probe.core_count,
        "offline_cores": board_checks.count_offline_cores(context.settings.hardware.sysfs_root),
        "is_daemon_running": context.status is not None,
    }
    with suppress(OSError):
        system["distribution"] = platform.freedesktop_os_release()["PRETTY_NAME"]
    for name in _LIBRARY_NAMES:
        with suppress(metadata.PackageNotFoundError):
            system[name] = metadata.version(name)
    return system


def _describe_sensors(context: DiagnosticContext, probe: HardwareProbe) -> Report:
    """Return what opl reads, and the kernel's raw values, from which a misreading can be seen."""
    class_directory = context.settings.hardware.sysfs_root / "class"
    return {
        "reading": asdict(probe.read_sensors()),
        "thermal_zones": [
            {
                "type": read_text(zone / "type"),
                "millidegrees": read_int(zone / "temp"),
                "trip_points": [
                    [read_text(path), read_int(path.with_name(path.name.replace("type", "temp")))]
                    for path in find_paths(zone, "trip_point_*_type")
                ],
            }
            for zone in find_paths(class_directory / "thermal", "thermal_zone*")
        ],
        "monitors": [read_text(path) for path in find_paths(class_directory, "hwmon/*/name")],
    }


def _describe_radios(context: DiagnosticContext) -> Report:
    network_directory = context.settings.hardware.sysfs_root / "class/net"
    radios: Report = {
        "bluetooth": [asdict(finding) for finding in board_checks.check_bluetooth(context)],
        # An interface's name is omitted, because it may contain the MAC address.
        "wifi": [
            {
                "driver": (path.parent / "device/driver").resolve().name,
                "state": read_text(path.with_name("operstate")),
            }
            for path in find_paths(network_directory, "*/wireless")
        ],
    }
    with suppress(OSError, subprocess.SubprocessError):
        command = ("bluetoothctl", "--version")
        output = subprocess.check_output(command, text=True, timeout=_PROBE_TIMEOUT_SECONDS)
        radios["bluez"] = output.strip().rpartition(" ")[2]
    if context.directory and context.status:
        with suppress(OplError), Client(context.directory.path) as client:
            peers = client.peers()
            radios["peers_by_discovery"] = Counter(via for peer in peers for via in peer["via"])
            radios["bluetooth_signals_dbm"] = [peer["signal"] for peer in peers if peer["signal"]]
    return radios


def _build_probe_command(
    context: DiagnosticContext, probe: HardwareProbe, task: str, seconds: float
) -> list[str]:
    engine = context.settings.engine
    arguments = (task, seconds, engine.threads or probe.core_count, engine.device)
    return [sys.executable, "-m", "opl.cli.diagnostics.benchmark_probe", *map(str, arguments)]


def _measure_model(
    context: DiagnosticContext, probe: HardwareProbe, kind: DataKind, seconds: float
) -> Report:
    timeout_seconds = seconds + _PROBE_TIMEOUT_SECONDS
    try:
        _read_sensors_within_limits(context, probe)
        result = board_checks.run_probe(
            _build_probe_command(context, probe, kind, seconds), timeout_seconds
        )
    except UnavailableError as error:
        return {"error": str(error)}
    except subprocess.TimeoutExpired:
        return {"error": f"timed out after {timeout_seconds:.0f} s"}
    if result.returncode:
        return {"error": board_checks.describe_exit(result.returncode, result.stderr)}
    return dict(json.loads(result.stdout))


def _read_sensors_within_limits(context: DiagnosticContext, probe: HardwareProbe) -> Report:
    """Return a reading, or raise `UnavailableError` if the guard would stop the worker."""
    reading = probe.read_sensors()
    guard = ResourceGuard(context.settings.hardware)
    decision = guard.evaluate_reading(reading, ResourceUsage(), 0.0, datetime.now())
    if decision.should_stop:
        raise UnavailableError(decision.reason)
    cpu_directory = context.settings.hardware.sysfs_root / "devices/system/cpu"
    return {
        "celsius": reading.temperature_celsius,
        "throttled": reading.throttled,
        "under_voltage": reading.under_voltage,
        "kilohertz": read_int(cpu_directory / "cpu0/cpufreq/scaling_cur_freq"),
        "available_megabytes": (reading.memory_available_bytes or 0) // MEGABYTE,
    }


def _measure_heat(context: DiagnosticContext, probe: HardwareProbe, seconds: float) -> Report:
    """Train with no duty cycle, and read the sensors each second. A critical reading ends that."""
    command = _build_probe_command(context, probe, "training", seconds)
    heat: Report = {}
    readings = []
    start_time = time.monotonic()
    with (
        TemporaryFile("w+") as step_file,
        TemporaryFile("w+", errors="replace") as error_file,
        subprocess.Popen(command, stdout=step_file, stderr=error_file, cwd="/") as process,
    ):
        try:
            while process.poll() is None:
                elapsed_seconds = time.monotonic() - start_time
                if elapsed_seconds > seconds + _PROBE_TIMEOUT_SECONDS:
                    raise UnavailableError(f"timed out after {elapsed_seconds:.0f} s")
                reading = _read_sensors_within_limits(context, probe)
                readings.append({"seconds": round(elapsed_seconds, 1), **reading})
                time.sleep(_READING_INTERVAL_SECONDS)
            if process.returncode:
                error_file.seek(0)
                heat["error"] = board_checks.describe_exit(process.returncode, error_file.read())
        except UnavailableError as error:
            heat["error"] = str(error)
        finally:
            process.kill()
        heat |= _summarise_steps(step_file)
    temperatures = [reading["celsius"] for reading in readings if reading["celsius"] is not None]
    if temperatures:
        heat |= {"initial_celsius": temperatures[0], "peak_celsius": max(temperatures)}
    return {**heat, "readings": readings}


def _summarise_steps(step_file: IO[str]) -> Report:
    """Return the mean step time in the first and last quarter of the steps."""
    step_file.seek(0)
    end_times = [float(line) for line in step_file if line.endswith("\n")]
    step_count = len(end_times) // 4
    if not step_count:
        return {}
    first_seconds = end_times[step_count] - end_times[0]
    last_seconds = end_times[-1] - end_times[-1 - step_count]
    return {
        "initial_step_milliseconds": round(1000 * first_seconds / step_count, 1),
        "final_step_milliseconds": round(1000 * last_seconds / step_count, 1),
    }


def _remove_paths(report: Report, context: DiagnosticContext) -> Report:
    """An error message may quote a path, and so a user's name."""
    paths = {"PYTHON": Path(sys.prefix), "~": Path.home()}
    if context.directory:
        paths = {"NODE": context.directory.path, **paths}
    text = json.dumps(report)
    for placeholder, path in paths.items():
        if path != Path("/"):
            text = text.replace(json.dumps(str(path))[1:-1], placeholder)
    return dict(json.loads(text))
