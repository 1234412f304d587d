"""Measures an operation, including the work that it causes in the daemons and their workers."""

import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import psutil

from benchmarks.interfaces import launcher
from benchmarks.process_memory import read_resident_bytes
from opl.daemon.client import Client
from opl.lab.daemons import LoopbackFleet
from opl.protocol.errors import OplError
from tests.system.driver import OPL_CLI

_PROBE_INTERVAL_SECONDS = 0.02
_CALL_REPEAT_COUNT = 5
# A process's peak memory counts if the process used more than this fraction of the CPU time.
_MIN_CPU_FRACTION = 0.1


@dataclass
class OperationCost:
    wall_seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_memory_bytes: int = 0  # of the largest process that took part
    max_stall_seconds: float = 0.0  # the daemon's longest response time during the operation

    def __str__(self) -> str:
        return (
            f"{self.wall_seconds:.3f} s, {self.cpu_seconds:.4f} s of CPU, "
            f"a stall of {self.max_stall_seconds:.3f} s, {self.peak_memory_bytes / 1e6:.0f} MB"
        )


class OperationMeter:
    """Collects costs by row name. Commands and calls must match `row_pattern` to be run."""

    def __init__(self, daemons: LoopbackFleet, row_pattern: str) -> None:
        self.costs: dict[str, OperationCost] = {}
        self._daemons = daemons
        self._row_pattern = re.compile(row_pattern)
        self._launcher = ProcessPoolExecutor(1, get_context("spawn"))
        # Start the launcher's process here, so that no measurement includes its start-up.
        self._launcher.submit(launcher.run_command, ["true"], "/").result()

    def close(self) -> None:
        self._launcher.shutdown()

    def is_selected(self, name: str) -> bool:
        return bool(self._row_pattern.search(name))

    def measure_command(
        self, subcommand: str, *arguments: object, expected_status: int = 0, required: bool = False
    ) -> None:
        """Run `opl-cli` on the first node. The row's name has `subcommand` but not `arguments`.

        A `required` command is never skipped, since later operations depend on it.
        """
        if not (required or self.is_selected(subcommand)):
            return
        command = [str(OPL_CLI), "-n", "node1", *subcommand.split(), *map(str, arguments)]
        with self.measure_block(f"opl-cli {subcommand}") as cost:
            future = self._launcher.submit(launcher.run_command, command, str(self._daemons.root))
            usage = future.result()
            cost.cpu_seconds = usage.cpu_seconds
            cost.peak_memory_bytes = usage.peak_memory_bytes
        assert usage.exit_status == expected_status, (
            f"`opl-cli {subcommand}` exited with status {usage.exit_status}, "
            f"expected {expected_status}: {usage.stderr}"
        )

    def measure_call(self, name: str, function: Callable[[], object]) -> None:
        """Record the mean of several calls to `function`, after one warm-up call."""
        if not self.is_selected(name):
            return
        function()
        with self.measure_block(name, _CALL_REPEAT_COUNT):
            for _ in range(_CALL_REPEAT_COUNT):
                function()

    @contextmanager
    def measure_block(self, name: str, repeat_count: int = 1) -> Iterator[OperationCost]:
        """Record the cost of the `with` block, with its times divided by `repeat_count`."""
        cost = OperationCost()
        initial_cpu_seconds = self._read_cpu_seconds_by_pid()
        for pid in initial_cpu_seconds:
            with suppress(OSError):
                Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak resident size
        with self._probe_response_time(cost):
            start_time = time.perf_counter()
            start_thread_time = time.thread_time()
            yield cost
            cost.wall_seconds = time.perf_counter() - start_time
            cost.cpu_seconds += time.thread_time() - start_thread_time
        for pid, cpu_seconds in self._read_cpu_seconds_by_pid().items():
            used_seconds = cpu_seconds - initial_cpu_seconds.get(pid, 0)
            cost.cpu_seconds += used_seconds
            if used_seconds > _MIN_CPU_FRACTION * cost.cpu_seconds:
                with suppress(OSError):
                    peak_bytes = read_resident_bytes("VmHWM", pid)
                    cost.peak_memory_bytes = max(cost.peak_memory_bytes, peak_bytes)
        cost.wall_seconds /= repeat_count
        cost.cpu_seconds /= repeat_count
        self.costs[name] = cost
        print(f"{name}: {cost}", file=sys.stderr)

    def _read_cpu_seconds_by_pid(self) -> dict[int, float]:
        cpu_seconds = {}
        for daemon in self._daemons:
            if daemon.process is None:
                continue
            daemon_process = psutil.Process(daemon.process.pid)
            for process in (daemon_process, *daemon_process.children()):
                with suppress(OSError):
                    cpu_seconds[process.pid] = time.clock_gettime(_get_cpu_clock_id(process.pid))
        return cpu_seconds

    @contextmanager
    def _probe_response_time(self, cost: OperationCost) -> Iterator[None]:
        """Send trivial requests to the first node, and record the slowest response in `cost`."""
        finished = threading.Event()

        def send_probes() -> None:
            with Client(self._daemons[0].directory.path) as client:
                while not finished.wait(_PROBE_INTERVAL_SECONDS):
                    with suppress(OplError):
                        start_time = time.perf_counter()
                        client.sessions()
                        response_seconds = time.perf_counter() - start_time
                        cost.max_stall_seconds = max(cost.max_stall_seconds, response_seconds)

        thread = threading.Thread(target=send_probes)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()


def _get_cpu_clock_id(pid: int) -> int:
    """Return what clock_getcpuclockid(3) does. That clock is far finer than the ticks in /proc."""
    return ~pid << 3 | 2
