"""Fuzzes one target for a number of CPU seconds, restarting the fuzzer after a crash or a hang.

python -m benchmarks.fuzz {wire,payloads,onnx,data,media,tables,settings} [--seconds N] [--out PATH]
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.fuzz import TARGETS
from benchmarks.fuzz.findings import FuzzFindings
from opl.protocol.limits import MEBIBYTE

POLL_INTERVAL_SECONDS = 0.1
# Neither limit on one input is wall time, so a busy machine or a SIGSTOP does not count as a hang.
MAX_INPUT_CPU_SECONDS = 20
MAX_SLEEPING_POLLS = 600
MAX_RESIDENT_BYTES = 2048 * MEBIBYTE


def supervise_fuzzer(
    fuzzer: psutil.Popen, findings: FuzzFindings, budget_cpu_seconds: float
) -> tuple[float, str | None]:
    """Return the CPU seconds spent on inputs, and the failure that ended the run early, if any."""
    execution_count = findings.execution_count
    startup_cpu_seconds = None  # known once the first input runs
    cpu_seconds_at_progress = 0.0
    sleeping_poll_count = 0
    used_cpu_seconds = 0.0
    while used_cpu_seconds < budget_cpu_seconds:
        time.sleep(POLL_INTERVAL_SECONDS)
        if fuzzer.poll() is not None:
            if startup_cpu_seconds is None:
                sys.exit(
                    f"the fuzzer exited with status {fuzzer.returncode} during start-up; "
                    f"see {findings.log_path}"
                )
            return used_cpu_seconds, f"exited with status {fuzzer.returncode}"
        cpu_times = fuzzer.cpu_times()
        cpu_seconds = cpu_times.user + cpu_times.system
        if findings.execution_count != execution_count:
            execution_count = findings.execution_count
            startup_cpu_seconds = startup_cpu_seconds or cpu_seconds
            cpu_seconds_at_progress = cpu_seconds
            sleeping_poll_count = 0
        if startup_cpu_seconds is None:
            continue
        used_cpu_seconds = cpu_seconds - startup_cpu_seconds
        if fuzzer.status() == psutil.STATUS_SLEEPING:
            sleeping_poll_count += 1
        input_cpu_seconds = cpu_seconds - cpu_seconds_at_progress
        if input_cpu_seconds > MAX_INPUT_CPU_SECONDS or sleeping_poll_count > MAX_SLEEPING_POLLS:
            return used_cpu_seconds, "hang"
        if fuzzer.memory_info().rss > MAX_RESIDENT_BYTES:
            return used_cpu_seconds, "memory limit exceeded"
    return used_cpu_seconds, None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=600, help="CPU seconds, after start-up")
    parser.add_argument("--out", type=Path, default=Path("build/fuzz"))
    arguments = parser.parse_args()
    findings = FuzzFindings.start_run(arguments.out / arguments.target)
    command = [sys.executable, "-m", "benchmarks.fuzz.fuzzer", arguments.target, findings.directory]
    total_cpu_seconds = 0.0
    with findings.log_path.open("w") as log:
        while total_cpu_seconds < arguments.seconds:
            fuzzer = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
            try:
                cpu_seconds, failure = supervise_fuzzer(
                    fuzzer, findings, arguments.seconds - total_cpu_seconds
                )
            finally:
                if fuzzer.poll() is None:
                    fuzzer.kill()
                fuzzer.wait()
            total_cpu_seconds += cpu_seconds
            if failure:
                findings.record_crash(f"{failure} at execution {findings.execution_count}", failure)
    crashes = findings.list_crashes()
    print(
        f"{arguments.target}: {total_cpu_seconds:.0f} CPU seconds, "
        f"{findings.execution_count} executions, {len(crashes)} crashes",
        *crashes,
    )
    sys.exit(1 if crashes else 0)


if __name__ == "__main__":
    main()
