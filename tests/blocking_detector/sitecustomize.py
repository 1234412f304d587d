"""Reports whatever blocks the event loop of an `opld` that a test has started.

tests/conftest.py puts this directory on `PYTHONPATH`, so every Python process imports this module
at start-up. Reports are appended to the file that `OPL_TEST_BLOCKING_REPORT` names, and fail the
test that is running. The blocking call itself goes ahead.
"""

import os
import sys

_MAX_CALLBACK_CPU_SECONDS = float(os.environ.get("OPL_TEST_MAX_CALLBACK_SECONDS", 1))

# Functions under which a call may block, by the end of their file's path.
_ALLOWED_CALLERS = (
    # /proc and sysfs are in memory, and the guard must not queue behind threads that wait on disk.
    ("hwprobe/probe.py", {"read_sensors"}),
    ("hwprobe/energy.py", {"__init__", "__enter__", "__exit__", "joules"}),
    ("daemon/worker/client.py", {"get_usage", "set_idle_priority"}),
    ("daemon/network/interfaces.py", {"list_local_addresses"}),
    ("daemon/network/bluetooth/adapters.py", {"list_adapters", "get_unavailable_reason"}),
    # Two `stat` calls, on inodes that are read every two seconds and so stay cached.
    ("daemon/app/service.py", {"_read_file_stamps"}),
    # The start-up imports, before anything is served.
    ("daemon/main.py", {"_import_daemon"}),
    # The standard library's own.
    ("asyncio/base_events.py", {"subprocess_exec"}),
    ("logging/__init__.py", {"emit"}),
    ("threading.py", {"start"}),
)


def is_daemon_command(command):
    return any(os.path.basename(word) in ("opld", "opl.daemon.main") for word in command[:3])  # noqa: PTH119


def activate_detector():
    """Report blocking system calls on the loop, and callbacks that compute for too long."""
    from blockbuster import BlockBuster

    for name, function in BlockBuster().functions.items():
        # The daemon's locks guard only memory, or are held with a call that is itself detected.
        if "lock" not in name.lower():
            function.can_block_predicate = _create_reporting_predicate(name, function)
            function.activate()
    _limit_callback_cpu_time()


def _create_reporting_predicate(name, function):
    is_nonblocking = function.can_block_predicate
    allowed_callers = (*function.can_block_functions, *_ALLOWED_CALLERS)

    def report_and_allow(*arguments, **keywords):
        import traceback

        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        if not is_nonblocking(*arguments, **keywords) and not any(
            frame.f_code.co_filename.endswith(path) and frame.f_code.co_name in names
            for frame in frames
            for path, names in allowed_callers
        ):
            entries = traceback.format_stack()[:-2]
            stack = "".join(entry for entry in entries if "/asyncio/" not in entry)
            _write_report(f"{name} blocked the event loop at:\n{stack}")
        return True

    return report_and_allow


def _limit_callback_cpu_time():
    import asyncio
    import time

    run_callback = asyncio.Handle._run

    def run_and_measure(handle):
        is_starting = "opl.daemon.app.service" not in sys.modules
        cpu_time_before = time.thread_time()
        run_callback(handle)
        cpu_seconds = time.thread_time() - cpu_time_before
        if cpu_seconds > _MAX_CALLBACK_CPU_SECONDS and not is_starting:
            task = getattr(handle._callback, "__self__", handle)
            _write_report(f"{task!r} blocked the event loop for {cpu_seconds:.1f} CPU seconds\n")

    asyncio.Handle._run = run_and_measure


def _write_report(text):
    import posix  # whose functions the detector does not wrap

    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
    descriptor = posix.open(os.environ["OPL_TEST_BLOCKING_REPORT"], flags, 0o666)
    posix.write(descriptor, text.encode())
    posix.close(descriptor)


if "OPL_TEST_BLOCKING_REPORT" in os.environ and is_daemon_command(sys.orig_argv):
    activate_detector()
