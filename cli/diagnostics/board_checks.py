"""Checks of the board: its Bluetooth adapters, sensors and cores, and the training engine."""

import platform
import signal
import subprocess
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

from opl.cli.diagnostics.findings import DiagnosticContext, DiagnosticFinding
from opl.daemon.network.bluetooth.adapters import (
    get_disabled_reason,
    get_unavailable_reason,
    list_adapters,
)
from opl.daemon.worker.client import find_engine_interpreter
from opl.hwprobe.guard import RefusalCause, ResourceGuard, ResourceUsage
from opl.hwprobe.offline_cores import has_visible_offline_cores
from opl.hwprobe.probe import HardwareProbe
from opl.hwprobe.settings import MEGABYTE
from opl.hwprobe.sysfs import find_paths, read_int
from opl.protocol.errors import OplError

_GUARD_FIXES: dict[RefusalCause, str] = {
    "hot": "add a heat sink or a fan, or lower hardware.cpu_share",
    "memory": "stop other programs, raise the memory limit, "
    "or lower hardware.memory_reserve_megabytes",
    "power": "use a stronger supply and a shorter cable, or charge the battery",
    "quiet": "wait, or change hardware.quiet_hours",
    "budget": "raise hardware.daily_cpu_minutes or hardware.daily_megabytes",
}
_ENGINE_FIXES = {
    "ort": "run `pip install --force-reinstall 'onnxruntime!=1.21.0'` in opl's environment "
    "(on a Jetson, install NVIDIA's onnxruntime-gpu wheel)",
    "ort-training": "run `opl-cli engine install`, or set engine.name=ort",
}
_CUDA_FIX = "install the driver, CUDA and cuDNN that this build of ONNX Runtime needs"
_NUMPY_1_MESSAGE = "compiled using NumPy 1.x"  # numpy 2 prints this when such a module loads it
_NUMPY_1_FIX = (
    "give the wheel to the installer's --runtime, or run "
    "`pip install 'numpy<2' ml-dtypes onnx` in opl's environment"
)
_OFFLINE_CORES_FIX = (
    "run this command with sudo, allow user namespaces, or choose a power mode that uses every "
    "core (`sudo nvpmodel -m 0`); the installed service is not affected"
)
_ADVERT_FIX = (
    "install BlueZ 5.87 or later, or another kernel: Linux 6.12.93 and 6.18.34 refuse every advert "
    "of an older BlueZ, and 6.12.87 does not; meanwhile the node can still connect to others"
)
_ENGINE_PROBE_TIMEOUT_SECONDS = 120  # a cold start from an SD card is slow


def check_bluetooth(context: DiagnosticContext) -> Iterator[DiagnosticFinding]:
    """Check that no adapter is blocked, and report the running daemon's Bluetooth state."""
    sysfs_root = context.settings.hardware.sysfs_root
    adapters = list_adapters(sysfs_root)
    off_reason = get_disabled_reason(context.settings.network)
    if not off_reason and not adapters:
        off_reason = get_unavailable_reason(sysfs_root)
    if off_reason:
        yield DiagnosticFinding("ok", f"Bluetooth is off: {off_reason}")
        return
    for adapter, block_reason in adapters.items():
        if block_reason:
            problem, _, fix = block_reason.partition("; ")
            yield DiagnosticFinding("warning", f"{adapter} is {problem}", fix)
        else:
            yield DiagnosticFinding("ok", f"{adapter} is not blocked")
    state = context.status["bluetooth"] if context.status else ""
    if "scanning only" in state:
        detail = f"Bluetooth is {state} (Linux {platform.release()})"
        yield DiagnosticFinding("warning", detail, _ADVERT_FIX)
    elif state.startswith("off"):
        if adapters and all(adapters.values()):
            return  # the cause was reported above
        problem, _, fix = state.partition("; ")
        fix = fix or "see `journalctl -u bluetooth`"
        yield DiagnosticFinding("warning", f"Bluetooth is {problem}", fix)
    elif state:
        yield DiagnosticFinding("ok", f"Bluetooth is {state}")


