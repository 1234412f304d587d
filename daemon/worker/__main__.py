"""The entry point of a worker process. Its standard input is a socket to the daemon."""

import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

from opl.daemon.runtime.allocator import suspend_gc_for_imports
from opl.hwprobe.offline_cores import hide_offline_cores

_BACKGROUND_NICENESS = 10


def main() -> None:
    # Ctrl-C reaches the whole process group, and the daemon handles it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    hide_offline_cores()
    with suspend_gc_for_imports():
        from opl.daemon.worker.executor import JobExecutor
        from opl.daemon.worker.jobs import WorkerConfig
        from opl.daemon.worker.scheduler import JobScheduler

    config = WorkerConfig.model_validate_json(sys.argv[1])
    if config.is_background:
        os.nice(_BACKGROUND_NICENESS)
        # If memory runs out before the guard acts, the kernel must kill this process first.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
    connection = socket.socket(fileno=0)
    connection.setblocking(True)
    scheduler = JobScheduler(connection)
    scheduler.start_watchdog(config.thread_count)
    scheduler.serve_jobs(JobExecutor(config, lambda: scheduler.limits.memory_budget_bytes))


main()
