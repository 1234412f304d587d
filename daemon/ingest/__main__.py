"""The entry point of the ingest process. Its standard input is a socket to the daemon."""

import os
import socket
from contextlib import suppress
from pathlib import Path

from opl.daemon.runtime.allocator import freeze_gc_and_limit_arenas, suspend_gc_for_imports
from opl.daemon.runtime.logs import configure_logging
from opl.hwprobe.offline_cores import hide_offline_cores


def main() -> None:
    hide_offline_cores()
    with suspend_gc_for_imports():
        from opl.daemon.ingest.process import serve_daemon

    freeze_gc_and_limit_arenas()
    configure_logging()
    # If memory runs out, the kernel must kill this after the training worker, before the daemon.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("500")
    connection = socket.socket(fileno=os.dup(0))
    connection.setblocking(True)
    with suppress(EOFError, ConnectionError):
        serve_daemon(connection)
    os._exit(0)  # a thread may be blocked in a device's driver


main()