def check_sensors(context: DiagnosticContext) -> Iterator[DiagnosticFinding]:
    """Check that temperature and memory can be read, and that no guard restricts the node."""
    hardware = context.settings.hardware
    probe = HardwareProbe(hardware)
    reading = probe.read_sensors()
    if reading.temperature_celsius is None:
        detail = f"{probe.board.name} reports no temperature, so opl cannot prevent overheating"
        fix = f"make {hardware.sysfs_root}/class/thermal readable, or lower hardware.cpu_share"
        yield DiagnosticFinding("warning", detail, fix)
    else:
        detail = f"{probe.board.name} is at {reading.temperature_celsius:.0f} °C"
        if reading.throttle_celsius:
            detail += f", and throttles at {reading.throttle_celsius:.0f} °C"
        yield DiagnosticFinding("ok", detail)
    if reading.memory_available_bytes is None:
        yield DiagnosticFinding("warning", "free memory is unknown", "make /proc/meminfo readable")
    else:
        available_megabytes = reading.memory_available_bytes // MEGABYTE
        yield DiagnosticFinding("ok", f"{available_megabytes} MB of memory are free")
    guard = ResourceGuard(hardware)
    decision = guard.evaluate_reading(reading, ResourceUsage(), 0.0, datetime.now())
    if decision.cause:
        fix = _GUARD_FIXES[decision.cause]
        if decision.should_stop:
            yield DiagnosticFinding("failure", f"no work can run: {decision.reason}", fix)
        else:
            yield DiagnosticFinding("warning", f"peers are refused: {decision.reason}", fix)


def check_cores(context: DiagnosticContext) -> Iterator[DiagnosticFinding]:
    """Report offline cores, and check that a Jetson's power mode was applied."""
    hardware = context.settings.hardware
    probe = HardwareProbe(hardware)
    is_jetson = probe.board.family == "jetson"
    detail = f"opl can use {probe.core_count} of the cores"
    if offline_count := count_offline_cores(hardware.sysfs_root):
        detail += f"; {offline_count} are offline"
        if is_jetson:
            detail += " in this power mode (`sudo nvpmodel -q`)"
    yield DiagnosticFinding("ok", detail)
    if is_jetson and Path("/run/systemd/system").is_dir():
        command = ("systemctl", "is-failed", "--quiet", "nvpmodel.service")
        if subprocess.run(command, capture_output=True).returncode == 0:
            detail = "nvpmodel.service failed, so the power mode may not be the configured one"
            fix = "start each program that uses the GPU with After=nvpmodel.service, and reboot"
            yield DiagnosticFinding("warning", detail, fix)


def count_offline_cores(sysfs_root: Path) -> int:
    paths = find_paths(sysfs_root / "devices/system/cpu", "cpu[0-9]*/online")
    return sum(read_int(path) == 0 for path in paths)


def check_engine(context: DiagnosticContext) -> Iterator[DiagnosticFinding]:
    """Check that the engine can train, in a child process, which a bad wheel may crash."""
    engine = context.settings.engine
    fix = _ENGINE_FIXES[engine.name]
    if engine.device == "cuda":
        fix = f"{_CUDA_FIX}, or set engine.device=auto"
    try:
        interpreter = find_engine_interpreter(engine.name, engine.environment)
        arguments = (engine.name, engine.device, str(engine.gpu_options.arena_bytes))
        command = (str(interpreter), "-m", "opl.cli.diagnostics.engine_probe", *arguments)
        probe = run_probe(command, _ENGINE_PROBE_TIMEOUT_SECONDS)
    except (OplError, OSError, subprocess.TimeoutExpired) as error:
        yield DiagnosticFinding("failure", str(error), fix)
        return
    if probe.returncode != 0:
        detail = f"{engine.name} stopped with {describe_exit(probe.returncode, probe.stderr)}"
        if _NUMPY_1_MESSAGE in probe.stderr:
            detail = "this build of ONNX Runtime needs numpy 1, but numpy 2 is installed"
            fix = _NUMPY_1_FIX
        elif probe.returncode < 0 and has_visible_offline_cores():
            detail += "; on Arm, ONNX Runtime before 1.27 aborts if it sees an offline core"
            fix = _OFFLINE_CORES_FIX
        yield DiagnosticFinding("failure", detail, fix)
        return
    used_provider, preferred_provider = _get_last_line(probe.stdout).split()
    yield DiagnosticFinding("ok", f"{engine.name} trained a step on {used_provider}")
    if used_provider != preferred_provider:
        cause = _get_last_line(probe.stderr).rpartition(" : ")[2]
        detail = f"the GPU is not used, since CUDA fails: {cause}"
        yield DiagnosticFinding("warning", detail, _CUDA_FIX)


def run_probe(command: Sequence[str], timeout_seconds: float) -> "subprocess.CompletedProcess[str]":
    # `python -m` puts the working directory first on the module path.
    return subprocess.run(
        command, cwd="/", capture_output=True, errors="replace", timeout=timeout_seconds
    )


def describe_exit(exit_status: int, error_output: str) -> str:
    if exit_status == -signal.SIGILL:
        return "an illegal instruction; its ONNX Runtime was built for another processor"
    if exit_status < 0:
        return f"signal {-exit_status} ({signal.strsignal(-exit_status)})"
    return _get_last_line(error_output) or f"status {exit_status}"


def _get_last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
